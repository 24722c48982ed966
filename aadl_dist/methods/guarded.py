"""What keeps jumps from doing harm, under "auto" and the textbook types alike."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from torch import Tensor

from aadl_dist.methods import look, safeguards
from aadl_dist.methods.base import Proposal, Step
from aadl_dist.methods.safeguards import FAULTS, Guard
from aadl_dist.methods.secant import Decision, SecantMethod, Totals
from aadl_dist.methods.window import Array, Window
from aadl_dist.options import Options
from aadl_dist.storage.ring import Landing, Slopes
from aadl_dist.storage.shards import Shard
from aadl_dist.storage.vectors import Bucket

# Of the summary's own part. The type's numbers follow.
SLOPES, LOSS, ON_MANIFOLD, FREE, GROUPS, GUARD_NUMBERS = slice(0, 6), slice(6, 8), 8, 9, 10, 11

FAULTS_TO_WARN = 3
FORGIVEN = 0.25  # strikes, for each jump that stays
WARNINGS = {
    "runaway": "aadl_dist: jumps keep raising the loss and could feed a runaway, so they are taken "
    "back and paused for ever longer. A larger store_each_nth or batch makes them safer, and "
    "acceleration_type='identity' makes none.",
    "erased": "aadl_dist: the weights are overwritten after each jump, as by an optimizer that "
    "keeps master weights of its own, so jumps have no effect and are paused for ever longer. "
    "Accelerate an optimizer whose parameters are the master weights.",
    "manifold": "aadl_dist: parameters that have a `manifold` do not jump, since a straight line "
    "would leave it. They follow the optimizer alone.",
}


def is_on_manifold(shard: Shard) -> bool:
    return getattr(shard.parameter, "manifold", None) is not None


class GuardedMethod(SecantMethod):
    """Without `is_guarded`, a plain `SecantMethod`."""

    needs_guard: ClassVar[bool] = False  # even with `safeguard=False`
    # Jumps that land on less than this share of the run's steepest gradient threaten no runaway.
    threatening: ClassVar[float] = 0.05

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.summary_size += GUARD_NUMBERS
        self.is_guarded = self.needs_guard or options.safeguard is not False
        self._landings: list[Array] = []
        self._buckets_seen, self._threatened = 0, False
        self._hidden: list[tuple[Tensor, Tensor]] | None = None  # None unless taking a jump back

    def watches(self, number: int, stores: bool, after_move: bool) -> bool:
        # In long noise the next attempt cannot jump, and so has no use for the gradient.
        return self.is_guarded and (after_move or (stores and not self.guard.is_in_long_noise))

    def before_update(self, step: Step, buckets: Sequence[Bucket]) -> None:
        self._hidden = None
        if getattr(step.optimizer, "found_inf", False):
            return  # the step will not count
        if step.after_move:
            self._look(step, buckets)
        if step.stores:
            self.history.keep_gradients(buckets)

    def _look(self, step: Step, buckets: Sequence[Bucket]) -> None:
        groups, scale = step.optimizer.param_groups, look.gradient_scale(step.optimizer)
        try:
            landing = self.history.landing(buckets, step.ranks.share, groups, scale)
        except Exception:
            # The other ranks are waiting. None takes back a jump that counts as edited.
            self._judge_landing(np.array(Landing(edited=1.0)), step, buckets)
            raise
        self._judge_landing(landing, step, buckets)

    def _judge_landing(self, part: Array, step: Step, buckets: Sequence[Bucket]) -> None:
        self._landings.append(part)
        # DeepSpeed shows one group at a time.
        self._buckets_seen += len(buckets)
        assert self.vectors is not None
        if self._buckets_seen < len(self.vectors.buckets):
            return
        with np.errstate(all="ignore"):
            mine = [*np.sum(self._landings, axis=0), *look.loss_entry(step.loss)]
            rows = step.ranks.all_gather(mine)
            landing = Landing(*rows[:, :-2].sum(0).tolist())
        self._landings, self._buckets_seen = [], 0
        guard, loss = self.guard, look.mean_loss(rows[:, -2:])
        if guard.jump_length and look.condemns(landing, loss, guard):
            self._hidden = look.hide_gradients(step, buckets)
            gradient = math.sqrt(landing.squared_gradient)
            is_mild = gradient < self.threatening * guard.steepest and math.isfinite(loss or 0)
            self._threatened = not is_mild

    def after_update(self, step: Step) -> Proposal | None:
        if self._hidden is None:
            return None
        for parameter, gradient in self._hidden:
            parameter.grad = gradient
        self.guard.shrink()
        self.guard.strike("runaway", step.stored)
        self.guard.threats += self._threatened
        if self.guard.threats >= FAULTS_TO_WARN:
            step.warn_once(WARNINGS["runaway"])
        return Proposal("taken_back", "runaway", moves=True)

    def own_summary(self, step: Step) -> Array:
        groups, scale = step.optimizer.param_groups, look.gradient_scale(step.optimizer)
        shards = self.vectors.shards if self.vectors else ()
        on_manifold = sum(map(is_on_manifold, shards))
        counts = [on_manifold, len(shards) - on_manifold, len(groups)]
        slopes = self.history.slopes(step.ranks.share, groups, scale)
        return np.concatenate([slopes, look.loss_entry(step.loss), counts])

    @staticmethod
    @np.errstate(all="ignore")
    def slopes(totals: Totals) -> Slopes:
        return Slopes(*totals.own[:, SLOPES].sum(0).tolist())

    def propose(self, summaries: Array, step: Step) -> Proposal:
        proposal = super().propose(summaries, step)
        if self.is_guarded and self.own_part(summaries)[:, ON_MANIFOLD].any():
            step.warn_once(WARNINGS["manifold"])
        if self.guard.erasures >= FAULTS_TO_WARN:
            step.warn_once(WARNINGS["erased"])
        return proposal

    def decide(self, totals: Totals, guard: Guard, step: Step) -> Decision:
        if self.is_guarded and totals.residuals > 1:
            window = Window(totals.gram, totals.residuals)
            if (kept := safeguards.residuals_since_edit(window)) is not None:
                guard.forget_path()
                return Decision("short_history", "starting", keeps=kept)
            if guard.jump_length and guard.jump_number == step.stored - 1:
                guard.erasures = guard.erasures + 1 if safeguards.was_erased(window) else 0
                if guard.erasures:
                    guard.forget_path()
                    guard.strike("erased", step.stored)
                    return Decision("erased", "erased", keeps=0)
        decision = super().decide(totals, guard, step)
        if self.is_guarded and decision.jump is not None and not totals.own[:, FREE].any():
            guard.jump_length = 0.0
            return Decision("manifold", "manifold")
        return decision

    def judge_last_jump(self, window: Window, totals: Totals, guard: Guard, step: Step) -> None:
        slopes = self.slopes(totals)
        guard.note_level(math.sqrt(slopes.squared_gradient), look.mean_loss(totals.own[:, LOSS]))
        if guard.jump_length:
            guard.strikes = max(guard.strikes - FORGIVEN, 0)
            self.judge_path(window, slopes, guard, step)
            penalty = slopes.move_penalty - slopes.residual_penalty
            overshot = safeguards.is_uphill(slopes.move - slopes.residual, penalty)
            guard.judge_last_jump(window, step.stored, overshot)

    def judge_path(self, window: Window, slopes: Slopes, guard: Guard, step: Step) -> None:
        """Called after a jump that stayed."""

    def pause(self, guard: Guard, step: Step) -> Decision | None:
        fault = FAULTS[int(guard.fault)]
        return Decision(fault, fault) if step.stored < guard.paused_until else None

    def move(self, step: Step) -> None:
        if self._hidden is not None:
            self._hidden = None
            self.history.undo_jump()
        else:
            self.move_forwards(step)

    def move_forwards(self, step: Step) -> None:
        self.jump(step, lambda shard: self.holds(shard, step), fenced=False)

    def holds(self, shard: Shard, step: Step) -> bool:
        return step.is_held(shard) or (self.is_guarded and is_on_manifold(shard))
