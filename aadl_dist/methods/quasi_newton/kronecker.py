"""The covariance of a matrix's entries, as that of its rows times that of its columns.

Each rank keeps the factors of the part that it holds, as under the preconditioner.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from aadl_dist.methods.quasi_newton.side import Side, state_shape
from aadl_dist.storage.containers import Container
from aadl_dist.storage.matrices import (
    COLUMNS,
    ROWS,
    STACK,
    Matrix,
    even_block,
    fitting_block,
    lengths,
)

# The shapes of saved factors follow from these three.
LARGEST_BLOCK, ASPECT, NARROWEST_CUT = 128, 8, 16
SAMPLE_FLOOR = 0.03  # added to the relative variances by which samples are whitened
TINY = 1e-30
NAMES = {ROWS: "rows", COLUMNS: "columns"}


class Plan(NamedTuple):
    """What one matrix keeps. Those that agree on `form` can share a `Kronecker`."""

    matrix: Matrix
    blocks: tuple[int, ...]  # of the rows and of the columns
    containers: dict[str, Container]

    @classmethod
    def of(cls, matrix: Matrix) -> "Plan | None":
        """Return None for a long vector, which has no shape to exploit."""
        _, rows, columns = matrix.whole
        if columns == 1 and _block(rows, 1) <= 1:
            return None
        blocks, containers = [], {}
        for side, block in ((ROWS, _block(rows, columns)), (COLUMNS, _block(columns, rows))):
            if side == COLUMNS and columns == 1:
                blocks.append(0)
                continue
            shape, length = state_shape(matrix.whole[side], block), matrix.shape[side]
            axes = matrix.axes_cutting(STACK, side)
            room = containers[NAMES[side]] = Container.divided(
                matrix.shard, shape, axes, len(shape) - 1
            )
            blocks.append(_fitting(length, block, room.capacity))
        return cls(matrix, tuple(blocks), containers)


class Kronecker:
    """The factors of some matrices of one form."""

    def __init__(self, plans: Sequence[Plan], like: Tensor) -> None:
        self.plans, (matrix, blocks, _) = plans, plans[0]
        stack, rows, columns = matrix.shape
        self.shape, self.has_columns = (stack * rows, columns), blocks[1] > 0
        self.rows = Side(len(plans), stack * rows, blocks[0] * stack, like)
        self.columns = Side(len(plans), columns, blocks[1], like)
        # Ranks add up a side if they hold different parts of the other.
        self.groups = {ROWS: matrix.groups_cutting(COLUMNS), COLUMNS: matrix.groups_cutting(ROWS)}
        self.sides = {ROWS: self.rows, COLUMNS: self.columns}
        self._padding = (0, self.columns.length - columns, 0, self.rows.length - stack * rows)
        for index, plan in enumerate(plans):
            for side, name in NAMES.items():
                if name in plan.containers:
                    plan.containers[name].contents.append(self.sides[side].state[index])
        self.derive()

    def reset(self) -> None:
        self.rows.state.zero_()
        self.columns.state.zero_()
        self.derive()

    def derive(self) -> None:
        """Work out what follows from the saved state."""
        self.rows.fill_blanks()
        self.columns.fill_blanks()
        self._row_weights = _weights(self.rows.variances())
        self._column_weights = _weights(self.columns.variances()).mT

    def variances(self) -> Tensor:
        """Return those of the entries in the eigenbases."""
        rows, columns = self.rows.variances(), self.columns.variances()
        # Both sides add up to the total variance, but one that is cut has only a part of it here.
        side, matrix = ROWS if self.groups[ROWS] else COLUMNS, self.plans[0].matrix
        total = self.sides[side].variances().sum(1, keepdim=True).clamp_(min=TINY)
        total *= matrix.whole[side] / (matrix.shape[side] or 1)
        return rows * (columns / total).mT

    def as_matrix(self, place: int, eigenvalues: Tensor) -> Tensor:
        """Return the operator with one matrix's eigenbases, on a flat vector of its entries."""
        rows = self.rows.basis(place)[: self.shape[0]]
        columns = self.columns.basis(place)[: self.shape[1]]
        scaled = torch.kron(rows, columns).view(-1, rows.shape[1], columns.shape[1]) * eigenvalues
        return (rows @ (scaled @ columns.T)).flatten(1)

    def rotate(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return the matrices in their eigenbases, stacked."""
        parts = [tensor.view(self.shape) for tensor in tensors]
        stacked = parts[0][None] if len(parts) == 1 else torch.stack(parts)
        padded = pad(stacked, self._padding) if any(self._padding) else stacked
        return self.rows.rotate(self.columns.rotate(padded.mT).mT)

    def rotate_back(self, rotated: Tensor, tensors: Sequence[Tensor]) -> None:
        padded = self.rows.rotate(self.columns.rotate(rotated.mT, True).mT, True)
        for tensor, matrix in zip(
            tensors, padded[:, : self.shape[0], : self.shape[1]], strict=True
        ):
            tensor.view(self.shape).copy_(matrix)

    def moments_of(self, rotated: Tensor) -> dict[int, Tensor]:
        """Return each side's moments, whitened by the other so that no few directions dominate."""
        sizes = lengths(rotated)

        def whitened_by(weights: Tensor) -> Tensor:
            samples = rotated * weights
            return samples.mul_(sizes / lengths(samples).clamp_(min=TINY))

        found = {ROWS: whitened_by(self._column_weights)}
        if self.has_columns:
            found[COLUMNS] = whitened_by(self._row_weights).mT
        return {s: self.sides[s].moments_of(x, bool(self.groups[s])) for s, x in found.items()}

    def shared(self, moments: dict[int, Tensor]) -> list[tuple[Any, list[Any], Tensor]]:
        """Return the moments that ranks add up, each with a key to sort by, and its groups."""
        return [
            ((plan.matrix.shard.number, side), self.groups[side], each)
            for side in filter(self.groups.get, moments)
            for plan, each in zip(self.plans, moments[side], strict=True)
        ]

    def learn(self, moments: dict[int, Tensor], weight: float) -> None:
        for side, each in moments.items():
            self.sides[side].learn(each, bool(self.groups[side]), weight)

    def refresh(self) -> None:
        self.rows.refresh()
        self.columns.refresh()
        self.derive()


def _block(length: int, other: int) -> int:
    """Return the block size. A side much longer than the other has samples only for a diagonal."""
    if length <= min(LARGEST_BLOCK, ASPECT * max(other, ASPECT)):
        return length
    return 1 if other < NARROWEST_CUT else even_block(length, min(LARGEST_BLOCK, other))


def _fitting(length: int, largest: int, capacity: int) -> int:
    return fitting_block(length, largest, lambda b: math.prod(state_shape(length, b)) <= capacity)


def _weights(variances: Tensor) -> Tensor:
    relative = variances / variances.mean(1, keepdim=True).clamp_(min=TINY)
    return relative.add_(SAMPLE_FLOOR).rsqrt_()
