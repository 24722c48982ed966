"""A byte-level GPT on any text file, trained by AdamW with `accelerate(optimizer)`.

python main.py --data book.txt --compare
torchrun --standalone --nproc-per-node=2 main.py --data book.txt --layout fsdp2
"""

import argparse
import gc
import math
import sys
import time
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.functional import cross_entropy
from tqdm import tqdm

from aadl_dist import accelerate, stats

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gpt import layouts
from gpt.text import Text

from trainer import checkpoints, output
from trainer.errors import InputError
from trainer.flags import HelpFormatter, at_least, spelled
from trainer.launch import Place, launched
from trainer.metrics import Row

# A resumed run may change these flags. All others must be those of its checkpoint.
FREE_FLAGS = ("data", "output", "resume", "compare", "max_steps", "eval_every", "timeout")


def speed_up(optimizer: torch.optim.Optimizer, is_plain: bool, local_sgd: bool) -> None:
    """Accelerate the optimizer in place. Under local SGD, a plain run still averages the groups."""
    if local_sgd and is_plain:
        accelerate(optimizer, "identity", local_sgd=True)
    elif local_sgd:
        options: dict[str, Any] = {"local_sgd": True, "precondition": True}
        accelerate(optimizer, "outer_nesterov", **options)
    elif not is_plain:
        accelerate(optimizer)


def learning_rate(step: int, flags: argparse.Namespace) -> float:
    """Return the learning rate: a linear warm-up, then a cosine decay to a tenth of the peak."""
    if step < flags.warm_up:
        return flags.lr * (step + 1) / flags.warm_up
    progress = (step - flags.warm_up) / (flags.steps - flags.warm_up)
    return flags.lr * (0.1 + 0.9 * (1 + math.cos(math.pi * progress)) / 2)


def loss_of(model: torch.nn.Module, batch: Tensor, flags: argparse.Namespace) -> Tensor:
    """Return this rank's loss, scaled so that its mean over the ranks is in nats per byte."""
    logits = model(batch[:, :-1])
    total = cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten(), reduction="sum")
    return total * dist.get_world_size() / (flags.batch_size * flags.context)


def mean_over_ranks(losses: list[Tensor]) -> float:
    mean = torch.stack(losses).mean()
    dist.all_reduce(mean)
    return mean.item() / dist.get_world_size()


def train(
    name: str, checkpoint: Path | None, text: Text, flags: argparse.Namespace, place: Place
) -> list[Row]:
    """Train the run `name` from its checkpoint or from the start, and return its metrics."""
    folder, is_plain = flags.output / name, name == output.PLAIN
    layout = layouts.build(flags, place)
    try:
        speed_up(layout.optimizer, is_plain, local_sgd=flags.layout == "local-fsdp2")
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from error
    rows: list[Row] = []
    if checkpoint:
        rows = layout.load(checkpoint)["rows"]
        output.write_records(folder, rows, flags, place)
        if place.rank == 0:
            print(f"Resuming from {checkpoint}", flush=True)

    first, seconds = (rows[-1]["step"], rows[-1]["seconds"]) if rows else (0, 0.0)
    last = min(flags.steps, flags.max_steps or flags.steps)
    bar = tqdm(desc=name, initial=first, total=last, unit="step", disable=place.rank != 0)
    losses, start = [], time.perf_counter()
    for step in range(first, last):
        lr = learning_rate(step, flags)
        for group in layout.optimizer.param_groups:
            group["lr"] = lr
        loss = loss_of(layout.model, text.training_batch(step), flags)
        layout.step(loss)
        losses.append(loss.detach())
        bar.update()
        if (done := step + 1) % flags.eval_every and done != last:
            continue
        row = {"step": done, "lr": lr, "train_loss": mean_over_ranks(losses)}
        seconds += time.perf_counter() - start
        with torch.no_grad():
            held_out = [loss_of(layout.model, batch, flags) for batch in text.held_out_batches()]
        row |= {"held_out_loss": mean_over_ranks(held_out), "seconds": seconds}
        rows.append(row if is_plain else row | stats(layout.optimizer).as_metrics())
        record = {"rows": rows, "settings": fixed_settings(text, flags, place)}
        checkpoint = layout.save(folder, done, record, checkpoint)
        output.write_records(folder, rows, flags, place)
        bar.set_postfix(held_out_loss=row["held_out_loss"])
        losses, start = [], time.perf_counter()
    bar.close()
    if place.rank == 0:
        print(f"{name}: held-out loss {rows[-1]['held_out_loss']:.4f} at step {last}", flush=True)
        if not is_plain:
            print(stats(layout.optimizer), flush=True)
    return rows


def fixed_settings(text: Text, flags: argparse.Namespace, place: Place) -> dict[str, Any]:
    """Return what a resumed run must share with its checkpoint, by the names in messages."""
    fixed = {spelled(name): v for name, v in vars(flags).items() if name not in FREE_FLAGS}
    return fixed | {"a world size of": place.world_size, "a --data checksum of": text.checksum}


def find_checkpoints(text: Text, flags: argparse.Namespace, place: Place) -> dict[str, Path | None]:
    """Make each run's folder, and return by its name the checkpoint to resume from, if any."""

    def check(checkpoint: Path, saved: dict[str, Any]) -> None:
        if clashes := [
            f"{name} {saved.get(name)}, but this run has {value}"
            for name, value in fixed_settings(text, flags, place).items()
            if saved.get(name) != value
        ]:
            raise InputError(f"{checkpoint} was saved with {'; and with '.join(clashes)}")
        if flags.max_steps and flags.max_steps < checkpoints.step_of(checkpoint):
            raise InputError(f"--max-steps {flags.max_steps} is before {checkpoint}")

    method = "outer_nesterov" if flags.layout == "local-fsdp2" else "auto"
    parts = set() if flags.layout == "deepspeed3" else {"model", "optimizer"}
    names = [method, output.PLAIN] if flags.compare else [method]
    return {name: output.prepare(name, parts, check, flags, place) for name in names}


def plot(runs: dict[str, list[Row]]) -> Figure:
    figure, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained", sharey=True)
    for name, rows in sorted(runs.items(), key=lambda run: run[0] != output.PLAIN):
        losses = [row["held_out_loss"] for row in rows]
        for axis, column in zip(axes, ("step", "seconds"), strict=True):
            axis.plot([row[column] for row in rows], losses, ".-", label=name)
    axes[0].set(xlabel="steps", ylabel="held-out loss (nats per byte)")
    axes[1].set(xlabel="seconds of training")
    axes[1].legend()
    return figure


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=HelpFormatter)
    positive = at_least(1)
    add = parser.add_argument_group("data and model").add_argument
    add("--data", type=Path, required=True, help="a text file, whose last tenth is held out")
    add("--layers", type=positive, default=6, help="transformer blocks")
    add("--width", type=positive, default=256, help="size of the embeddings")
    add("--heads", type=positive, default=4, help="attention heads, which must divide --width")
    add("--context", type=positive, default=128, help="bytes per sequence")

    add = parser.add_argument_group("training").add_argument
    add("--layout", choices=layouts.LAYOUTS, default="ddp", help="how ranks share the work")
    add("--shard-size", type=positive, help="ranks per group in hsdp and local-fsdp2; None: a node")
    add("--batch-size", type=positive, default=32, help="sequences per step, over all ranks")
    add("--lr", type=at_least(0.0), default=1e-3, help="peak learning rate")
    add("--weight-decay", type=at_least(0.0), default=0.1, help="weight decay of all parameters")
    add("--warm-up", type=at_least(0), default=100, help="steps of linear warm-up")
    add("--steps", type=positive, default=2000, help="the length of the schedule")
    add("--max-steps", type=positive, help="stop early, with a checkpoint")
    add("--seed", type=at_least(0), default=0, help="seed of the weights and the batches")

    add = parser.add_argument_group("output").add_argument
    add("--output", type=Path, default="runs/gpt", help="folder for metrics, checkpoints and plot")
    add("--eval-every", type=positive, default=100, help="steps between losses and checkpoints")
    add("--eval-batches", type=positive, default=8, help="batches in the held-out loss")
    add("--resume", action="store_true", help="continue from the output's checkpoint, if any")
    add("--compare", action="store_true", help="also train plain from the same seed, and plot both")
    add("--timeout", type=at_least(0.1), default=30.0, help="minutes that a collective may take")
    flags = parser.parse_args()
    if flags.width % flags.heads:
        parser.error(f"--heads {flags.heads} does not divide --width {flags.width}")
    if flags.shard_size and flags.layout not in ("hsdp", "local-fsdp2"):
        parser.error("--shard-size applies only to --layout hsdp and local-fsdp2")
    return flags


def main() -> None:
    flags = parse()
    with launched(flags.timeout, flags.output) as place:
        text, runs = Text(flags, place), {}
        for name, checkpoint in find_checkpoints(text, flags, place).items():
            runs[name] = train(name, checkpoint, text, flags, place)
            gc.collect()  # or reference cycles keep its history through the next run
        if flags.compare and place.rank == 0:
            output.write_plot(plot(runs), flags.output)


if __name__ == "__main__":
    main()
