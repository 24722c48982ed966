"""Deciding which parameters may be given an entry in the optimizer's state dict."""

import torch
from torch.optim import Optimizer

from aadl_dist.optimizers import parameters_of


class Ledger:
    """Records the parameters that the optimizer steps without keeping state for them."""

    def __init__(self) -> None:
        self._stateless: set[int] = set()  # parameters that were stepped, yet given no state

    def note_stepped(self, optimizer: Optimizer, saved: set[int] | None = None) -> None:
        """Record the stateless parameters among those with a gradient, or with an id in `saved`."""
        for p in parameters_of(optimizer):
            stepped = p.grad is not None if saved is None else id(p) in saved
            if stepped and not optimizer.state.get(p):
                self._stateless.add(id(p))

    def left_out(self, optimizer: Optimizer, has_stepped: bool) -> set[int]:
        """Return the ids of the parameters that must get no entry.

        Optimizers such as Adam take any entry as a sign that they have initialized the state.
        """
        if isinstance(optimizer, torch.optim.SGD):
            tolerant = bool(self._stateless or has_stepped or optimizer.state)
        else:
            tolerant = bool(self._stateless) and not any(optimizer.state.values())
        without_state = {id(p) for p in parameters_of(optimizer) if not optimizer.state.get(p)}
        return set() if tolerant else without_state - self._stateless
