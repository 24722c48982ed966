"""Noticing that the weights are trained without our `step`, at almost no cost per step."""

import torch
from torch import Tensor, nn

from aadl_dist.distributed.layouts.base import Layout
from aadl_dist.optimizers import parameters_of
from aadl_dist.storage.shards import real_view

# More in-place writes than loading, broadcasting and swapping in an EMA would make.
MANY_WRITES = 8
SAMPLE_SIZE = 256

NEGLECT_WARNING = (
    "aadl_dist: the weights have changed without this optimizer's step(), so averaged_weights "
    "leaves them as they are. Likely causes: a framework has replaced the optimizer (accelerate "
    "the one that it made), step was fetched before accelerate() or is replayed by a CUDA graph, "
    "or other weights were loaded."
)


class WriteCounter:
    """Counts in-place writes to one parameter between steps, from autograd's version counter."""

    def __init__(self, layout: Layout, expects_load: bool = False) -> None:
        trainable = (p for p in parameters_of(layout.global_optimizer) if p.requires_grad)
        usable = (p for p in trainable if p.layout == torch.strided and not nn.parameter.is_lazy(p))
        self._parameter = next(usable, torch.zeros(0))
        self._version, self._usual = self._parameter._version, 0
        # Until the first step, because fused kernels and writes to `.data` are not counted.
        self._sample = None if expects_load else self._read_sample()

    @property
    def unusual_writes(self) -> int:
        """Since the last step, beyond those of a projection that follows every step."""
        return self._parameter._version - self._version - self._usual

    def is_trained_elsewhere(self) -> bool:
        if self._sample is not None and not self.unusual_writes:
            now = self._read_sample()
            comparable = now is not None and now.shape == self._sample.shape
            return comparable and not torch.equal(now, self._sample.to(now))  # type: ignore[arg-type]
        return self.unusual_writes >= (MANY_WRITES if self._sample is None else 3)

    def before_step(self) -> None:
        self._usual, self._sample = min(self._parameter._version - self._version, 2), None

    def after_step(self) -> None:
        self._version = self._parameter._version

    def excuse(self, unusual_writes: int) -> None:
        """Take the count back to what it was before writes of our own."""
        self._version += self.unusual_writes - unusual_writes

    def _read_sample(self) -> Tensor | None:
        weight = real_view(self._parameter)
        return None if weight.is_meta else weight.reshape(-1)[:SAMPLE_SIZE].clone()
