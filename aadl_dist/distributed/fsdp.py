"""What only FSDP's modules know: their groups, and their unsharded copies of the weights."""

import gc
import weakref

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel


def is_flattened(parameter: Tensor) -> bool:
    return getattr(parameter, "_fsdp_flattened", False)


class FsdpModules:
    """The FSDP1 and FSDP2 modules of this process. It keeps none alive."""

    def __init__(self, model: nn.Module | None) -> None:
        # No parameter refers to its module, and `model` may be absent or inside the root wrapper,
        # so the collector's list is searched, once. `model` adds what gc.freeze() has hidden.
        candidates = [*gc.get_objects(), *(() if model is None else model.modules())]
        kinds = (FSDPModule, FullyShardedDataParallel)
        found = {id(x): x for x in candidates if issubclass(type(x), kinds)}
        self._references = [weakref.ref(module) for module in found.values()]

    def flattened(self) -> dict[int, FullyShardedDataParallel]:
        """FSDP1's module for each parameter's id, with or without `use_orig_params`."""
        return {
            id(parameter): module
            for module in self._alive()
            if isinstance(module, FullyShardedDataParallel) and module._handle is not None
            for parameter in (module._handle.flat_param, *(module._handle.flat_param._params or ()))
        }

    def reshard(self) -> None:
        """Drop what a forward without a backward leaves, or the next forward would reuse it."""
        for module in self._alive():
            if isinstance(module, FSDPModule):
                module.reshard()
            elif isinstance(module, FullyShardedDataParallel):
                _reshard_flattened(module)

    def _alive(self) -> list[object]:
        return [module for reference in self._references if (module := reference()) is not None]


def _reshard_flattened(module: FullyShardedDataParallel) -> None:
    handle = module._handle
    if handle is None or module.training_state.name == "SUMMON_FULL_PARAMS":
        return
    if hasattr(handle.flat_param, "_local_shard"):  # absent before the first forward
        was_unsharded = handle.flat_param.data_ptr() != handle.flat_param._local_shard.data_ptr()
        handle.reshard(handle.uses_sharded_strategy)
        if was_unsharded:
            handle.post_reshard()
        handle._prefetched = False
