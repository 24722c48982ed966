"""The checkpoint format. It names no class, so only the names of its fields have to stay.

Tensors go into each parameter's own entry and the rest into the first parameter group: these are
the only places that ZeRO's consolidation and torch.distributed.checkpoint carry and reshard.

The header is JSON. Its `history` is null if the tensors are placeholders or absent. An entry has a
tensor for each vector and container of each method, and the sum of each weight's bytes mod 256,
which ties it to the model's file. A method that is idle has zeros of one byte per entry in their
place. Vectors have the parameter's shape and sharding, with a last axis of 2 if it is complex. A
parameter that the optimizer has never stepped has none, because plain Adam would fail on an entry
without its own keys. Inner products and inverse roots are computed again on load. A pickle holds
the same data and the options.
"""

from dataclasses import dataclass
from typing import Any

import torch

from aadl_dist.storage.containers import Containers

VERSION = 4
HEADER = "aadl_dist"  # one string, which is one leaf for torch.distributed.checkpoint
PREFIX = "aadl_dist_"
CHECKSUMS = PREFIX + "marks"
SHOWN = PREFIX + "shown"  # beside raw weights, what they displaced. It may be absent
PLACEHOLDER = torch.uint8  # the dtype of the tensors of a method that is idle

Entry = dict[str, Any]


@dataclass
class SavedHistory:
    """The value of "history" in the header, whose other keys are the fields of `Counters`."""

    history_depth: int
    stride: int
    complete: bool
    trainable: str  # a digit per parameter, which is 1 if it has a history
    averaged: int  # iterates in the average
    statistics: str  # their averages
    methods: dict[str, dict]  # the `State` of those that were acting. The others are placeholders
    cuts: dict[str, list[str]]  # how the ranks divided the containers of each name
    # Set if it was saved inside `averaged_weights`, whose vector then holds the raw weights.
    raw: str | None = None  # the raw statistics
    blend: float = 0.0  # the raw weights' share in those that the model held


class UnusableHistory(Exception):
    """A checkpoint's history cannot be used. The message completes "restarts, because ..."."""


def cuts_of(containers: Containers) -> dict[str, list[str]]:
    """Return how the ranks divide the containers of each name, for those that cannot reshard."""
    found: dict[str, set[str]] = {}
    for name, container in (item for each in containers.values() for item in each.items()):
        if container.cut:
            found.setdefault(name, set()).add(container.cut)
    return {name: sorted(cuts) for name, cuts in found.items()}


def ours(entry: Any) -> Entry:
    """Return the items of a state entry or parameter group that this package has added."""
    items = entry.items() if isinstance(entry, dict) else ()
    return {key: value for key, value in items if isinstance(key, str) and key.startswith(HEADER)}


def theirs(entry: Entry) -> Entry:
    """Return a state entry or parameter group without this package's items."""
    mine = ours(entry)
    return {key: value for key, value in entry.items() if key not in mine}
