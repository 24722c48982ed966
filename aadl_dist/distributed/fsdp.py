"""What only FSDP's modules know: their groups, and their unsharded copies of the weights."""

import gc
import weakref
from typing import Any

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
            if isinstance(module, FullyShardedDataParallel)
            for parameter in _own_parameters(module)
        }

    def reshard(self, keys: set[int]) -> None:
        """Drop what a forward without a backward leaves, or the next forward would reuse it.

        Only for the parameters with these ids: another model may be kept whole on purpose.
        """
        for module in self._alive():
            if keys.isdisjoint(map(id, _own_parameters(module))):
                continue
            if isinstance(module, FSDPModule):
                module.reshard()
            else:
                _reshard_flattened(module)

    def _alive(self) -> list[Any]:
        return [module for reference in self._references if (module := reference()) is not None]


def _own_parameters(module: Any) -> list[Tensor]:
    """Those that this module shards, as an optimizer sees them."""
    if isinstance(module, FullyShardedDataParallel):
        handle = module._handle
        return [] if handle is None else [handle.flat_param, *(handle.flat_param._params or ())]
    state = module._get_fsdp_state()
    # Older torch has one group at most.
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [entry.sharded_param for group in groups if group for entry in group.fsdp_params]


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
