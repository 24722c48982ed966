"""One factor of a Kronecker product."""

import math

import torch
from torch import Tensor


class Side:
    """The covariance of the rows of `count` matrices, in diagonal blocks.

    A block of 1 keeps only the diagonal, and one of 0 leaves the side alone. The covariance is kept
    in the eigenbasis of the last refresh. One tensor holds the basis, the covariance and the
    eigenvalues, so that a checkpoint cannot take them from different steps or replicas.
    """

    def __init__(self, count: int, length: int, block: int, like: Tensor) -> None:
        self._count, self._block, self._blocks = count, block, math.ceil(length / (block or 1))
        self.length = self._blocks * (block or 1)
        self.has_blocks = block > 1
        if self.has_blocks:
            self.state = like.new_zeros(count, self._blocks, 2 * block + 1, block)
            self._basis, self._moments, values = self.state.flatten(0, 1).split(block, 1)
            self._values = values[:, 0]
        else:
            self.state = like.new_zeros(count, 2, length * block)
            self._moments, self._values = self.state.unbind(1)

    def variances(self) -> Tensor:
        if not self._block:
            return self.state.new_ones(self._count, 1, 1)
        return self._values.reshape(self._count, self.length, 1)

    def basis(self, place: int) -> Tensor:
        """Of one matrix, with the eigenvectors as columns."""
        if not self.has_blocks:
            return torch.eye(self.length).to(self.state)
        return torch.block_diag(*self.state[place, :, : self._block])

    def rotate(self, matrices: Tensor, back: bool = False) -> Tensor:
        if not self.has_blocks:
            return matrices
        return self.multiply(self._basis if back else self._basis.mT, matrices)

    def with_eigenvalues(self, values: Tensor) -> Tensor:
        """The blocks of the matrix that has these in place of the variances."""
        return self._basis * values.reshape(-1, 1, self._block) @ self._basis.mT

    def multiply(self, blocks: Tensor, matrices: Tensor) -> Tensor:
        return torch.bmm(blocks, self._cut(matrices)).view(self._count, self.length, -1)

    def reset(self) -> None:
        self.state.zero_()
        if self.has_blocks:
            self._basis.diagonal(dim1=1, dim2=2).fill_(1)

    def learn(self, samples: Tensor, weight: float) -> None:
        if self._block == 1:
            self._moments.lerp_(torch.linalg.vecdot(samples, samples), weight)
        elif self._block:
            blocks = self._cut(samples)
            self._moments.baddbmm_(blocks, blocks.mT, beta=1 - weight, alpha=weight)

    def refresh(self) -> bool:
        """False if the solver failed, which leaves the last basis and its variances."""
        if not self.has_blocks:
            self._values.copy_(self._moments)
            return True
        # Not a product of bases, whose rounding would add up over a long run.
        covariance = self._basis @ self._moments @ self._basis.mT
        try:
            values, vectors = torch.linalg.eigh(covariance)
        except torch.linalg.LinAlgError:
            return False
        if not (values.sum() + vectors.sum()).isfinite():
            return False
        self._basis.copy_(vectors)
        self._values.copy_(values.clamp_(min=0))
        self._moments.zero_().diagonal(dim1=1, dim2=2).copy_(values)
        return True

    def _cut(self, matrices: Tensor) -> Tensor:
        if self._blocks == 1:
            return matrices
        return matrices.reshape(self._count * self._blocks, self._block, -1)
