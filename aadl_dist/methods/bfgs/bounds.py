"""How much of a move may be taken: overall, per tensor, and per entry of a positive tensor."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aadl_dist.distributed.exchange import Exchange, is_flat, whole_shape
from aadl_dist.methods.bfgs.transfers import widest_dtype
from aadl_dist.methods.bfgs.workspace import Workspace
from aadl_dist.methods.window import Array
from aadl_dist.storage.shards import Shard
from aadl_dist.storage.vectors import Slots

# A move may be this many times as long as recent ones.
GROWTH = 3.0
# Beyond half of itself, a positive entry may lose this share of the optimizer's longest step.
CROSSING = 0.1
# A move of fewer units of rounding than this, in every tensor, is negligible.
RESOLUTION = 2.0


class Limits(NamedTuple):
    reach: float  # the length of recent moves
    pace: float  # the optimizer's longest step, per weight
    size: float  # the number of weights
    most_shards: int  # on any rank


class Allowance(NamedTuple):
    share: float  # of the move
    length: float  # of the whole move
    is_negligible: bool


class Bounds:
    """A tensor that has been positive from the start may hold variances or scales.

    Beyond zero their gradient is often finite and only the loss is NaN, so they approach it by
    halves. One that really has to cross is slowed once.
    """

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._flags = {
            id(shard.parameter): torch.zeros(1, device=shard.device)
            for shard in shards
            if whole_shape(shard).numel() and not is_flat(shard)
        }

    def slots(self) -> Slots:
        return {key: {"is_positive": flag} for key, flag in self._flags.items()}

    def bind(self, spaces: list[Workspace], device: torch.device) -> None:
        self._device = device
        self._shards = [shard for space in spaces for shard in space.bucket.shards]
        self._weights = [view for space in spaces for view in space.accepteds]
        self._moves = [view for space in spaces for view in space.seconds]
        self._sizes = np.array([shard.shape.numel() for shard in self._shards], float)
        self._roundings = np.array([torch.finfo(shard.dtype).eps for shard in self._shards])
        # Empty tensors have nothing to look at, and flat shards mix tensors of all kinds.
        self._flag_at = {
            index: self._flags[id(shard.parameter)]
            for index, shard in enumerate(self._shards)
            if id(shard.parameter) in self._flags
        }
        flags = self._read([flag[0] for flag in self._flag_at.values()])
        self._positive = [index for index, flag in zip(self._flag_at, flags, strict=True) if flag]

    def start(self, ranks: Exchange, most_shards: int) -> None:
        table = self._read([(weights <= 0).any() for weights in self._weights])[:, None]
        merged, _, places = ranks.by_tensor(self._shards, table, most_shards)
        self._mark([index for index in self._flag_at if not merged[places[index], 0]])

    @np.errstate(all="ignore")
    def allow(self, ranks: Exchange, limits: Limits, is_probe: bool) -> Allowance:
        """For the move in the second working vector. A probe goes as far as recent moves."""
        count = len(self._shards)
        losses = [self._largest_loss(index, CROSSING * limits.pace) for index in self._positive]
        norms = torch._foreach_norm([*self._moves, *self._weights]) if count else []
        numbers = self._read([*norms, *losses])
        table = np.zeros((count, 5))
        table[:, :2] = numbers[: 2 * count].reshape(2, count).T ** 2
        table[:, 2] = self._sizes
        table[:, 3] = table[:, 0] / self._roundings**2
        table[self._positive, 4] = numbers[2 * count :]
        merged, shares, places = ranks.by_tensor(self._shards, table, limits.most_shards)
        moves, weights, sizes, in_roundings, loss = merged.T
        length = math.sqrt(math.fsum(shares * moves))
        if not 0 < length < math.inf:
            return Allowance(0.0, 0.0, True)

        if crossed := [index for index in self._positive if loss[places[index]] == math.inf]:
            self._mark([index for index in self._positive if index not in crossed])
        sizes = np.minimum(sizes, limits.size)  # flat shards are padded
        typical = max(limits.pace, limits.reach / math.sqrt(limits.size))
        allowed = np.maximum(weights / 4, (GROWTH * typical) ** 2 * sizes)
        share = min(
            limits.reach / length if is_probe else min(1.0, GROWTH * limits.reach / length),
            math.sqrt(np.min(allowed / moves, where=moves > 0, initial=math.inf)),
            np.min(1 / loss, where=(loss > 0) & (loss < math.inf), initial=math.inf),
        )
        resolved = RESOLUTION**2 * np.maximum(weights, limits.pace**2 * sizes)
        return Allowance(float(share), length, bool((share**2 * in_roundings <= resolved).all()))

    def _largest_loss(self, index: int, slack: float) -> Tensor:
        """As a multiple of what an entry may lose. Infinite once any has crossed zero."""
        weights, move = self._weights[index], self._moves[index]
        if not weights.numel():
            return move.new_zeros(())
        return torch.where(weights > 0, move / (-slack - weights / 2), math.inf).max()

    def _mark(self, positive: list[int]) -> None:
        self._positive, chosen = positive, set(positive)
        for index, flag in self._flag_at.items():
            flag.fill_(index in chosen)

    def _read(self, scalars: list[Tensor]) -> Array:
        if not scalars:
            return np.zeros(0)
        if len({scalar.device for scalar in scalars}) > 1:
            scalars = [scalar.to(self._device) for scalar in scalars]
        return torch.stack(scalars).to(widest_dtype(self._device)).numpy(force=True)
