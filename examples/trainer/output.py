"""The checks of --output that come before any training."""

import argparse
import os
import tempfile
from pathlib import Path

from trainer import checkpoints, settings
from trainer.errors import InputError, explained, failing_together, from_every_rank
from trainer.launch import Place

METRICS, PLOT = "metrics.csv", "comparison.png"


def prepare(
    name: str, current: settings.Settings, flags: argparse.Namespace, place: Place
) -> Path | None:
    """Make the folder of the run `name`, and return a checkpoint that all ranks can resume from."""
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
        saved = checkpoints.verify(folder / newest, place)["settings"]
        settings.check(folder / newest, saved, current)
    return folder / newest


def _refuse_obstacles(folder: Path, checkpoint: Path | None) -> None:
    """Whatever stands where this run will write, and cannot be its own."""
    files = [folder / METRICS, *([folder.parent / PLOT] if folder.name == "plain" else [])]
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
