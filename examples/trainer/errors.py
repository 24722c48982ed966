"""Problems with the user's files or flags, and how all ranks come to report them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist


class InputError(Exception):
    """Reported without a traceback."""


def from_every_rank(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextmanager
def failing_together() -> Iterator[None]:
    """One rank's InputError is raised on all, so none is left waiting. No collective inside."""
    problem = None
    try:
        yield
    except InputError as error:
        problem = str(error)
    if first := next(filter(None, from_every_rank(problem)), None):
        raise InputError(first)


@contextmanager
def explained(problem: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn these kinds of exception into an InputError that starts with `problem`."""
    try:
        yield
    except kinds as error:
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise InputError(f"{problem} ({cause})") from error
