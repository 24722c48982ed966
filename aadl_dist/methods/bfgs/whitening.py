"""Whitening tensors by the second moments of their gradient's changes.

All kinds take some whole tensors laid end to end. Changes have length 1 over the whole model,
and `weight` is the newest one's share of the running moments.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from aadl_dist.methods.bfgs.side import Side

LARGEST_BLOCK = 128
# A side much longer than the other has too few samples for more than its diagonal.
ASPECT = 8
NARROWEST_CUT = 16
# Added to one side's relative variances before they weigh the samples of the other.
SAMPLE_FLOOR = 0.03
TINY = 1e-30
# Scales of up to so many weights are kept between refreshes, where kernel launches are the cost.
KEPT_SCALES = 1 << 14


class Strength(NamedTuple):
    """A direction of variance v is scaled by (v + floor) ** -exponent."""

    floor: float
    exponent: float

    def scales(self, variances: Tensor) -> Tensor:
        """In place. Outside the power, the floor would not hide the eigenvalues' rounding."""
        return variances.add_(self.floor).log_().mul_(-self.exponent).exp_()  # 4x as fast as pow


def block_size(length: int, other: int) -> int:
    """Of the diagonal blocks in which a side's covariance is kept."""
    if length <= min(LARGEST_BLOCK, ASPECT * max(other, ASPECT)):
        return length
    if other < NARROWEST_CUT:
        return 1
    return math.ceil(length / math.ceil(length / min(LARGEST_BLOCK, other)))


class Elementwise:
    """For tensors without a shape to exploit."""

    def __init__(self, shapes: list[torch.Size], like: Tensor) -> None:
        self._shapes = shapes
        self._sizes = [shape.numel() for shape in shapes]
        self._moments = like.new_zeros(sum(self._sizes))

    def slots(self) -> list[dict[str, Tensor]]:
        parts = zip(self._moments.split_with_sizes(self._sizes), self._shapes, strict=True)
        return [{"variances": part.view(shape)} for part, shape in parts]

    def derive(self) -> None:
        pass

    def rotate(self, flat: Tensor) -> Tensor:
        return flat  # so the caller's work in place overwrites it

    def rotate_back(self, rotated: Tensor) -> Tensor:
        return rotated

    def reset(self) -> None:
        self._moments.zero_()

    def learn(self, rotated: Tensor, weight: float) -> None:
        self._moments.mul_(1 - weight).addcmul_(rotated, rotated, value=weight)

    def refresh(self) -> None:
        pass

    def scales(self, strength: Strength) -> Tensor:
        return strength.scales(self._moments.clone())


class Covariance:
    """For short vectors of one length."""

    def __init__(self, count: int, length: int, like: Tensor) -> None:
        self._shape = (count, 1, length)
        self._side = Side(count, length, length, like)

    def slots(self) -> list[dict[str, Tensor]]:
        return [{"rows": rows} for rows in self._side.state]

    def derive(self) -> None:
        self._scales: Tensor | None = None

    def rotate(self, flat: Tensor) -> Tensor:
        return torch.bmm(flat.view(self._shape), self._side.basis)

    def rotate_back(self, rotated: Tensor) -> Tensor:
        return torch.bmm(rotated, self._side.inverse).view(-1)

    def reset(self) -> None:
        self._side.reset()

    def learn(self, rotated: Tensor, weight: float) -> None:
        self._side.learn(rotated.mT, weight)

    def refresh(self) -> None:
        self._side.refresh()
        self.derive()

    def scales(self, strength: Strength) -> Tensor:
        if self._scales is None:
            self._scales = strength.scales(self._side.variances().mT.clone())
        return self._scales


class Kronecker:
    """For matrices of one shape: the covariance of their rows times that of their columns."""

    def __init__(self, count: int, rows: int, columns: int, like: Tensor) -> None:
        self._shape = (count, rows, columns)
        self._rows = Side(count, rows, block_size(rows, columns), like)
        self._columns = Side(count, columns, block_size(columns, rows), like)
        self._padding = (0, self._columns.length - columns, 0, self._rows.length - rows)

    def slots(self) -> list[dict[str, Tensor]]:
        sides = zip(self._rows.state, self._columns.state, strict=True)
        return [{"rows": rows, "columns": columns} for rows, columns in sides]

    def derive(self) -> None:
        """What follows from the saved state, and is too dear to work out at every step."""
        rows, columns = self._rows.variances(), self._columns.variances()
        self._row_shares = rows / rows.sum(1, keepdim=True).clamp_(min=TINY)
        self._column_variances = columns.mT
        self._scales: Tensor | None = None
        self._row_weights, self._column_weights = _sample_weights(rows), _sample_weights(columns).mT

    def rotate(self, flat: Tensor) -> Tensor:
        matrices = flat.view(self._shape)
        if any(self._padding):
            matrices = pad(matrices, self._padding)
        matrices = self._rows.rotate(matrices)
        return self._columns.rotate(matrices)

    def rotate_back(self, rotated: Tensor) -> Tensor:
        rotated = self._rows.rotate(rotated, back=True)
        rotated = self._columns.rotate(rotated, back=True)
        if any(self._padding):
            rotated = rotated[:, : self._shape[1], : self._shape[2]]
        return rotated.reshape(-1)

    def reset(self) -> None:
        self._rows.reset()
        self._columns.reset()
        self.derive()

    def learn(self, rotated: Tensor, weight: float) -> None:
        """Each side sees samples whitened by the other, or a few stiff directions would be all."""
        lengths = _lengths(rotated)
        self._rows.learn(_with_lengths(rotated * self._column_weights, lengths), weight)
        self._columns.learn(_with_lengths(rotated * self._row_weights, lengths).mT, weight)

    def refresh(self) -> None:
        self._rows.refresh()
        self._columns.refresh()
        self.derive()

    def scales(self, strength: Strength) -> Tensor:
        scales = self._scales
        if scales is None:
            scales = strength.scales(self._row_shares * self._column_variances)
            self._scales = scales if scales.numel() <= KEPT_SCALES else None
        return scales


def _sample_weights(variances: Tensor) -> Tensor:
    relative = variances / variances.mean(1, keepdim=True).clamp_(min=TINY)
    return relative.add_(SAMPLE_FLOOR).rsqrt_()


def _lengths(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)


def _with_lengths(matrices: Tensor, lengths: Tensor) -> Tensor:
    return matrices.mul_(lengths / _lengths(matrices).clamp_(min=TINY))
