"""One Kronecker factor: the covariance of one side of some matrices, and its inverse root."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from aadl_dist.storage.containers import Container
from aadl_dist.storage.matrices import (
    COLUMNS,
    ROWS,
    STACK,
    Matrix,
    even_block,
    fitting_block,
    lengths,
    unit,
)

# Larger blocks gain a little more, which only small matrices can afford.
BLOCK, SMALL_MATRIX, SMALL_MATRIX_BLOCK = 128, 100_000, 288
# As multiples of the other side, which is the number of samples that one step gives: the longest
# block, and the longest side that is whitened at all. A vocabulary is usually longer.
THINNEST, LONGEST_SIDE, FEWEST_SAMPLES = 4, 16, 8
DECAY = 0.85  # of the covariance, with each step that it learns from
# Variances are raised by FLOOR times their mean, which regularizes the inverse. The floor grows by
# SHRINKAGE times the ratio of a block's size to its samples.
FLOOR, SHRINKAGE = 0.01, 0.2
# This many iterations find every root above SMALLEST_ROOT times the bound to within 1%.
ITERATIONS, SMALLEST_ROOT = 7, 0.007


class Form(NamedTuple):
    """How one side is cut into diagonal blocks on this rank."""

    length: int
    block: int  # 0 if the side is left as it is
    scarcity: float  # the size of a block, over the samples that one step gives
    share: float  # of the side's samples that this rank holds


def plan(matrix: Matrix, side: int) -> tuple[Form, Container | None]:
    """Return a side's form, and the container of its covariance."""
    across = ROWS + COLUMNS - side
    stack, length, samples = matrix.whole[STACK], matrix.whole[side], matrix.whole[across]
    if length > LONGEST_SIDE * max(samples, FEWEST_SAMPLES):
        return Form(matrix.shape[side], 0, 0.0, 0.0), None
    largest = SMALL_MATRIX_BLOCK if length * samples <= SMALL_MATRIX else BLOCK
    block = even_block(length, min(largest, THINNEST * max(samples, FEWEST_SAMPLES)))
    shape = stack * math.ceil(length / block) * block, block
    container = matrix.container(shape, STACK, side)
    stack, length = matrix.shape[STACK], matrix.shape[side]
    block = fitting_block(
        length, block, lambda size: stack * math.ceil(length / size) * size**2 <= container.capacity
    )
    return Form(length, block, block / samples, matrix.shape[across] / samples), container


class Factor:
    """The block-diagonal covariances of the rows of `count` matrices, and their inverse roots.

    To use it for the columns, pass the matrices transposed.
    """

    def __init__(self, count: int, form: Form, like: Tensor) -> None:
        self.form, self._blocks = form, form.block and math.ceil(form.length / form.block)
        self.covariance = like.new_zeros(count, self._blocks, form.block, form.block)
        self.root = self.covariance + torch.eye(form.block, dtype=like.dtype, device=like.device)

    def whiten(self, matrices: Tensor) -> Tensor:
        """Return the matrices multiplied from the left by the inverse root."""
        if not self._blocks:
            return matrices
        return (self.root @ self._cut(matrices)).flatten(1, 2)[:, : self.form.length]

    def keep_own_share(self) -> None:
        """Scale the covariance to this rank's share, before it is summed over the ranks."""
        if self.form.share != 1:
            self.covariance.mul_(self.form.share)

    def learn(self, changes: Tensor) -> None:
        """Decay the covariance, and add that of these changes, each scaled to norm 1."""
        self.covariance.mul_(DECAY)
        if self._blocks and changes.numel():
            blocks = self._cut(unit(changes)).flatten(0, 1)
            self.covariance.flatten(0, 1).baddbmm_(blocks, blocks.mT, alpha=self.form.share)

    def refresh(self) -> None:
        """Compute the inverse root of the normalized and regularized covariance."""
        if self.covariance.numel():
            variances = self.covariance.diagonal(dim1=-2, dim2=-1)
            steps = variances.sum((1, 2)).view(-1, 1, 1, 1)  # each has added 1, and has decayed
            identity = torch.eye(self.form.block, dtype=steps.dtype, device=steps.device)
            floor = FLOOR + SHRINKAGE * self.form.scarcity / steps
            relative = self.covariance * (variances[0].numel() / steps) + floor * identity
            root = inverse_root(relative.flatten(0, 1)).view_as(relative)
            # It is not finite before the first update, or if a checkpoint has rounded the sums.
            self.root = torch.where(
                lengths(root.flatten(1, 2))[..., None].isfinite(), root, identity
            )

    def _cut(self, matrices: Tensor) -> Tensor:
        """Return the matrices split into blocks of rows, with the last block padded by zeros."""
        if padding := self._blocks * self.form.block - self.form.length:
            matrices = pad(matrices, (0, 0, 0, padding))
        return matrices.unflatten(1, (self._blocks, self.form.block))


def inverse_root(matrices: Tensor) -> Tensor:
    """Return the inverse square roots of positive definite matrices, by coupled Newton-Schulz.

    It needs only products, so it reads nothing from a device, and cannot fail as `eigh` does.
    """
    identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
    bound = 1.02 * lengths(matrices)  # with a margin for the rounding of TF32
    root, inverse, least = matrices / bound, identity, SMALLEST_ROOT
    for iteration in range(ITERATIONS):
        # This overshoot takes the least and the greatest root to the same value.
        push = math.sqrt(3 / (1 + least + least**2))
        least = push * least * (3 - (push * least) ** 2) / 2
        if iteration:
            update = torch.baddbmm(identity, inverse, root, beta=1.5 * push, alpha=-0.5 * push**3)
            inverse = update @ inverse
        else:
            update = inverse = torch.add(1.5 * push * identity, root, alpha=-0.5 * push**3)
        if iteration < ITERATIONS - 1:
            root = root @ update
    return inverse * bound.rsqrt()
