"""The default type: a damped jump, made only where it is likely to pay."""

import math

import numpy as np

from aadl_dist.methods import safeguards, turning
from aadl_dist.methods.base import Proposal, Step
from aadl_dist.methods.guarded import GROUPS, GuardedMethod
from aadl_dist.methods.look import is_from_torch
from aadl_dist.methods.safeguards import Guard
from aadl_dist.methods.secant import Decision, Totals
from aadl_dist.methods.small_groups import misled_groups
from aadl_dist.methods.window import Array, Window
from aadl_dist.optimizers import memory_of, named_momenta
from aadl_dist.options import Options
from aadl_dist.storage.ring import Slopes
from aadl_dist.storage.shards import Shard

# Directions of the history whose squared length is below this share are taken for rounding.
NULL_DIRECTION = 1e-4
# The share of the newest move that is repeated: the secant model alone stops short in a valley.
CARRY = 0.3
# In residuals. Where the path turns too fast even for this, no jump is worth trying.
SHORTEST_PROBE = 0.5

# What an optimizer that names no momentum may be hiding.
ASSUMED_MOMENTUM = 0.99

COASTING_WARNING = (
    "aadl_dist: momentum keeps carrying the weights uphill, so it outlasts the stride and jumps "
    "could run away. They are held back while that lasts. Set store_each_nth to 1 / (1 - momentum) "
    "or more."
)


class Auto(GuardedMethod):
    name = "auto"
    has_gate = needs_guard = True
    threatening = 0.5  # its gate already stops a runaway that feeds on noise

    def __init__(self, options: Options) -> None:
        if options.history_depth < 4:
            raise ValueError(options.complaint("history_depth", "an integer >= 4"))
        options.refuse("reg_acc", 0, "which regularises itself")
        super().__init__(options)
        self._extrapolates = False
        self._held_groups: set[int] = set()

    def propose(self, summaries: Array, step: Step) -> Proposal:
        proposal = super().propose(summaries, step)
        if proposal.regime == "coasting":
            step.warn_once(COASTING_WARNING)
        self._extrapolates, self._held_groups = proposal.outcome == "jump", set()
        groups = int(self.own_part(summaries)[:, GROUPS].max())
        if self._extrapolates and groups > 1:
            self._held_groups = misled_groups(self.history, self._jump, groups, step.ranks)
        return proposal

    def move_forwards(self, step: Step) -> None:
        def holds(shard: Shard) -> bool:
            return self.holds(shard, step) or shard.group in self._held_groups

        self.jump(step, holds, fenced=self._extrapolates)

    def judge_path(self, window: Window, slopes: Slopes, guard: Guard, step: Step) -> None:
        turning.judge(window, slopes, guard, step.stored)

    def extrapolate(
        self, window: Window, regime: str, totals: Totals, guard: Guard, step: Step
    ) -> Decision:
        if regime == "noisy":
            return Decision("noisy", regime)
        memory = memory_of(step.momentum)
        covered = step.momentum > 0 and (self.options.store_each_nth or memory) >= memory
        slopes = self.slopes(totals)
        # If the optimizer's own update opposed the stride, something else pulls, such as a prox.
        uphill = safeguards.is_uphill(slopes.residual, slopes.residual_penalty)
        guard.watch_slope(window, uphill and slopes.growth > 0, covered)
        if guard.coasting >= safeguards.COASTING_WARNING:
            return Decision("uphill", "coasting")
        if guard.uphill >= safeguards.UPHILL_PAUSE:
            return Decision("uphill", regime)
        if step.number <= self._start_up_steps(step):
            return Decision("waiting", regime)
        if pause := self.pause(guard, step):
            return pause
        if (longest := turning.longest_jump(window, slopes, guard)) is None:
            jump = damped_jump(window, guard.radius)
        elif longest >= SHORTEST_PROBE:
            guard.radius = min(guard.radius, longest)
            jump = turning.inward_jump(window, guard.radius)
        else:
            return Decision("turning", "turning")
        return self.bounded(jump, window, regime, guard, step, self.options.relaxation)

    def _start_up_steps(self, step: Step) -> int:
        """Momentum overshoots at first, and jumps would add to that.

        The default stride outlasts a named momentum, so its first jump comes later anyway.
        """
        foreign = not is_from_torch(step.optimizer)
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
