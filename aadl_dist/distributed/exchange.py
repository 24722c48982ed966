"""The interface through which a method communicates, and learns how its tensors are shared."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, cast

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from aadl_dist.distributed.collectives import Array, Collectives
from aadl_dist.distributed.layouts.base import Sharding
from aadl_dist.distributed.topology import Topology
from aadl_dist.storage.shards import Shard


class Exchange:
    """Communicates among the ranks of a topology. Without a topology, this rank is alone."""

    def __init__(
        self, topology: Topology | None, is_local_sgd: bool = False, is_one_replica: bool = False
    ) -> None:
        self.topology = topology
        self.collectives = collectives = topology.collectives if topology else Collectives()
        self.alone, self.is_first = collectives.alone, collectives.is_first
        self.rank, self.all_gather = collectives.rank, collectives.all_gather
        self.is_local_sgd = is_local_sgd and not self.alone  # at a sync of local SGD
        self.is_one_replica = is_one_replica  # of local SGD, between two syncs
        # Over the ranks that hold the same shard in the replicas of local SGD.
        self.mean = (topology.counterparts if topology else collectives).mean

    @property
    def replicas(self) -> int:
        """The number of copies of the model that local SGD trains."""
        return len(self.topology.counterparts.ranks) if self.topology else 1

    def replicas_agree(self, rows: Array) -> bool:
        """Return whether the replicas of local SGD have gathered the same numbers."""
        return self.topology is None or bool((rows == rows[self.topology.first_counterparts]).all())

    def share(self, sharding: Hashable) -> float:
        """Return the weight of an element in a sum over ranks: 1 over its number of copies."""
        return 1.0 if self.topology is None or self.alone else self.topology.share(sharding)

    def agree(self, values: Tensor, sharding: Hashable) -> None:
        """Give every replica the first one's values, since hosts may round differently."""
        for axis in self._replica_axes(sharding) if values.numel() else ():
            self.collectives.copy_first(values, axis)

    def add_up(self, terms: Iterable[tuple[Sequence[Any], Tensor]]) -> None:
        """Sum each tensor in place over its process groups, in one all_reduce per group.

        Every rank of a group must list that group's tensors in the same order.
        """
        by_group = defaultdict(list)
        for groups, tensor in terms:
            for group in groups if tensor.numel() else ():
                by_group[group].append(tensor)
        for group in sorted(by_group, key=_spacing):
            self.collectives.sum_within(group, by_group[group])

    def census(self, said: Iterable[tuple[Shard, Any]]) -> list[tuple[int, dict[int, Any]]]:
        """Return each tensor of any rank, in order, as its number and its values by rank.

        `said` pairs this rank's shards with values that JSON can hold. The tensors of different
        pipeline stages may share a number, and so do the pieces of a flat one.
        """
        mine = {shard.number: (self._leader(shard), value) for shard, value in said}
        reports = self.collectives.all_gather_json(mine)
        found: dict[tuple[int, int], dict[int, Any]] = defaultdict(dict)
        for rank, report in reports.items():
            for number, (first, value) in report.items():
                while (leader := reports[first][number][0]) != first:
                    first = leader
                found[int(number), first][rank] = value
        return [(number, holders) for (number, _), holders in sorted(found.items())]

    def _leader(self, shard: Shard) -> int:
        """Return a rank that holds the same tensor. A chain of these ends at the first one."""
        sharding = cast(Sharding, shard.sharding)
        mesh = sharding.ranks if isinstance(shard.parameter, DTensor) and not self.alone else ()
        return min([self.rank, *mesh, *map(min, self._replica_axes(sharding))])

    def _replica_axes(self, sharding: Hashable) -> list[tuple[int, ...]]:
        return [] if self.topology is None or self.alone else self.topology.replica_axes(sharding)


def _spacing(group: Any) -> int:
    """Return the distance between a group's ranks, which orders a mesh's axes alike everywhere."""
    first, second, *_ = dist.get_process_group_ranks(group)
    return abs(second - first)
