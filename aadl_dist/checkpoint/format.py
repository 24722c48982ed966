"""The saved format. It names no live class, so a field's name is all that has to last.

Tensors go into each parameter's own entry and the rest into the first parameter group: these are
the only places that ZeRO's consolidation and torch.distributed.checkpoint carry and reshard.

The header is JSON. Its `history` is null if the tensors are placeholders or absent. An entry has a
tensor for each of the type's `needs` and `Extras.slots`, and the sum of each weight's bytes mod
256, which ties it to the model's file. Vectors have the parameter's shape and sharding, with a
last axis of 2 if it is complex. A parameter that the optimizer has never stepped has none, because
plain Adam would fail on an entry without its own keys. Inner products are computed again on
load, so that they reshard. A pickle holds the same data and the options.
"""

from dataclasses import dataclass
from typing import Any

VERSION = 3
HEADER = "aadl_dist"  # one string, which is one leaf for torch.distributed.checkpoint
PREFIX = "aadl_dist_"
CHECKSUMS = PREFIX + "marks"
SHOWN = PREFIX + "shown"  # beside raw weights, what they displaced. It may be absent

Entry = dict[str, Any]


@dataclass
class SavedHistory:
    """The header's `history`. Its other keys are the fields of `Counters`."""

    saved_as: str
    history_depth: int
    stride: int
    complete: bool
    trainable: str
    averaged: int  # iterates in the average
    statistics: str  # their averages
    method: dict  # its `State`
    # Set if it was saved inside `averaged_weights`, whose vector then holds the raw weights.
    raw: str | None = None  # the raw statistics
    blend: float = 0.0  # the raw weights' share in those that the model held


class UnusableHistory(Exception):
    """Says why, for the warning."""


def ours(entry: Any) -> Entry:
    items = entry.items() if isinstance(entry, dict) else ()
    return {key: value for key, value in items if isinstance(key, str) and key.startswith(HEADER)}


def theirs(entry: Entry) -> Entry:
    mine = ours(entry)
    return {key: value for key, value in entry.items() if key not in mine}
