"""The running average beside the run: of the model's buffers, and swapping it in."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from aadl_dist.distributed.layouts import Layout, parameters_of
from aadl_dist.history import History
from aadl_dist.shards import Shard, local_tensor, real_view


class BufferAverage:
    """Averages floating-point buffers, such as BatchNorm's statistics, as the weights are."""

    def __init__(self, model: nn.Module | None) -> None:
        self._model = model
        self.values: list[Tensor] = []

    def all(self) -> list[Tensor]:
        buffers = () if self._model is None else self._model.buffers()
        return [local_tensor(buffer) for buffer in buffers if buffer.layout == torch.strided]

    def live(self) -> list[Tensor]:
        return [buffer for buffer in self.all() if buffer.is_floating_point()]

    def fits(self) -> bool:
        return [value.shape for value in self.values] == [buffer.shape for buffer in self.live()]

    def copies(self) -> list[Tensor]:
        with torch.inference_mode(False):
            return [
                b.to(torch.promote_types(b.dtype, torch.float32), copy=True) for b in self.live()
            ]

    def load(self, saved: list[Tensor]) -> None:
        """It leaves the model alone, which may still be half built while a pickle is read."""
        self.values = [value.clone() for value in saved]

    def update(self, weight: float) -> None:
        if weight == 1 or not self.fits():
            self.values = self.copies()
            return
        for index, buffer in enumerate(self.live()):
            average = self.values[index].to(buffer.device)
            buffer = buffer.to(average.dtype)
            # Masks hold infinities, whose mean by interpolation would be NaN.
            mean = average.lerp(buffer, weight)
            self.values[index] = torch.where(mean.isfinite(), mean, buffer)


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
                history.load_average()
                # With everything frozen, the user is only evaluating.
                if any(p.requires_grad for p in parameters_of(layout.whole)):
                    for parameter in (s.parameter for s in history.shards):
                        if not parameter.requires_grad:
                            _write(parameter, set_aside[id(parameter)])
                for buffer in buffers.all():
                    _keep(restore, buffer)
                if buffers.fits():
                    for buffer, average in zip(buffers.live(), buffers.values, strict=True):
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
    # Constants made by `expand` or in inference mode cannot be written, and need not be.
    if not view.is_inference() and (view.is_contiguous() or 0 not in view.stride()):
        view.copy_(values)
    torch.clear_autocast_cache()


def _still_fits(shards: Sequence[Shard]) -> bool:
    return all(shard.same_as(Shard.of(*shard[:3])) for shard in shards)
