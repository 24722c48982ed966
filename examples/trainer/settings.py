"""What a checkpoint records of its run, and what a resumed run may change."""

import argparse
from pathlib import Path
from typing import Any

from trainer.errors import InputError
from trainer.flags import spelled
from trainer.tasks import batch_size

Settings = dict[str, Any]

# A checkpoint fits only a run that agrees on these. Every other flag applies from the next step.
FIXED_FLAGS = (
    "model",
    "weights",
    "image_size",
    "layout",
    "shard_size",
    "optimizer",
    "head_only",
    "amp",
    "subset",
    "seed",
)
# These say what to do with a run, and are no property of it.
UNRECORDED_FLAGS = ("output", "resume", "compare", "max_steps", "timeout", "workers")
# What is fixed besides the flags, and how a message calls it.
FIXED_FACTS = {
    "world size": "a world size of",
    "classes": "a class count of",
    "batch": "a batch (--batch-size, or all training images if fewer or with --head-only) of",
}


def describe(train: Any, flags: argparse.Namespace, world_size: int) -> Settings:
    recorded = {name: value for name, value in vars(flags).items() if name not in UNRECORDED_FLAGS}
    return recorded | {
        "data": str(flags.data),
        "world size": world_size,
        "classes": len(train.classes),
        "class names": list(train.classes),
        "batch": batch_size(train, flags),
    }


def check(checkpoint: Path, saved: Settings, current: Settings) -> None:
    """Older checkpoints record less, and what they lack is taken to agree."""
    saved = current | saved
    if odd := sorted(set(saved["class names"]) ^ set(current["class names"])):
        raise InputError(
            f"{checkpoint} was saved with other classes than those of --data {current['data']}: "
            f"{len(odd)} are in only one: {', '.join(odd[:5])}"
        )
    labels = {name: spelled(name) for name in FIXED_FLAGS} | FIXED_FACTS
    if clashes := [
        f"{label} {saved[name]}, but this run has {current[name]}"
        for name, label in labels.items()
        if saved[name] != current[name]
    ]:
        raise InputError(f"{checkpoint} was saved with {'; and with '.join(clashes)}")


def method_in(saved: Settings) -> str:
    """Return a checkpoint's method. One that records none was trained with "auto"."""
    return saved.get("acceleration_type", "auto").lower()


def changes(saved: Settings, current: Settings) -> list[str]:
    """For the user to see, since a flag that is not typed again falls back to its default."""
    if "class names" not in saved:
        return [
            "It records no class names, --image-size or --weights, so those are unchecked. This "
            f"run's flags apply, with --lr {current['lr']}, --momentum {current['momentum']} and "
            f"--weight-decay {current['weight_decay']}."
        ]
    saved = saved | {"acceleration_type": method_in(saved)}
    return [
        f"{spelled(name)} was {saved.get(name, 'unset')} and is now {current.get(name, 'unset')}"
        for name in saved | current
        if saved.get(name) != current.get(name)
    ]
