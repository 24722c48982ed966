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
from trainer.data import report_skipped
from trainer.errors import InputError, from_every_rank
from trainer.launch import Place
from trainer.run import Accelerate, Run
from trainer.tasks import HeadTask, ImageTask

# A full batch makes an epoch one step, which is too often to validate.
HEAD_EVAL_EVERY = 20


def fit(
    datasets: tuple[Any, Any], flags: argparse.Namespace, place: Place, speed_up: Accelerate
) -> None:
    """Train the accelerated run and, with --compare, the plain one."""
    if len(set(from_every_rank(tuple((len(split), *split.classes) for split in datasets)))) > 1:
        raise InputError(f"--data {flags.data} does not hold the same images on every node")
    if place.rank == 0:
        report_skipped(datasets)
    current = settings.describe(datasets[0], flags, place.world_size)

    def check(checkpoint: Path, saved: settings.Settings) -> None:
        settings.check(checkpoint, saved, current)

    # The accelerated run goes first, so that a bad option shows at once.
    ours = output.choose_folder(flags)
    names = [ours, output.PLAIN] if flags.compare else [ours]
    found = {name: output.prepare(name, Run.PARTS, check, flags, place) for name in names}
    method = _method(ours, found[ours], flags, place)
    flags.acceleration_type = current["acceleration_type"] = method
    task = (HeadTask if flags.head_only else ImageTask)(*datasets, flags, place)
    for resumed in filter(None, found.values()):
        _refuse_an_earlier_end(resumed, task, flags)
    for name, checkpoint in found.items():
        run = Run(task, flags, place, speed_up if name == ours else None)
        _train(run, flags.output / name, checkpoint, current, task, flags, place)
        if place.rank == 0 and name == ours:
            print(stats(run.optimizer), flush=True)
        del run
        gc.collect()  # or reference cycles keep its history through the next run
    if flags.compare and place.rank == 0:
        paths = [flags.output / name / output.METRICS for name in (output.PLAIN, ours)]
        output.write_plot(metrics.plot(paths, [output.PLAIN, method]), flags.output)


def _method(folder: str, checkpoint: Path | None, flags: argparse.Namespace, place: Place) -> str:
    """Return the method to train with. A resumed run keeps its checkpoint's."""
    if checkpoint is None:
        return folder
    saved = settings.method_in(checkpoints.read(checkpoint, place, mmap=True)["settings"])
    if (typed := getattr(flags, "acceleration_type", saved)) != saved:
        raise InputError(
            f"{checkpoint} was saved with --acceleration-type {saved}, but this run has {typed}"
        )
    return saved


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
    if place.rank == 0:
        changes = settings.changes(state["settings"], current)
        print(f"Resuming from {checkpoint}", *changes, sep="\n  ", flush=True)
    return state["rows"]


def _train(
    run: Run,
    folder: Path,
    checkpoint: Path | None,
    current: settings.Settings,
    task: ImageTask,
    flags: argparse.Namespace,
    place: Place,
) -> None:
    is_plain = folder.name == output.PLAIN
    name = output.PLAIN if is_plain else flags.acceleration_type
    rows = []
    if checkpoint:
        rows = _resume(run, checkpoint, current, place)
        output.write_records(folder, rows, flags, place)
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
        row |= {"lr": run.learning_rate(number), "seconds": seconds, **run.validate()}
        task.report_unreadable()
        rows.append(row | ({"jumps": 0} if is_plain else stats(run.optimizer).as_metrics()))
        record = {"rows": rows, "settings": current}
        checkpoint = checkpoints.save(folder, done, run.state() | record, checkpoint, place)
        output.write_records(folder, rows, flags, place)
        bar.set_postfix(loss=row["train_loss"], accuracy=row["val_accuracy"])
        losses, start = [], time.perf_counter()
    bar.close()
    if place.rank == 0:
        last, average = rows[-1], "its EMA" if is_plain else "averaged_weights"
        print(
            f"{name}: validation accuracy {last['val_accuracy']:.2%} at step {last['step']}, "
            f"{last['averaged_val_accuracy']:.2%} with {average}",
            flush=True,
        )
