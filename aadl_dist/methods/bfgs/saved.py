"""The numbers of "quasi_newton" in a checkpoint."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from aadl_dist.methods.bfgs.pairs import Pairs
from aadl_dist.methods.bfgs.search import PHASES, Search
from aadl_dist.schema import Schema, count, flag, magnitude, number


def _factor(value: Any) -> bool:
    """Float32 vectors are multiplied by it, which raises if it overflows."""
    return number(value) and abs(value) < 1e30


def _length(value: Any) -> bool:
    return _factor(value) and value >= 0


def _positive(value: Any) -> bool:
    return number(value) and value > 0


def _list_of(rule: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda values: isinstance(values, list) and all(map(rule, values))


SCHEMA: Schema = {
    "search": {
        "phase": PHASES.__contains__,
        "pairs": {
            "rows": _list_of(count),
            "columns": _list_of(_list_of(number)),
            "changes": _list_of(_positive),
            "stiffnesses": _list_of(magnitude),
            "lead": _list_of(_factor),
        },
        "is_whole": flag,
        "loss": lambda value: value is None or number(value),
        **dict.fromkeys(("points", "refusals", "mismatches", "negligible"), count),
        **dict.fromkeys(("pace", "reach", "proposed"), _length),
        "steepest": magnitude,
        **dict.fromkeys(("size", "stretch", "gain"), _positive),
    },
    "lessons": {"count": count, "refreshed_at": count, "total": magnitude},
}


def search_from(saved: dict[str, Any], capacity: int) -> Search:
    pairs = Pairs(**saved["pairs"])
    places = list(range(len(pairs.rows)))
    fits = (
        len(places) <= capacity
        and sorted(pairs.rows) == places
        and [len(column) - 1 for column in pairs.columns] == places
        and len(pairs.changes) == len(pairs.stiffnesses) == len(pairs.lead) == len(places)
    )
    if not fits:
        raise ValueError(f"the pairs are {saved['pairs']}")
    return replace(Search(**saved), pairs=pairs)
