"""The textbook step, from the residuals' R factor."""

import math

import numpy as np
from scipy import linalg

from aadl_dist.methods.base import Step
from aadl_dist.methods.guarded import GUARD_NUMBERS
from aadl_dist.methods.secant import Totals
from aadl_dist.methods.textbook import Textbook, column_scale
from aadl_dist.methods.window import Array, Window, merge_triangles
from aadl_dist.options import Options


class Anderson(Textbook):
    name = "anderson"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.summary_size += self.history.capacity**2

    def own_summary(self, step: Step) -> Array:
        triangle = self.history.triangle(step.ranks.share)
        return np.concatenate([super().own_summary(step), triangle.ravel()])

    def solve(self, window: Window, totals: Totals) -> Array:
        triangles = totals.own[:, GUARD_NUMBERS:].reshape(
            len(totals.own), self.history.capacity, -1
        )
        triangle = triangles[0] if len(triangles) == 1 else merge_triangles(triangles)
        factor, ridge = triangle[:, -totals.residuals :], self.options.reg_acc
        count = totals.residuals - 1
        scale = column_scale(np.linalg.norm(factor, axis=0), ridge)
        matrix = np.vstack([np.diff(factor, axis=1), math.sqrt(ridge) * np.eye(count)]) / scale
        target = np.concatenate([factor[:, -1], np.zeros(count)])
        return linalg.pinv(matrix, atol=8 * totals.precision, rtol=0) @ target / scale
