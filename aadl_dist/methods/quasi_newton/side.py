"""One factor of a Kronecker product, in its eigenbasis."""

import math

import torch
from torch import Tensor


def state_shape(length: int, block: int) -> tuple[int, ...]:
    """Return the shape of one matrix's part of `Side.state`."""
    return (math.ceil(length / block), 2 * block + 1, block) if block > 1 else (2, length * block)


class Side:
    """The covariance of the rows of `count` matrices, in diagonal blocks.

    A block of 1 keeps only the diagonal, and one of 0 leaves the side alone. The covariance is kept
    in the eigenbasis of the last refresh. One tensor holds the basis, the covariance and the
    eigenvalues, so that a checkpoint cannot take them from different steps or replicas.
    """

    def __init__(self, count: int, length: int, block: int, like: Tensor) -> None:
        self._count, self._block, self._blocks = count, block, math.ceil(length / (block or 1))
        self.length, self.has_blocks = self._blocks * (block or 1), block > 1
        self.state = like.new_zeros(count, *state_shape(length, block))
        if self.has_blocks:
            self._basis, self._moments, values = self.state.flatten(0, 1).split(block, 1)
            self._values = values[:, 0]
        else:
            self._moments, self._values = self.state.unbind(1)

    def variances(self) -> Tensor:
        if not self._block:
            return self.state.new_ones(self._count, 1, 1)
        return self._values.reshape(self._count, self.length, 1)

    def basis(self, place: int) -> Tensor:
        """Return one matrix's eigenvectors, as columns."""
        if not self.has_blocks:
            return torch.eye(self.length).to(self.state)
        return torch.block_diag(*self.state[place, :, : self._block])

    def rotate(self, matrices: Tensor, back: bool = False) -> Tensor:
        if not self.has_blocks:
            return matrices
        rotated = torch.bmm(self._basis if back else self._basis.mT, self._cut(matrices))
        return rotated.view(matrices.shape)

    def fill_blanks(self) -> None:
        """Give the identity to blocks that have no basis yet."""
        if self.has_blocks:
            is_blank = ~self._basis.flatten(1).any(1, keepdim=True)
            self._basis.diagonal(dim1=1, dim2=2).add_(is_blank)

    def moments_of(self, samples: Tensor, is_shared: bool) -> Tensor:
        """Return each matrix's sums of products, from samples in the eigenbasis.

        Those that ranks add up leave that basis, which hosts need not round alike.
        """
        if not self.has_blocks:
            return torch.linalg.vecdot(samples, samples)[:, : self.length * self._block]
        blocks = self._cut(self.rotate(samples, back=True) if is_shared else samples)
        return torch.bmm(blocks, blocks.mT).unflatten(0, (self._count, self._blocks))

    def learn(self, moments: Tensor, is_shared: bool, weight: float) -> None:
        moments = moments.view_as(self._moments)
        if is_shared and self.has_blocks:
            moments = self._basis.mT @ moments @ self._basis
        self._moments.lerp_(moments, weight)

    def refresh(self) -> None:
        """Compute the eigenbasis again. If that fails, the last basis and its variances stay."""
        if not self.has_blocks:
            self._values.copy_(self._moments)
            return
        # Not a product of bases, whose rounding would add up over a long run.
        covariance = self._basis @ self._moments @ self._basis.mT
        try:
            values, vectors = torch.linalg.eigh(covariance)
        except RuntimeError:  # cuSOLVER raises no LinAlgError
            return
        if (values.sum() + vectors.sum()).isfinite():
            self._basis.copy_(vectors)
            self._values.copy_(values.clamp_(min=0))
            self._moments.zero_().diagonal(dim1=1, dim2=2).copy_(values)

    def _cut(self, matrices: Tensor) -> Tensor:
        if self._blocks == 1:
            return matrices
        return matrices.reshape(self._count * self._blocks, self._block, matrices.shape[2])
