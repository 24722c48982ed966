"""Checking saved numbers before they are believed."""

import math
from collections.abc import Callable, Mapping
from typing import Any

Schema = Mapping[str, "Schema | Callable[[Any], bool]"]


def count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**53


def number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def magnitude(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def flag(value: Any) -> bool:
    return isinstance(value, bool)


def text(value: Any) -> bool:
    return isinstance(value, str)


def conform(saved: Any, schema: Schema, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The schema's keys, from `saved` or else from `defaults`. Raises ValueError at a bad one."""
    if not isinstance(saved, dict):
        raise ValueError(f"{saved!r} stands for {', '.join(schema)}")
    checked = {}
    for key, rule in schema.items():
        value = saved.get(key, defaults.get(key))
        if isinstance(rule, Mapping):
            value = conform(value, rule, defaults.get(key, {}))
        elif not rule(value):
            raise ValueError(f"{key} is {value!r}")
        checked[key] = value
    return checked
