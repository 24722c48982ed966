"""The folder --output: the checks that come before training, and the files written into it."""

import argparse
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from trainer import checkpoints, metrics
from trainer.errors import InputError, explained, failing_together, from_every_rank
from trainer.flags import DEFAULT_METHOD, METHODS
from trainer.launch import Place

METRICS, FLAGS, PLOT = "metrics.csv", "flags.json", "comparison.png"
PLAIN = "plain"
# Release 0.2 used this folder for every method. Such a run resumes where it is.
ANY_METHOD = "accelerated"


def choose_folder(flags: argparse.Namespace) -> str:
    """Return the name of the accelerated run's folder: its method, or that of the run to resume."""
    typed = getattr(flags, "acceleration_type", None)
    wanted = typed or DEFAULT_METHOD
    if not flags.resume:
        return wanted
    with failing_together(), explained(f"cannot read --output {flags.output}", OSError):
        folders = [flags.output / name for name in (*METHODS, ANY_METHOD)]
        begun = [path.name for path in folders if path.is_dir() and checkpoints.newest(path)]
    begun = from_every_rank(begun)[0]
    if not begun or wanted in begun:
        return wanted
    if typed and ANY_METHOD in begun:
        return ANY_METHOD
    if not typed and len(begun) == 1:
        return begun[0]
    raise InputError(
        f"{flags.output} has no {wanted} run to resume, only {' and '.join(begun)}. Name the run "
        "to continue with --acceleration-type, or leave out --resume to start a new one"
    )


def prepare(
    name: str,
    parts: set[str],
    check: Callable[[Path, dict[str, Any]], None],
    flags: argparse.Namespace,
    place: Place,
) -> Path | None:
    """Make the folder of the run `name`, and return a checkpoint that all ranks can resume from.

    It must hold `parts`. `check` gets its path and settings, and raises if they do not fit.
    """
    folder = flags.output / name
    with failing_together(), explained(f"--output is unusable: cannot write in {folder}", OSError):
        folder.mkdir(parents=True, exist_ok=True)
        for written_in in (folder, flags.output) if flags.compare else (folder,):
            tempfile.TemporaryFile(dir=written_in).close()
        found = checkpoints.newest(folder)
        if found and not flags.resume:
            raise InputError(f"{found} exists: pass --resume, or choose another --output")
        # Only rank 0 marks checkpoints complete, so another node's own disk shows none.
        if place.rank == 0:
            _refuse_obstacles(folder, found)
    if (newest := from_every_rank(found and found.name)[0]) is None:
        return None
    with failing_together():
        check(folder / newest, checkpoints.verify(folder / newest, parts, place)["settings"])
    return folder / newest


def write_records(
    folder: Path, rows: list[metrics.Row], flags: argparse.Namespace, place: Place
) -> None:
    """Write a run's metrics and flags from rank 0. Every rank must call it."""
    with failing_together():
        if place.rank == 0:
            with explained(f"cannot write {folder / METRICS}", OSError):
                metrics.write(folder / METRICS, rows)
            recorded = vars(flags) | {"world_size": place.world_size}
            path = folder / FLAGS
            with explained(f"cannot write {path}", OSError), metrics.replacing(path) as unfinished:
                unfinished.write_text(json.dumps(recorded, indent=2, default=str) + "\n")


def write_plot(figure: Figure, output: Path) -> None:
    path = output / PLOT
    with explained(f"cannot write {path}", OSError), metrics.replacing(path) as unfinished:
        figure.savefig(unfinished, dpi=100)
    print(f"The comparison is in {path}")


def _refuse_obstacles(folder: Path, checkpoint: Path | None) -> None:
    """Whatever stands where this run will write, and cannot be its own."""
    files = [
        folder / METRICS,
        folder / FLAGS,
        *([folder.parent / PLOT] if folder.name == PLAIN else []),
    ]
    # These files are only ever written after a checkpoint.
    obstacles = [p for p in files if os.path.lexists(p) and not (checkpoint and p.is_file())]
    obstacles += [
        path
        for path in checkpoints.named_like_ours(folder)
        if (checkpoint is None or path > checkpoint) and (path.is_symlink() or not path.is_dir())
    ]
    if obstacles:
        raise InputError(
            f"{obstacles[0]} is in the way, and belongs to no complete checkpoint in {folder}: "
            "move it, or choose another --output"
        )
