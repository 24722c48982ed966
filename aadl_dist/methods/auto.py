"""The default type: a damped jump, made only where it is likely to pay."""

import math

import numpy as np

from aadl_dist.methods import safeguards
from aadl_dist.methods.base import Proposal, Step
from aadl_dist.methods.safeguards import Guard
from aadl_dist.methods.secant import Decision, SecantMethod, Totals
from aadl_dist.methods.window import Array, Window
from aadl_dist.optimizers import memory_of, named_momenta
from aadl_dist.options import Options

# Directions of the history whose squared length is below this share are taken for rounding.
NULL_DIRECTION = 1e-4
# The share of the newest move that is repeated: the secant model alone stops short in a valley.
CARRY = 0.3

# What an optimizer that names no momentum may be hiding.
ASSUMED_MOMENTUM = 0.99

RUNAWAY_WARNING = (
    "aadl_dist: momentum keeps carrying the weights uphill, so it outlasts the stride and jumps "
    "could run away. They are held back while that lasts. Set store_each_nth to 1 / (1 - momentum) "
    "or more."
)


class Auto(SecantMethod):
    name = "auto"
    uses_slopes = True

    def __init__(self, options: Options) -> None:
        if options.history_depth < 4:
            raise ValueError(options.complaint("history_depth", "an integer >= 4"))
        options.refuse("reg_acc", 0, "which regularises itself")
        super().__init__(options)
        self.summary_size += 4

    def own_summary(self, step: Step) -> Array:
        return self.history.slopes(step.ranks.share, step.optimizer.param_groups)

    def propose(self, summaries: Array, step: Step) -> Proposal:
        proposal = super().propose(summaries, step)
        if proposal.regime == "coasting":
            step.warn_once(RUNAWAY_WARNING)
        return proposal

    def last_jump_ended_uphill(self, totals: Totals) -> bool:
        residual, move, residual_penalty, move_penalty = totals.own.sum(0).tolist()
        return safeguards.is_uphill(move - residual, move_penalty - residual_penalty)

    def extrapolate(
        self, window: Window, regime: str, totals: Totals, guard: Guard, step: Step
    ) -> Decision:
        if regime == "noisy":
            return Decision("noisy", regime)
        memory = memory_of(step.momentum)
        covered = step.momentum > 0 and (self.options.store_each_nth or memory) >= memory
        slope, _, penalty, _ = totals.own.sum(0).tolist()
        guard.watch_slope(window, safeguards.is_uphill(slope, penalty), covered)
        if guard.coasting >= safeguards.COASTING_WARNING:
            return Decision("uphill", "coasting")
        if guard.uphill >= safeguards.UPHILL_PAUSE:
            return Decision("uphill", regime)
        if step.number <= self._start_up_steps(step):
            return Decision("waiting", regime)
        jump = damped_jump(window, guard.radius)
        return self.bounded(jump, window, regime, guard, step, self.options.relaxation)

    def _start_up_steps(self, step: Step) -> int:
        """Momentum overshoots at first, and jumps would add to that.

        The default stride outlasts a named momentum, so its first jump comes later anyway.
        """
        foreign = type(step.optimizer).__module__.partition(".")[0] != "torch"
        unnamed = not self.options.store_each_nth and not named_momenta(step.optimizer)
        return 2 * memory_of(ASSUMED_MOMENTUM if foreign and unnamed else step.momentum)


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
