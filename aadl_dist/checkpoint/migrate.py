"""Converting checkpoints of released formats to the current one, one version at a time."""

from collections.abc import Callable

from torch import Tensor

from aadl_dist.checkpoint.format import PREFIX, VERSION, Entry, UnusableHistory
from aadl_dist.storage.shards import local_tensor

LONG_PAST_THE_WARM_UP = 10**6  # outer steps. Format 2 had no warm-up


def migrate(header: Entry, entries: list[Entry]) -> Entry:
    """Return the header in the current format. If the history is lost, its key "lost" says why.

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
    """Convert format 1 to 2, which groups the counters and names the history's method."""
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
    """Fill in the average from the anchor and one row, and return whether that was possible.

    Format 1 did not store the average before its third iterate.
    """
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


def _from_2(header: Entry, _: list[Entry]) -> Entry:
    """Convert format 2 to 3, which adds the clock and the monitor."""
    schedule, history = header["schedule"], header["history"]
    if history is not None:
        average, convert = history["average"], STATES_FROM_2.get(history["saved_as"])
        history |= {"averaged": average["count"], "statistics": average["buffers"]}
        history |= {
            "stride": schedule["stride"],
            "method": convert(history) if convert else history["method"],
        }
    # The monitor has seen no step yet, and must not take the first clamp for a load.
    monitor = {"path": header["tally"]["last_distance"]}
    schedule["warms_up"] = False
    return header | {"version": 3, "clock": {"steps": schedule["steps"]}, "monitor": monitor}


def _secant_from_2(history: Entry) -> Entry:
    """Return the state of Anderson acceleration in format 3."""
    state = history["method"]
    old = {
        key: int(value) if value == int(value) else value for key, value in state["guard"].items()
    }
    jump = {key: old[f"jump_{key}"] for key in ("length", "residual", "number")}
    guard = old | {
        "jump": jump if jump["length"] else None,
        "loss": old["loss"] if old.get("has_loss") else None,
        "fault": ("turning", "runaway", "erased")[old.get("fault", 0)],
    }
    return state | {"guard": guard}


def _quasi_newton_from_2(history: Entry) -> Entry:
    """Return the quasi-Newton state in format 3.

    That format keeps one row spare, so the oldest pair may be dropped. A line search in progress is
    lost.
    """
    search, capacity = history["method"]["search"], history["history_depth"] - 1
    rows, columns, changes = (search["pairs"][key] for key in ("rows", "columns", "changes"))
    spare = capacity - 1
    if len(rows) == capacity:
        spare, rows, columns = rows[0], rows[1:], [column[1:] for column in columns[1:]]
    pairs = {"spare": spare, "rows": rows, "columns": columns, "change": (changes or [0])[-1]}
    pairs |= {"count": history["method"]["lessons"]["count"], "gain": search["gain"]}
    phase = search["phase"] if search["phase"] in ("converged", "handed over") else "returning"
    stiffness = max(search["pairs"]["stiffnesses"], default=0)
    state = {"phase": phase, "pairs": pairs, "stiffness": stiffness, "steepest": search["steepest"]}
    return state | {"loss": search["loss"]} if search["points"] else {}


def _from_3(header: Entry, entries: list[Entry]) -> Entry:
    """Convert format 3 to 4, which holds the state of several methods."""
    schedule, history = header["schedule"], header["history"]
    if history is not None:
        name, state = history["saved_as"], history["method"]
        if name == "outer_nesterov" and not schedule.get("warms_up", True):
            state["syncs"] = LONG_PAST_THE_WARM_UP
        if name == "preconditioned":
            name, state = "preconditioner", {"has_factors": True}
            for entry in entries:
                _covariances_from_3(entry)
        history |= {"methods": {} if name == "identity" else {name: state}, "cuts": {}}
        schedule["path"] = "smooth" if name == "secant" else "noisy"
    return header | {"version": 4}


def _covariances_from_3(entry: Entry) -> None:
    """Add covariances to an entry, from format 3's eigenbases and the moments in them."""
    for old, new in (("rows", "row_covariance"), ("columns", "column_covariance")):
        if type(packed := entry.get(PREFIX + old)) is Tensor and packed.ndim == 3:
            basis, moments, _ = packed.split(packed.shape[2], 1)
            # A running mean, in which a new sample had this weight, becomes a running sum.
            entry[PREFIX + new] = (basis @ moments @ basis.mT).flatten(0, 1) / 0.15


STATES_FROM_2: dict[str, Callable[[Entry], Entry]] = {
    "secant": _secant_from_2,
    "quasi_newton": _quasi_newton_from_2,
}
MIGRATIONS = {1: _from_1, 2: _from_2, 3: _from_3}
