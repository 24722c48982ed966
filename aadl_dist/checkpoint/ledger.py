"""What must be remembered between checkpoints for the next one to be right."""

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from aadl_dist.optimizers import parameters_of
from aadl_dist.storage.shards import local_tensor
from aadl_dist.storage.vectors import Vectors


class Ledger:
    def __init__(self) -> None:
        self._stateless: set[int] = set()  # parameters that were stepped, yet given no state
        self._exports = WeakIdKeyDictionary()  # from a state dict's checksums to what it aliases

    def note_export(self, checksums: Tensor, vectors: Vectors) -> None:
        self._exports[checksums] = vectors

    def aliased_by(self, checksums: object) -> Vectors | None:
        return self._exports.get(checksums) if isinstance(checksums, Tensor) else None

    def expire_exports(self) -> None:
        """A state dict aliases the vectors, so one kept past a change must not pass for valid."""
        for checksums in list(self._exports):
            local_tensor(checksums).add_(1)
        self._exports.clear()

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
