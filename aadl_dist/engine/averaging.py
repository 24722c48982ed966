"""The running average of the weights and buffers, and swapping it in."""

import base64
import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from aadl_dist.distributed.layouts.base import Layout
from aadl_dist.engine.snapshots import keep_buffers
from aadl_dist.optimizers import parameters_of
from aadl_dist.storage.shards import Shard, local_tensor, real_view
from aadl_dist.storage.vectors import Vectors


class Average:
    """It spans about the last eighth of the stored iterates since the last jump."""

    def __init__(self, model: nn.Module | None) -> None:
        self._model = model
        self.count = 0
        self._buffers: list[Tensor] = []
        self.raw_weights: dict[int, Tensor] = {}  # by parameter id, while they are set aside

    def restart(self) -> None:
        self.count = 0

    @torch.inference_mode(False)
    def update(self, vectors: Vectors) -> None:
        self.count += 1
        weight = 8 / (self.count + 7)
        for bucket in vectors.buckets:
            for span, values in bucket.chunks_of_weights():
                average = bucket["average"][span]
                average.copy_(values) if weight == 1 else average.lerp_(values.to(average), weight)
        live = [b.to(torch.promote_types(b.dtype, torch.float32), copy=True) for b in self._live()]
        if weight < 1 and self._buffers_fit():
            means = (a.to(b).lerp(b, weight) for a, b in zip(self._buffers, live, strict=True))
            # Masks hold infinities, whose mean by interpolation would be NaN.
            live = [torch.where(m.isfinite(), m, b) for m, b in zip(means, live, strict=True)]
        self._buffers = live

    @contextmanager
    def swapped_in(self, vectors: Vectors | None, name: str, layout: Layout) -> Iterator[None]:
        """Publishing may be collective, so every rank does it, with or without an average."""
        with ExitStack() as restore:
            restore.callback(torch.no_grad()(layout.publish))
            restore.callback(setattr, self, "raw_weights", self.raw_weights)
            with torch.no_grad():
                layout.reshard()
                if vectors and all(s.same_as(Shard.of(*s[:3])) for s in vectors.shards):
                    self._swap_in(restore, vectors, name, layout)
                layout.publish()
            restore.callback(layout.reshard)
            yield

    def save(self) -> dict[str, Any]:
        """Text, because FSDP1's broadcast of a checkpoint drops tensors that are no parameter's."""
        archive = io.BytesIO()
        if self.count and self._buffers:
            np.savez(archive, *(value.cpu().numpy() for value in self._buffers))
        return {"count": self.count, "buffers": base64.b64encode(archive.getvalue()).decode()}

    def load(self, saved: dict[str, Any]) -> None:
        archive = base64.b64decode(saved["buffers"])
        arrays = np.load(io.BytesIO(archive)).values() if archive else ()
        self.count, self._buffers = saved["count"], [torch.from_numpy(array) for array in arrays]

    def _swap_in(self, restore: ExitStack, vectors: Vectors, name: str, layout: Layout) -> None:
        raw = {id(shard.parameter): _keep(restore, shard.parameter) for shard in vectors.shards}
        self.raw_weights = self.raw_weights or raw
        for bucket in vectors.buckets:
            bucket.load_weights(name)
        # With everything frozen, the user is only evaluating.
        if any(p.requires_grad for p in parameters_of(layout.global_optimizer)):
            for parameter in (s.parameter for s in vectors.shards if not s.parameter.requires_grad):
                _write(parameter, raw[id(parameter)])
        for module in () if self._model is None else self._model.modules():
            keep_buffers(restore, module)
        if self.count and self._buffers_fit():
            for buffer, average in zip(self._live(), self._buffers, strict=True):
                _write(buffer, average)

    def _live(self) -> list[Tensor]:
        buffers = () if self._model is None else self._model.buffers()
        dense = (b for b in buffers if b.layout == torch.strided and not nn.parameter.is_lazy(b))
        return [local_tensor(buffer) for buffer in dense if buffer.is_floating_point()]

    def _buffers_fit(self) -> bool:
        return [value.shape for value in self._buffers] == [b.shape for b in self._live()]


def _keep(restore: ExitStack, tensor: Tensor) -> Tensor:
    saved = real_view(tensor).clone()
    restore.callback(_write, tensor, saved)
    return saved


def _write(tensor: Tensor, values: Tensor) -> None:
    view = real_view(tensor)
    # Constants made by `expand` or in inference mode cannot be written, and need not be.
    if not view.is_inference() and (view.is_contiguous() or 0 not in view.stride()):
        view.copy_(values)
    torch.clear_autocast_cache()
