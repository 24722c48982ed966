"""Bringing the plain dicts of a released format up to today's, one version at a time."""

from aadl_dist.checkpoint.format import PREFIX, VERSION, Entry, UnusableHistory
from aadl_dist.storage.shards import local_tensor


def migrate(header: Entry, entries: list[Entry]) -> Entry:
    """The new header, with a reason under "lost" if the history could not come along.

    `entries` are changed in place, but none of their tensors.
    """
    if header["version"] > VERSION:
        raise UnusableHistory(
            f"the checkpoint has format version {header['version']}, and this release reads up "
            f"to {VERSION}: upgrade aadl_dist"
        )
    while header["version"] < VERSION:
        header = MIGRATIONS[header["version"]](header, entries)
    return header


def _from_1(header: Entry, entries: list[Entry]) -> Entry:
    progress, cursor = header["progress"] | {"moved_at": 0}, header["cursor"]
    history, notes = None, {}
    if cursor["averaged"]:
        capacity = header["history_depth"] - 1
        if cursor["averaged"] < 3 and not _derive_average(cursor, capacity, entries):
            notes["lost"] = (
                "only the average was read, which format 1 did not yet hold at that step"
            )
        history = {
            "history_depth": header["history_depth"],
            "complete": header["complete"],
            "average": {"count": cursor["averaged"], "reach": 0, "buffers": header["buffers"]},
            "trainable": "",
            "raw": None,
            "saved_as": "secant",
            "method": {"cursor": cursor, "guard": header["guard"]},
        }
    outcomes = {"jump": progress["jumps"], "average": progress["averages"], **progress["skipped"]}
    regimes = {"smooth": progress["jumps"], "noisy": outcomes.get("noisy", 0)}
    unknown = ("last_jump_step", "last_jump_length", "last_distance", "greatest_distance")
    tally = progress | {"outcomes": outcomes, "regimes": regimes} | dict.fromkeys(unknown, 0)
    # Each part's schema picks its own keys.
    parts = {"schedule": progress, "replicas": progress, "tally": tally}
    return {"version": 2, **parts, **notes, "history": history}


def _derive_average(cursor: Entry, capacity: int, entries: list[Entry]) -> bool:
    """Until its third iterate, format 1 left the average to follow from the anchor and one row."""
    if cursor["averaged"] == 2:
        row, scale = cursor["newest"] % capacity, 8 / 9 - 1
    else:
        row, scale = capacity + (cursor["newest"] + 1) % (capacity - 1), cursor["after_jump"]
    names = [f"{PREFIX}{name}" for name in ("average", "anchor", f"row{row}")]
    for entry in entries:
        if all(name in entry for name in names):
            average, anchor, difference = (local_tensor(entry[name]) for name in names)
            anchor = anchor.to(average)
            entry[names[0]] = anchor.add(difference, alpha=float(scale)) if scale else anchor
    return not any(names[0] in entry and names[1] not in entry for entry in entries)


MIGRATIONS = {1: _from_1}
