"""The extrapolation of "auto": a damped jump, made only where it is likely to pay."""

import math
from dataclasses import replace

import numpy as np

from aadl_dist.distributed.collectives import Array
from aadl_dist.methods.anderson import turning
from aadl_dist.methods.anderson.classical import Anderson
from aadl_dist.methods.anderson.guard import GATE, LONG_NOISE, Guard
from aadl_dist.methods.anderson.history import History
from aadl_dist.methods.anderson.messages import Decision, Evidence, Solution
from aadl_dist.methods.anderson.safeguards import Safeguards, Solve
from aadl_dist.methods.anderson.small_groups import misled_groups
from aadl_dist.methods.anderson.window import Window
from aadl_dist.methods.interface import Context
from aadl_dist.objective import decoupled_decay
from aadl_dist.optimizers import is_from_torch, memory_of, named_momenta
from aadl_dist.options import Options

# Directions of the history whose squared length is below this share are taken for rounding.
NULL_DIRECTION = 1e-4
# The share of the newest move that is repeated: the secant model alone stops short in a valley.
CARRY = 0.3
# In residuals. Where the path turns too fast even for this, no jump is worth trying.
SHORTEST_PROBE = 0.5
# What is assumed of an optimizer whose parameter groups name no momentum.
ASSUMED_MOMENTUM = 0.99
# A jump itself turns the next residual, so after one a lower cosine passes for smooth.
GATE_AFTER_JUMP = 0.3
UPHILL_PAUSE, UPHILL_WARNING, MOST_UPHILL = 2, 6, 16
# More uphill jumps in a row than this follow a force that the gradient lacks, as a proximal step's.
OSCILLATION = 2
# Decoupled decay is fast if a step shrinks the weights by more than this times 1 - β₂.
FAST_DECAY = 0.5


class AutoSafeguards(Safeguards):
    """Adds tests for noise, momentum, weight decay and games, which cannot be switched off."""

    least_residuals, is_cautious = 3, True
    warns_of_runaway = False  # it makes no jumps under noise, which is what feeds one

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.is_on = True

    def classify(self, step: Context, evidence: Evidence, guard: Guard) -> str:
        window, slopes, number = evidence.window, evidence.slopes, step.schedule.stored
        gate, was_long = GATE if guard.jump is None else GATE_AFTER_JUMP, guard.is_in_long_noise
        turning.judge(window, guard, number)
        # Unless momentum outlasts the interval, the residual shows an overshoot by itself.
        if not _memory_beyond_interval(step):
            slopes = slopes._replace(loss=np.zeros_like(slopes.loss))
        guard.judge_last_jump(window, slopes, evidence.loss, number)
        if not window.norm(window.newest):
            return "stalled"
        is_noisy = window.coherence < gate
        guard.noisy = min(guard.noisy + 1, LONG_NOISE) if is_noisy else 0
        return "noisy" if is_noisy or was_long else "smooth"

    def propose(
        self, step: Context, evidence: Evidence, guard: Guard, regime: str, solve: Solve
    ) -> Decision:
        if skip := self._reason_to_wait(step, evidence, guard, regime):
            return skip
        window, solution = evidence.window, None
        if (longest := turning.longest_jump(window, evidence.slopes, guard)) is None:
            jump, solution = solve(evidence, guard.radius)
            # Oscillating momentum can point a jump up a valley's wall. A loss trial would see that.
            may_oscillate = step.schedule.momentum and not self.options.safeguard
            is_uphill = may_oscillate and evidence.slopes.is_uphill(jump)
            guard.uphill_jumps = guard.uphill_jumps + 1 if is_uphill else 0
            if 0 < guard.uphill_jumps <= OSCILLATION:
                return Decision("uphill", regime, solution=solution)
        elif longest >= SHORTEST_PROBE:
            guard.radius = min(guard.radius, longest)
            jump = turning.inward_jump(window, guard.radius)
        else:
            return Decision("turning", "turning")
        decision = self.limited(step, window, guard, regime, jump, self.options.relaxation)
        return replace(decision, solution=solution)

    def _reason_to_wait(
        self, step: Context, evidence: Evidence, guard: Guard, regime: str
    ) -> Decision | None:
        if regime == "noisy":
            return Decision("noisy", regime)
        # Whatever else moves the weights has state of its own, which a jump would leave behind.
        if step.loop_drives:
            return Decision("written", "written")
        if _decay_is_fast(step):
            return Decision("decay", "decay")
        if memory := _memory_beyond_interval(step):
            # Smooth intervals that keep ending uphill are inertia, which jumps would amplify.
            is_uphill = evidence.slopes.is_uphill(evidence.window.newest)
            guard.uphill = max(min(guard.uphill + (1 if is_uphill else -2), MOST_UPHILL), 0)
            if guard.uphill >= UPHILL_PAUSE:
                return Decision("uphill", "coasting" if guard.uphill >= UPHILL_WARNING else regime)
        # Momentum overshoots at first, and a jump would extrapolate that.
        if step.number <= 2 * memory and (
            step.schedule.momentum or not self.options.store_each_nth
        ):
            return Decision("waiting", regime)
        if step.schedule.stored < guard.paused_until:
            return Decision(guard.fault, guard.fault)
        return None

    def groups_left_out(
        self, step: Context, evidence: Evidence, decision: Decision, history: History
    ) -> set[int]:
        if decision.outcome != "jump" or evidence.groups == 1:
            return set()
        return misled_groups(history, np.array(decision.jump), evidence.groups, step.sync_ranks)


class Auto(Anderson):
    """Anderson's step with another solve and stricter safeguards."""

    uses_qr, records_start, safeguards_type = False, False, AutoSafeguards

    def __init__(self, options: Options) -> None:
        if options.history_depth < 4:
            raise ValueError(options.complaint("history_depth", "an integer >= 4"))
        super().__init__(options)

    def solve(self, evidence: Evidence, radius: float) -> tuple[Array, Solution]:
        jump = damped_jump(evidence.window, radius)
        return jump, evidence.solution(-evidence.window.moves @ jump)


def _memory_beyond_interval(step: Context) -> int:
    """Return the steps that momentum lasts if they may exceed the sampling interval, or else 0."""
    is_hidden = not is_from_torch(step.optimizer) and not named_momenta(step.optimizer)
    memory = memory_of(ASSUMED_MOMENTUM if is_hidden else step.schedule.momentum)
    return memory if memory > step.stride else 0


def _decay_is_fast(step: Context) -> bool:
    """Return whether decoupled weight decay acts about as fast as Adam's second moment v adapts.

    Such a decay λ balances the gradient as a penalty of λ √v would. That penalty weakens as v
    forgets the first, large gradients. Jumps speed up the decay but not the forgetting, so they
    reach the minimum of too strong a penalty, and a network loses units that do not come back.
    """
    return any(
        decoupled_decay(step.optimizer, group) > FAST_DECAY * (1 - betas[1])
        for group in step.groups
        if isinstance(betas := group.get("betas"), tuple | list) and len(betas) > 1 and betas[1]
    )


def damped_jump(window: Window, radius: float) -> Array:
    """Return a type-I step that points forwards, and cannot be drawn to a saddle point.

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
