"""The step of the Anderson types, which differ only in how they extrapolate."""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from aadl_dist.distributed.collectives import Array
from aadl_dist.distributed.exchange import Exchange
from aadl_dist.methods.anderson.guard import GATE, NOISE, Guard
from aadl_dist.methods.anderson.history import Cursor, History, Rings
from aadl_dist.methods.anderson.ring import Landing, Slopes
from aadl_dist.methods.anderson.window import Window, jump_to_mean
from aadl_dist.methods.interface import Context, Method
from aadl_dist.optimizers import is_from_torch
from aadl_dist.options import Options
from aadl_dist.schema import Signed, conform
from aadl_dist.storage.shards import Shard
from aadl_dist.storage.vectors import Vector, Vectors

# Far below float32's largest number, so neither a jump nor one of its terms can overflow.
LONGEST_JUMP = 1e36
FAULTS_TO_WARN = 3
# The columns of a rank's summary. The Gram matrix, and any triangle, come last.
IS_FINITE, RESIDUALS, PRECISION, GROUPS, ON_MANIFOLD, FREE, HAS_LOSS, LOSS, SLOPES = range(9)
GRAM = SLOPES + len(Slopes._fields)
WARNINGS = {
    "runaway": "aadl_dist: jumps keep raising the loss and could feed a runaway, so they are taken "
    "back and paused for ever longer. A larger store_each_nth or batch makes them safer, and "
    "acceleration_type='identity' makes none.",
    "erased": "aadl_dist: the weights are overwritten after each jump, as by an optimizer that "
    "keeps master weights of its own, so jumps have no effect and are paused for ever longer. "
    "Accelerate an optimizer whose parameters are the master weights.",
    "manifold": "aadl_dist: parameters that have a `manifold` do not jump, since a straight line "
    "would leave it. They follow the optimizer alone.",
    "coasting": "aadl_dist: momentum keeps carrying the weights uphill, so it outlasts the stride "
    "and jumps could run away. They are held back while that lasts. Set store_each_nth to "
    "1 / (1 - momentum) or more.",
}


@dataclass
class Secants:
    cursor: Cursor = field(default_factory=Cursor)
    guard: Guard = field(default_factory=Guard)


class Evidence(NamedTuple):
    """What the ranks know together at an attempt."""

    window: Window
    slopes: Slopes
    loss: float | None
    precision: float
    can_move: bool  # not all weights lie on a manifold
    triangles: Array  # a row per rank, if the type asks for them


@dataclass
class Decision:
    outcome: str
    regime: str
    jump: list[Signed] = field(default_factory=list)  # in the window's basis
    length: float = 0.0
    guard: Guard = field(default_factory=Guard)


class Anderson(Method):
    name, State = "secant", Secants
    state: Secants
    least_residuals: ClassVar[int] = 3
    is_careful: ClassVar[bool] = False  # its jumps spare held entries, and stop short of zero
    needs_triangles: ClassVar[bool] = False
    # Jumps that land on less than this share of the run's steepest gradient threaten no runaway.
    threatening: ClassVar[float] = 0.05

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.capacity = options.history_depth - 1
        rows = Vector("compact", rows=2 * self.capacity - 1)
        self.needs |= {"anchor": Vector("exact", is_position=True), "row": rows}
        self.is_guarded = options.safeguard is not False
        self._landing = np.zeros(len(Landing._fields))  # DeepSpeed shows one group at a time
        self._hidden: list[tuple[Tensor, Tensor]] | None = None  # gradients, while taking back

    def extrapolate(self, found: Evidence, regime: str, guard: Guard, step: Context) -> Decision:
        """It changes nothing but the `guard` that it is given."""
        raise NotImplementedError

    def make_workspace(self, vectors: Vectors, optimizer: Optimizer) -> Rings:
        return Rings(vectors.filled, self.capacity)

    def resume(self, vectors: Vectors) -> None:
        History(vectors.workspaces[self.name], self.state.cursor).recompute_grams()

    def on_gradients(self, step: Context) -> None:
        self._hidden, follows_jump = None, 0 < step.schedule.moved_at == step.number - 1
        if self.is_guarded and (follows_jump or step.stores) and not step.overflowed():
            history = self._history(step)
            if follows_jump:
                with step.phase("gradient check"):
                    self._check_landing(step, history)
            if step.stores and not self.state.guard.is_in_long_noise:
                history.keep_gradients(step.buckets)

    def after_step(self, step: Context) -> None:
        if self._hidden is not None:
            self._take_back(step, self._hidden)

    def at_iterate(self, step: Context) -> None:
        number, ranks = step.schedule.stored, step.sync_ranks
        with step.phase("record"):
            is_finite = self._history(step).record(number, step.groups, self.is_careful)
        if step.is_attempt:
            rows = step.sync(self._summary(step, ranks, is_finite))
            if rows is None:  # the history has restarted, and begins here
                is_finite = self._history(step).record(number, step.groups, False)
            elif is_finite := bool(rows[:, IS_FINITE].all()):
                with step.phase("solve"):
                    decision = self._agree(step, ranks, rows)
                if self._carry_out(step, decision, rows):
                    step.restart_average()
        if not is_finite:
            step.give_up()

    def _history(self, step: Context) -> History:
        return History(step.vectors.workspaces[self.name], self.state.cursor)

    def _summary(self, step: Context, ranks: Exchange, is_finite: bool) -> Array:
        history, shards = self._history(step), step.vectors.shards
        on_manifold = sum(map(_is_on_manifold, shards)) if self.is_guarded else 0
        counts = [is_finite, history.cursor.residuals, history.precision, len(step.groups)]
        counts += [on_manifold, len(shards) - on_manifold, step.loss is not None, step.loss or 0]
        triangle = history.triangle(ranks).ravel() if self.needs_triangles else np.zeros(0)
        return np.concatenate(
            [counts, history.slopes(ranks, step), history.gram(ranks).ravel(), triangle]
        )

    def _agree(self, step: Context, ranks: Exchange, rows: Array) -> Decision:
        """Hosts can round a solve differently, so the first rank decides for all."""
        guard, decision = replace(self.state.guard), Decision("", "")
        if ranks.is_first:
            try:
                with np.errstate(over="raise", invalid="raise", divide="raise", under="ignore"):
                    found = self._evidence(rows)
                    decision, window = self._decide(step, found, guard), found.window
                    length = window.norm(np.array(decision.jump)) if decision.jump else 0.0
                    decision = replace(decision, length=length, guard=guard)
            except (ArithmeticError, ValueError, np.linalg.LinAlgError):
                decision = Decision("non_finite", "stalled")
        if ranks.alone:
            return decision
        text = ranks.collectives.text_from_first(
            json.dumps(asdict(decision)), 800 + 52 * self.capacity
        )
        return conform(Decision, json.loads(text))

    def _evidence(self, rows: Array) -> Evidence:
        size = 2 * self.capacity - 1
        grams, triangles = rows[:, GRAM : GRAM + size**2], rows[:, GRAM + size**2 :]
        with np.errstate(all="ignore"):
            sums = rows[:, :GRAM].sum(0).tolist()
        return Evidence(
            window=Window(grams.sum(0).reshape(size, size), max(int(rows[:, RESIDUALS].min()), 1)),
            slopes=Slopes(*sums[SLOPES:]),
            loss=sums[LOSS] / sums[HAS_LOSS] if sums[HAS_LOSS] else None,
            precision=float(rows[:, PRECISION].max()),
            can_move=sums[FREE] > 0,
            triangles=triangles,
        )

    def _decide(self, step: Context, found: Evidence, guard: Guard) -> Decision:
        window, residuals = found.window, len(found.window.residuals)
        if self.is_guarded and guard.finds_erasure(window, step.schedule.stored):
            return Decision("erased", "erased")
        if residuals < min(self.least_residuals, self.capacity):
            guard.jump = None
            return Decision("short_history", "starting")
        regime = self.classify(found, guard, step)
        if regime == "stalled":
            return Decision("stalled", regime)
        if step.number <= self.options.wait_iterations:
            return Decision("waiting", regime)
        is_noise = (
            residuals >= min(3, self.capacity) and regime == "noisy" and window.coherence < NOISE
        )
        if self.options.average and is_noise:
            decision = Decision("average", regime, jump_to_mean(window).tolist())
        else:
            decision = self.extrapolate(found, regime, guard, step)
        if decision.jump and not found.can_move:
            guard.jump = None
            return Decision("manifold", "manifold")
        return decision

    def classify(self, found: Evidence, guard: Guard, step: Context) -> str:
        """Judge the last jump, and name the regime."""
        guard.judge_last_jump(found.window, found.slopes, found.loss, step.schedule.stored)
        if not found.window.norm(found.window.newest):
            return "stalled"
        return "smooth" if found.window.coherence >= GATE else "noisy"

    def bounded(
        self, jump: Array, window: Window, regime: str, guard: Guard, scale: float, step: Context
    ) -> Decision:
        """The jump, within the trust radius unless `safeguard=False`, and then scaled."""
        if not window.norm(jump):
            return Decision("stalled", regime)
        jump = scale * guard.admit(
            jump, window, step.schedule.stored, self.options.safeguard is not False
        )
        if not np.abs(jump) @ np.maximum(np.sqrt(window.gram.diagonal()), 1) < LONGEST_JUMP:
            raise OverflowError
        return Decision("jump", regime, jump.tolist())

    def _carry_out(self, step: Context, decision: Decision, rows: Array) -> bool:
        """Whether a move was made, and stayed."""
        history, ranks, failure = self._history(step), step.sync_ranks, None
        guard = self.state.guard = decision.guard
        if decision.outcome == "erased":
            history.cursor.residuals = 0
        causes = {
            "manifold": rows[:, ON_MANIFOLD].any(),
            "erased": guard.erasures >= FAULTS_TO_WARN,
        }
        for cause in (c for c in WARNINGS if causes.get(c, c == decision.regime == "coasting")):
            step.warn_once(WARNINGS[cause])
        if decision.jump:
            # Replicas that train apart must come out equal, whatever their gradients and past.
            is_frozen = step.held_still(by_gradient=not ranks.train_apart)
            mean = (
                ranks.mean
                if ranks.train_apart and (rows[:, GRAM:] != rows[0, GRAM:]).any()
                else None
            )
            left_out = self.groups_left_out(history, decision, ranks, int(rows[:, GROUPS].max()))

            def is_held(shard: Shard) -> bool:
                is_curved = self.is_guarded and _is_on_manifold(shard)
                return is_frozen(shard) or is_curved or shard.group in left_out

            fenced = self.is_careful and decision.outcome == "jump"
            failure = step.try_move(
                lambda: history.jump(decision.jump, is_held, mean, fenced, not ranks.train_apart),
                history.undo_jump,
            )
            if failure == "rejected":
                guard.shrink()
            guard.jump = None if failure else guard.jump
        step.count(failure or decision.outcome, decision.regime, decision.length)
        return bool(decision.jump) and not failure

    def groups_left_out(
        self, history: History, decision: Decision, ranks: Exchange, groups: int
    ) -> set[int]:
        return set()

    def _check_landing(self, step: Context, history: History) -> None:
        """The gradient and the loss at the end of a jump may condemn it."""
        self._landing += history.landing(step)
        if not step.is_last_group:
            return
        guard, mine, self._landing = self.state.guard, self._landing, np.zeros(len(Landing._fields))
        # A rank that has restarted alone has no jump left to judge.
        rows = step.ranks.all_gather(
            [*mine, step.loss is not None, step.loss or 0, bool(guard.jump)]
        )
        with np.errstate(all="ignore"):
            *sums, losses, total, _ = rows.sum(0).tolist()
        landing, loss = Landing(*sums), total / losses if losses else None
        if not (rows[:, -1].all() and guard.condemns(landing, loss)):
            return
        # Going back would lose whatever someone has written since.
        if step.ranks.all_gather([history.holds_jump(step.buckets)]).all():
            is_mild = math.sqrt(landing.squared_gradient) < self.threatening * guard.steepest
            guard.threats += not (is_mild and math.isfinite(loss or 0))
            self._hidden = _hide_gradients(step)

    def _take_back(self, step: Context, hidden: list[tuple[Tensor, Tensor]]) -> None:
        for parameter, gradient in hidden:
            parameter.grad = gradient
        self._hidden, guard = None, self.state.guard
        self._history(step).undo_jump()
        step.publish()
        guard.shrink()
        guard.strike("runaway", step.schedule.stored)
        if guard.threats >= FAULTS_TO_WARN and guard.strikes > 2:  # not if most jumps are kept
            step.warn_once(WARNINGS["runaway"])
        step.restart_average()
        step.count("taken_back", "runaway")


def _is_on_manifold(shard: Shard) -> bool:
    return getattr(shard.parameter, "manifold", None) is not None


def _hide_gradients(step: Context) -> list[tuple[Tensor, Tensor]]:
    """Keep them out of the optimizer's state. Returns those that are to be put back."""
    parameters = (p for b in step.buckets for s in b.shards for p in (s.parameter, *s.aliases))
    hidden = [(p, p.grad) for p in parameters if p.grad is not None]
    for parameter, gradient in hidden:
        # torch's optimizers skip a parameter without a gradient, but others may raise.
        parameter.grad = None if is_from_torch(step.optimizer) else torch.zeros_like(gradient)
    return hidden
