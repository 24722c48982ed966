"""The default type: a damped jump, made only where it is likely to pay."""

import math

import numpy as np

from aadl_dist.distributed.collectives import Array
from aadl_dist.distributed.exchange import Exchange
from aadl_dist.methods.anderson import turning
from aadl_dist.methods.anderson.base import Anderson, Decision, Evidence
from aadl_dist.methods.anderson.guard import GATE, LONG_NOISE, Guard, is_uphill
from aadl_dist.methods.anderson.history import History
from aadl_dist.methods.anderson.ring import Slopes
from aadl_dist.methods.anderson.small_groups import misled_groups
from aadl_dist.methods.anderson.window import Window
from aadl_dist.methods.interface import Context
from aadl_dist.optimizers import is_from_torch, memory_of, named_momenta
from aadl_dist.options import Options

# Directions of the history whose squared length is below this share are taken for rounding.
NULL_DIRECTION = 1e-4
# The share of the newest move that is repeated: the secant model alone stops short in a valley.
CARRY = 0.3
# In residuals. Where the path turns too fast even for this, no jump is worth trying.
SHORTEST_PROBE = 0.5

# What an optimizer that names no momentum may be hiding.
ASSUMED_MOMENTUM = 0.99

# A jump itself turns the next residual, so an open gate stays open on less. That gains 5%.
OPEN_GATE = 0.3
UPHILL_PAUSE, UPHILL_WARNING, MOST_UPHILL = 2, 6, 16


class Auto(Anderson):
    is_careful = True
    threatening = 0.5  # its gate already stops a runaway that feeds on noise

    def __init__(self, options: Options) -> None:
        if options.history_depth < 4:
            raise ValueError(options.complaint("history_depth", "an integer >= 4"))
        super().__init__(options)
        self.is_guarded = True

    def classify(self, found: Evidence, guard: Guard, step: Context) -> str:
        gate, was_long = GATE if guard.jump is None else OPEN_GATE, guard.is_in_long_noise
        turning.judge(found.window, guard, step.schedule.stored)
        if not self._memory_beyond_the_stride(step):
            # The residual then shows an overshoot. Asking the gradient too would cost 4%.
            found = found._replace(slopes=Slopes(found.slopes.squared_gradient))
        if super().classify(found, guard, step) == "stalled":
            return "stalled"
        is_noisy = found.window.coherence < gate
        guard.noisy = min(guard.noisy + 1, LONG_NOISE) if is_noisy else 0
        return "noisy" if is_noisy or was_long else "smooth"

    def extrapolate(self, found: Evidence, regime: str, guard: Guard, step: Context) -> Decision:
        if regime == "noisy":
            return Decision("noisy", regime)
        # Whatever else moves the weights has state of its own, which a jump would leave behind.
        if step.loop_drives:
            return Decision("written", "written")
        window, slopes = found.window, found.slopes
        if (memory := self._memory_beyond_the_stride(step)) and (
            pause := _watch_inertia(slopes, guard)
        ):
            return pause
        # Momentum overshoots at first. Jumps in that time cost a perceptron up to 11% in its loss.
        if step.number <= 2 * memory and (
            step.schedule.momentum or not self.options.store_each_nth
        ):
            return Decision("waiting", regime)
        if step.schedule.stored < guard.paused_until:
            return Decision(guard.fault, guard.fault)
        if (longest := turning.longest_jump(window, slopes, guard)) is None:
            jump = damped_jump(window, guard.radius)
        elif longest >= SHORTEST_PROBE:
            guard.radius = min(guard.radius, longest)
            jump = turning.inward_jump(window, guard.radius)
        else:
            return Decision("turning", "turning")
        return self.bounded(jump, window, regime, guard, self.options.relaxation, step)

    def groups_left_out(
        self, history: History, decision: Decision, ranks: Exchange, groups: int
    ) -> set[int]:
        if decision.outcome != "jump" or groups == 1:
            return set()
        return misled_groups(history, np.array(decision.jump), groups, ranks)

    def _memory_beyond_the_stride(self, step: Context) -> int:
        """Momentum's, in steps, if that may be longer than a stride. Otherwise 0."""
        is_hidden = not is_from_torch(step.optimizer) and not named_momenta(step.optimizer)
        memory = memory_of(ASSUMED_MOMENTUM if is_hidden else step.schedule.momentum)
        return memory if memory > step.stride else 0


def _watch_inertia(slopes: Slopes, guard: Guard) -> Decision | None:
    """Coherent strides that keep ending uphill are inertia, which jumps would pump up.

    Without this, a perceptron on mini-batches ends 3% to 8% worse.
    """
    uphill = is_uphill(slopes.residual, slopes.residual_penalty)
    guard.uphill = min(guard.uphill + 1, MOST_UPHILL) if uphill else max(guard.uphill - 2, 0)
    regime = "coasting" if guard.uphill >= UPHILL_WARNING else "smooth"
    return Decision("uphill", regime) if guard.uphill >= UPHILL_PAUSE else None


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
