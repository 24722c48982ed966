"""The first guess at the inverse Hessian: which tensors are whitened together, and how."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from aadl_dist.distributed.exchange import Exchange, is_flat, is_split, whole_shape
from aadl_dist.methods.bfgs.whitening import (
    Covariance,
    Elementwise,
    Kronecker,
    Strength,
    block_size,
)
from aadl_dist.options import Options
from aadl_dist.storage.shards import Shard
from aadl_dist.storage.vectors import CPU_CHUNK, DEVICE_CHUNK, Slots

# The moments forget this much of themselves with each pair.
DECAY = 0.93
# Pairs between eigendecompositions, once the moments have settled.
REFRESH = 8
# With more weights than this, a refresh costs more than the rest of a step.
LARGE_MODEL = 1 << 17
# The guess grows bolder as it learns, from the first value towards the second: bold early moves
# end in poor minima, and only an ill-conditioned problem is still running late.
EXPONENTS = (0.42, 0.72)
FLOORS = (0.12, 0.006)  # no direction counts as flatter than this share of the typical one
HALFWAY = 60

# Each shard's part of the two working vectors, by its parameter's id.
Views = dict[int, tuple[Tensor, Tensor]]


@dataclass
class Lessons:
    """The pairs that the guess has learnt from."""

    count: int = 0
    refreshed_at: int = 0
    total: float = 0.0  # of the decayed weights

    def add(self) -> float:
        """The new pair's share of the running moments. The first one's is 1."""
        self.count += 1
        self.total = DECAY * self.total + 1
        return 1 / self.total

    def take_refresh(self, size: float) -> bool:
        """Whether one is due. They come sooner at first, while each pair changes the moments."""
        period = self.count // (2 if size > LARGE_MODEL else REFRESH)
        due = self.count - self.refreshed_at >= min(REFRESH, max(1, period))
        self.refreshed_at = self.count if due else self.refreshed_at
        return due

    def strength(self, size: float) -> Strength:
        """For a model of `size` weights. It changes only with a refresh."""
        progress = self.refreshed_at / (self.refreshed_at + HALFWAY)
        floor = FLOORS[0] * (FLOORS[1] / FLOORS[0]) ** progress
        return Strength(floor**2 / size, EXPONENTS[0] + (EXPONENTS[1] - EXPONENTS[0]) * progress)


class Batch:
    """Tensors that one set of kernels whitens."""

    def __init__(self, shards: list[Shard], like: Tensor) -> None:
        self.shards, self.is_split = shards, is_split(shards[0])
        shapes = [whole_shape(shard) for shard in shards]
        self._sizes = [shape.numel() for shape in shapes]
        matrix = _as_matrix(shards[0])
        self.kernel: Elementwise | Covariance | Kronecker
        if matrix is None:
            self.kernel = Elementwise(shapes, like)
        elif matrix[1] == 1:
            self.kernel = Covariance(len(shards), matrix[0], like)
        else:
            self.kernel = Kronecker(len(shards), *matrix, like)
        self.kernel.reset()  # a checkpoint lacks the parameters that never moved

    def bind(self, views: Views) -> None:
        self._changes, self._targets = zip(
            *(views[id(shard.parameter)] for shard in self.shards), strict=True
        )
        self.kernel.derive()

    def learn(self, ranks: Exchange, weight: float) -> None:
        self._learn(self._gather(ranks)[0], weight)

    def whiten(self, ranks: Exchange, weight: float, refreshes: bool, strength: Strength) -> Tensor:
        kernel, (changes, targets) = self.kernel, self._gather(ranks)
        change = self._learn(changes, weight)
        if refreshes:
            del change  # each of these is as large as the batch
            kernel.refresh()
            change = kernel.rotate(_join(changes))
        curvature = change.square_().mul_(kernel.scales(strength)).sum()
        del change
        whitened = kernel.rotate_back(kernel.rotate(_join(targets)).mul_(kernel.scales(strength)))
        parts = whitened.split_with_sizes(self._sizes) if len(targets) > 1 else (whitened,)
        if self.is_split:
            parts = tuple(map(ranks.own_part, self.shards, parts))
        torch._foreach_copy_(self._targets, parts)
        return curvature

    def _gather(self, ranks: Exchange) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        if not self.is_split:
            return self._changes, self._targets
        parts = zip(self._changes, self._targets, strict=True)
        changes, targets = zip(*map(ranks.assemble, self.shards, parts), strict=True)
        return changes, targets

    def _learn(self, changes: Sequence[Tensor], weight: float) -> Tensor:
        if weight == 1:
            self.kernel.reset()
        change = self.kernel.rotate(_join(changes))
        if weight:
            self.kernel.learn(change, weight)
        return change


class FirstGuess:
    """Every rank that holds a part of a tensor keeps all of that tensor's factors.

    So any rank can save them, and a checkpoint needs no resharding.
    """

    def __init__(self, shards: Sequence[Shard], options: Options) -> None:
        kinds: dict[Hashable, list[Shard]] = defaultdict(list)
        for shard in shards:
            # FSDP1 gathers a checkpoint by its keys, so an empty flat shard shows them too.
            if whole_shape(shard).numel() or is_flat(shard):
                kind = shard.sharding, is_split(shard), shard.dtype, shard.device
                kinds[kind, _as_matrix(shard)].append(shard)
        self._batches = []
        for members in kinds.values():
            dtype = torch.promote_types(members[0].dtype, torch.float32)
            like = torch.empty(0, dtype=dtype, device=options.history_device or members[0].device)
            limit = CPU_CHUNK if like.device.type == "cpu" else DEVICE_CHUNK
            self._batches += [Batch(packed, like) for packed in _pack(members, limit)]

    def slots(self) -> Slots:
        return {
            id(shard.parameter): slots
            for batch in self._batches
            for shard, slots in zip(batch.shards, batch.kernel.slots(), strict=True)
        }

    def bind(self, views: Views) -> None:
        for batch in self._batches:
            batch.bind(views)

    def learn(self, ranks: Exchange, weight: float) -> None:
        """From the change in the first working vector."""
        for batch in self._batches:
            batch.learn(ranks, weight)

    def whiten(
        self, ranks: Exchange, weight: float, refreshes: bool, strength: Strength
    ) -> list[tuple[float, Tensor]]:
        """Learn, unless `weight` is 0, and multiply the second working vector by the guess H.

        Returns this rank's terms of y · H y for the first working vector, each with its share.
        """
        return [
            (
                ranks.share_of_whole(batch.shards[0]),
                batch.whiten(ranks, weight, refreshes, strength),
            )
            for batch in self._batches
        ]


def _as_matrix(shard: Shard) -> tuple[int, int] | None:
    """Its rows and columns, or None if it is whitened element by element."""
    if is_flat(shard):
        return None
    shape = [length for length in whole_shape(shard) if length != 1] or [1]
    rows, columns = shape[0], math.prod(shape[1:])
    return None if columns == 1 and block_size(rows, 1) == 1 else (rows, columns)


def _pack(shards: list[Shard], limit: int) -> Iterator[list[Shard]]:
    batch: list[Shard] = []
    total = 0
    for shard in shards:
        size = whole_shape(shard).numel()
        if batch and total + size > limit:
            yield batch
            batch, total = [], 0
        batch.append(shard)
        total += size
    yield batch


def _join(flats: Sequence[Tensor]) -> Tensor:
    return flats[0] if len(flats) == 1 else torch.cat(list(flats))
