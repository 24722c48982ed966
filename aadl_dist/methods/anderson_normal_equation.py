"""The textbook step, from the Gram matrix: cheaper, but it squares the condition number."""

import numpy as np
from scipy import linalg

from aadl_dist.methods.secant import Totals
from aadl_dist.methods.textbook import Textbook, column_scale
from aadl_dist.methods.window import Array, Window


class AndersonNormalEquation(Textbook):
    name = "anderson_normal_equation"

    def solve(self, window: Window, totals: Totals) -> Array:
        differences, ridge = np.diff(window.residuals, axis=0), self.options.reg_acc
        scale = column_scale(window.norms(window.residuals), ridge)
        matrix = window.products(differences, differences) + ridge * np.eye(len(scale))
        inverse = linalg.pinvh(matrix / np.outer(scale, scale), atol=2 * totals.precision, rtol=0)
        return inverse @ (window.products(differences, window.newest) / scale) / scale
