"""The running average beside the run: of the model's buffers, and swapping it in."""

import base64
import io
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from aadl_dist.distributed.layouts import Layout, parameters_of
from aadl_dist.history import History
from aadl_dist.shards import Shard, local_tensor, real_view
from aadl_dist.snapshots import keep_buffers


class BufferAverage:
    """Averages floating-point buffers, such as BatchNorm's statistics, as the weights are."""

    def __init__(self, model: nn.Module | None) -> None:
        self._model = model
        self.values: list[Tensor] = []

    def modules(self) -> list[nn.Module]:
        return [] if self._model is None else list(self._model.modules())

    def live(self) -> list[Tensor]:
        buffers = () if self._model is None else self._model.buffers()
        dense = (b for b in buffers if b.layout == torch.strided and not nn.parameter.is_lazy(b))
        return [local_tensor(buffer) for buffer in dense if buffer.is_floating_point()]

    def fits(self) -> bool:
        return [value.shape for value in self.values] == [buffer.shape for buffer in self.live()]

    def copies(self) -> list[Tensor]:
        with torch.inference_mode(False):
            return [
                b.to(torch.promote_types(b.dtype, torch.float32), copy=True) for b in self.live()
            ]

    def as_text(self) -> str:
        """Text, because FSDP1's broadcast of a checkpoint drops tensors that are no parameter's."""
        if not self.values:
            return ""
        archive = io.BytesIO()
        np.savez(archive, *(value.cpu().numpy() for value in self.values))
        return base64.b64encode(archive.getvalue()).decode()

    @staticmethod
    def from_text(text: str) -> list[Tensor]:
        arrays = np.load(io.BytesIO(base64.b64decode(text))).values() if text else ()
        return [torch.from_numpy(array) for array in arrays]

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
                for module in buffers.modules():
                    keep_buffers(restore, module)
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
