"""Telling a closure that evaluates the model from one that does not, such as `lambda: loss`."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from aadl_dist.workarounds import autograd_clock

Marks = list[tuple[Any, int] | None]  # which tensor each gradient is, and its version


class ClosureWatch:
    """A closure evaluates the model if it makes the whole gradient, from a forward pass of its own.

    The last of several accumulated batches, which is Lightning's closure, does not.
    """

    def __init__(self) -> None:
        self._at_last_end: Marks = []

    def before_closure(self, parameters: Sequence[Tensor]) -> None:
        self._at_start, self._clock = _marks(parameters), autograd_clock()

    def has_evaluated(self, parameters: Sequence[Tensor], returned: Any) -> bool | None:
        """Return None if no parameter has a gradient."""
        index = next((i for i, p in enumerate(parameters) if p.grad is not None), None)
        if index is None:
            return None
        # A gradient that is worked out by hand records no graph, and nor does its loss have one.
        is_by_hand = returned is not None and getattr(returned, "grad_fn", None) is None
        if autograd_clock() == self._clock and not is_by_hand:
            return False
        start, gradient = self._at_start[index], parameters[index].grad
        if start is None or start[0]() is not gradient:
            return True
        end = self._at_last_end[index] if index < len(self._at_last_end) else None
        is_untouched = end is not None and end[0]() is gradient and end[1] == start[1]
        return is_untouched and start[1] != _marks(parameters[index : index + 1])[0][1]  # type: ignore[index]

    def after_step(self, parameters: Sequence[Tensor]) -> None:
        self._at_last_end = _marks(parameters)


def _marks(parameters: Sequence[Tensor]) -> Marks:
    gradients = (parameter.grad for parameter in parameters)
    return [
        None if g is None else (weakref.ref(g), 0 if g.is_inference() else g._version)
        for g in gradients
    ]
