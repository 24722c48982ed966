"""All that stands between Anderson's solve and the weights.

Before a jump, the safeguards may skip it or cut it to the trust radius. In the step after it, the
gradient and the loss at the extrapolated point may reject it, and the weights then go back.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from aadl_dist.distributed.collectives import Array
from aadl_dist.methods.anderson.guard import GATE, LEAST_RADIUS, NOISE, Guard
from aadl_dist.methods.anderson.history import Cursor, History
from aadl_dist.methods.anderson.messages import Decision, Evidence, Solution
from aadl_dist.methods.anderson.ring import EndOfJump
from aadl_dist.methods.anderson.window import Window, jump_to_mean
from aadl_dist.methods.interface import Context
from aadl_dist.options import Options
from aadl_dist.storage.shards import Shard

# Far below float32's largest number, so neither a jump nor one of its terms can overflow.
LONGEST_JUMP = 1e36
# A cosine with the residual. It is below 0 because a game's solution lies at a right angle to it.
BACKWARDS = -0.1
FAULTS_TO_WARN = 3
# A rejected jump counts towards the warning from this share of the run's largest gradient.
THREATENING = 0.05

RUNAWAY_WARNING = (
    "aadl_dist: several jumps have raised the loss, so they were taken back, and jumps now pause "
    "for longer each time. Noise in the gradients can feed a runaway. Raise store_each_nth or the "
    "batch size, or pass acceleration_type='identity', which makes no jumps."
)
ERASED_WARNING = (
    "aadl_dist: the weights are overwritten after each jump, so jumps have no effect and now pause "
    "for longer each time. The likely cause is an optimizer that keeps master weights of its own. "
    "Accelerate an optimizer whose parameters are the master weights."
)
MANIFOLD_WARNING = (
    "aadl_dist: parameters that have a `manifold` are not accelerated, because a straight jump "
    "would leave the manifold. The optimizer still steps them. To silence this warning, give them "
    "an optimizer of their own."
)
COASTING_WARNING = (
    "aadl_dist: momentum keeps carrying the weights uphill, so jumps are paused. The momentum "
    "lasts longer than the sampling interval, and jumps would amplify it. Set store_each_nth to "
    "1 / (1 - momentum) or more."
)

Solve = Callable[[Evidence, float], tuple[Array, Solution]]
GetHistory = Callable[[Context], History]  # most steps need none, and so do not build one


@dataclass
class AndersonState:
    """The numbers that a checkpoint saves beside the history's vectors."""

    cursor: Cursor = field(default_factory=Cursor)
    guard: Guard = field(default_factory=Guard)
    solution: Solution = field(default_factory=Solution)


class Safeguards:
    """The safeguards of classical Anderson acceleration. `safeguard=False` switches them off."""

    least_residuals = 2
    # Whether jumps spare entries whose gradient is 0, and stop short of 0 and ±1.
    is_cautious: ClassVar[bool] = False
    warns_of_runaway: ClassVar[bool] = True

    def __init__(self, options: Options) -> None:
        self.options = options
        self.is_on = self.has_trust_radius = options.safeguard is not False
        self._end = np.zeros(len(EndOfJump._fields))  # DeepSpeed shows one group at a time
        self._takes_back = False  # in this step

    # Before a jump, on the first rank.

    def decide(
        self, step: Context, evidence: Evidence, state: AndersonState, solve: Solve
    ) -> Decision:
        """Return what to do at this attempt. The state does not change before `carry_out`."""
        guard = replace(state.guard)
        decision = self._choose(step, evidence, guard, solve)
        if decision.jump and self.is_on and not evidence.has_free_weights:
            decision, guard.jump = Decision("manifold", "manifold"), None
        length = evidence.window.norm(np.array(decision.jump)) if decision.jump else 0.0
        return replace(decision, length=length, guard=guard)

    def _choose(self, step: Context, evidence: Evidence, guard: Guard, solve: Solve) -> Decision:
        window, residuals = evidence.window, len(evidence.window.residuals)
        if self.is_on and guard.finds_erasure(window, step.schedule.stored):
            return Decision("erased", "erased")
        if residuals < self.least_residuals:
            guard.jump = None
            return Decision("short_history", "starting")
        regime = self.classify(step, evidence, guard)
        if regime == "stalled":
            return Decision("stalled", regime)
        if step.number <= self.options.wait_iterations:
            return Decision("waiting", regime)
        is_noise = regime == "noisy" and window.coherence < NOISE
        if self.options.average and is_noise and residuals >= min(3, evidence.capacity):
            return Decision("average", regime, jump_to_mean(window).tolist())
        return self.propose(step, evidence, guard, regime, solve)

    def classify(self, step: Context, evidence: Evidence, guard: Guard) -> str:
        """Update the trust radius from the last jump, and return the regime."""
        window = evidence.window
        guard.judge_last_jump(window, evidence.slopes, evidence.loss, step.schedule.stored)
        if not window.norm(window.newest):
            return "stalled"
        return "smooth" if window.coherence >= GATE else "noisy"

    def propose(
        self, step: Context, evidence: Evidence, guard: Guard, regime: str, solve: Solve
    ) -> Decision:
        """Return the jump that `solve` finds, or the reason to skip it."""
        if step.schedule.stored < guard.paused_until:
            return Decision(guard.fault, guard.fault)
        window, (jump, solution) = evidence.window, solve(evidence, guard.radius)
        # The solve seeks a small residual in any direction. If it leads back behind x_k, the
        # history describes another map, as after a change of the curvature or the learning rate.
        if self.is_on and window.cosine(window.newest + jump, window.newest) < BACKWARDS:
            return Decision("backwards", regime, solution=solution)
        return replace(self.limited(step, window, guard, regime, jump), solution=solution)

    def limited(
        self,
        step: Context,
        window: Window,
        guard: Guard,
        regime: str,
        jump: Array,
        scale: float = 1,
    ) -> Decision:
        """Return the decision to jump, cut to the trust radius and then scaled."""
        if not window.norm(jump):
            return Decision("stalled", regime)
        jump = scale * guard.admit(jump, window, step.schedule.stored, self.has_trust_radius)
        if not np.abs(jump) @ np.maximum(np.sqrt(window.gram.diagonal()), 1) < LONGEST_JUMP:
            raise OverflowError
        return Decision("jump", regime, jump.tolist())

    # The jump, on all ranks.

    def carry_out(
        self,
        step: Context,
        evidence: Evidence,
        decision: Decision,
        history: History,
        state: AndersonState,
    ) -> None:
        """Adopt the decision's state, make its jump if it has one, and count the outcome."""
        guard = state.guard = decision.guard
        state.solution = decision.solution or state.solution
        if decision.outcome in ("erased", "backwards"):
            history.keep_newest(int(decision.outcome == "backwards"))
        if self.is_on and evidence.has_manifold:
            step.warn_once(MANIFOLD_WARNING)
        if guard.erasures >= FAULTS_TO_WARN:
            step.warn_once(ERASED_WARNING)
        if decision.regime == "coasting":
            step.warn_once(COASTING_WARNING)
        failure = self._jump(step, evidence, decision, history) if decision.jump else None
        if failure == "rejected":
            guard.shrink()
        if failure:
            guard.jump = None
        elif decision.jump:
            step.restart_average()
        step.count(failure or decision.outcome, decision.regime, decision.length)

    def _jump(
        self, step: Context, evidence: Evidence, decision: Decision, history: History
    ) -> str | None:
        """Return why the jump did not stay, or None if it did."""
        # The replicas of local SGD must come out equal, whatever their gradients and histories.
        ranks, is_local_sgd = step.sync_ranks, step.sync_ranks.is_local_sgd
        mean = ranks.mean if is_local_sgd and not ranks.replicas_agree(evidence.matrices) else None
        is_frozen = step.held_still(by_gradient=not is_local_sgd)
        left_out = self.groups_left_out(step, evidence, decision, history)

        def is_held(shard: Shard) -> bool:
            is_curved = self.is_on and shard.is_on_manifold
            return is_frozen(shard) or is_curved or shard.group in left_out

        is_bounded = self.is_cautious and decision.outcome == "jump"
        return step.try_move(
            lambda: history.jump(decision.jump, is_held, mean, is_bounded, not is_local_sgd),
            history.undo_jump,
        )

    def groups_left_out(
        self, step: Context, evidence: Evidence, decision: Decision, history: History
    ) -> set[int]:
        """Return the parameter groups that do not take part in the jump."""
        return set()

    # The step after a jump, on all ranks.

    def before_update(self, step: Context, state: AndersonState, get_history: GetHistory) -> None:
        """Judge a jump by the gradient at its end, and keep the gradient for the next attempt."""
        self._takes_back, follows_jump = False, 0 < step.schedule.moved_at == step.number - 1
        if self.is_on and (follows_jump or step.stores) and not step.overflowed():
            history = get_history(step)
            if follows_jump:
                with step.phase("gradient check"):
                    self._check_end_of_jump(step, state.guard, history)
            if step.stores and not state.guard.is_in_long_noise:
                history.keep_gradients(step.buckets)

    def after_update(self, step: Context, state: AndersonState, get_history: GetHistory) -> None:
        """Take back a jump that `before_update` has rejected."""
        if not self._takes_back:
            return
        guard = state.guard
        get_history(step).undo_jump()
        step.publish()
        guard.shrink()
        guard.strike("runaway", step.schedule.stored)
        # Strikes are forgiven, so there is no warning while most jumps are kept.
        if self.warns_of_runaway and guard.threats >= FAULTS_TO_WARN and guard.strikes > 2:
            step.warn_once(RUNAWAY_WARNING)
        step.restart_average()
        step.count("taken_back", "runaway")

    def _check_end_of_jump(self, step: Context, guard: Guard, history: History) -> None:
        self._end += history.end_of_jump(step)
        if not step.is_last_group:
            return
        mine, self._end = self._end, np.zeros(len(EndOfJump._fields))
        # A rank that has restarted alone has no jump left to judge.
        rows = step.ranks.all_gather(
            [*mine, step.loss is not None, step.loss or 0, bool(guard.jump)]
        )
        with np.errstate(all="ignore"):
            *sums, losses, total, _ = rows.sum(0).tolist()
        end, loss = EndOfJump(*sums), total / losses if losses else None
        if not (rows[:, -1].all() and guard.rejects(end, loss)):
            return
        # Going back would lose whatever someone has written since.
        if step.ranks.all_gather([history.holds_jump(step.buckets)]).all():
            is_mild = math.sqrt(end.squared_gradient) < THREATENING * guard.steepest
            guard.threats += not (is_mild and math.isfinite(loss or 0))
            if guard.suspects_barrier(end):  # it could be anywhere along the jump
                guard.radius = LEAST_RADIUS
            self._takes_back = True
            step.hide_gradients()
