"""Atomic checkpoints of one file per rank, for resuming on the same number of ranks."""

import os
import re
import uuid
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from trainer.errors import InputError, explained, failing_together
from trainer.launch import Place

COMPLETE = "complete"


def named_like_ours(folder: Path) -> list[Path]:
    """A name such as step-000000004-best is a user's."""
    return [path for path in folder.iterdir() if re.fullmatch("step-[0-9]{9}", path.name)]


def newest(folder: Path) -> Path | None:
    return max((p for p in named_like_ours(folder) if (p / COMPLETE).is_file()), default=None)


def path_of(folder: Path, step: int) -> Path:
    return folder / f"step-{step:09}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def rank_file(checkpoint: Path, place: Place) -> Path:
    return checkpoint / f"rank-{place.rank}.pt"


def save(
    folder: Path, step: int, state: dict[str, Any], previous: Path | None, place: Place
) -> Path:
    """A checkpoint counts once it is marked complete, and only then is `previous` removed."""
    target = path_of(folder, step)
    path = rank_file(target, place)
    unfinished = path.with_name(f".{path.name}.unfinished")
    # torch.save reports a full disk as a RuntimeError.
    with failing_together(), explained(f"cannot write {path}", OSError, RuntimeError):
        target.mkdir(exist_ok=True)
        with unfinished.open("wb") as file:
            torch.save(state | {"rank": place.rank}, file)
            file.flush()
            os.fsync(file.fileno())
        if os.path.lexists(path):
            # A killed save's, or a user's: there is no telling.
            path.rename(path.with_name(f"{path.name}.kept-{uuid.uuid4().hex[:8]}"))
        unfinished.rename(path)
    with failing_together(), explained(f"cannot write {target / COMPLETE}", OSError):
        if place.rank == 0:
            (target / COMPLETE).touch()
    if previous is not None:
        _remove(previous, place)
    return target


def verify(checkpoint: Path, parts: set[str], place: Place) -> dict[str, Any]:
    """Return this rank's state, if its file is intact, holds `parts` and belongs in this place."""
    path = rank_file(checkpoint, place)
    if not os.path.exists(path):
        raise InputError(
            f"{path} is missing: resume on as many ranks as saved it, with "
            "--output on a file system that all nodes share"
        )
    # Unpickling damaged bytes can raise anything.
    with explained(f"{path} is damaged or unreadable: restore it from a copy", Exception):
        # torch.load ignores the checksums that torch.save writes.
        with zipfile.ZipFile(path) as archive:
            if record := archive.testzip():
                raise ValueError(f"wrong checksum of {record}")
        state = read(checkpoint, place, mmap=True)
        if missing := (parts | {"rows", "settings"}) - set(state):
            raise ValueError(f"it lacks {', '.join(sorted(missing))}")
        step, rank = state["rows"][-1]["step"], state.get("rank", place.rank)
    if (step, rank) != (step_of(checkpoint), place.rank):
        raise InputError(f"{path} was saved by rank {rank} at step {step}: move or rename it")
    return state


def read(checkpoint: Path, place: Place, mmap: bool = False) -> dict[str, Any]:
    return torch.load(rank_file(checkpoint, place), "cpu", weights_only=True, mmap=mmap)


def _remove(checkpoint: Path, place: Place) -> None:
    """File by file, so that whatever a user has put inside stays, with its folder."""

    def attempt(removal: Callable[[Path], None], path: Path) -> None:
        with suppress(OSError):
            if not (checkpoint.is_symlink() or path.is_symlink()):
                removal(path)

    attempt(Path.unlink, checkpoint / COMPLETE)
    attempt(Path.unlink, rank_file(checkpoint, place))
    dist.barrier()
    attempt(Path.rmdir, checkpoint)
