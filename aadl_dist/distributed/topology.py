"""Finding out which ranks train one model together, and which of them are replicas."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from aadl_dist.distributed.collectives import Collectives
from aadl_dist.distributed.layouts.base import PLAIN, Layout, Ranks, Sharding
from aadl_dist.distributed.teams import subgroup, teams_of
from aadl_dist.optimizers import parameters_of
from aadl_dist.options import Options
from aadl_dist.storage.checksums import DIGEST_MODULUS, digest, fingerprint
from aadl_dist.storage.shards import local_tensor
from aadl_dist.storage.vectors import Vectors

_serials = itertools.count(1)


class Greeting(NamedTuple):
    """What a rank tells the others about its run at the handshake."""

    steps: int
    momentum: float
    is_idle: bool  # all its learning rates are 0
    is_new: bool  # it has not trained one model with these ranks so far
    lost_count: bool  # its checkpoint could not be read in full
    is_part: bool = False  # it is known to hold other unknowns than the other ranks


class Topology:
    """Describes which ranks hold copies or shards of which tensors.

    Constructing one is the handshake: a single all_gather of fixed size, which also checks that the
    ranks have the same options.
    """

    def __init__(self, layout: Layout, options: Options, greeting: Greeting) -> None:
        check_cooperation(layout, options)
        self._layout = layout
        self.collectives = collectives_for(layout, options)
        if options.distributed is not False:
            self._check_group_covers_shards()

        shared = options.shared()
        mine = {name: digest(value) for name, value in shared.items()}
        numbers = {**mine, **greeting._asdict(), **self._identity(greeting.is_part)}
        numbers["serial"] = next(_serials)
        gathered = self.collectives.all_gather(list(numbers.values()))
        table = dict(zip(numbers, gathered.T, strict=True))
        self.collectives.serial = table["serial"][0]
        for name, value in shared.items():
            if differing := self._unlike_first(table[name]):
                raise ValueError(
                    f"the option {name} differs between ranks: ranks {differing} disagree with "
                    f"rank {self.collectives.ranks[0]}, and this rank "
                    f"({self.collectives.rank}) has {value}. Pass the same options on every rank."
                )
        self.unequal_steps = bool(self._unlike_first(table["steps"]))
        self.has_newcomers = bool(table["is_new"].any())
        self.count_was_lost = bool(table["lost_count"].any())
        self.momentum = float(table["momentum"].max())
        self.same_shapes = not self._unlike_first(table["shapes"])
        self.sharded = bool(table["is_sharded"].any())
        self.all_are_idle = bool(table["is_idle"].all())
        self.distinct_weights = len(set(table["plain"]))
        self.has_parted = False  # whether local SGD has ever found its replicas unequal
        self.is_featureless = bool(table["is_featureless"].all())
        self._distinct_shards = len(set(table["sharded"]))
        self._find_replicas(table)
        # Under local SGD: the ranks that hold this rank's shard in each replica, where each rank's
        # first counterpart stands in a gather, and the ranks of this replica if it is sharded.
        self.counterparts, self.first_counterparts = self.collectives, [0] * len(gathered)
        self.team: Topology | None = None

    @property
    def all_are_replicas(self) -> bool:
        return not self.sharded and self.plain_replicas == self.collectives.ranks

    @property
    def bytes_exchanged(self) -> int:
        used = {self.collectives, self.counterparts, (self.team or self).collectives}
        return sum(collectives.bytes_exchanged for collectives in used)

    def announce(self, step: int) -> None:
        """Make the next gather check that all ranks are at this step."""
        for topology in filter(None, (self, self.team)):
            topology.collectives.announce("step", step)

    def declare_all_replicas(self, options: Options, greeting: Greeting) -> None:
        """Treat all ranks, or all teams of ranks, as replicas, even if their weights differ.

        This is for local SGD. With a sharded model it creates process groups, so all ranks must
        call it.
        """
        if not self.same_shapes:
            raise ValueError(
                "local_sgd needs the same parameter shapes on every rank, but they differ. Build "
                "the same model on each rank, or pass the ranks of one model as process_group."
            )
        self.plain_replicas = self.collectives.ranks
        self.lone_ranks: list[int] = []
        if not self.sharded:
            return
        ranks, rank, group = self.collectives.ranks, self.collectives.rank, self.collectives.group
        teams = teams_of(self._leaders)
        team = next(team for team in teams if rank in team)
        self._sharded_replicas = tuple(sorted(other[team.index(rank)] for other in teams))
        firsts = {r: first for each in teams for r, first in zip(each, teams[0], strict=True)}
        self.first_counterparts = [ranks.index(firsts[r]) for r in ranks]
        self.distinct_weights += self._distinct_shards > len(team)
        own = replace(options, process_group=subgroup(group, team), local_sgd=None)
        self.team = Topology(self._layout, own, greeting)
        others = replace(options, process_group=subgroup(group, self._sharded_replicas))
        self.counterparts = collectives_for(self._layout, others)

    def note_start(self) -> None:
        """Clear the flags that apply only to the first start after the handshake."""
        self.has_newcomers = self.count_was_lost = False

    def replica_axes(self, sharding: Hashable) -> list[Ranks]:
        """Return the lines of ranks through this one along which a tensor is copied."""
        sharding = cast(Sharding, sharding)
        if sharding == PLAIN:
            return [self.plain_replicas] if len(self.plain_replicas) > 1 else []
        axes = [*sharding.replicated]
        # A tensor on a submesh is copied along the axes that only other tensors use.
        used = set(sharding.ranks)
        for axis in self._axes:
            if len(used.intersection(axis)) == 1:
                axes.append(axis)
                used.update(axis)
        return [axis for axis in (*axes, self._sharded_replicas) if len(axis) > 1]

    def share(self, sharding: Hashable) -> float:
        """Return 1 over the number of ranks that hold a copy of the same elements."""
        return 1 / float(np.prod([len(axis) for axis in self.replica_axes(sharding)]))

    def drift_token(self, vectors: Vectors, of_gradients: bool = False) -> int:
        """Return a number whose sum over all ranks is 0 modulo DIGEST_MODULUS if replicas agree."""
        token = 0
        for bucket in vectors.buckets:
            if axes := self.replica_axes(bucket.sharding):
                tensors = bucket.gradients() if of_gradients else bucket.weights()
                checksum = fingerprint(chunk.read(tensors) for chunk in bucket.chunks)
                for axis in axes:
                    weight = 1 - len(axis) if self.collectives.rank == axis[0] else 1
                    token += weight * digest(checksum, axis)
        return token % DIGEST_MODULUS

    def plain_checksum(self) -> int:
        """Return a checksum of the parameters that are not sharded."""
        parameters = list(parameters_of(self._layout.global_optimizer))
        shardings = self._layout.shardings(parameters)
        plain = (p for p in parameters if shardings[id(p)] == PLAIN)
        return fingerprint(p for p in plain if not nn.parameter.is_lazy(p))

    def learn_shardings(self) -> None:
        """Read the meshes again, after the parameters have changed."""
        shardings = self._layout.distinct_shardings()
        by_size = sorted(shardings, key=lambda sharding: -len(sharding.ranks))
        self._axes = [axis for sharding in by_size for axis in sharding.axes]

    def _identity(self, is_part: bool) -> dict[str, int]:
        """Return the checksums and flags that tell replicas from different parts of a model.

        A plain tensor does not say who shares it, so its values have to.
        """
        self.learn_shardings()
        layout, rank = self._layout, self.collectives.rank
        if self.collectives.alone:
            return dict.fromkeys(
                ("shapes", "plain", "sharded", "is_sharded", "is_featureless"), 0
            ) | {"leader": rank}
        layout.expose_shards()
        parameters = list(parameters_of(layout.global_optimizer))
        shardings = layout.shardings(parameters)
        plain = self.plain_checksum()
        shards = fingerprint(local_tensor(p) for p in parameters if shardings[id(p)] != PLAIN)
        # The position keeps apart shards that begin equal, such as zeros.
        position = [axis.index(rank) for axis in self._axes]
        return {
            "shapes": digest([(p.shape, p.dtype, p.requires_grad) for p in parameters]),
            "plain": digest(plain, rank) if is_part else plain,
            "is_featureless": all(map(_is_constant, parameters)),
            "sharded": digest(
                shards,
                position,
                plain if layout.local_optimizer is not layout.global_optimizer else 0,
            ),
            "leader": min([rank, *(min(s.ranks) for s in layout.distinct_shardings())]),
            "is_sharded": any(len(axis) > 1 for axis in self._axes),
        }

    def _find_replicas(self, table: dict[str, NDArray[np.float64]]) -> None:
        """Find this rank's replicas in the gathered `_identity` of all ranks."""
        ranks = self.collectives.ranks
        row = {rank: index for index, rank in enumerate(ranks)}

        def first_of_mesh(rank: int) -> int:
            leader = int(table["leader"][row[rank]])
            return rank if leader == rank else first_of_mesh(leader)

        def stage(rank: int) -> float:
            """Equal for ranks of one mesh and of its replicas, but not across pipeline stages."""
            return float(table["sharded"][row[self._leaders[rank]]])

        def replicas(name: str) -> Ranks:
            keys = [(table[name][row[rank]], stage(rank)) for rank in ranks]
            return tuple(
                rank for rank in ranks if keys[row[rank]] == keys[row[self.collectives.rank]]
            )

        self._leaders = {rank: first_of_mesh(rank) for rank in ranks}
        self.plain_replicas = replicas("plain")
        self.has_stages = self.plain_replicas != ranks
        self._sharded_replicas = replicas("sharded")
        self.lone_ranks = [
            rank
            for rank, plain in zip(ranks, table["plain"], strict=True)
            if not table["is_sharded"][row[rank]] and np.count_nonzero(table["plain"] == plain) == 1
        ]

    def _unlike_first(self, column: Sequence[float] | NDArray[np.float64]) -> list[int]:
        return [
            r for r, value in zip(self.collectives.ranks, column, strict=True) if value != column[0]
        ]

    def _check_group_covers_shards(self) -> None:
        for sharding in self._layout.distinct_shardings():
            if missing := sorted(set(sharding.ranks) - set(self.collectives.ranks)):
                raise ValueError(
                    f"process_group must include every rank that holds a shard, but lacks {missing}"
                )


def have_drifted(tokens: NDArray[np.float64]) -> bool:
    """Return whether the gathered drift tokens show that some replicas differ."""
    return sum(map(int, tokens)) % DIGEST_MODULUS > 0


def _is_constant(parameter: Tensor) -> bool:
    if parameter.layout != torch.strided or nn.parameter.is_lazy(parameter):
        return False
    values = local_tensor(parameter).flatten()
    return bool((values == values[:1]).all())


def check_cooperation(layout: Layout, options: Options) -> None:
    """Raise ValueError for options that do not suit the layout.

    It runs in `accelerate` and again at the handshake, because FSDP2 may be applied in between.
    """
    sharded = any(len(sharding.ranks) > 1 for sharding in layout.distinct_shardings())
    if sharded and options.distributed is False:
        raise ValueError(
            "distributed must be None or True on a sharded optimizer, got False. The shards of "
            "one model must make the same jumps, so their ranks have to communicate."
        )
    is_local = layout.is_local_sgd if options.local_sgd is None else options.local_sgd
    if sharded and is_local:
        meshes = [
            p.device_mesh for p in parameters_of(layout.local_optimizer) if isinstance(p, DTensor)
        ]
        if not meshes or max(mesh.size() for mesh in meshes) >= group_for(layout, options).size():
            raise ValueError(
                "local_sgd must be None or False on this sharded optimizer, got True: it needs "
                "several replicas, each either whole on one rank, or made of DTensors on a device "
                "mesh of its own, as with fully_shard(model, mesh=mesh['shard'])"
            )


def group_for(layout: Layout, options: Options) -> Any:
    """Return the process group to cooperate in, or None if there is none."""
    if options.distributed is False or not (dist.is_available() and dist.is_initialized()):
        return None
    return options.process_group or layout.group or dist.group.WORLD


def collectives_for(layout: Layout, options: Options) -> Collectives:
    """Return new `Collectives` over the group that `group_for` chooses."""
    first = next(parameters_of(layout.global_optimizer), None)
    try:
        device = None if first is None else first.device
        return Collectives(group_for(layout, options), device, layout.subgroups)
    except (KeyError, ValueError) as error:
        raise RuntimeError(
            "aadl_dist: the optimizer's process group has been destroyed. Call "
            "remove_acceleration(optimizer), and accelerate it again with the new process_group."
        ) from error
