"""AADL's types: Anderson's step as the textbooks give it, and the moving average alone."""

import math

import numpy as np
from scipy import linalg

from aadl_dist.distributed.collectives import Array
from aadl_dist.methods.anderson.base import Anderson, Decision, Evidence
from aadl_dist.methods.anderson.guard import Guard
from aadl_dist.methods.anderson.window import merge_triangles
from aadl_dist.methods.interface import Context
from aadl_dist.options import Options


class Textbook(Anderson):
    least_residuals = 2

    def solve(self, found: Evidence) -> Array:
        """γ = argmin ‖r_last - ΔR γ‖² + reg_acc ‖γ‖²."""
        raise NotImplementedError

    def extrapolate(self, found: Evidence, regime: str, guard: Guard, step: Context) -> Decision:
        """To Σ α_i (x_i + β r_i), with α = diff([0, γ, 1])."""
        if step.schedule.stored < guard.paused_until:
            return Decision(guard.fault, guard.fault)
        window, weights = found.window, self.solve(found)
        mixed_residual = window.newest - weights @ np.diff(window.residuals, axis=0)
        jump = -weights @ window.moves - (1 - self.options.relaxation) * mixed_residual
        return self.bounded(jump, window, regime, guard, 1.0, step)


class ByQr(Textbook):
    needs_triangles = True

    def solve(self, found: Evidence) -> Array:
        triangles = found.triangles.reshape(-1, self.capacity, self.capacity)
        triangle = triangles[0] if len(triangles) == 1 else merge_triangles(triangles)
        count, ridge = len(found.window.moves), self.options.reg_acc
        factor = triangle[:, -count - 1 :]
        scale = _column_scale(np.linalg.norm(factor, axis=0), ridge)
        matrix = np.vstack([np.diff(factor, axis=1), math.sqrt(ridge) * np.eye(count)]) / scale
        target = np.concatenate([factor[:, -1], np.zeros(count)])
        return linalg.pinv(matrix, atol=8 * found.precision, rtol=0) @ target / scale


class ByGram(Textbook):
    """Cheaper, but it squares the condition number."""

    def solve(self, found: Evidence) -> Array:
        window, ridge = found.window, self.options.reg_acc
        differences = np.diff(window.residuals, axis=0)
        scale = _column_scale(window.norms(window.residuals), ridge)
        matrix = window.products(differences, differences) + ridge * np.eye(len(scale))
        inverse = linalg.pinvh(matrix / np.outer(scale, scale), atol=2 * found.precision, rtol=0)
        return inverse @ (window.products(differences, window.newest) / scale) / scale


class MovingAverage(Anderson):
    """It serves "identity" with `average=True`."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.is_guarded = False

    def extrapolate(self, found: Evidence, regime: str, guard: Guard, step: Context) -> Decision:
        return Decision("nothing", "off")


def _column_scale(residual_norms: Array, ridge: float) -> Array:
    """A difference's rounding error follows its two residuals' size, not its own."""
    scale = residual_norms[1:] + residual_norms[:-1] + math.sqrt(ridge)
    return np.where(scale > 0, scale, 1.0)
