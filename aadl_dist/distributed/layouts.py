"""Per kind of optimizer: which tensors are local, how they are replicated, how to publish them."""

import weakref
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import ShardingStrategy
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from aadl_dist.distributed.fsdp import FsdpModules, is_flattened
from aadl_dist.shards import Shard

Ranks = tuple[int, ...]
Finish = Callable[[], None]


@dataclass(frozen=True)
class Sharding:
    """How a parameter lies on the ranks that are known to share it. Empty for a plain tensor."""

    ranks: Ranks = ()
    # The lines of ranks through this one, and those of them along which it is only copied.
    axes: tuple[Ranks, ...] = ()
    replicated: tuple[Ranks, ...] = ()

    @classmethod
    def across(cls, group: Any) -> "Sharding":
        ranks = _ranks_of(group)
        return cls(ranks, (ranks,))


PLAIN = Sharding()


class Layout:
    """An optimizer that steps all its parameters: plain tensors, DTensors or FSDP1's shards."""

    trains_apart = False
    can_be_copied = True
    loads_past_hooks = False

    def __init__(self, optimizer: Optimizer, model: nn.Module | None) -> None:
        # Weak, so that dropping the optimizer frees the history at once.
        self._optimizer = weakref.ref(optimizer)
        self._model = model
        self._fsdp: FsdpModules | None = None
        self._meshes: dict[Any, Sharding] = {}

    @property
    def optimizer(self) -> Any:
        optimizer = self._optimizer()
        if optimizer is None:
            raise ReferenceError("the accelerated optimizer no longer exists")
        return optimizer

    @property
    def whole(self) -> Any:
        """The optimizer that lists every parameter and whose `state_dict` the user saves."""
        return self.optimizer

    @property
    def owner(self) -> Any:
        """The optimizer that steps this rank's parameters and keeps their state."""
        return self.whole

    @property
    def group(self) -> Any:
        """The process group that the optimizer itself names, if it does."""
        return None

    def devices(self) -> set[torch.device]:
        """Where a forward runs."""
        return {parameter.device for parameter in parameters_of(self.whole)}

    def around_step(self, begin: Callable[[], Finish]) -> Finish:
        """Before each call of `step`; the result is called after it. `begin` frames one update."""
        return begin()

    def publish(self) -> None:
        """Make a change to the local shards reach the next forward, on every rank."""
        self.reshard()

    def publish_step(self) -> None:
        """Likewise for the optimizer's own update, if its `step` has not done so."""

    def reshard(self) -> None:
        """Drop FSDP's whole copies. Every rank must, since it decides what a forward gathers."""
        parameters = list(parameters_of(self.whole))
        if any(isinstance(p, DTensor) or is_flattened(p) for p in parameters):
            self._fsdp_modules().reshard(set(map(id, parameters)))

    def expose_shards(self) -> None:
        """Before reading the parameters. Only FSDP1 points them at its whole copies."""
        if any(map(is_flattened, parameters_of(self.whole))):
            self.reshard()

    def shards(self, also: Container[int] = ()) -> list[Shard]:
        """Of the trainable parameters, and of those whose id is in `also`."""
        shardings = self.state_shardings()
        return [
            Shard.of(parameter, index, shardings[id(parameter)])
            for index, group in enumerate(self.owner.param_groups)
            for parameter in group["params"]
            if (parameter.requires_grad or id(parameter) in also)
            and parameter.layout == torch.strided
        ]

    def state_shardings(self) -> dict[int, Sharding]:
        """By the id of each of the owner's parameters: how its state and history lie."""
        return self.shardings(list(parameters_of(self.owner)))

    def shardings(self, tensors: list[Tensor]) -> dict[int, Sharding]:
        """By each tensor's id: how its values lie."""
        flattened = self._fsdp_modules().flattened() if any(map(is_flattened, tensors)) else {}
        found = {}
        for tensor in tensors:
            if is_flattened(tensor):
                found[id(tensor)] = _of_flattened(flattened.get(id(tensor)))
            else:
                found[id(tensor)] = (
                    self._of_dtensor(tensor) if isinstance(tensor, DTensor) else PLAIN
                )
        return found

    def distinct_shardings(self) -> list[Sharding]:
        return [s for s in dict.fromkeys(self.state_shardings().values()) if s != PLAIN]

    def _fsdp_modules(self) -> FsdpModules:
        if self._fsdp is None:
            self._fsdp = FsdpModules(self._model)
        return self._fsdp

    def _of_dtensor(self, tensor: DTensor) -> Sharding:
        mesh, placements = key = tensor.device_mesh, tensor.placements
        if key not in self._meshes:
            if any(placement.is_partial() for placement in placements):
                raise ValueError(
                    f"a parameter has the placements {placements}: with Partial, no rank holds "
                    "its values. Redistribute it to Shard or Replicate before accelerating."
                )
            inside = mesh.get_coordinate() is not None
            axes = tuple(_ranks_of(mesh.get_group(d)) for d in range(mesh.ndim) if inside)
            # Not `is_shard()`, which is false for the strided shards of FSDP2 + tensor parallel.
            replicated = tuple(
                a for a, p in zip(axes, placements, strict=False) if p.is_replicate()
            )
            ranks = tuple(sorted(mesh.mesh.flatten().tolist()))
            self._meshes[key] = Sharding(ranks, axes, replicated)
        return self._meshes[key]


class ZeroLayout(Layout):
    """ZeroRedundancyOptimizer: each rank steps some parameters whole, and broadcasts them."""

    can_be_copied = False

    @property
    def owner(self) -> Any:
        return self.optimizer.optim

    @property
    def group(self) -> Any:
        return self.optimizer.process_group

    def publish(self) -> None:
        self.optimizer._sync_params()

    def state_shardings(self) -> dict[int, Sharding]:
        (owned,) = self.distinct_shardings()
        return {
            key: owned if sharding == PLAIN else sharding
            for key, sharding in super().state_shardings().items()
        }

    def distinct_shardings(self) -> list[Sharding]:
        return [Sharding.across(self.group)]


class OssLayout(ZeroLayout):
    """fairscale's OSS."""

    @property
    def group(self) -> Any:
        return self.optimizer.group

    def publish(self) -> None:
        self.optimizer._broadcast_params()


class PostLocalLayout(Layout):
    """PostLocalSGDOptimizer: a shell round a plain optimizer, whose replicas train apart."""

    trains_apart = True
    can_be_copied = False

    @property
    def whole(self) -> Any:
        return self.optimizer.optim

    @property
    def group(self) -> Any:
        return self.optimizer.averager.process_group


# By name, so that neither fairscale nor torch.distributed.optim has to be imported.
LAYOUTS = {
    "ZeroRedundancyOptimizer": ZeroLayout,
    "OSS": OssLayout,
    "PostLocalSGDOptimizer": PostLocalLayout,
}


def layout_of(optimizer: Optimizer, model: nn.Module | None) -> Layout:
    """Recognise the optimizer, or refuse it."""
    if getattr(optimizer, "_overlap_with_ddp", False):
        raise ValueError(
            "ZeroRedundancyOptimizer with overlap_with_ddp=True updates the weights during "
            "backward and not in step(), so it cannot be accelerated: pass overlap_with_ddp=False"
        )
    names = [cls.__name__ for cls in type(optimizer).__mro__]
    layout = next((LAYOUTS[name] for name in names if name in LAYOUTS), Layout)(optimizer, model)
    if isinstance(layout.owner, torch.optim.LBFGS):
        raise TypeError(
            "LBFGS cannot be accelerated: it already extrapolates from a history of its own, "
            "which a jump would outdate. Use it as it is."
        )
    if not hasattr(layout.whole, "_optimizer_state_dict_post_hooks"):
        raise TypeError(
            f"{type(optimizer).__name__} does not call Optimizer.__init__, so it has no hooks for "
            "checkpoints. If it wraps another optimizer, accelerate that one."
        )
    return layout


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _ranks_of(group: Any) -> Ranks:
    return tuple(dist.get_process_group_ranks(group or dist.group.WORLD))


def _of_flattened(module: Any) -> Sharding:
    if module is None:
        raise ValueError(
            "the FullyShardedDataParallel module of a parameter was not found: pass the "
            "wrapped model as accelerate(optimizer, model=...)"
        )
    if module.sharding_strategy == ShardingStrategy.NO_SHARD:
        return PLAIN
    # Under a hybrid strategy this is the shard's group, and the handshake finds the replicas.
    return Sharding.across(module.process_group)
