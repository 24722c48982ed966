"""The small problems that turn inner products into a jump. NumPy and SciPy only.

    r_0 .. r_(n-1)   the residuals, oldest first
    u_1 .. u_(n-1)   the moves: differences of successive stored iterates
    γ                one weight per move

A long vector is written as its 2n - 1 coefficients in the basis (r, u), and so is every jump.
"""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

Array = NDArray[np.float64]

# Directions of the history whose squared length is below this share are taken for rounding.
NULL_DIRECTION = 1e-4
# The share of the newest move that is repeated: the secant model alone stops short in a valley.
CARRY = 0.3


class Window:
    """The newest `count` residuals and their moves, known only by their Gram matrix."""

    def __init__(self, full_gram: Array, count: int) -> None:
        capacity = (len(full_gram) + 1) // 2
        first = capacity - count
        kept = [*range(first, capacity), *range(capacity + first, 2 * capacity - 1)]
        self.gram = full_gram[kept][:, kept]
        basis = np.eye(len(kept))
        self.residuals, self.moves = basis[:count], basis[count:]
        self.newest = self.residuals[-1]

    def products(self, left: Array, right: Array) -> Array:
        return left @ self.gram @ right.T

    def norm(self, vector: Array) -> float:
        return math.sqrt(max(float(self.products(vector, vector)), 0.0))

    def norms(self, vectors: Array) -> Array:
        return np.sqrt(self.products(vectors, vectors).diagonal().clip(min=0))

    def cosine(self, left: Array, right: Array) -> float:
        lengths = self.norm(left) * self.norm(right)
        return float(self.products(left, right)) / lengths if lengths else 0.0


def merge_triangles(triangles: Iterable[Array]) -> Array:
    """The R factor of a tall matrix, from those of its blocks of rows."""
    return np.asarray(np.linalg.qr(np.vstack(list(triangles)), mode="r"))


def weights_by_qr(factor: Array, ridge: float, precision: float) -> Array:
    """γ = argmin ‖r_last - ΔR γ‖² + ridge ‖γ‖², given the residuals' R factor."""
    count = factor.shape[1] - 1
    scale = _column_scale(np.linalg.norm(factor, axis=0), ridge)
    matrix = np.vstack([np.diff(factor, axis=1), math.sqrt(ridge) * np.eye(count)]) / scale
    target = np.concatenate([factor[:, -1], np.zeros(count)])
    return linalg.pinv(matrix, atol=8 * precision, rtol=0) @ target / scale


def weights_by_normal_equation(window: Window, ridge: float, precision: float) -> Array:
    """The same γ from the Gram matrix, which squares the condition number."""
    differences = np.diff(window.residuals, axis=0)
    scale = _column_scale(window.norms(window.residuals), ridge)
    matrix = window.products(differences, differences) + ridge * np.eye(len(scale))
    inverse = linalg.pinvh(matrix / np.outer(scale, scale), atol=2 * precision, rtol=0)
    return inverse @ (window.products(differences, window.newest) / scale) / scale


def textbook_jump(window: Window, weights: Array, relaxation: float) -> Array:
    """Σ α_i (x_i + β r_i) - g_last, with α = diff([0, γ, 1])."""
    mixed_residual = window.newest - weights @ np.diff(window.residuals, axis=0)
    return -weights @ window.moves - (1 - relaxation) * mixed_residual


def damped_jump(window: Window, radius: float) -> Array:
    """A type-I step that cannot be drawn to a saddle point, pointing forwards.

    Along each eigendirection v of the secant curvature it goes (v · r) / (‖Y v‖ + 1 / radius).
    The length ‖Y v‖ is never below the eigenvalue's size, and exceeds it by as much as the
    residual turns out of v. So the step is short where the secant model is poor.
    """
    change = -np.diff(window.residuals, axis=0)
    steps = window.moves + change
    lengths = window.norms(steps)[:, None]
    lengths[lengths == 0] = math.inf
    steps, change, moves = steps / lengths, change / lengths, window.moves / lengths

    spread, directions = np.linalg.eigh(window.products(steps, steps))
    real = spread > NULL_DIRECTION * spread[-1]
    orthonormal = (directions[:, real] / np.sqrt(spread[real])).T
    curvature = window.products(orthonormal @ steps, orthonormal @ change)
    modes = np.linalg.eigh(curvature + curvature.T)[1].T @ orthonormal

    stiffness = window.norms(modes @ change)
    distances = window.products(modes @ steps, window.newest) / (stiffness + 1 / radius)
    jump = distances @ modes @ moves
    forwards = jump if window.products(jump, window.newest) >= 0 else -jump
    return forwards + CARRY * window.moves[-1]


def jump_to_mean(window: Window) -> Array:
    """From the newest stored iterate to the mean of those in the window."""
    count = len(window.residuals)
    return -np.arange(1, count) / count @ window.moves


def _column_scale(residual_norms: Array, ridge: float) -> Array:
    """A difference's rounding error follows its two residuals' size, not its own."""
    scale = residual_norms[1:] + residual_norms[:-1] + math.sqrt(ridge)
    return np.where(scale > 0, scale, 1.0)
