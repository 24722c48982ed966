"""Whitening tensors by the second moments of their gradient's changes.

Both kinds take some whole tensors laid end to end. Changes have length 1 over the whole model,
and `weight` is the newest one's share of the running moments.
"""

import math
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn.functional import pad

LARGEST_BLOCK = 128
# A side much longer than the other has too few samples for more than its diagonal.
ASPECT = 8
NARROWEST_CUT = 16
# Added to one side's relative variances before they weigh the samples of the other.
SAMPLE_FLOOR = 0.03
TINY = 1e-30
EXPONENT = 0.5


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
        return flat

    def rotate_back(self, rotated: Tensor) -> Tensor:
        return rotated

    def reset(self) -> None:
        self._moments.zero_()

    def learn(self, rotated: Tensor, weight: float) -> None:
        self._moments.mul_(1 - weight).addcmul_(rotated, rotated, value=weight)

    def refresh(self) -> None:
        pass

    def scales(self, floor: float) -> Tensor:
        return self._moments.add(floor).pow_(-EXPONENT)


class Kronecker:
    """For matrices of one shape: the covariance of their rows times that of their columns."""

    def __init__(self, count: int, rows: int, columns: int, like: Tensor) -> None:
        self._shape = (count, rows, columns)
        self._rows = Side(count, rows, block_size(rows, columns), like)
        self._columns = Side(count, columns, block_size(columns, rows), like)
        self._padding = (0, self._columns.length - columns, 0, self._rows.length - rows)
        self._is_vector = min(rows, columns) == 1

    def slots(self) -> list[dict[str, Tensor]]:
        sides = zip(self._rows.state, self._columns.state, strict=True)
        return [{"rows": rows, "columns": columns} for rows, columns in sides]

    def derive(self) -> None:
        """What follows from the saved state, and is too dear to work out at every step."""
        rows, columns = self._rows.variances(), self._columns.variances()
        self._row_shares = rows / rows.sum(1, keepdim=True).clamp_(min=TINY)
        self._column_variances = columns.mT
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
        if self._is_vector:
            self._rows.learn(rotated, weight)
            self._columns.learn(rotated.mT, weight)
            return
        lengths = _lengths(rotated)
        self._rows.learn(_with_lengths(rotated * self._column_weights, lengths), weight)
        self._columns.learn(_with_lengths(rotated * self._row_weights, lengths).mT, weight)

    def refresh(self) -> None:
        self._rows.refresh()
        self._columns.refresh()
        self.derive()

    def scales(self, floor: float) -> Tensor:
        # The floor goes under the root, which would otherwise magnify the eigenvalues' rounding.
        return (self._row_shares * self._column_variances).add_(floor).pow_(-EXPONENT)


class Side:
    """The covariance of the rows of `count` matrices, in diagonal blocks.

    It is kept in the eigenbasis of the last refresh. One tensor holds the basis, the covariance
    and the eigenvalues, so that a checkpoint cannot take them from different replicas.
    """

    def __init__(self, count: int, length: int, block: int, like: Tensor) -> None:
        self._count, self._block, self._blocks = count, block, math.ceil(length / block)
        self.length = self._blocks * block
        if block == 1:
            self.state = like.new_zeros(count, 2, length)
            self._moments, self._values = self.state.unbind(1)
            return
        self.state = like.new_zeros(count, self._blocks, 2 * block + 1, block)
        self._basis, self._moments, values = self.state.flatten(0, 1).split(block, 1)
        self._inverse, self._values = self._basis.mT, values[:, 0]

    def variances(self) -> Tensor:
        return self._values.reshape(self._count, self.length, 1)

    def rotate(self, matrices: Tensor, back: bool = False) -> Tensor:
        """Also transposes, so that the other side's turn comes next."""
        if self._block == 1:
            return matrices.mT
        turned = torch.bmm(self._cut(matrices).mT, self._inverse if back else self._basis)
        if self._blocks == 1:
            return turned
        turned = turned.view(self._count, self._blocks, -1, self._block)
        return turned.transpose(1, 2).reshape(self._count, -1, self.length)

    def reset(self) -> None:
        self.state.zero_()
        if self._block > 1:
            self._basis.diagonal(dim1=1, dim2=2).fill_(1)

    def learn(self, samples: Tensor, weight: float) -> None:
        if self._block == 1:
            self._moments.lerp_(torch.linalg.vecdot(samples, samples), weight)
        else:
            blocks = self._cut(samples)
            self._moments.baddbmm_(blocks, blocks.mT, beta=1 - weight, alpha=weight)

    def refresh(self) -> None:
        if self._block == 1:
            self._values.copy_(self._moments)
            return
        diagonal = self._moments.diagonal(dim1=1, dim2=2)
        # Should the solver fail, the old basis with fresh variances is still a valid guess.
        with suppress(torch.linalg.LinAlgError):
            values, vectors = torch.linalg.eigh(self._moments)
            self._basis.copy_(torch.bmm(self._basis, vectors))
            self._moments.zero_()
            diagonal.copy_(values)
        self._values.copy_(diagonal.clamp_(min=0))

    def _cut(self, matrices: Tensor) -> Tensor:
        if self._blocks == 1:
            return matrices
        return matrices.reshape(self._count * self._blocks, self._block, -1)


def _sample_weights(variances: Tensor) -> Tensor:
    relative = variances / variances.mean(1, keepdim=True).clamp_(min=TINY)
    return relative.add_(SAMPLE_FLOOR).rsqrt_()


def _lengths(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)


def _with_lengths(matrices: Tensor, lengths: Tensor) -> Tensor:
    return matrices.mul_(lengths / _lengths(matrices).clamp_(min=TINY))
