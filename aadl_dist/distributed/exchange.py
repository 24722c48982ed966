"""All that a method sees of the ranks, and of how its tensors lie on them."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from aadl_dist.distributed.collectives import Collectives
from aadl_dist.distributed.layouts.base import Sharding
from aadl_dist.distributed.layouts.fsdp import is_flattened
from aadl_dist.distributed.topology import Topology
from aadl_dist.storage.checksums import digest
from aadl_dist.storage.shards import Shard, real_view, shaped_like


class TensorTable(NamedTuple):
    rows: NDArray[np.float64]
    shares: NDArray[np.float64]  # how much a row counts in a sum: replicas have one each
    places: NDArray[np.intp]  # the row of each of this rank's shards


class Exchange:
    """Without a topology, a replica that acts on its own between the syncs of local SGD."""

    def __init__(self, topology: Topology | None = None, trains_apart: bool = False) -> None:
        self._topology = topology
        self._collectives = collectives = topology.collectives if topology else Collectives()
        self.alone, self.is_first = collectives.alone, collectives.is_first
        self.train_apart = trains_apart and not self.alone  # they have just been averaged
        self.all_gather = collectives.all_gather
        self.from_first = collectives.from_first
        self.mean = collectives.mean
        self.total = collectives.total

    def share(self, sharding: Hashable) -> float:
        """How much an element counts in a sum over ranks: 1 / its number of copies."""
        return 1.0 if self._topology is None or self.alone else self._topology.share(sharding)

    def share_of_whole(self, shard: Shard) -> float:
        """Likewise for a number that each holder works out from the assembled tensor."""
        share = self.share(shard.sharding)
        if not is_split(shard):
            return share
        return share * _copies_on_mesh(shard) / len(cast(Sharding, shard.sharding).ranks)

    def agree(self, values: Tensor, sharding: Hashable) -> None:
        """Give every replica the first one's values, since hosts may round differently."""
        if self._topology is not None and not self.alone and values.numel():
            for axis in self._topology.replica_axes(sharding):
                self._collectives.copy_first(values, axis)

    def gradient(self, shard: Shard) -> Tensor:
        """Dense, and laid out as the shard is. The parameter's mesh may have to communicate."""
        parameter, gradient = shard.parameter, shard.parameter.grad
        if shard.aliases:
            return shard.gradient()
        if type(gradient) is Tensor and gradient.layout != torch.strided:
            return real_view(gradient.to_dense())
        if type(gradient) is Tensor and gradient.shape == shard.shape:
            return gradient
        if isinstance(gradient, DTensor) and isinstance(parameter, DTensor):
            if gradient.placements != parameter.placements:
                gradient = gradient.redistribute(placements=parameter.placements)
            return real_view(gradient)
        return shard.gradient()

    def assemble(self, shard: Shard, flats: Sequence[Tensor]) -> Sequence[Tensor]:
        """Whole flat tensors from their parts, in one gather over a split parameter's mesh."""
        local = torch.stack([flat.view(shard.shape) for flat in flats], -1)
        whole = cast(DTensor, shaped_like(shard.parameter, local)).full_tensor()
        self._collectives.bytes_exchanged += whole.nbytes
        return whole.to(local.device).reshape(-1, len(flats)).T.contiguous().unbind()

    def own_part(self, shard: Shard, flat: Tensor) -> Tensor:
        """The inverse of `assemble`."""
        parameter = cast(DTensor, shard.parameter)
        mesh = parameter.device_mesh
        whole = DTensor.from_local(flat.view(whole_shape(shard)), mesh, [Replicate()] * mesh.ndim)
        return whole.redistribute(placements=parameter.placements).to_local().reshape(-1)

    def by_tensor(
        self, shards: Sequence[Shard], table: NDArray[np.float64], most_shards: int
    ) -> TensorTable:
        """From a row per shard to a row for each tensor of any rank.

        The last column becomes the largest of a tensor's shards, and the others their sums. All
        flat shards count as one tensor.
        """
        if self.alone and not any(map(is_flat, shards)):
            return TensorTable(table, np.ones(len(table)), np.arange(len(table)))
        mine = np.zeros((max(most_shards, 1), 2 + table.shape[1]))
        counts: Counter[Hashable] = Counter()
        for row, shard, numbers in zip(mine, shards, table, strict=False):
            # Ranks that share a tensor name it alike: by its holders, and its place among theirs.
            holders: Hashable = self._collectives.rank
            share, weight = self.share(shard.sharding), 1.0
            if is_flat(shard):
                holders, weight = None, share
            elif is_split(shard):
                holders, weight = cast(Sharding, shard.sharding).ranks, 1 / _copies_on_mesh(shard)
            counts[holders] += holders is not None
            row[:2] = 1 + digest(holders, counts[holders]), share / weight
            row[2:-1], row[-1] = weight * numbers[:-1], numbers[-1]
        rows = self.all_gather(mine.ravel()).reshape(-1, mine.shape[1])
        rows = rows[rows[:, 0] > 0]
        names, firsts, tensors = np.unique(rows[:, 0], return_index=True, return_inverse=True)
        merged = np.zeros((len(names), table.shape[1]))
        np.add.at(merged[:, :-1], tensors, rows[:, 2:-1])
        np.maximum.at(merged[:, -1], tensors, rows[:, -1])
        return TensorTable(merged, rows[firsts, 1], np.searchsorted(names, mine[: len(shards), 0]))


def is_flat(shard: Shard) -> bool:
    """Whether a wrapper has cut it without regard to its shape, as FSDP1 and DeepSpeed do."""
    return cast(Sharding, shard.sharding).is_flat or is_flattened(shard.parameter)


def is_split(shard: Shard) -> bool:
    """Whether this rank shares a tensor, of known shape, with others that hold other parts."""
    sharding = cast(Sharding, shard.sharding)
    return isinstance(shard.parameter, DTensor) and len(sharding.replicated) < len(sharding.axes)


def whole_shape(shard: Shard) -> torch.Size:
    """A complex parameter's last axis of 2 is kept."""
    if not is_split(shard):
        return shard.shape
    return shard.parameter.shape + shard.shape[shard.parameter.ndim :]


def _copies_on_mesh(shard: Shard) -> int:
    return math.prod(map(len, cast(Sharding, shard.sharding).replicated))
