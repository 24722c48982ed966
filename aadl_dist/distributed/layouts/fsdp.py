"""Access to FSDP's modules, which alone know the process groups and the unsharded weights."""

import weakref
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from aadl_dist.storage.shards import Flat, Piece
from aadl_dist.workarounds import fully_sharded_modules, search_heap

KINDS = (FSDPModule, FullyShardedDataParallel)


def is_flattened(parameter: Tensor) -> bool:
    """Return whether FSDP1 manages this parameter."""
    return getattr(parameter, "_fsdp_flattened", False)


class FsdpModules:
    """Finds the FSDP1 and FSDP2 modules of parameters, and refers to them only weakly."""

    def __init__(self, model: nn.Module | None) -> None:
        self._model = model
        self._found: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._sought: set[int] = set()

    def flattened(self, tensors: list[Tensor]) -> dict[int, FullyShardedDataParallel]:
        """Return the FSDP1 module of each flattened parameter, by the parameter's id."""
        modules = self._find(list(filter(is_flattened, tensors)))
        return {id(p): module for module in modules for p in _own_parameters(module)}

    def flat(self, parameter: Tensor) -> Flat:
        """Return the pieces of weights in a shard of FSDP1, with or without `use_orig_params`."""
        handle: Any = self.flattened([parameter])[id(parameter)]._handle
        whole, pieces = handle.flat_param, []
        for index, (shape, info) in enumerate(
            zip(whole._shapes, whole._shard_param_infos, strict=True)
        ):
            if info.in_shard and (parameter is whole or parameter is whole._params[index]):
                offset = info.offset_in_shard if parameter is whole else 0
                pieces.append(Piece(shape, info.intra_param_start_idx, info.numel_in_shard, offset))
        return Flat(pieces, handle.world_size if handle.uses_sharded_strategy else 1, is_rigid=True)

    def reshard(self, parameters: list[Tensor]) -> None:
        """Free the unsharded weights that a forward without a backward leaves behind.

        The next forward would reuse them. Only the modules of these parameters are touched, because
        another model may be kept unsharded on purpose.
        """
        for module in self._find(
            [p for p in parameters if isinstance(p, DTensor) or is_flattened(p)]
        ):
            if isinstance(module, FSDPModule):
                module.reshard()
            else:
                _reshard_flattened(module)

    def _find(self, parameters: list[Tensor]) -> list[Any]:
        """Return the modules that shard any of these parameters. Each is searched for only once."""
        keys, flat = set(map(id, parameters)), any(map(is_flattened, parameters))
        if not keys <= self._sought:
            inside = () if self._model is None else self._model.modules()
            modules = [m for m in (*inside, *fully_sharded_modules()) if isinstance(m, KINDS)]
            # `model` may be absent, or lie inside the root wrapper.
            if flat and not keys <= {id(p) for module in modules for p in _own_parameters(module)}:
                modules += search_heap(lambda kind: issubclass(kind, FullyShardedDataParallel))
            self._found.update({id(module): module for module in modules})
            self._sought |= keys
        known = self._found.values() if keys else ()
        return [m for m in known if not keys.isdisjoint(map(id, _own_parameters(m)))]


def _own_parameters(module: Any) -> list[Tensor]:
    """Return the parameters that this module shards, as an optimizer sees them."""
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
