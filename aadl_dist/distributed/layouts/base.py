"""The layout of an optimizer that steps all its parameters: plain, DTensors or FSDP1's shards."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import ShardingStrategy
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from aadl_dist.distributed.layouts.fsdp import FsdpModules, is_flattened
from aadl_dist.optimizers import parameters_by_group, parameters_of
from aadl_dist.storage.shards import Flat, Shard, without_aliases

Ranks = tuple[int, ...]


class Update(Protocol):
    """The engine's part of one update of all parameter groups."""

    def before(self, loss: Any, turn: int | None = None, is_last: bool = True) -> None:
        """Act on the gradients: all of them, or those of the shards with this `turn`."""

    def after(self) -> None:
        """Act on the step that the optimizer has taken."""

    def clean_up(self) -> None:
        """End an update that has raised an exception."""


@dataclass(frozen=True)
class Sharding:
    """Describes how the ranks share a parameter. It is empty for a plain tensor."""

    ranks: Ranks = ()
    # The lines of ranks through this one, and those of them along which it is only copied.
    axes: tuple[Ranks, ...] = ()
    replicated: tuple[Ranks, ...] = ()
    turn: int = 0  # in which call of `step` it is updated, where one update takes several

    @classmethod
    def across(cls, group: Any) -> "Sharding":
        """Return the sharding of a tensor that is divided among all ranks of a process group."""
        ranks = _ranks_of(group)
        return cls(ranks, (ranks,))


PLAIN = Sharding()


class Layout:
    """Knows this rank's tensors, how they are shared, and how to publish a change to them."""

    is_local_sgd = False
    can_be_copied = True
    loads_past_hooks = False
    publishes_together = False  # whether `publish` is a collective
    has_master_weights = False  # whether the model's parameters are other tensors than ours

    def __init__(self, optimizer: Optimizer, model: nn.Module | None) -> None:
        # Weak, so that dropping the optimizer frees the history at once.
        self._optimizer = weakref.ref(optimizer)
        # All of them, even while DeepSpeed shows the optimizer only one.
        self.groups = self.global_optimizer.param_groups
        self._fsdp = FsdpModules(model)
        self._meshes: dict[Any, Sharding] = {}
        self.subgroups: dict[Ranks, Any] = {}  # of the meshes' axes

    @property
    def optimizer(self) -> Any:
        optimizer = self._optimizer()
        if optimizer is None:
            raise ReferenceError("the accelerated optimizer no longer exists")
        return optimizer

    @property
    def global_optimizer(self) -> Any:
        """The optimizer that lists every parameter and whose `state_dict` the user saves."""
        return self.optimizer

    @property
    def local_optimizer(self) -> Any:
        """The optimizer that steps this rank's parameters and keeps their state."""
        return self.global_optimizer

    @property
    def stepper(self) -> Any:
        """The optimizer between whose step hooks the methods run."""
        return self.optimizer

    @property
    def group(self) -> Any:
        """The process group that the optimizer itself names, if it does."""
        return None

    def trainable(self) -> str:
        """Return one digit per parameter, which is 1 if it requires a gradient."""
        return "".join(["01"[p.requires_grad] for p in parameters_of(self.global_optimizer)])

    def note_load(self) -> None:
        """Follow the new list of groups that a load gives the optimizer."""
        self.groups = self.global_optimizer.param_groups

    def devices(self) -> set[torch.device]:
        """Return the devices of a forward pass. With offloading, the parameters are elsewhere."""
        parameters = list(parameters_of(self.global_optimizer))
        meshes = {p.device_mesh.device_type for p in parameters if isinstance(p, DTensor)}
        wrappers = self._fsdp.flattened(parameters).values()
        return {
            *(parameter.device for parameter in parameters),
            *map(torch.device, meshes),
            *(wrapper.compute_device for wrapper in wrappers if wrapper.compute_device),
        }

    def begin_step(self, begin: Callable[[], Update | None]) -> Update | None:
        """Return the update for this call of `step`. Only an update's first call runs `begin`."""
        return begin()

    def publish(self) -> None:
        """Make a change to the local shards reach the next forward, on every rank."""
        self.reshard()

    def publish_from_step(self) -> None:
        """Publish from within `Update.after`, where the framework may do some of the work."""
        self.publish()

    def reshard(self) -> None:
        """Free FSDP's unsharded copies. All ranks must, since it decides what a forward gathers."""
        self._fsdp.reshard(list(parameters_of(self.global_optimizer)))

    def expose_shards(self, chosen: str = "") -> list[Shard]:
        """Return the shards of the parameters with a "1" in `chosen`, or else the trainable ones.

        After a forward, FSDP1's parameters point at whole copies, which this drops.
        """
        if any(map(is_flattened, parameters_of(self.global_optimizer))):
            self.reshard()
        shardings, chosen = self.state_shardings(), chosen or self.trainable()
        numbers = {id(p): number for number, p in enumerate(parameters_of(self.global_optimizer))}
        shards = [
            Shard.of(parameter, index, shardings[id(parameter)], numbers[id(parameter)])
            for index, parameters in enumerate(parameters_by_group(self.local_optimizer))
            for parameter in parameters
            if chosen[numbers[id(parameter)]] == "1"
            and parameter.layout == torch.strided
            and not nn.parameter.is_lazy(parameter)
        ]
        return without_aliases(shards)

    def flat(self, parameter: Tensor) -> Flat | None:
        """Return the pieces of weights in a parameter that is a flat shard, and otherwise None."""
        return self._fsdp.flat(parameter) if is_flattened(parameter) else None

    def outline(self) -> list[Any] | None:
        """Return a cheap summary that stays equal while the shards do, or None if there is none."""
        found: list[Any] = [self]
        for index, parameters in enumerate(parameters_by_group(self.local_optimizer)):
            for p in parameters:
                if is_flattened(p) or p.layout != torch.strided or nn.parameter.is_lazy(p):
                    return None
                found.append((index, id(p), p.data_ptr(), p.shape, p.dtype, p.device))
        return found

    def state_shardings(self) -> dict[int, Sharding]:
        """Return the sharding of the state and history of each local parameter, by its id."""
        return self.shardings(list(parameters_of(self.local_optimizer)))

    def shardings(self, tensors: list[Tensor]) -> dict[int, Sharding]:
        """Return the sharding of each tensor's values, by its id."""
        flattened = self._fsdp.flattened(tensors)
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
        """Return each sharding of the optimizer's state once, apart from the plain one."""
        return [s for s in dict.fromkeys(self.state_shardings().values()) if s != PLAIN]

    def _of_dtensor(self, tensor: DTensor) -> Sharding:
        mesh, placements = key = tensor.device_mesh, tensor.placements
        if key not in self._meshes:
            if any(placement.is_partial() for placement in placements):
                raise ValueError(
                    f"a parameter has the placements {placements}: with Partial, no rank holds "
                    "its values. Redistribute it to Shard or Replicate before accelerating."
                )
            inside = mesh.get_coordinate() is not None
            groups = [mesh.get_group(d) for d in range(mesh.ndim) if inside]
            axes = tuple(map(_ranks_of, groups))
            self.subgroups.update(zip(axes, groups, strict=True))
            # Not `is_shard()`, which is false for the strided shards of FSDP2 + tensor parallel.
            replicated = tuple(
                a for a, p in zip(axes, placements, strict=False) if p.is_replicate()
            )
            ranks = tuple(sorted(mesh.mesh.flatten().tolist()))
            self._meshes[key] = Sharding(ranks, axes, replicated)
        return self._meshes[key]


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
