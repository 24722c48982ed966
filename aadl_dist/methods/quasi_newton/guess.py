"""The initial inverse Hessian: each tensor whitened by the moments of the gradient's changes.

Those changes have length 1 over the whole model.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aadl_dist.distributed.exchange import Exchange, is_flat, whole_shape
from aadl_dist.methods.kronecker.factors import TINY, Form, Kronecker, even_block, matrix_shape
from aadl_dist.methods.kronecker.owners import Owners
from aadl_dist.methods.quasi_newton.space import Part
from aadl_dist.options import Options
from aadl_dist.storage.shards import Shard, shaped_like
from aadl_dist.storage.vectors import Slots

# The shapes of saved factors follow from these three.
LARGEST_BLOCK, ASPECT, NARROWEST_CUT = 128, 8, 16
SAMPLE_FLOOR = 0.03
DECAY = 0.93  # of the moments, with each pair
REFRESH = 8  # pairs between eigendecompositions, once the moments have settled
# The guess grows bolder as it learns, from the first value towards the second: bold early moves
# end in poor minima, and only an ill-conditioned problem is still running late.
EXPONENTS = (0.42, 0.72)
FLOORS = (0.12, 0.006)  # no direction counts as flatter than this share of the typical one
HALFWAY = 60


class Strength(NamedTuple):
    """A direction of variance v is scaled by (v + floor) ** -exponent."""

    floor: float
    exponent: float

    @classmethod
    def after(cls, pairs: int, size: int) -> "Strength":
        progress = pairs / (pairs + HALFWAY)
        floor = FLOORS[0] * (FLOORS[1] / FLOORS[0]) ** progress
        return cls(floor**2 / size, EXPONENTS[0] + (EXPONENTS[1] - EXPONENTS[0]) * progress)

    def scales(self, variances: Tensor) -> Tensor:
        """Outside the power, the floor would not hide the eigenvalues' rounding."""
        return (variances + self.floor).log_().mul_(-self.exponent).exp_()  # 4x as fast as pow

    def in_eigenbases(self, factors: Kronecker) -> Tensor:
        rows, columns = factors.rows.variances(), factors.columns.variances()
        if factors.form.column_block:
            columns = columns / columns.sum(1, keepdim=True).clamp_(min=TINY)
        return self.scales(rows * columns.mT)


class Guess:
    """Long vectors and flat shards have no shape to exploit, and keep a variance per entry."""

    def __init__(self, parts: Sequence[Part], shards: Sequence[Shard], options: Options) -> None:
        self.owners = Owners(shards, _form_of, SAMPLE_FLOOR, options)
        views: dict[int, Any] = {
            shard.number: (part, first, second)
            for part in parts
            for shard, first, second in zip(
                part.bucket.shards, part.firsts, part.seconds, strict=True
            )
        }
        self._changes, self._targets = (
            self.owners.pick([views[shard.number][n] for shard in shards]) for n in (1, 2)
        )
        # FSDP1 gathers a checkpoint by its keys, so an empty flat shard shows them too.
        self._shapeless: list[Any] = [
            (shard, torch.zeros_like(views[shard.number][1]), *views[shard.number][1:])
            for shard in shards
            if is_flat(shard) or (whole_shape(shard).numel() and _form_of(shard) is None)
        ]

    def slots(self) -> Slots:
        return self.owners.slots() | {
            id(shard.parameter): {"variances": shaped_like(shard.parameter, variances)}
            for shard, variances, *_ in self._shapeless
        }

    def tensors(self) -> list[Tensor]:
        return [*self.owners.tensors(), *(variances for _, variances, *_ in self._shapeless)]

    def learn(self, ranks: Exchange, count: int) -> None:
        """From the `count`-th change, which is in `first`."""
        weight = (1 - DECAY) / (1 - DECAY**count)
        if count == 1:
            self.owners.reset()
        for _, variances, change, _ in self._shapeless:
            variances.lerp_(change.square(), weight)
        self.owners.apply(
            ranks, lambda f, y: f.learn(f.rotate(y), weight), self._changes, writes=False
        )
        if count % min(REFRESH, max(count // REFRESH, 1)) == 0:
            self.owners.refresh()
        self.owners.back_up(ranks)

    def multiply(self, ranks: Exchange, strength: Strength) -> float:
        """Apply it to `second`. Returns this rank's share of y · H y, for the y in `first`."""
        terms = []

        def whiten(factors: Kronecker, targets: Tensor, changes: Tensor) -> Tensor:
            scales = strength.in_eigenbases(factors)
            terms.append((factors.rotate(changes).square() * scales).sum())
            return factors.rotate_back(factors.rotate(targets).mul_(scales))

        self.owners.apply(ranks, whiten, self._targets, self._changes)
        for shard, variances, change, target in self._shapeless:
            scales = strength.scales(variances)
            target.mul_(scales)
            terms.append(scales.mul_(change).mul_(change).sum() * ranks.share(shard.sharding))
        return sum(torch.stack([term.to(terms[0]) for term in terms]).tolist()) if terms else 0.0

    def blocks(self, strength: Strength) -> Iterator[tuple[Shard, Tensor]]:
        """Of the guess as a matrix: this rank's diagonal entries, and its own tensors' blocks."""
        for shard, variances, *_ in self._shapeless:
            yield shard, strength.scales(variances).flatten()
        for factors, shards in self.owners.batches():
            for place, scales in enumerate(strength.in_eigenbases(factors)):
                yield shards[place], factors.as_matrix(place, scales)


def _form_of(shard: Shard) -> Form | None:
    rows, columns = matrix_shape(whole_shape(shard))
    if is_flat(shard) or (columns == 1 and _block(rows, 1) <= 1):
        return None
    return Form(rows, columns, _block(rows, columns), _block(columns, rows) * (columns > 1))


def _block(length: int, other: int) -> int:
    """A side much longer than the other has too few samples for more than its diagonal."""
    if length <= min(LARGEST_BLOCK, ASPECT * max(other, ASPECT)):
        return length
    return 1 if other < NARROWEST_CUT else even_block(length, min(LARGEST_BLOCK, other))
