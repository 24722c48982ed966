"""The covariance of a matrix's entries, as that of its rows times that of its columns."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from aadl_dist.methods.kronecker.side import Side

TINY = 1e-30


class Form(NamedTuple):
    """A tensor seen as a matrix, and the blocks in which each `Side` is kept."""

    rows: int
    columns: int
    row_block: int
    column_block: int

    @property
    def cost(self) -> int:
        return self.rows * self.columns * (1 + self.row_block + self.column_block)


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """The first axis that is longer than 1, against the rest."""
    rows, *rest = [length for length in shape if length != 1] or [1]
    return rows, math.prod(rest)


def even_block(length: int, largest: int) -> int:
    return math.ceil(length / math.ceil(length / largest)) if length else 0


def lengths(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)


class Kronecker:
    """The factors of `count` matrices of one form. `floor` is added to relative variances."""

    def __init__(self, count: int, form: Form, floor: float, like: Tensor) -> None:
        self.form, self._floor = form, floor
        self.rows = Side(count, form.rows, form.row_block, like)
        self.columns = Side(count, form.columns, form.column_block, like)
        self._padding = (0, self.columns.length - form.columns, 0, self.rows.length - form.rows)
        self.reset()

    def slots(self) -> list[dict[str, Tensor]]:
        """Each matrix's part of the state."""
        pairs = zip(self.rows.state, self.columns.state, strict=True)
        named = ({"rows": rows, "columns": columns} for rows, columns in pairs)
        return [{name: part for name, part in each.items() if part.numel()} for each in named]

    def reset(self) -> None:
        self.rows.reset()
        self.columns.reset()
        self.derive()

    def derive(self) -> None:
        """What follows from the saved state, and is too dear to work out at every step."""
        rows, columns = self.rows.variances(), self.columns.variances()
        self.roots: dict[Side, Tensor] = {}
        self.has_learnt = rows.any(1, keepdim=True) & columns.any(1, keepdim=True)
        self._row_weights, self._column_weights = self._weights(rows), self._weights(columns).mT

    def as_matrix(self, place: int, eigenvalues: Tensor) -> Tensor:
        """The operator with one matrix's eigenbases, on a flat vector of its entries."""
        rows = self.rows.basis(place)[: self.form.rows]
        columns = self.columns.basis(place)[: self.form.columns]
        scaled = torch.kron(rows, columns).view(-1, rows.shape[1], columns.shape[1]) * eigenvalues
        return (rows @ (scaled @ columns.T)).flatten(1)

    def rotate(self, matrices: Tensor) -> Tensor:
        """Into the eigenbases."""
        return self.rows.rotate(self.columns.rotate(self._padded(matrices).mT).mT)

    def rotate_back(self, rotated: Tensor) -> Tensor:
        return self._cropped(self.rows.rotate(self.columns.rotate(rotated.mT, True).mT, True))

    def whiten(self, matrices: Tensor) -> Tensor:
        """By the inverse roots of the sides that have blocks, in half the time of two rotations."""
        if not self.roots:
            sides = (self.columns, self._column_weights), (self.rows, self._row_weights)
            self.roots = {side: side.with_eigenvalues(w) for side, w in sides if side.has_blocks}
        matrices = self._padded(matrices)
        for side in (self.columns, self.rows):
            matrices = matrices.mT
            matrices = side.multiply(self.roots[side], matrices) if side.has_blocks else matrices
        return self._cropped(matrices)

    def learn(self, rotated: Tensor, weight: float) -> None:
        """Each side sees samples whitened by the other, or a few loud directions would be all."""
        sizes = lengths(rotated)

        def whitened_by(weights: Tensor) -> Tensor:
            samples = rotated * weights
            return samples.mul_(sizes / lengths(samples).clamp_(min=TINY))

        if self.form.row_block:
            self.rows.learn(whitened_by(self._column_weights), weight)
        if self.form.column_block:
            self.columns.learn(whitened_by(self._row_weights).mT, weight)

    def refresh(self) -> bool:
        succeeded = self.rows.refresh() & self.columns.refresh()
        self.derive()
        return succeeded

    def _padded(self, matrices: Tensor) -> Tensor:
        return pad(matrices, self._padding) if any(self._padding) else matrices

    def _cropped(self, padded: Tensor) -> Tensor:
        return padded[:, : self.form.rows, : self.form.columns] if any(self._padding) else padded

    def _weights(self, variances: Tensor) -> Tensor:
        relative = variances / variances.mean(1, keepdim=True).clamp_(min=TINY)
        return relative.add_(self._floor).rsqrt_()
