"""From what was seen at one point to the next point. It joins the parts that the other files hold.

starting     the first gradient is taken as it comes
repeating    the weights are held, to see whether the gradient comes out the same
searching    a trial point on the line is judged
testing      four short moves test whether the gradient's changes are symmetric
pushing      pinned entries are pushed outwards, to see whether the loop writes them back
converged    as repeating, until the gradient changes
stalled      likewise, but the loss still falls towards where it is undefined
handed over  the optimizer runs alone
edited       the loop has changed the point that was just accepted, as a clamp does
returning    to the accepted point, from one that cannot be judged
"""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from torch import Tensor

from aadl_dist.distributed.collectives import Array
from aadl_dist.methods.interface import Context
from aadl_dist.methods.quasi_newton import constraints
from aadl_dist.methods.quasi_newton.constraints import Extent
from aadl_dist.methods.quasi_newton.dense import Dense
from aadl_dist.methods.quasi_newton.hessian import InverseHessian
from aadl_dist.methods.quasi_newton.limited import Pairs
from aadl_dist.methods.quasi_newton.search import Line, Trial
from aadl_dist.methods.quasi_newton.space import (
    ACCEPTED,
    EDIT,
    G_ACCEPTED,
    WEIGHTS,
    G,
    Part,
    S,
    Seen,
    Y,
    summed,
)
from aadl_dist.methods.quasi_newton.watch import FLAT, LINEAR, LOPSIDED, PATIENCE, Watch
from aadl_dist.schema import Signed

# In the entries' units: the first move of all, the least trust radius, and its growth per move.
PROBE, LEAST_RADIUS, GROWTH = 0.1, 1.0, 3.0
# Of the radius, when it has cut a move short: at a tiny rate, some entry near 0 always would.
# Only a loss can vouch for that. On slopes alone, wide moves throw atoms apart.
WIDENING = 2.0
RESOLUTION = 2.0  # the default tolerance, in units of rounding
SAME = 0.01  # gradients at one point that differ by less than this share are the same
ODD = 2.0  # an asymmetry that suggests that the loss has changed

Phase = Literal[
    "starting",
    "repeating",
    "searching",
    "testing",
    "pushing",
    "converged",
    "stalled",
    "handed over",
    "edited",
    "returning",
]


@dataclass
class Stop:
    """Where it last found no move that helps."""

    gradient: float
    loss: Signed | None
    moved: float = 0.0  # since, in units
    is_blocked: bool = False  # a point that it has tried since was undefined


@dataclass
class Progress:
    phase: Phase = "starting"
    line: Line | None = None
    stop: Stop | None = None
    watch: Watch = field(default_factory=Watch)
    pairs: Pairs = field(default_factory=Pairs)
    dense: Dense = field(default_factory=Dense)
    rates: list[float] = field(default_factory=list)  # each group's least unit
    held: int = 0
    has_pins: bool = False
    # With a closure that evaluates the model, the weights wait at the accepted point between steps.
    is_parked: bool = False
    last_move: float = 0.0  # the length of the move that the last step accepted, if any
    cause: str = "noisy"  # of a fall-back to the optimizer
    failures: int = 0  # steps in a row without a finite gradient
    # At the accepted point.
    loss: Signed | None = None
    gradient: float = 0.0
    # The direction's length, and its largest entry in units.
    norm: float = 0.0
    size: float = 0.0
    # The greatest of recent moves in units, of recent ‖y‖ / ‖s‖, and of all gradients.
    recent: float = 0.0
    stiffness: float = 0.0
    steepest: float = 0.0

    @property
    def length(self) -> float:
        """Of the trial point that is to be judged next."""
        is_trial = self.phase in ("searching", "testing", "pushing")
        return self.line.length if self.line and is_trial else 0.0


class Solver:
    """For one step. Each of its verdicts returns the outcome that `stats` counts."""

    def __init__(
        self, state: Progress, work: InverseHessian, step: Context, tolerance: float | None
    ) -> None:
        self.state, self.work, self._step, self._tolerance = state, work, step, tolerance

    def point(self, part: Part) -> Tensor:
        """What the weights were set to, and after `advance` what they are to be set to."""
        state, direction = self.state, self._direction(part)
        if state.phase == "pushing":
            direction = constraints.outwards(part, direction)
        return constraints.trial_point(part, direction, state.length, state.has_pins)

    def measure(self, part: Part) -> Array:
        rows = self.state.pairs.rows
        return part.measure(self.point(part), self._pinned(part), rows[-1] if rows else None)

    def advance(self, seen: Seen) -> str:
        state = self.state
        self._seen, self._resolution = seen, RESOLUTION * seen.rounding
        if self.work.take_memory(state.dense):
            self._forget()
        if seen.is_finite and (seen.held != state.held or not state.rates):
            state.rates = self.work.least_units(self._step)
        last_move, state.last_move = state.last_move, 0.0
        if seen.is_finite and seen.held != state.held:
            state.held = seen.held
            if state.phase != "starting":
                state.watch.note_repeat(self._step.number, agrees=False)
            if state.watch.finds_noise:
                return self._hand_over("noisy")
            # Going back to the accepted point would move what is frozen, unless we put it here.
            state.phase = "returning" if state.is_parked and state.length else "starting"
        if state.phase == "pushing":
            return self._judge_push(seen)
        # A clamp takes back at most the move. A longer edit stands, and counts as a new loss.
        move = 1.5 * (last_move if state.phase == "edited" else state.length * state.norm)
        move += self._resolution * seen.norm(WEIGHTS)
        if (
            state.phase not in ("starting", "returning")
            and seen.is_finite
            and seen.norm(EDIT) > move
        ):
            return self._judge_repeat(seen, was_edited=True)
        if state.phase == "edited" and seen.is_finite:
            self._accept_edited(seen, is_edited=True)
            return self._propose()
        if state.line and state.phase == "searching":
            return self._judge_trial(state.line, seen)
        if state.line and state.phase == "testing":
            return self._judge_test(state.line, seen)
        return self._judge_repeat(seen)

    def _judge_trial(self, line: Line, seen: Seen) -> str:
        state, watch, number, length = self.state, self.state.watch, self._step.number, line.length
        descent, trial = seen.dot(G_ACCEPTED, S) / length, Trial(length)
        if seen.is_finite:
            trial = Trial(length, seen.dot(G, S) / length, self._rise(seen), seen.norm(Y))
            if state.stop and seen.dot(G, S) > 0:  # the loss turns upwards short of any wall
                state.stop.is_blocked = False
        else:
            state.recent = min(state.recent, length * state.size)
            state.stop = state.stop and replace(state.stop, is_blocked=True)
        if line.again is not None:
            watch.note_repeat(number, self._is_rounding(abs(trial.change - line.again)))
            if watch.finds_noise:
                return self._hand_over("noisy")
        before = replace(line)
        verdict, line.again = line.judge(descent, trial, may_extend=not seen.dot(EDIT, EDIT)), None
        # The loss may have changed for this one step, or for good.
        if verdict == "retreat" and seen.is_finite and watch.may_repeat(number):
            state.line = replace(before, again=trial.change)
            return "refused"
        is_odd = verdict == "accept" and seen.asymmetry() > ODD and watch.may_repeat(number)
        if not line.is_vouched and (is_odd or verdict in ("fail", "persist", "contradict")):
            state.phase, line.is_vouched = "repeating", True
            return "refused"
        watch.trusts_loss &= verdict != "contradict"
        if verdict == "fail":
            return self._come_to_a_stop()
        if verdict != "accept":
            return "jump" if verdict == "extend" else "refused"
        self._move_on(seen, length, widens=length >= line.longest and trial.rise is not None)
        return self._propose()

    def _judge_test(self, line: Line, seen: Seen) -> str:
        """Two lengths along the direction, and then two along the gradient."""
        state, change = self.state, seen.norm(Y) if seen.is_finite else 0.0
        is_flat = seen.is_finite and not line.tries and self._is_flat()
        is_linear = line.again is None or abs(2 * change / line.again - 1) < LINEAR
        is_telling = change > 0 and is_linear and not is_flat
        if is_telling and line.tries < 3:
            length = line.length / 2
            if line.tries == 1:
                row = state.pairs.claim_row(self.work.capacity)
                for part in self.work.parts:
                    part.remember(row, self._pinned(part))
                extent = self._aim(is_blind=True)
                length, state.norm = (
                    2 * line.length * state.size / (extent.size or 1),
                    extent.length,
                )
            state.line = Line(
                length, 0, 0, tries=line.tries + 1, again=None if line.again else change
            )
            return "waiting"
        if line.tries > 1:
            state.pairs.rows.pop()
        is_lopsided = is_telling and (seen.asymmetry(2 * LINEAR) > LOPSIDED or seen.asymmetry() > 1)
        if not state.watch.concludes(is_lopsided, state.gradient, is_flat):
            return self._propose()
        if self._is_rounding(state.gradient):  # which need not be the gradient of anything
            return self._come_to_a_stop()
        for part in self.work.parts:
            part.accepted.add_(part.move_rows[state.pairs.spare])
        return self._hand_over("no_gradient")

    def _judge_push(self, seen: Seen) -> str:
        """Only at a minimum does a projection undo a step down the gradient."""
        if seen.norm(S) <= 10 * self._resolution * seen.norm(ACCEPTED):
            self.state.phase, self.state.line = "converged", None
            return "stalled"
        if seen.dot(EDIT, EDIT):
            return self._hand_over("projected")
        self.state.phase, self.state.line, self.state.has_pins = "repeating", None, False
        self.state.stop = None  # the bounds are gone
        return "waiting"

    def _judge_repeat(self, seen: Seen, was_edited: bool = False) -> str:
        state, watch, phase = self.state, self.state.watch, self.state.phase
        if phase == "returning":
            state.phase, state.line = "repeating", None
            return "waiting"
        if not seen.is_finite:
            return "non_finite"
        if phase != "starting":
            agrees = not was_edited and self._is_rounding(seen.norm(Y))
            if agrees and phase in ("converged", "stalled"):
                return "stalled"  # the old gradient stays, so that a slow change adds up
            watch.note_repeat(self._step.number, agrees)
            state.loss = seen.loss
            if agrees and state.line and not state.line.has_failed:
                state.phase = "searching"
                return "refused"
            if agrees:
                return self._come_to_a_stop() if state.line else self._propose()
        self._accept(seen)
        if phase == "starting":
            self.work.positives.review(self._step.ranks, afresh=True)
        if phase in ("converged", "stalled"):
            self._forget()  # it was measured on rounding
        state.phase, state.line, state.stop, state.has_pins = "repeating", None, None, False
        return self._hand_over("noisy") if watch.finds_noise else "waiting"

    def _move_on(self, seen: Seen, length: float, widens: bool) -> None:
        """Accept the trial point, and learn from it."""
        state, pairs, is_edited = self.state, self.state.pairs, seen.dot(EDIT, EDIT) > 0
        state.recent = max(length * state.size, (WIDENING if widens else 0.8) * state.recent)
        if state.stop:
            state.stop.moved += length * state.size
        row = pairs.claim_row(self.work.capacity) if seen.curves_upwards else None
        if row is not None:
            for part in self.work.parts:
                part.remember(row, self._pinned(part))
        self._accept_edited(seen, is_edited)
        state.last_move = seen.norm(S)
        if row is not None:
            state.stiffness = max(seen.norm(Y) / seen.norm(S), 0.8 * state.stiffness)
            pairs.note(seen.norm(Y), lowest=length * (1 - seen.dot(G, S) / seen.dot(S, Y)))
            s_b_s = None if is_edited else -length * seen.dot(S, G_ACCEPTED)
            self.work.learn(self._step.ranks, pairs, state.dense, state.rates, s_b_s)

    def _accept_edited(self, seen: Seen, is_edited: bool) -> None:
        """Accept the weights. Entries that the loop has written back are at their bounds."""
        for part in self.work.parts:
            if is_edited:
                constraints.pin_edited(part, self._direction(part), self.point(part))
            part.move_rows[self.state.pairs.spare].add_(part.accepted - part.first)
        self.state.has_pins |= is_edited
        self._accept(seen)

    def _propose(self) -> str:
        state, watch, is_blind = self.state, self.state.watch, not self.state.pairs.rows
        extent = self._aim(is_blind)
        if not math.isfinite(extent.gradient + extent.length + extent.size + extent.excess):
            state.stop = state.stop and replace(state.stop, is_blocked=True)
            return self._come_to_a_stop()
        state.gradient, state.norm, state.size = extent.gradient, extent.length, extent.size
        if watch.note_point(extent.gradient):
            for part in self.work.parts:
                part.move_rows[state.pairs.spare].zero_()
        least = 0 if is_blind else self._tolerance or self._resolution
        if extent.slope >= 0 or not extent.excess or extent.size <= least:
            return self._come_to_a_stop()
        # In rounding noise every move seems to help, but the gradient no longer falls.
        if watch.since_best > PATIENCE and state.recent < 2 * self._resolution**0.5:
            return self._come_to_a_stop()
        if extent.has_crossed:
            self.work.positives.review(self._step.ranks, afresh=False)
        longest = 1 / extent.excess
        length, state.phase = 1.0, "searching"
        if (state.loss is None or not watch.trusts_loss) and watch.since_best >= watch.patience:
            length, state.phase = self._resolution**0.4 / extent.size, "testing"
        elif is_blind:
            length = max(state.recent or PROBE, self._resolution**0.5) / extent.size
        state.line = Line(min(length, longest), longest, self._resolution / extent.size)
        return "jump"

    def _aim(self, is_blind: bool) -> Extent:
        """Set the direction. A blind one goes down the gradient, in the entries' units."""
        state, work, ranks = self.state, self.work, self._step.ranks
        for part in work.parts:
            constraints.free_gradient(part, self._direction(part), state.has_pins)
            if is_blind:
                sizes = constraints.units(part, state.rates[part.bucket.group])
                part.second.div_(-state.gradient or 1).mul_(sizes).mul_(sizes)
        if not is_blind:
            work.descend(ranks, state.pairs, state.dense)
        positives = work.positives if state.loss is None else None
        radius = max(LEAST_RADIUS, GROWTH * state.recent)
        extent = constraints.confine(
            ranks, work.parts, state.pairs.spare, state.rates, state.has_pins, radius, positives
        )
        state.has_pins = extent.has_pins
        return extent

    def _come_to_a_stop(self) -> str:
        """No move helps. That may be the inverse Hessian's fault, so a blank one has to agree."""
        state, stop = self.state, self.state.stop
        if stop is not None:
            has_fallen = state.gradient < stop.gradient / 2
            if state.loss is not None and stop.loss is not None:
                has_fallen |= stop.loss - state.loss > self._resolution**0.5 * abs(state.loss)
            if stop.moved <= 10 * (self._tolerance or self._resolution) or not has_fallen:
                if state.has_pins and not stop.is_blocked:
                    reach = PROBE * (self._seen.norm(ACCEPTED) + min(state.rates))
                    length = reach / (self._seen.norm(G_ACCEPTED) or 1)
                    state.phase, state.line = "pushing", Line(length, 0, 0)
                    return "waiting"
                state.phase, state.line = "stalled" if stop.is_blocked else "converged", None
                return "stalled"
        state.stop, state.watch.since_best = Stop(state.gradient, state.loss), 0
        self._forget()
        return self._propose()

    def _is_flat(self) -> bool:
        """Entries whose gradient does not change at all are clipped, or have no curvature."""
        least_move = self._resolution**0.7  # well above rounding, and well under the test's move
        terms = (part.unchanged(self._pinned(part), least_move) for part in self.work.parts)
        unchanged, whole = summed(self._step.ranks, self.work.parts, terms, 2)
        return unchanged > FLAT * whole

    def _is_rounding(self, difference: float) -> bool:
        """Between two gradients. Near a minimum they are rounding, which a GPU need not repeat."""
        state, seen = self.state, self._seen
        noise = min(100 * state.steepest, 4 * (state.stiffness or math.inf) * seen.norm(WEIGHTS))
        return difference <= SAME * seen.norm(G) + seen.rounding * noise

    def _rise(self, seen: Seen) -> float | None:
        """Of the loss, where that says more than the slopes do."""
        if seen.loss is None or self.state.loss is None:
            return None
        rise, level = seen.loss - self.state.loss, abs(self.state.loss)
        if self.state.watch.trusts_loss:
            return rise if abs(rise) > 5 * self._resolution * level else None
        return rise if rise > max(-seen.dot(G_ACCEPTED, S), 0.1 * level) else None

    def _accept(self, seen: Seen) -> None:
        for part in self.work.parts:
            part.accept()
        self.state.loss, self.state.gradient = seen.loss, seen.norm(G)
        self.state.steepest = max(self.state.steepest, seen.norm(G))

    def _forget(self) -> None:
        self.state.pairs, self.state.dense.scale = Pairs(self.state.pairs.spare), 0.0

    def _hand_over(self, cause: str) -> str:
        self.state.phase, self.state.line, self.state.cause = "handed over", None, cause
        return cause

    def _direction(self, part: Part) -> Tensor:
        return part.change_rows[self.state.pairs.spare]

    def _pinned(self, part: Part) -> Tensor | None:
        return constraints.pinned_in(self._direction(part)) if self.state.has_pins else None
