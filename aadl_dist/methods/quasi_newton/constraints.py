"""Which entries may move, and how far, in the units that the user has given.

An entry's unit is its size plus its group's learning rate. One whose gradient is exactly 0 is
held. One that the loop wrote back after our move is at an active bound, and stays there until the
gradient points inwards (Bertsekas, 1982). The direction marks such an entry by ±AT_BOUND.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aadl_dist.distributed.exchange import Exchange
from aadl_dist.methods.quasi_newton.space import Part
from aadl_dist.storage.containers import Container, Containers
from aadl_dist.storage.shards import whole_shape

AT_BOUND = 2.0**-126  # the least normal number of every dtype that a direction may have
# Beyond half of itself, a positive entry may lose this share of its group's learning rate.
CROSSING = 0.1


class Extent(NamedTuple):
    """The measurements of a direction, over all ranks."""

    slope: float
    length: float
    gradient: float  # the norm of the free entries' gradient
    size: float  # the largest entry, in its unit
    excess: float  # the largest entry, as a multiple of how far it may go
    has_bounds: bool
    has_crossed: bool  # a tensor that had always been positive is so no longer


def active_bounds(direction: Tensor) -> Tensor:
    return direction.abs() == AT_BOUND


def trial_point(part: Part, direction: Tensor, length: float, has_bounds: bool) -> Tensor:
    """Return x₀ + α d, rounded to the weights' dtype."""
    if not length:
        return part.accepted
    direction = direction.masked_fill(active_bounds(direction), 0) if has_bounds else direction
    point = torch.add(part.accepted.to(part.first.dtype), direction, alpha=length)
    return point.to(part.accepted.dtype)


def mark_bounds(part: Part, direction: Tensor, expected: Tensor) -> None:
    """Mark the bounds that the loop has enforced at the point that is about to be accepted."""
    edit = expected - part.first
    direction.copy_(torch.where(edit != 0, edit.sign() * AT_BOUND, direction))


def free_gradient(part: Part, direction: Tensor, has_bounds: bool) -> None:
    """Write the gradient into `second`, without the entries that press against a bound."""
    part.second.copy_(part.gradient)
    if has_bounds:
        part.second.masked_fill_(_is_pressed(part, direction), 0)


def outwards(part: Part, direction: Tensor) -> Tensor:
    """Return the negative gradient in the entries that it presses against their bounds."""
    return part.gradient.neg().mul_(_is_pressed(part, direction))


def _is_pressed(part: Part, direction: Tensor) -> Tensor:
    return active_bounds(direction) & (direction.sign() * part.gradient < 0)


def units(part: Part, lr: float) -> Tensor:
    return part.accepted.to(part.first.dtype).abs().add_(lr)


class Positives:
    """Tracks the tensors that have always been positive, which may hold variances or scales.

    Beyond zero their gradient is often finite and only the loss is NaN, so without a loss they
    approach it by halves. One that really has to cross is slowed once.
    """

    def __init__(self, parts: Sequence[Part]) -> None:
        self._places = {
            shard.number: (part, place, torch.ones(1, device=part.first.device))
            for part in parts
            for place, shard in enumerate(part.bucket.shards)
            if whole_shape(shard).numel() and not shard.flat
        }
        self._known: list[tuple[Part, int]] = []

    def containers(self) -> Containers:
        outline = torch.empty(1, device="meta")
        return {
            id(part.bucket.shards[place].parameter): {"is_positive": Container(outline, "", [flag])}
            for part, place, flag in self._places.values()
        }

    def review(self, ranks: Exchange, afresh: bool) -> None:
        """Find out which tensors are still positive. All ranks must call it together."""
        said = [
            (part.bucket.shards[n], bool((afresh or flag) and (_accepted(part, n) > 0).all()))
            for part, n, flag in self._places.values()
        ]
        self._known = []
        for index, holders in ranks.census(said):
            if ranks.rank in holders:
                part, place, flag = self._places[index]
                flag.fill_(all(holders.values()))
                self._known += [(part, place)] * all(holders.values())

    def drains(self, part: Part, lr: float) -> list[Tensor]:
        """Return how far `second` goes towards 0 in each tensor, or infinity if it has crossed."""
        pairs = ((_accepted(p, n), p.seconds[n]) for p, n in self._known if p is part)
        return [
            torch.where(weights > 0, move / (weights / -2 - CROSSING * lr), torch.inf).max()
            for weights, move in pairs
            if weights.numel()
        ]


def confine(
    ranks: Exchange,
    parts: Sequence[Part],
    spare: int,
    rates: Sequence[float],
    has_bounds: bool,
    margins: Sequence[float],
    positives: Positives | None,
) -> Extent:
    """Make what is in `second` the direction, without the entries that may not move.

    The trust region lets an entry go as far as its own size plus its group's margin.
    """
    mine = np.zeros(len(Extent._fields))
    for part in parts:
        direction, move, gradient = part.change_rows[spare], part.second, part.gradient
        lr, stays = rates[part.bucket.group], None
        if has_bounds:
            is_active, side = active_bounds(direction), direction.sign()
            gradient = gradient.masked_fill(is_active & (side * gradient < 0), 0)
            stays = is_active & ((gradient == 0) | (side * move >= 0))
            move.masked_fill_(stays, 0)
        move.masked_fill_(gradient == 0, 0)
        direction.copy_(move if stays is None else torch.where(stays, direction, move))
        gram = part.products([move, gradient]).view(-1)
        drains = positives.drains(part, lr) if positives else []
        move.abs_()
        peaks: list[Any] = [
            _largest_share(part, lr),
            _largest_share(part, margins[part.bucket.group]),
        ]
        peaks += drains if stays is None else [stays.any(), *drains]
        length, slope, _, norm, size, excess, *rest = torch.cat([gram, torch.stack(peaks)]).tolist()
        bounds = rest.pop(0) if has_bounds else 0
        excess = max([excess, *(drain for drain in rest if drain < math.inf)])
        mine[:3] += ranks.share(part.sharding) * np.array([slope, length, norm])
        mine[3:] = np.maximum(mine[3:], [size, excess, bounds, math.inf in rest])
    rows = ranks.all_gather(mine)
    (slope, length, norm), peaks = rows[:, :3].sum(0).tolist(), rows[:, 3:].max(0).tolist()
    size, excess, bounds, crossed = peaks
    return Extent(
        slope, math.sqrt(length), math.sqrt(norm), size, excess, bool(bounds), bool(crossed)
    )


def _largest_share(part: Part, margin: float) -> Tensor:
    """Return the largest ratio of an entry of `second` to its weight's size plus the margin."""
    sizes = part.first.copy_(part.accepted).abs_().add_(margin)
    return torch.div(part.second, sizes, out=sizes).max()


def _accepted(part: Part, place: int) -> Tensor:
    return part.bucket.views("accepted")[place]
