"""Solving x = g(x) by Anderson acceleration, without an optimizer."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from aadl_dist.methods.anderson.classical import solve_by_qr
from aadl_dist.methods.anderson.unknowns import Unknowns
from aadl_dist.options import RULES, Rule, check_limits

X = TypeVar("X")

# An extrapolated point is rejected if its residual is this many times that of the last point.
GROWTH = 10
# Iterates whose residual was this many times the newest are too far away for one linear model.
STALE = 100
# The run ends when so many evaluations in a row fail, each twice as near to a point that did not.
MOST_FAILURES = 30
# It also ends when so many bring no progress, at a residual of a few rounding errors of x.
PATIENCE, ROUNDING_ERRORS = 20, 16


@dataclass(frozen=True)
class FixedPointResult(Generic[X]):
    """What `fixed_point` returns.

    Attributes:
        x: The point with the smallest residual, with the structure, dtypes and devices of `x0`.
        converged: Whether the residual at `x` meets the tolerance.
        evaluations: The number of calls of `g`.
        residual_norms: ‖g(x) - x‖ at each call, and infinity where `g` failed.
        message: Why the iteration ended, and what to try if it has not converged.
    """

    x: X
    converged: bool
    evaluations: int
    residual_norms: list[float]
    message: str


@torch.no_grad()
def fixed_point(
    g: Callable[[X], X],
    x0: X,
    *,
    tolerance: float | None = None,
    max_evaluations: int = 1000,
    history_depth: int = 12,
    relaxation: float = 1.0,
) -> FixedPointResult[X]:
    """Solve x = g(x) by Anderson acceleration of the iteration x ← g(x).

    If `g` raises, or returns NaN or infinity, the next point is nearer to the last one at which it
    did not. Failure to converge is not an error: check `converged` in the result. Everything runs
    under `torch.no_grad()`, so a `g` that needs autograd must switch it on.

    With DTensors, every rank of their mesh must make this call, and each keeps the history of its
    own shards. A `g` that communicates must raise on all ranks or on none. Without DTensors
    nothing is communicated, even if a process group exists.

    Args:
        g: The map. It takes one argument that is structured as `x0` is, and returns the same
            structure and shapes. It may overwrite its argument.
        x0: The starting point: a floating-point or complex tensor, or a tuple, list or dict of
            them, which may be nested. It is not changed.
        tolerance: The run has converged when ‖g(x) - x‖ ≤ `tolerance` · ‖g(x0) - x0‖, in the
            Euclidean norm over all entries. Default: the square root of the machine epsilon of
            the least precise tensor, which is 1.5e-8 in float64 and 3.5e-4 in float32. By
            default a residual that stalls at rounding errors has converged too, as it may after a
            warm start.
        max_evaluations: The most calls of `g`. Default: 1000.
        history_depth: The number of iterates kept, from 3 to 500, as in `accelerate`. Walker and
            Ni's m is `history_depth - 2`. Each takes two copies of `x0`. Default: 12.
        relaxation: The share β of the residual that each step adds. Lower it if the plain
            iteration overshoots wildly. Default: 1.

    Returns:
        A `FixedPointResult` with the best point found, whether or not it has converged.

    Raises:
        TypeError, ValueError: An argument is not as described above, or a result of `g` does not
            match `x0`.
        Exception: Whatever `g` raises at `x0`, where there is no point to go back to.

    Example:
        >>> result = fixed_point(torch.cos, torch.zeros(1, dtype=torch.float64))
        >>> result.converged, round(result.x.item(), 6)
        (True, 0.739085)
    """
    Rule(Callable, "a function that maps x to g(x)").check("g", g)
    Rule(Real, "a number >= 0", lambda x: x >= 0).check("tolerance", tolerance, is_optional=True)
    Rule.integers(1).check("max_evaluations", max_evaluations)
    history_depth = RULES["history_depth"].check("history_depth", history_depth)
    relaxation = RULES["relaxation"].check("relaxation", relaxation)
    check_limits({"tolerance": tolerance, "history_depth": history_depth, "relaxation": relaxation})
    unknowns = Unknowns(x0)
    reduction = math.sqrt(unknowns.precision) if tolerance is None else tolerance
    iteration = _Iteration(unknowns, history_depth - 1, relaxation)
    norms, cause = iteration.norms, "returned NaN or infinity"
    while True:
        try:
            value = g(unknowns.unflatten(iteration.point))
        except Exception as error:
            iteration.record(torch.full_like(iteration.point, math.nan))  # other ranks wait for it
            if len(norms) == 1 or isinstance(error, torch.OutOfMemoryError):
                raise
            cause = f"raised {error!r}"
        else:
            iteration.record(unknowns.flatten(value))
        if converged := norms[-1] <= reduction * norms[0] < math.inf:
            message = f"The residual met the tolerance at evaluation {len(norms)}."
            break
        if converged := tolerance is None and iteration.is_at_rounding_errors():
            message = f"The residual fell to rounding errors within {len(norms)} evaluations."
            break
        if message := _reason_to_stop(iteration, max_evaluations, cause):
            break
        iteration.advance()
    return FixedPointResult(
        unknowns.unflatten(iteration.best), converged, len(norms), norms, message
    )


class _Iteration:
    """The points, with rings of their residuals r = g(x) - x and of the moves of x + β r."""

    def __init__(self, unknowns: Unknowns, capacity: int, relaxation: float) -> None:
        self.unknowns, self._capacity, self._relaxation = unknowns, capacity, relaxation
        self.point = self.best = self._accepted = self._plain_step = unknowns.start
        self.norms: list[float] = []  # of every residual so far
        self.best_index = 0
        rings = unknowns.start.new_zeros(2, capacity, len(unknowns.start))
        self._residuals, self._moves = rings[0], rings[1]
        self._precision = torch.finfo(rings.dtype).eps
        self._accepted_norms: list[float] = []  # since the last restart; the k-th has ring row k
        self._factor, self._is_extrapolated = np.zeros((0, 0)), False

    def record(self, image: Tensor) -> None:
        """Store the residual at the point, and its norm, which is infinity if `g` has failed."""
        count = len(self._accepted_norms)
        torch.sub(image, self.point, out=self._residuals[count % self._capacity])
        self._factor = self.unknowns.r_factor(self._residuals[: count + 1])
        norm = math.hypot(*self._factor[:, count % self._capacity].tolist())
        self.norms.append(norm if math.isfinite(norm) else math.inf)
        if norm < self.norms[self.best_index]:
            self.best, self.best_index = self.point, len(self.norms) - 1

    def is_at_rounding_errors(self) -> bool:
        """Return whether the residual has stopped falling, at a few rounding errors of x."""
        if len(self.norms) - self.best_index != PATIENCE:
            return False
        return self.norms[self.best_index] < ROUNDING_ERRORS * self.unknowns.rounding(self.best)

    def advance(self) -> None:
        """Go on to the next point."""
        has_grown = self._is_extrapolated and self.norms[-1] > GROWTH * self._accepted_norms[-1]
        point = self._back_off() if has_grown or self.norms[-1] == math.inf else self._extrapolate()
        self.point = self.unknowns.rounded(point)

    def _extrapolate(self) -> Tensor:
        """Accept the point, and return Anderson's step from it."""
        norms, capacity = self._accepted_norms, self._capacity
        row = len(norms) % capacity
        plain_step = torch.add(self.point, self._residuals[row], alpha=self._relaxation)
        torch.sub(plain_step, self._plain_step, out=self._moves[row])
        self._accepted, self._plain_step, self._is_extrapolated = (
            self.point,
            plain_step,
            bool(norms),
        )
        norms.append(self.norms[-1])
        if not self._is_extrapolated:
            return plain_step
        count = min(len(norms), capacity)
        while (largest := max(norms[-count:])) > STALE * norms[-1] and count > 2:
            count -= 1
        rows = np.arange(len(norms) - count, len(norms)) % capacity  # oldest first
        gamma = np.zeros(self._factor.shape[1])
        gamma[rows[1:]] = solve_by_qr(self._factor.take(rows, 1) / largest, self._precision)
        return self.unknowns.subtract(plain_step, gamma, self._moves[: len(gamma)])

    def _back_off(self) -> Tensor:
        """Restart from the accepted point. Return its plain step, or else half the failed one."""
        self._residuals[0] = self._residuals[(len(self._accepted_norms) - 1) % self._capacity]
        del self._accepted_norms[:-1]
        was_extrapolated, self._is_extrapolated = self._is_extrapolated, False
        return self._plain_step if was_extrapolated else self._accepted.lerp(self.point, 0.5)


def _reason_to_stop(iteration: _Iteration, max_evaluations: int, cause: str) -> str:
    """Return the message of a run that has to end unconverged, or "" if it can go on."""
    norms, least = iteration.norms, iteration.norms[iteration.best_index]
    if norms[0] == math.inf:
        return "g has no finite value at x0. Start from a point inside its domain."
    if min(norms[-MOST_FAILURES:]) == math.inf:
        reason = f"g {cause} at {MOST_FAILURES} points in a row. Check its domain, or change x0."
    elif iteration.is_at_rounding_errors():
        reason = "Rounding errors keep the residual from falling. Raise tolerance, or leave it out."
    elif len(norms) == max_evaluations:
        reason = (
            f"The tolerance was not met within max_evaluations={max_evaluations}. Raise that, or "
            "try another history_depth or relaxation."
        )
        reason += f" At some points g {cause}." if math.inf in norms else ""
    else:
        return ""
    return f"{reason} x is the best point, whose residual is {least / norms[0]:.2g} of the first."
