"""Telling dynamics that circle, as games do, from descent. A jump along a circle leaves it."""

import math
from functools import lru_cache

import numpy as np

from aadl_dist.distributed.collectives import Array
from aadl_dist.methods.anderson.guard import MOST_STRIKES, Guard
from aadl_dist.methods.anderson.window import Slopes, Window

# A circle has a curl of up to 2, and descent has none. A curved valley looks like a circle until
# a jump leaves its floor and the next steps return, so it is the curl after a jump that counts.
CURL = 0.8
ALIGNED_COSINE = 0.5
# No field of the weights alone curls this much: another player is changing it.
CURL_OF_A_GAME = 3
# In radians. On a circle, a tangent that spans this angle ends 2% further out.
WIDEST_ANGLE = 0.2
# In jumps of the widest angle. A network's first steps also curl, so pauses start late.
LEAST_EVIDENCE, EVIDENCE_OF_A_GAME, TOLERATED = 0.25, 3, 5


@lru_cache(1)  # an attempt asks twice
def measure(window: Window, age: int) -> tuple[float, float]:
    """Return the curl, and the angle per plain interval, up to the `age`-th newest residual.

    The curl is the asymmetry of two secant pairs. Without jumps it is
    (r₁·r₁ - r₀·r₂) / ‖Δr‖², which a symmetric Jacobian makes 0. Unlike an eigenvalue, it also
    shows in one player's view of a game, even along a single axis.
    """
    last = len(window.residuals) - age
    residuals = window.residuals[last - 2 : last + 1]
    change = -np.diff(residuals, axis=0)
    steps = window.moves[last - 2 : last] + change
    lengths, sizes = window.norms(steps), window.norms(residuals)
    if not (lengths.all() and sizes.all()):
        return 0.0, 0.0
    products = window.products(steps, change) / np.outer(lengths, lengths)
    angles = window.norms(change) / lengths
    scale = np.mean(angles**2 * lengths / np.maximum(sizes[1:], sizes[:-1]))
    curl = float((products[0, 1] - products[1, 0]) / scale) if scale else 0.0
    # A player at full speed sees no change, and only the curl tells how fast the game turns.
    return curl, float(angles[-1]) * math.sqrt(max(curl / 2, 1))


def judge(window: Window, guard: Guard, number: int) -> None:
    """Weigh the last jump by the harm it could do on a circle, and pause if the sum is large."""
    if (
        guard.jump is None
        or not 0 < (age := number - guard.jump.number) <= len(window.residuals) - 2
    ):
        return
    curl, angle = measure(window, age)
    weight = max(min(angle * guard.jump.length / WIDEST_ANGLE, 1) ** 2, LEAST_EVIDENCE)
    if curl > CURL:
        weight = EVIDENCE_OF_A_GAME if curl > CURL_OF_A_GAME else weight
        guard.turning += weight
        if guard.turning > TOLERATED:
            doublings = min(guard.turning - TOLERATED, MOST_STRIKES)
            guard.fault, guard.paused_until = "turning", number + min(weight, 1) * 2**doublings
    elif curl < CURL / 2:
        guard.turning = max(guard.turning - weight / 2, 0)


def longest_jump(window: Window, slopes: Slopes, guard: Guard) -> float | None:
    """Return the longest safe jump, in residuals, or None unless the weights seem to circle."""
    lengths = math.sqrt(slopes.squared_gradient) * window.norm(window.newest)
    if not -slopes.loss[len(window.moves)] >= ALIGNED_COSINE * lengths:
        return None
    curl, angle = measure(window, 1)
    return WIDEST_ANGLE / angle if angle and (curl > CURL or guard.turning > 1) else None


def inward_jump(window: Window, length: float) -> Array:
    """Return a jump along the residual expected at its far end. On a circle it leads inwards."""
    change = window.newest - window.residuals[-2]
    intervals = window.norm(window.moves[-1] - change) / window.norm(window.newest)
    return length * (window.newest + (length + 1) / intervals * change)
