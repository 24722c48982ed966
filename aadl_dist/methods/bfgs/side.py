"""One factor of a Kronecker product."""

import math
from contextlib import suppress

import torch
from torch import Tensor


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
        self.basis, self._moments, values = self.state.flatten(0, 1).split(block, 1)
        self.inverse, self._values = self.basis.mT, values[:, 0]

    def variances(self) -> Tensor:
        return self._values.reshape(self._count, self.length, 1)

    def rotate(self, matrices: Tensor, back: bool = False) -> Tensor:
        """Also transposes, so that the other side's turn comes next."""
        if self._block == 1:
            return matrices.mT
        turned = torch.bmm(self._cut(matrices).mT, self.inverse if back else self.basis)
        if self._blocks == 1:
            return turned
        turned = turned.view(self._count, self._blocks, -1, self._block)
        return turned.transpose(1, 2).reshape(self._count, -1, self.length)

    def reset(self) -> None:
        self.state.zero_()
        if self._block > 1:
            self.basis.diagonal(dim1=1, dim2=2).fill_(1)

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
            self.basis.copy_(torch.bmm(self.basis, vectors))
            self._moments.zero_()
            diagonal.copy_(values)
        self._values.copy_(diagonal.clamp_(min=0))

    def _cut(self, matrices: Tensor) -> Tensor:
        if self._blocks == 1:
            return matrices
        return matrices.reshape(self._count * self._blocks, self._block, -1)
