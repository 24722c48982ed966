"""Anderson's step as the textbooks give it. Its two types differ in how they solve for γ."""

import math

import numpy as np

from aadl_dist.methods.base import Step
from aadl_dist.methods.guarded import GuardedMethod
from aadl_dist.methods.safeguards import Guard
from aadl_dist.methods.secant import Decision, Totals
from aadl_dist.methods.window import Array, Window


class Textbook(GuardedMethod):
    least_residuals = 2
    tries_closure = True

    def solve(self, window: Window, totals: Totals) -> Array:
        """γ = argmin ‖r_last - ΔR γ‖² + reg_acc ‖γ‖²."""
        raise NotImplementedError

    def extrapolate(
        self, window: Window, regime: str, totals: Totals, guard: Guard, step: Step
    ) -> Decision:
        """To Σ α_i (x_i + β r_i), with α = diff([0, γ, 1])."""
        if pause := self.pause(guard, step):
            return pause
        weights = self.solve(window, totals)
        mixed_residual = window.newest - weights @ np.diff(window.residuals, axis=0)
        jump = -weights @ window.moves - (1 - self.options.relaxation) * mixed_residual
        return self.bounded(jump, window, regime, guard, step)


def column_scale(residual_norms: Array, ridge: float) -> Array:
    """A difference's rounding error follows its two residuals' size, not its own."""
    scale = residual_norms[1:] + residual_norms[:-1] + math.sqrt(ridge)
    return np.where(scale > 0, scale, 1.0)
