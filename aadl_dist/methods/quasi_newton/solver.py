"""The state machine that turns the gradient at one point into the next point. Its phases are:

starting     the first gradient is taken as it comes
repeating    the weights are held, to see whether the gradient comes out the same
searching    a trial point on the line is judged
testing      four short moves test whether the gradient's changes are symmetric
pushing      entries at active bounds are pushed outwards, to see whether the loop writes them back
converged    as repeating, until the gradient changes
stalled      likewise, but the loss still falls towards where it is undefined
handed over  the base optimizer runs alone, until the history is reset
clipped      likewise, but only while the gradient is clipped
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
from aadl_dist.methods.quasi_newton.clipping import BY_VALUE, Clipping
from aadl_dist.methods.quasi_newton.constraints import Extent
from aadl_dist.methods.quasi_newton.dense import Dense
from aadl_dist.methods.quasi_newton.hessian import DENSE_LIMIT, FEW, InverseHessian
from aadl_dist.methods.quasi_newton.limited import Pairs
from aadl_dist.methods.quasi_newton.search import Line, Trial
from aadl_dist.methods.quasi_newton.space import (
    ACCEPTED,
    EDIT,
    G_ACCEPTED,
    S_LAST,
    WEIGHTS,
    Y_LAST,
    G,
    Part,
    S,
    Seen,
    Y,
    summed,
)
from aadl_dist.methods.quasi_newton.watch import FLAT, LINEAR, LOPSIDED, PATIENCE, Watch
from aadl_dist.schema import Signed

# In the entries' units: the first move, the least trust radius, and the radius's growth per move.
PROBE, LEAST_RADIUS, GROWTH = 0.1, 1.0, 3.0
# The radius grows by this further factor when it has cut short a move that lowered the loss.
# Slopes alone are too little evidence for that: wide moves then throw atoms apart.
WIDENING = 2.0
RESOLUTION = 2.0  # the default tolerance, in units of rounding
SAME = 0.01  # gradients at one point that differ by less than this share are the same
LONG = 0.1  # a move is long from this share of the trust radius
RUNAWAY = 1e3  # a gradient that has grown so much on the way to an overflow is that of no loss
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
    "clipped",
    "edited",
    "returning",
]


@dataclass
class Stop:
    """The point at which the search last found no move that helps."""

    gradient: float
    loss: Signed | None
    moved: float = 0.0  # since, in units
    is_blocked: bool = False  # a point that it has tried since was undefined


@dataclass
class Progress:
    """The numbers that a checkpoint saves. The fields' names are part of its format."""

    phase: Phase = "starting"
    line: Line | None = None
    stop: Stop | None = None
    watch: Watch = field(default_factory=Watch)
    clipping: Clipping = field(default_factory=Clipping)
    pairs: Pairs = field(default_factory=Pairs)
    dense: Dense = field(default_factory=Dense)
    rates: list[float] = field(default_factory=list)  # each group's least unit: its learning rate
    held: int = 0
    has_pins: bool = False  # whether any bound is active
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
        """The step length of the trial point that is to be judged next, or 0."""
        is_trial = self.phase in ("searching", "testing", "pushing")
        return self.line.length if self.line and is_trial else 0.0


class Solver:
    """Advances the state by one step. Its methods return the outcome that `stats` counts."""

    def __init__(
        self, state: Progress, work: InverseHessian, step: Context, tolerance: float | None
    ) -> None:
        self.state, self.work, self._step, self._tolerance = state, work, step, tolerance

    def point(self, part: Part) -> Tensor:
        """Return the point that was evaluated or, after `advance`, the one to evaluate next."""
        state, direction = self.state, self._direction(part)
        if state.phase == "pushing":
            direction = constraints.outwards(part, direction)
        return constraints.trial_point(part, direction, state.length, state.has_pins)

    def measure(self, part: Part) -> Array:
        rows = self.state.pairs.rows
        return part.measure(self.point(part), self._active_bounds(part), rows[-1] if rows else None)

    def advance(self, seen: Seen) -> str:
        state = self.state
        self._seen, self._resolution = seen, RESOLUTION * seen.rounding
        if self.work.take_memory(state.dense):
            self._forget()
        if seen.is_finite:
            state.clipping.note(seen.sizes)
        if state.phase == "clipped":
            if not (seen.is_finite and state.clipping.has_ended):
                return "no_gradient"
            state.phase, state.watch.least_gradient = "starting", 0.0
            self._forget()
        if seen.is_finite and (seen.held != state.held or not state.rates):
            state.rates = self.work.least_units(self._step)
        last_move, state.last_move = state.last_move, 0.0
        if seen.is_finite and seen.held != state.held:
            state.held = seen.held
            if state.phase != "starting":
                state.watch.note_repeat(self._step.number, agrees=False)
            if state.watch.finds_noise:
                return self._fall_back("noisy")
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

    def fall_back_from_weights(self) -> str:
        """Fall back to the base optimizer, from the weights at which the gradient was taken."""
        for part in self.work.parts:
            part.accept()
        return self._fall_back("no_gradient")

    def _judge_trial(self, line: Line, seen: Seen) -> str:
        state, watch, number, length = self.state, self.state.watch, self._step.number, line.length
        descent, trial = seen.dot(G_ACCEPTED, S) / length, Trial(length)
        if self._is_clipped(seen):  # which hides the slope, so the trial is rejected
            if state.clipping.is_near:
                state.phase, state.line, state.stop = "clipped", None, None
                return "no_gradient"
        elif seen.is_finite:
            trial = Trial(length, seen.dot(G, S) / length, self._rise(seen), seen.norm(Y))
            if state.stop and seen.dot(G, S) > 0:  # the loss turns upwards short of any wall
                state.stop.is_blocked = False
        else:
            state.recent = min(state.recent, length * state.size)
            state.stop = state.stop and replace(state.stop, is_blocked=True)
        if line.again is not None:
            watch.note_repeat(number, self._is_rounding(abs(trial.change - line.again)))
            if watch.finds_noise:
                return self._fall_back("noisy")
        before = replace(line)
        is_doubtful, line.again = self._may_have_crossed(line, seen), None
        verdict = line.judge(descent, trial, not seen.dot(EDIT, EDIT), is_doubtful)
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

    def _is_clipped(self, seen: Seen) -> bool:
        """Return whether the trial point's gradient is clipped, and no loss can judge the move."""
        clipping, work = self.state.clipping, self.work
        if seen.loss is not None or not seen.is_finite:
            return False
        kind = None if clipping.is_active else clipping.repeated(seen.sizes)
        if kind is None or self._is_rounding(seen.norm(Y) / 3):
            return clipping.is_active
        # A narrow dtype can repeat one entry by chance, so in a large model several must share it.
        if kind == BY_VALUE:
            counts = (
                part.count_at(seen.sizes[kind], self._active_bounds(part)) for part in work.parts
            )
            if summed(self._step.ranks, work.parts, counts, 1)[0] < (
                2.5 if work.size > FEW else 0.5
            ):
                return False
        clipping.note_limit(kind, seen.sizes)
        return True

    def _may_have_crossed(self, line: Line, seen: Seen) -> bool:
        """Return whether, in a fit without a loss, the trial point may lie beyond a barrier.

        Past the pole of a logarithm the slope is downhill again, so the slopes alone would accept
        it. Networks show the same signs all the time, and have no barriers.
        """
        is_network = self.work.size > (FEW if self.work.is_network else DENSE_LIMIT)
        if self.state.loss is not None or is_network or not seen.is_finite:
            return False
        slope, descent = seen.dot(G, S) / line.length, seen.dot(G_ACCEPTED, S) / line.length
        is_steeper, has_grown = slope < 1.05 * descent, seen.norm(G) > 2 * seen.norm(G_ACCEPTED)
        if (high := line.high) and high.slope is not None:
            if seen.norm(Y) > high.change:  # a pole is nearer than on the longer move
                return True
            # A loss that is merely concave steepens no faster at first than it does later.
            is_steeper &= (slope - descent) / line.length < (high.slope - descent) / high.length
        is_long = line.length > LONG * line.longest
        return (is_steeper or has_grown) if is_long else (is_steeper and has_grown)

    def _judge_test(self, line: Line, seen: Seen) -> str:
        """Test the symmetry, by two short moves along the direction and two along the gradient."""
        state, change = self.state, seen.norm(Y) if seen.is_finite else 0.0
        is_flat = seen.is_finite and not line.tries and self._is_flat()
        is_linear = line.again is None or abs(2 * change / line.again - 1) < LINEAR
        is_telling = change > 0 and is_linear and not is_flat
        if is_telling and line.tries < 3:
            length = line.length / 2
            if line.tries == 1:
                row = state.pairs.claim_row(self.work.capacity)
                for part in self.work.parts:
                    part.remember(row, self._active_bounds(part))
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
        return self._fall_back_from_best_point()

    def _judge_push(self, seen: Seen) -> str:
        """Tell bounds from other projections: at a minimum they undo a step down the gradient."""
        if seen.norm(S) <= 10 * self._resolution * seen.norm(ACCEPTED):
            self.state.phase, self.state.line = "converged", None
            return "stalled"
        if seen.dot(EDIT, EDIT):
            return self._fall_back("projected")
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
        return self._fall_back("noisy") if watch.finds_noise else "waiting"

    def _move_on(self, seen: Seen, length: float, widens: bool) -> None:
        """Accept the trial point, and learn from it."""
        state, pairs, is_edited = self.state, self.state.pairs, seen.dot(EDIT, EDIT) > 0
        state.recent = max(length * state.size, (WIDENING if widens else 0.8) * state.recent)
        if state.stop:
            state.stop.moved += length * state.size
        row = pairs.claim_row(self.work.capacity) if seen.curves_upwards else None
        is_free = row is not None and len(pairs.rows) > 1 and not (state.has_pins or is_edited)
        overlap = seen.overlap() if is_free else 0.0
        if row is not None:
            for part in self.work.parts:
                part.remember(row, self._active_bounds(part))
                if overlap:
                    part.subtract_pair(row, pairs.rows[-2], overlap)
        self._accept_edited(seen, is_edited)
        state.last_move = seen.norm(S)
        if row is not None:
            state.stiffness = max(seen.norm(Y) / seen.norm(S), 0.8 * state.stiffness)
            change = seen.dot(Y, Y)
            change += overlap * (overlap * seen.dot(Y_LAST, Y_LAST) - 2 * seen.dot(Y, Y_LAST))
            lowest = length * (1 - seen.dot(G, S) / seen.dot(S, Y))
            pairs.note(math.sqrt(max(change, seen.rounding * seen.dot(Y, Y))), lowest)
            s_b_s = -length * seen.dot(S, G_ACCEPTED)
            s_b_s += overlap * (overlap * seen.dot(S_LAST, Y_LAST) - 2 * seen.dot(S, Y_LAST))
            self.work.learn(
                self._step.ranks, pairs, state.dense, state.rates, None if is_edited else s_b_s
            )

    def _accept_edited(self, seen: Seen, is_edited: bool) -> None:
        """Accept the weights. Entries that the loop has written back are at their bounds."""
        for part in self.work.parts:
            if is_edited:
                constraints.mark_bounds(part, self._direction(part), self.point(part))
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
            # A long probe from a minimum could cross a barrier that no loss would show.
            probe = 0.0 if state.stop and state.loss is None else state.recent or PROBE
            length = max(probe, self._resolution**0.5) / extent.size
        state.line = Line(min(length, longest), longest, self._resolution / extent.size)
        return "jump"

    def _aim(self, is_blind: bool) -> Extent:
        """Set the direction. Without pairs it is steepest descent, in the entries' units."""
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
        # Without a loss the radius never widens. One of many weights that passes through 0 must
        # not then hold back all the others, so each may also move by half the typical weight.
        has_floor = self._seen.nonzero > FEW
        typical = self._seen.norm(WEIGHTS) / math.sqrt(self._seen.nonzero) if has_floor else 0.0
        margins = [max(radius * lr, typical / 2) for lr in state.rates]
        extent = constraints.confine(
            ranks, work.parts, state.pairs.spare, state.rates, state.has_pins, margins, positives
        )
        state.has_pins = extent.has_bounds
        return extent

    def _come_to_a_stop(self) -> str:
        """Reset the inverse Hessian when no move helps, and stop if that has not helped either."""
        state, stop = self.state, self.state.stop
        is_blind = state.loss is None and stop is not None and stop.is_blocked
        if is_blind and state.gradient > RUNAWAY * state.watch.least_gradient:
            return self._fall_back_from_best_point()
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
        """Return whether most of the gradient ignored the move, as it does without curvature."""
        least_move = self._resolution**0.7  # well above rounding, and well under the test's move
        terms = (part.unchanged(self._active_bounds(part), least_move) for part in self.work.parts)
        unchanged, whole = summed(self._step.ranks, self.work.parts, terms, 2)
        return unchanged > FLAT * whole

    def _is_rounding(self, difference: float) -> bool:
        """Return whether a change in the gradient is negligible. A GPU need not repeat rounding."""
        state, seen = self.state, self._seen
        noise = min(100 * state.steepest, 4 * (state.stiffness or math.inf) * seen.norm(WEIGHTS))
        return difference <= SAME * seen.norm(G) + seen.rounding * noise

    def _rise(self, seen: Seen) -> float | None:
        """Return the rise in the loss, or None where the slopes are the better evidence."""
        if seen.loss is None or self.state.loss is None:
            return None
        rise, level = seen.loss - self.state.loss, abs(self.state.loss)
        if self.state.watch.trusts_loss:
            return rise if abs(rise) > 5 * self._resolution * level else None
        return rise if rise > max(-seen.dot(G_ACCEPTED, S), 0.1 * level) else None

    def _accept(self, seen: Seen) -> None:
        state, parts = self.state, self.work.parts
        for part in parts:
            part.accept()
        state.loss, state.gradient, state.clipping.accepted = seen.loss, seen.norm(G), seen.sizes
        state.steepest = max(state.steepest, state.gradient)
        if seen.has_decay:
            (rise,) = summed(self._step.ranks, parts, [p.follow_decay() for p in parts], 1).tolist()
            state.loss = None if seen.loss is None else seen.loss + rise

    def _forget(self) -> None:
        self.state.pairs, self.state.dense.scale = Pairs(self.state.pairs.spare), 0.0

    def _fall_back_from_best_point(self) -> str:
        for part in self.work.parts:
            part.accepted.add_(part.move_rows[self.state.pairs.spare])
        return self._fall_back("no_gradient")

    def _fall_back(self, cause: str) -> str:
        self.state.phase, self.state.line, self.state.cause = "handed over", None, cause
        return cause

    def _direction(self, part: Part) -> Tensor:
        return part.change_rows[self.state.pairs.spare]

    def _active_bounds(self, part: Part) -> Tensor | None:
        return constraints.active_bounds(self._direction(part)) if self.state.has_pins else None
