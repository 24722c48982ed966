"""Atomic checkpoints of one file per rank, for resuming on the same number of ranks."""

import os
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from trainer.launch import InputError, Place

COMPLETE = "complete"


def save(folder: Path, step: int, state: dict[str, Any], place: Place) -> None:
    """A checkpoint counts once it is marked complete, and only then are older ones removed."""
    target = folder / f"step-{step:09}"
    target.mkdir(parents=True, exist_ok=True)
    with (target / f"rank-{place.rank}.pt").open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    dist.barrier()
    if place.rank == 0:
        (target / COMPLETE).touch()
        for other in set(folder.glob("step-*")) - {target}:
            (other / COMPLETE).unlink(missing_ok=True)
            shutil.rmtree(other)
    dist.barrier()


def newest(folder: Path) -> Path | None:
    return max((mark.parent for mark in folder.glob(f"step-*/{COMPLETE}")), default=None)


def load(checkpoint: Path, settings: dict[str, Any], place: Place) -> dict[str, Any]:
    path = checkpoint / f"rank-{place.rank}.pt"
    if not path.exists():
        raise InputError(
            f"{path} is missing: resume on as many ranks as saved it, with "
            "--output on a file system that all nodes share"
        )
    state = torch.load(path, map_location="cpu", weights_only=True)
    for name, value in settings.items():
        if (saved := state["settings"].get(name, value)) != value:
            raise InputError(
                f"{checkpoint} was saved with {name} {saved}, but this run has {value}"
            )
    return state
