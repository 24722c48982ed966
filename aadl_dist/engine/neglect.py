"""Noticing that the weights are trained without our `step`, for one small copy per step."""

from functools import lru_cache

import torch
from torch import Tensor, nn

from aadl_dist.distributed.layouts.base import Layout
from aadl_dist.optimizers import parameters_of
from aadl_dist.storage.shards import local_tensor

# More in-place writes than loading, broadcasting and swapping in an EMA would make.
MANY_WRITES = 3
# A projection takes back at most one step, so a change this many steps long is something else.
MANY_STEPS = 3
SAMPLE_SIZE = 256

NEGLECT_WARNING = (
    "aadl_dist: the weights have changed without this optimizer's step(), so averaged_weights "
    "leaves them as they are. Likely causes: a framework has replaced the optimizer (accelerate "
    "the one that it made), step was fetched before accelerate() or is replayed by a CUDA graph, "
    "or other weights were loaded."
)


class WriteCounter:
    """Watches one parameter between steps, by its version counter and a few of its values."""

    def __init__(self, layout: Layout, expects_load: bool = False) -> None:
        trainable = (p for p in parameters_of(layout.global_optimizer) if p.requires_grad)
        usable = (p for p in trainable if p.layout == torch.strided and not nn.parameter.is_lazy(p))
        self._parameter = next(usable, torch.zeros(0))
        self._version = self._parameter._version
        self._earlier = self._sample = None if expects_load else self._read_sample()

    @property
    def unusual_writes(self) -> int:
        """Since the last step. Fused kernels and writes to `.data` are not counted."""
        return self._parameter._version - self._version

    def has_changed(self) -> bool:
        """Since the last step, by much more than in that step."""
        now, last, earlier = self._read_sample(), self._sample, self._earlier
        if now is None or last is None or now.shape != last.shape:
            return False
        last = last.to(now)
        earlier = last if earlier is None or earlier.shape != now.shape else earlier.to(now)
        return bool((now - last).abs().sum() > MANY_STEPS * (last - earlier).abs().sum())

    def is_trained_elsewhere(self) -> bool:
        return not 0 < self.unusual_writes < MANY_WRITES and self.has_changed()

    def after_step(self) -> None:
        self._version = self._parameter._version
        self._earlier, self._sample = self._sample, self._read_sample()

    def excuse(self, unusual_writes: int) -> None:
        """Take the count back to what it was before writes of our own."""
        self._version += self.unusual_writes - unusual_writes

    def _read_sample(self) -> Tensor | None:
        weight = local_tensor(self._parameter)
        return None if weight.is_meta else weight[_last_corner(weight.shape)].clone()


@lru_cache
def _last_corner(shape: torch.Size) -> tuple[slice, ...]:
    """An index to at most SAMPLE_SIZE elements, whatever the shape and the strides."""
    index: list[slice] = []
    room = SAMPLE_SIZE
    for length in reversed(shape):
        index.insert(0, slice(-room, None))
        room = max(room // max(length, 1), 1)
    return tuple(index)
