"""Putting other weights into the model for the length of a block, and restoring it exactly."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from aadl_dist.engine.buffers import Named, buffers_of, is_statistic, statistics_of, write_buffers
from aadl_dist.engine.snapshots import keep_buffers
from aadl_dist.storage.shards import real_view
from aadl_dist.storage.vectors import Vectors

# With several optimizers, only the outermost block finds a model's raw buffers in it.
_raw_buffers: weakref.WeakKeyDictionary[nn.Module, Named] = weakref.WeakKeyDictionary()


class Raw(NamedTuple):
    """The weights, by parameter id, and the buffers that training left in the model."""

    weights: dict[int, Tensor]
    buffers: Named
    blend: float  # their share in the weights that are shown
    model: nn.Module | None = None

    @property
    def statistics(self) -> Named:
        """The raw running statistics, and any other raw buffer that has changed in the model."""
        live = buffers_of(self.model)
        return {
            name: raw
            for name, raw in self.buffers.items()
            if is_statistic(name) or name not in live or not torch.equal(live[name].to(raw), raw)
        }


@contextmanager
def swapped_in(
    vectors: Vectors,
    name: str,
    blend: float,
    frozen: list[Tensor],
    statistics: Named,
    model: nn.Module | None,
) -> Iterator[Raw]:
    """Load the vector `name` and these statistics into the model, and yield what they replace.

    The current weights keep the fraction `blend`. The `frozen` parameters stay as they are.
    """
    parameters = [shard.parameter for shard in vectors.shards]
    modules = [] if model is None else list(model.modules())
    # Such as an adapter, which merges itself into a frozen weight in eval mode.
    rewriters = [module for module in modules if type(module).train is not nn.Module.train]
    ours = set(map(id, parameters))
    bases = [p for m in rewriters for p in m.parameters(recurse=False) if id(p) not in ours]
    with ExitStack() as outer:
        modes = [module.training for module in rewriters]
        merged = [] if all(modes) else _copies(bases)
        outer.callback(lambda: modes == [m.training for m in rewriters] and _write_all(merged))
        restore = ExitStack()
        outer.callback(_close_in_training_mode, restore, rewriters)
        with _in_training_mode(rewriters), torch.no_grad():
            kept = _copies([*parameters, *bases])
            restore.callback(_write_all, kept)
            for module in modules:
                keep_buffers(restore, module)
            buffers: Named = {}
            if model is not None:
                if model not in _raw_buffers:
                    _raw_buffers[model] = {name: b.clone() for name, b in buffers_of(model).items()}
                    restore.callback(_raw_buffers.pop, model)
                buffers = _raw_buffers[model]
            for bucket in vectors.buckets:
                bucket.load_weights(name, blend)
            _write_all([pair for pair in kept if any(pair[0] is p for p in frozen)])
            write_buffers(statistics_of(model), statistics)
            torch.clear_autocast_cache()
        yield Raw({id(p): values for p, values in kept if id(p) in ours}, buffers, blend, model)


def _close_in_training_mode(restore: ExitStack, rewriters: list[nn.Module]) -> None:
    with _in_training_mode(rewriters):
        restore.close()


@contextmanager
def _in_training_mode(roots: list[nn.Module]) -> Iterator[None]:
    """Put modules into training mode for the length of the block.

    It calls `train` and `eval`, so that modules undo and redo whatever their eval mode does.
    """
    resting = [root for root in roots if not root.training]
    modes = {module: module.training for root in resting for module in root.modules()}
    for root in resting:
        root.train()
    try:
        yield
    finally:
        for module, mode in modes.items():
            if module.training != mode:
                module.train() if mode else module.eval()


@torch.inference_mode(False)
def _copies(parameters: list[Tensor] | list[nn.Parameter]) -> list[tuple[Tensor, Tensor]]:
    return [(p, real_view(p).clone()) for p in parameters if not nn.parameter.is_lazy(p)]


@torch.no_grad()
def _write_all(pairs: list[tuple[Tensor, Tensor]]) -> None:
    for parameter, values in pairs:
        real_view(parameter).copy_(values)
    torch.clear_autocast_cache()
