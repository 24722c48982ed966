"""Training from start or checkpoint to the end, with progress, metrics and the comparison."""

import argparse
import gc
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

from aadl_dist import stats
from trainer import checkpoints, metrics, output, settings
from trainer.errors import InputError, explained, failing_together, from_every_rank
from trainer.flags import default_type
from trainer.launch import Place
from trainer.run import Accelerate, Run
from trainer.tasks import HeadTask, ImageTask

# A full batch makes an epoch one step, which is too often to validate.
HEAD_EVAL_EVERY = 20


def fit(
    datasets: tuple[Any, Any], flags: argparse.Namespace, place: Place, speed_up: Accelerate
) -> None:
    runs = {"plain": None, "accelerated": speed_up} if flags.compare else {"accelerated": speed_up}
    if len(set(from_every_rank(tuple((len(split), *split.classes) for split in datasets)))) > 1:
        raise InputError(f"--data {flags.data} does not hold the same images on every node")
    current = settings.describe(datasets[0], flags, place.world_size)
    # The accelerated run goes first, so that a bad option shows at once.
    found = {name: output.prepare(name, current, flags, place) for name in reversed(runs)}
    if "acceleration_type" not in flags:
        begun = found["accelerated"] and checkpoints.read(found["accelerated"], place, mmap=True)
        kind = settings.type_in(begun["settings"]) if begun else default_type(flags)
        flags.acceleration_type = current["acceleration_type"] = kind
    task = (HeadTask if flags.head_only else ImageTask)(*datasets, flags, place)
    for resumed in filter(None, found.values()):
        _refuse_an_earlier_end(resumed, task, flags)
    for name, checkpoint in found.items():
        run = Run(task, flags, place, runs[name])
        _train(run, name, checkpoint, current, task, flags, place)
        if place.rank == 0 and runs[name] is not None:
            print(stats(run.optimizer), flush=True)
        del run
        gc.collect()  # or reference cycles keep its history through the next run
    if flags.compare and place.rank == 0:
        plot = flags.output / output.PLOT
        figure = metrics.plot([flags.output / name / output.METRICS for name in runs])
        with explained(f"cannot write {plot}", OSError), metrics.replacing(plot) as unfinished:
            figure.savefig(unfinished, dpi=100)
        print(f"The comparison is in {plot}")


def _refuse_an_earlier_end(checkpoint: Path, task: ImageTask, flags: argparse.Namespace) -> None:
    ends = {f"--epochs {flags.epochs}": flags.epochs * task.steps_per_epoch}
    if flags.max_steps:
        ends[f"--max-steps {flags.max_steps}"] = flags.max_steps
    for flag, end in ends.items():
        if end < checkpoints.step_of(checkpoint):
            raise InputError(f"{flag} ends at step {end}, which is before {checkpoint}")


def _resume(
    run: Run, checkpoint: Path, current: settings.Settings, place: Place
) -> list[metrics.Row]:
    state = checkpoints.read(checkpoint, place)
    run.load(state, checkpoints.rank_file(checkpoint, place))
    _write_metrics(checkpoint.parent, state["rows"], place)
    if place.rank == 0:
        changes = settings.changes(state["settings"], current)
        print(f"Resuming from {checkpoint}", *changes, sep="\n  ", flush=True)
    return state["rows"]


def _write_metrics(folder: Path, rows: list[metrics.Row], place: Place) -> None:
    with failing_together(), explained(f"cannot write {folder / output.METRICS}", OSError):
        if place.rank == 0:
            metrics.write(folder / output.METRICS, rows)


def _train(
    run: Run,
    name: str,
    checkpoint: Path | None,
    current: settings.Settings,
    task: ImageTask,
    flags: argparse.Namespace,
    place: Place,
) -> None:
    folder = flags.output / name
    rows = _resume(run, checkpoint, current, place) if checkpoint else []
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
        record = {"rows": rows, "settings": current}
        checkpoint = checkpoints.save(folder, done, run.state() | record, checkpoint, place)
        _write_metrics(folder, rows, place)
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
