"""Classical Anderson acceleration (Anderson 1965; Walker and Ni 2011), on any number of ranks.

One sampling interval of optimizer steps is the map that takes the weights x_k to g_k.

    r_k = g_k - x_k   the residual
    ΔR, ΔG            the differences of the newest residuals, and of the newest g_k, as columns
    β, λ              `relaxation` and `reg_acc`

    γ       = argmin ‖r_k - ΔR γ‖² + λ ‖γ‖²
    x_(k+1) = g_k - ΔG γ - (1 - β) (r_k - ΔR γ)

Each rank keeps the history of its own shard. γ depends on the residuals only through their inner
products, which add up over shards. So the ranks gather small matrices and never the iterates, and
what they send does not grow with the model.

`history.py` stores the long vectors. `safeguards.py` decides whether a jump is made, and kept.
"""

import math
from dataclasses import asdict
from typing import Any, ClassVar

import numpy as np
from scipy.linalg import lapack
from torch.optim import Optimizer

from aadl_dist.distributed.collectives import Array
from aadl_dist.methods.anderson.history import History, Rings
from aadl_dist.methods.anderson.messages import Evidence, Solution, decide_on_first_rank, gather
from aadl_dist.methods.anderson.safeguards import AndersonState, Safeguards
from aadl_dist.methods.interface import Context, Method
from aadl_dist.options import Options
from aadl_dist.storage.vectors import Vector, Vectors


def solve_by_qr(factor: Array, precision: float, ridge: float = 0.0) -> Array:
    """Return γ, given the R factor of the residuals, whose columns are oldest first.

    Q preserves lengths, so the small problem in R has the solution of the tall one. Directions
    that are lost in rounding errors of relative size `precision` are left out.
    """
    scale = _column_scale(np.sqrt((factor * factor).sum(0)), ridge)
    rows, count = len(factor), len(scale)
    matrix, target = np.eye(rows + count, count, -rows) * math.sqrt(ridge), np.zeros(rows + count)
    matrix[:rows], target[:rows] = factor[:, 1:] - factor[:, :-1], factor[:, -1]
    matrix /= scale
    if not (size := lapack.dlange("F", matrix)) > 8 * precision:
        return np.zeros(count)
    pivots, cutoff = np.zeros(count, np.int32), 8 * precision / size
    return lapack.dgelsy(matrix, target, pivots, cutoff, 8 * count)[1][:count] / scale


def solve_normal_equation(gram: Array, precision: float, ridge: float = 0.0) -> Array:
    """Return γ, given the residuals' inner products. This squares the condition number."""
    scale = _column_scale(np.sqrt(gram.diagonal()), ridge)
    products = np.diff(gram, axis=0)  # ΔRᵀ r_i, in column i
    matrix = np.diff(products, axis=1) + ridge * np.eye(len(scale))
    values, vectors = np.linalg.eigh(matrix / np.outer(scale, scale))
    values[np.abs(values) <= 2 * precision] = np.inf
    return vectors @ (products[:, -1] / scale @ vectors / values) / scale


def _column_scale(residual_norms: Array, ridge: float) -> Array:
    """The rounding error of a difference follows the size of its two residuals, not its own."""
    scale = residual_norms[1:] + residual_norms[:-1] + math.sqrt(ridge)
    return np.where(scale > 0, scale, 1.0)


class Anderson(Method):
    """The method of `acceleration_type="anderson"`."""

    name, State = "secant", AndersonState
    state: AndersonState
    uses_qr: ClassVar[bool] = True
    records_start: ClassVar[bool] = True  # whether x_0 is an iterate, if every step is stored
    safeguards_type: ClassVar[type[Safeguards]] = Safeguards

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.capacity = options.history_depth - 1  # in residuals; Walker and Ni's m is one less
        self.needs["anchor"] = Vector("exact", is_position=True)
        self.needs["row"] = Vector("compact", rows=2 * self.capacity - 1)
        self.safeguards = self.safeguards_type(options)

    def at_iterate(self, step: Context) -> None:
        # 1. Record g_k and r_k, for this rank's shard.
        history = self.history(step)
        is_finite = history.record(step, self.safeguards.is_cautious)
        if not step.is_attempt:
            return None if is_finite else step.give_up()

        # 2. All-gather the ranks' inner products and R factors.
        evidence = gather(step, history, is_finite, self.uses_qr)
        if evidence is None:  # the history has restarted on all ranks, and begins here
            return None if self.history(step).record(step) else step.give_up()
        if not evidence.is_finite:
            return step.give_up()

        # 3. Solve the small least-squares problem. Hosts may round differently, so one does.
        decision = decide_on_first_rank(
            step, evidence, lambda: self.safeguards.decide(step, evidence, self.state, self.solve)
        )

        # 4. Extrapolate: each rank adds that combination of its own history to its own weights.
        return self.safeguards.carry_out(step, evidence, decision, history, self.state)

    def solve(self, evidence: Evidence, radius: float) -> tuple[Array, Solution]:
        """Return the jump x_(k+1) - g_k as a combination of the history, and how it was found.

        The safeguards cut the jump to the trust `radius` afterwards. Only "auto" solves with it.
        """
        window, ridge = evidence.window, self.options.reg_acc
        if self.uses_qr:
            gamma = solve_by_qr(evidence.factor, evidence.precision, ridge)
        else:
            gram = window.products(window.residuals, window.residuals)
            gamma = solve_normal_equation(gram, evidence.precision, ridge)
        mixed_residual = window.newest - gamma @ np.diff(window.residuals, axis=0)
        jump = -gamma @ window.moves - (1 - self.options.relaxation) * mixed_residual
        return jump, evidence.solution(gamma)

    def on_gradients(self, step: Context) -> None:
        # Longer intervals begin at the first stored iterate, as they do in AADL.
        if self.records_start and step.stride == 1:
            self.history(step).record_start(step.buckets)
        self.safeguards.before_update(step, self.state, self.history)

    def after_step(self, step: Context) -> None:
        self.safeguards.after_update(step, self.state, self.history)

    def history(self, step: Context) -> History:
        return History(step.vectors.workspaces[self.name], self.state.cursor)

    def make_workspace(self, vectors: Vectors, optimizer: Optimizer) -> Rings:
        return Rings(vectors.filled, self.capacity)

    def resume(self, vectors: Vectors) -> None:
        History(vectors.workspaces[self.name], self.state.cursor).recompute_grams()

    def report(self, vectors: Vectors) -> dict[str, Any]:
        solution = self.state.solution
        return asdict(solution) | {"coefficients": tuple(solution.coefficients)}


class NormalEquation(Anderson):
    """The method of "anderson_normal_equation", which saves the cost of the QR factorization."""

    uses_qr = False
