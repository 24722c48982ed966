"""The running average beside the run: of the model's buffers, and swapping it in."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from aadl_dist.distributed.layouts import Layout
from aadl_dist.history import History
from aadl_dist.shards import Shard, local_tensor, real_view


class BufferAverage:
    """Averages floating-point buffers, such as BatchNorm's statistics, as the weights are."""

    def __init__(self, model: nn.Module | None) -> None:
        self._model = model
        self.values: list[Tensor] = []

    def live(self) -> list[Tensor]:
        buffers = () if self._model is None else self._model.buffers()
        dense = (b for b in buffers if b.is_floating_point() and b.layout == torch.strided)
        return [local_tensor(buffer) for buffer in dense]

    def fits(self) -> bool:
        return _kinds(self.values) == _kinds(self.live())

    def copies(self) -> list[Tensor]:
        with torch.inference_mode(False):
            return [
                b.to(torch.promote_types(b.dtype, torch.float32), copy=True) for b in self.live()
            ]

    def load(self, saved: list[Tensor]) -> None:
        self.values = self.copies()
        if [value.shape for value in self.values] == [value.shape for value in saved]:
            for value, source in zip(self.values, saved, strict=True):
                value.copy_(source)

    def update(self, weight: float) -> None:
        if weight == 1 or not self.fits():
            self.values = self.copies()
            return
        for average, buffer in zip(self.values, self.live(), strict=True):
            buffer = buffer.to(average.dtype)
            # Masks hold infinities, whose mean by interpolation would be NaN.
            mean = average.lerp(buffer, weight)
            torch.where(mean.isfinite(), mean, buffer, out=average)


@contextmanager
def swapped_in(
    history: History | None, buffers: BufferAverage, layout: Layout
) -> Iterator[dict[int, Tensor]]:
    """Hold the averages in the model, and yield the weights set aside, by parameter id.

    Publishing may be collective, so every rank does it, with or without an average.
    """
    set_aside = {}
    with ExitStack() as restore:
        restore.callback(torch.no_grad()(layout.publish))
        with torch.no_grad():
            layout.reshard()
            if history is not None and history.cursor.averaged and _still_fits(history.shards):
                for shard in history.shards:
                    set_aside[id(shard.parameter)] = _keep(restore, shard.parameter)
                for bucket in history.buckets:
                    if history.cursor.after_jump:
                        bucket.load_weights(bucket.anchor, bucket.ring[history.jump_row])
                    else:
                        bucket.load_weights(bucket.average)
                if buffers.fits():
                    for buffer, average in zip(buffers.live(), buffers.values, strict=True):
                        _keep(restore, buffer)
                        _write(buffer, average)
            layout.publish()
        restore.callback(layout.reshard)
        yield set_aside


def _keep(restore: ExitStack, tensor: Tensor) -> Tensor:
    saved = real_view(tensor).clone()
    restore.callback(_write, tensor, saved)
    return saved


def _write(tensor: Tensor, values: Tensor) -> None:
    view = real_view(tensor)
    # An expanded constant cannot be written, and need not be.
    if view.is_contiguous() or 0 not in view.stride():
        view.copy_(values)
    torch.clear_autocast_cache()


def _still_fits(shards: Sequence[Shard]) -> bool:
    return all(shard.same_as(Shard.of(*shard[:3])) for shard in shards)


def _kinds(tensors: list[Tensor]) -> list[tuple[torch.Size, torch.device]]:
    return [(tensor.shape, tensor.device) for tensor in tensors]
