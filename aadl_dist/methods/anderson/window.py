"""The history as a small matrix of inner products. NumPy only.

    r_0 .. r_(n-1)   the residuals, oldest first
    u_1 .. u_(n-1)   the moves: differences of successive stored iterates
    γ                one weight per move

A long vector is written as its 2n - 1 coefficients in the basis (r, u), and so is every jump.
"""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from aadl_dist.distributed.collectives import Array


class Slopes(NamedTuple):
    """Inner products of the newest gradient and of the weight decay's term, λ times the weights."""

    squared_gradient: float
    loss: Array  # the gradient's, with each vector of the basis
    penalty: Array  # likewise the decay term's

    def is_uphill(self, direction: Array) -> bool:
        with np.errstate(all="ignore"):
            return is_uphill(float(self.loss @ direction), float(self.penalty @ direction))


class Window:
    """The newest `count` residuals and their moves, known only by their Gram matrix."""

    def __init__(self, full_gram: Array, count: int) -> None:
        capacity = (len(full_gram) + 1) // 2
        kept = newest_indices(capacity, count)
        self.gram = np.asfortranarray(full_gram if count == capacity else full_gram[kept][:, kept])
        basis = np.eye(len(kept))
        self.residuals, self.moves = basis[:count], basis[count:]
        self.newest = self.residuals[-1]

    @cached_property
    def coherence(self) -> float:
        """The newest residual's largest cosine with an older one.

        Neighbours overlap through momentum and prove nothing, so they count only if alone.
        """
        last, gram = len(self.moves), self.gram.tolist()
        lengths = [
            math.sqrt(max(gram[i][i], 0)) * math.sqrt(max(gram[last][last], 0))
            for i in range(max(last - 1, 1))
        ]
        return max(gram[i][last] / length if length else 0.0 for i, length in enumerate(lengths))

    def products(self, left: Array, right: Array) -> Array:
        return left @ self.gram @ right.T

    def norm(self, vector: Array) -> float:
        return math.sqrt(max(float(self.products(vector, vector)), 0.0))

    def norms(self, vectors: Array) -> Array:
        return np.sqrt(self.products(vectors, vectors).diagonal().clip(min=0))

    def cosine(self, left: Array, right: Array) -> float:
        lengths = self.norm(left) * self.norm(right)
        return float(self.products(left, right)) / lengths if lengths else 0.0


def newest_indices(capacity: int, count: int) -> list[int]:
    """Return where the newest `count` residuals and their moves lie in a full basis."""
    return [*range(capacity - count, capacity), *range(2 * capacity - count, 2 * capacity - 1)]


def is_uphill(loss_slope: float, penalty_slope: float) -> bool:
    """Return whether the loss rises both with and without the weight decay's penalty."""
    return loss_slope > 0 and loss_slope + penalty_slope > 0


def merge_triangles(triangles: Iterable[Array]) -> Array:
    """Return the R factor of a tall matrix, from those of its blocks of rows."""
    return np.asarray(np.linalg.qr(np.vstack(list(triangles)), mode="r"))


def jump_to_mean(window: Window) -> Array:
    """Return the jump from the newest stored iterate to the mean of those in the window."""
    count = len(window.residuals)
    return -np.arange(1, count) / count @ window.moves
