"""Matching a loaded history with the model's weights, which may be loaded before or after it."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn

from aadl_dist.distributed.layouts.base import Layout
from aadl_dist.engine.buffers import buffers_of, write_buffers
from aadl_dist.engine.swapping import Raw
from aadl_dist.optimizers import parameters_of
from aadl_dist.storage.checksums import element_checksums
from aadl_dist.storage.shards import real_view
from aadl_dist.storage.vectors import Vectors
from aadl_dist.workarounds import before_any_forward


class Resumption:
    """Holds a loaded history until its first use, when it can be checked against the weights.

    `checksums` are those of the weights that it was saved with, by parameter id. If those weights
    were averaged, `raw` holds the ones that training continues from. `lacks_shown` says that the
    average itself is only in the model's file.
    """

    def __init__(
        self, checksums: dict[int, Tensor], raw: Raw | None, lacks_shown: bool, layout: Layout
    ) -> None:
        self.checksums, self.raw, self.lacks_shown = checksums, raw, lacks_shown
        self._modes, self._statistics_are_back = _modes(layout), False
        self._matched_at_load = raw is None and self._matches(layout)

    def belongs_to_weights(self, layout: Layout) -> bool:
        """Return whether the model holds the weights that the history was saved for."""
        if self.raw is not None:
            return self.holds_raw(layout)
        return self._matched_at_load or self.has_left_eval_mode(layout) or self._matches(layout)

    def has_left_eval_mode(self, layout: Layout) -> bool:
        """Return whether a flag in the parameter groups has changed since the load.

        Schedule-free optimizers keep their eval mode in one, and rewrite the weights on leaving it.
        """
        return self._modes != _modes(layout)

    def holds_raw(self, layout: Layout) -> bool:
        """Return whether the checkpoint has raw weights, and the model holds them."""
        return self.raw is not None and _all_equal(layout, self.raw.weights, lambda w: w)

    @torch.no_grad()
    def put_raw_back(
        self, vectors: Vectors, shown: str, layout: Layout, model: nn.Module | None
    ) -> bool:
        """Restore the raw weights if the model holds the averaged ones. Return if they changed."""
        if self.raw is None or not self._matches(layout):
            return False
        changes, slots = not self.holds_raw(layout), vectors.slots()
        for parameter in (shard.parameter for shard in vectors.shards):
            if id(parameter) in self.raw.weights:
                if self.lacks_shown:
                    slot, blend = slots[id(parameter)][shown], self.raw.blend
                    slot.copy_(real_view(parameter))
                    slot.lerp_(self.raw.weights[id(parameter)].to(slot), blend / (blend - 1 or 1))
                real_view(parameter).copy_(self.raw.weights[id(parameter)])
        # Raw weights that equal the averaged ones match again after the first training forward.
        if changes or not self._statistics_are_back:
            write_buffers(buffers_of(model), self.raw.buffers)
        self._statistics_are_back = True
        torch.clear_autocast_cache()
        self.lacks_shown = False
        return changes

    def before_training_forward(self, action: Callable[[], object], keys: set[int] | None) -> None:
        """Call `action` once, before the first forward pass with autograd enabled.

        Only modules that hold a parameter whose id is in `keys` count, or any parameter if that is
        None. The hook is removed when this object is collected.
        """
        passed: weakref.WeakSet[nn.Module] = weakref.WeakSet()

        def hook(module: nn.Module) -> None:
            if torch.is_grad_enabled() and module not in passed:
                passed.add(module)
                if any(keys is None or id(p) in keys for p in module.parameters()):
                    handle.remove()
                    action()

        handle = before_any_forward(hook)
        weakref.finalize(self, handle.remove)

    def _matches(self, layout: Layout) -> bool:
        return _all_equal(layout, self.checksums, element_checksums)


def _all_equal(layout: Layout, saved: dict[int, Tensor], of: Callable[[Tensor], Tensor]) -> bool:
    """Return whether `of(weight)` equals the saved tensor, for every parameter that has one."""
    layout.reshard()
    parameters = (p for p in parameters_of(layout.local_optimizer) if id(p) in saved)
    pairs = ((real_view(parameter), saved[id(parameter)]) for parameter in parameters)
    return all(
        not weight.is_meta and torch.equal(of(weight).to(expected), expected)
        for weight, expected in pairs
    )


def _modes(layout: Layout) -> list[bool]:
    groups = layout.global_optimizer.param_groups
    return [value for group in groups for value in group.values() if isinstance(value, bool)]
