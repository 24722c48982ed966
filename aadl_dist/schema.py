"""Validating saved values against the annotations of a dataclass."""

import base64
import math
from dataclasses import is_dataclass
from functools import cache
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np

# A plain `int` or `float` may not be negative.
Signed = Annotated[float, "may be negative"]

_hints = cache(lambda kind: get_type_hints(kind, include_extras=True))


def array_as_text(array: np.ndarray) -> str:
    """Return an array as base64 text. Pass this function to `json.dumps` as `default`."""
    return base64.b64encode(array.astype("<f8").tobytes()).decode()


def conform(kind: Any, saved: Any, name: str = "the state") -> Any:
    """Return `saved`, which came from JSON, as an instance of `kind`. Missing fields get defaults.

    Raises:
        ValueError: Naming the first value that does not fit.
    """
    origin, arguments = get_origin(kind), get_args(kind)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(saved, dict):
        return kind(**{k: conform(t, saved[k], k) for k, t in _hints(kind).items() if k in saved})
    if origin in (Union, UnionType):
        return None if saved is None else conform(arguments[0], saved, name)
    if origin is list and isinstance(saved, list):
        return [conform(arguments[0], item, name) for item in saved]
    if origin is dict and isinstance(saved, dict):
        return {key: conform(arguments[1], item, name) for key, item in saved.items()}
    if kind is np.ndarray and isinstance(saved, str):
        return np.frombuffer(bytearray(base64.b64decode(saved)), "<f8")
    if kind in (float, Signed):
        fits = type(saved) in (int, float) and math.isfinite(saved)
        fits = fits and (kind == Signed or saved >= 0)
    elif kind is int:
        fits = type(saved) is int and 0 <= saved < 2**53
    else:
        fits = saved in arguments if origin is Literal else type(saved) is kind
    if not fits:
        raise ValueError(f"{name} is {saved!r}")
    return saved
