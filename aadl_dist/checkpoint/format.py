"""The saved format. It names no live class, so those can change freely.

Tensors go into each parameter's own entry and the rest into the first parameter group: these are
the only places that ZeRO's consolidation and torch.distributed.checkpoint carry and reshard.
"""

from typing import Any

from aadl_dist.schema import Schema, conform, count, flag, magnitude, text

VERSION = 2
HEADER = "aadl_dist"  # one string, which is one leaf for torch.distributed.checkpoint
PREFIX = "aadl_dist_"
CHECKSUMS = PREFIX + "marks"
SHOWN = PREFIX + "shown"  # beside raw weights, what they displaced. It may be absent

Entry = dict[str, Any]


def _counts(value: Any) -> bool:
    return isinstance(value, dict) and all(map(count, value.values()))


COUNTERS: Schema = {
    "schedule": {
        **dict.fromkeys(("steps", "stride", "stored", "stored_at", "attempts", "moved_at"), count),
        "momentum": magnitude,
    },
    "tally": {
        "steps": count,
        "syncs": count,
        "regime": text,
        "outcomes": _counts,
        "regimes": _counts,
        "last_jump_step": count,
        **dict.fromkeys(("last_jump_length", "last_distance", "greatest_distance"), magnitude),
    },
    "replicas": {"began_equal": flag, "found_apart": flag, "bytes_exchanged": count},
}
HISTORY: Schema = {
    "history_depth": count,
    "complete": flag,
    "average": {"count": count, "reach": magnitude, "buffers": text},
    "trainable": text,
    # Set if it was saved inside `averaged_weights`, whose vector then holds the raw weights.
    "raw": lambda value: value is None or text(value),  # the raw statistics
    "saved_as": text,
    "method": lambda value: isinstance(value, dict),  # the method has a schema of its own
}


class UnusableHistory(Exception):
    """Says why, for the warning."""


def counters_in(header: Entry) -> Entry:
    counters = conform(header, COUNTERS, {})
    schedule = counters["schedule"]
    if not schedule["stored"] <= schedule["stored_at"] <= schedule["steps"]:
        raise ValueError(f"the schedule {schedule} cannot be")
    return counters


def history_in(header: Entry) -> Entry | None:
    return None if header["history"] is None else conform(header["history"], HISTORY, {})


def ours(entry: Any) -> Entry:
    items = entry.items() if isinstance(entry, dict) else ()
    return {key: value for key, value in items if isinstance(key, str) and key.startswith(HEADER)}


def theirs(entry: Entry) -> Entry:
    mine = ours(entry)
    return {key: value for key, value in entry.items() if key not in mine}
