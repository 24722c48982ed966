"""Which parameters may be given an entry in the optimizer's state."""

import torch
from torch.optim import Optimizer

from aadl_dist.optimizers import parameters_of


class Ledger:
    def __init__(self) -> None:
        self._stateless: set[int] = set()  # parameters that were stepped, yet given no state

    def note_stepped(self, optimizer: Optimizer, saved: set[int] | None = None) -> None:
        """The parameters with a gradient, or those that a checkpoint had entries for."""
        for p in parameters_of(optimizer):
            stepped = p.grad is not None if saved is None else id(p) in saved
            if stepped and not optimizer.state.get(p):
                self._stateless.add(id(p))

    def left_out(self, optimizer: Optimizer, has_stepped: bool) -> set[int]:
        """Ids of parameters that get no entry: Adam takes any for a finished initialisation."""
        if isinstance(optimizer, torch.optim.SGD):
            tolerant = bool(self._stateless or has_stepped or optimizer.state)
        else:
            tolerant = bool(self._stateless) and not any(optimizer.state.values())
        without_state = {id(p) for p in parameters_of(optimizer) if not optimizer.state.get(p)}
        return set() if tolerant else without_state - self._stateless
