"""Training from start or checkpoint to the end, with progress, metrics and the comparison."""

import argparse
import gc
import time
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

from aadl_dist import stats
from trainer import checkpoints, metrics
from trainer.launch import InputError, Place
from trainer.run import Accelerate, Run
from trainer.tasks import HeadTask, ImageTask

# A checkpoint fits only a run that agrees on these.
FIXED_FLAGS = ("model", "layout", "shard_size", "optimizer", "head_only", "amp", "subset", "seed")
# A full batch makes an epoch one step, which is too often to validate.
HEAD_EVAL_EVERY = 20


def fit(
    datasets: tuple[Any, Any], flags: argparse.Namespace, place: Place, speed_up: Accelerate
) -> None:
    runs = {"plain": None, "accelerated": speed_up} if flags.compare else {"accelerated": speed_up}
    for name in runs:
        if not flags.resume and (found := checkpoints.newest(flags.output / name)):
            raise InputError(f"{found} exists: pass --resume, or choose another --output")
    task = (HeadTask if flags.head_only else ImageTask)(*datasets, flags, place)
    # The accelerated run goes first, so that a bad option shows at once.
    for name in reversed(runs):
        run = Run(task, flags, place, runs[name])
        _train(run, name, task, flags, place)
        if place.rank == 0 and runs[name] is not None:
            print(stats(run.optimizer), flush=True)
        del run
        gc.collect()  # or reference cycles keep its history through the next run
    if flags.compare and place.rank == 0:
        plot = flags.output / "comparison.png"
        metrics.plot([flags.output / name / "metrics.csv" for name in runs]).savefig(plot, dpi=100)
        print(f"The comparison is in {plot}")


def _train(run: Run, name: str, task: ImageTask, flags: argparse.Namespace, place: Place) -> None:
    folder = flags.output / name
    settings = {flag: getattr(flags, flag) for flag in FIXED_FLAGS}
    settings |= {"world size": place.world_size, "classes": task.classes, "batch": task.batch_size}
    rows: list[metrics.Row] = []
    if checkpoint := checkpoints.newest(folder):
        state = checkpoints.load(checkpoint, settings, place)
        run.load(state)
        rows = state["rows"]
        del state  # it holds a second copy of the history
        if place.rank == 0:
            metrics.write(folder / "metrics.csv", rows)
            print(f"Resuming from {checkpoint}", flush=True)

    first, seconds = (rows[-1]["step"], rows[-1]["seconds"]) if rows else (0, 0.0)
    steps = range(first, min(run.total_steps, flags.max_steps or run.total_steps))
    period = flags.eval_every or (HEAD_EVAL_EVERY if flags.head_only else task.steps_per_epoch)
    bar = tqdm(desc=name, initial=first, total=steps.stop, unit="step", disable=place.rank != 0)
    losses, start = [], time.perf_counter()
    for number, batch in zip(steps, task.training_batches(steps), strict=True):
        losses.append(run.step(number, batch))
        bar.update()
        done = number + 1
        if done % period and done != steps.stop:
            continue
        loss = torch.stack(losses).mean() / place.world_size
        dist.all_reduce(loss)
        row = {"step": done, "epoch": done / task.steps_per_epoch, "train_loss": loss.item()}
        seconds += time.perf_counter() - start
        row |= {"seconds": seconds, **run.validate()}
        rows.append(row | {"jumps": stats(run.optimizer).jumps if name == "accelerated" else 0})
        checkpoints.save(folder, done, run.state() | {"rows": rows, "settings": settings}, place)
        if place.rank == 0:
            metrics.write(folder / "metrics.csv", rows)
        bar.set_postfix(loss=row["train_loss"], accuracy=row["val_accuracy"])
        losses, start = [], time.perf_counter()
    bar.close()
    if place.rank == 0:
        last, average = rows[-1], "its EMA" if name == "plain" else "averaged_weights"
        print(
            f"{name}: validation accuracy {last['val_accuracy']:.2%} at step {last['step']}, "
            f"{last['averaged_val_accuracy']:.2%} with {average}",
            flush=True,
        )
