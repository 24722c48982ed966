"""Judging each move by the next gradient, and choosing what to do next.

All ranks run this on the same gathered numbers. It uses only +, -, *, / and square roots, which
every host rounds alike, so they reach the same verdicts without being told.
"""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from aadl_dist.methods.bfgs.bounds import Allowance
from aadl_dist.methods.bfgs.pairs import (
    DISPLACEMENT,
    G_ACCEPTED,
    WEIGHTS,
    G,
    Measurement,
    Pairs,
    S,
    Y,
)

WARM_UP = 5
# So many refusals in a row send the weights back, and so many mismatches there mean noise.
PATIENCE = 3
# Negligible moves in a row that count as convergence.
STALL = 8
# Gradients at one point that differ by less than this share are the same.
SAME = 0.01
# A move stays if the slope at its end is under this multiple of the descent at its start.
OVERSHOOT = 0.8
CLIPPED_OVERSHOOT = 0.3  # clipping hides how steep the far side is
# The lowest point on a move's line is trusted between these multiples of the move.
NEAREST, FARTHEST = 0.15, 2.5
# A change so far beyond any curvature seen means that the loss itself has changed.
INCREDIBLE = 1e3
LONGEST_STRETCH = 1e3
GAINS = (0.1, 10.0)

PHASES = ("warming up", "repeating", "judging", "converged", "handed over")


class Verdict(NamedTuple):
    outcome: str
    # "leave" the optimizer's update, "hold" the accepted point, "retreat" or "propose".
    action: Literal["leave", "hold", "retreat", "propose"]
    accepts: bool = False  # the measured point becomes the accepted one
    row: int | None = None  # where the measured pair is to be stored
    share: float = 0.0  # of the last move, in a retreat


@dataclass
class Search:
    phase: str = "warming up"
    pairs: Pairs = field(default_factory=Pairs)
    points: int = 0  # accepted in the warm-up
    size: float = 1.0  # the number of weights
    pace: float = 0.0  # the optimizer's longest step, per weight
    reach: float = 0.0  # the length of recent moves
    proposed: float = 0.0  # the length of the move that awaits its verdict
    is_whole: bool = False  # no bound or retreat has shortened that move
    steepest: float = 0.0  # the longest accepted gradient
    loss: float | None = None  # at the accepted point
    stretch: float = 1.0  # lengthens moves while the loss curves downwards
    gain: float = 1.0  # corrects the first guess's scale, by where past lines were lowest
    refusals: int = 0
    mismatches: int = 0
    negligible: int = 0

    def judge(self, measured: Measurement, may_take_over: bool, rounding: float) -> Verdict:
        if self.phase == "judging":
            return self._judge_move(measured, rounding)
        if not measured.is_finite:
            return Verdict("non_finite", "leave" if self.phase == "warming up" else "hold")
        if self.phase == "warming up":
            return self._warm_up(measured, may_take_over)
        return self._compare(measured, rounding)

    def settle(self, allowed: Allowance) -> float:
        """The share of a proposed move that is taken."""
        self.phase, self.proposed = "judging", allowed.share * allowed.length
        self.is_whole = allowed.share == 1
        if not self.is_whole:
            self.pairs.drop_lead()
        self.negligible = self.negligible + 1 if allowed.is_negligible else 0
        if self.negligible < STALL and allowed.share:
            return allowed.share
        self.phase, self.negligible, self.refusals = "converged", 0, 0
        self.pairs.drop_lead()
        return 0.0

    def _warm_up(self, measured: Measurement, may_take_over: bool) -> Verdict:
        row = None
        self.size = max(self.size, measured.size)
        if self.points:
            self.reach = measured.norm(DISPLACEMENT) or self.reach
            self.pace = max(self.pace, self.reach / math.sqrt(self.size))
            row = self.pairs.add(measured) if measured.curves_upwards else None
        self.points += 1
        self._accept(measured)
        if may_take_over and self.points > WARM_UP and self.pairs.rows:
            self.phase = "repeating"
        return Verdict("waiting", "hold" if self.phase == "repeating" else "leave", True, row)

    def _compare(self, measured: Measurement, rounding: float) -> Verdict:
        """The weights were held, to see whether the gradient comes out the same."""
        # Near a minimum the gradient is all rounding, which a GPU need not repeat.
        stiffness = max(self.pairs.stiffnesses, default=math.inf)
        noise = rounding * min(100 * self.steepest, 4 * stiffness * measured.norm(WEIGHTS))
        same = measured.norm(Y) <= SAME * measured.norm(G) + noise
        if same and self.phase == "converged":
            # The old gradient stays, so that a slow change adds up.
            return Verdict("stalled", "hold")
        self._accept(measured)
        if same:
            self.mismatches = 0
            return Verdict("jump", "propose", True)
        self.mismatches += 1
        if self.mismatches == PATIENCE:
            self.phase = "handed over"
            return Verdict("noisy", "leave", True)
        if self.phase == "converged":
            self.pairs, self.gain = Pairs(), 1.0  # they were measured on rounding
        self.phase, self.negligible = "repeating", 0
        self.reach = max(self.reach, self.pace * math.sqrt(self.size))
        return Verdict("waiting", "hold", True)

    def _judge_move(self, measured: Measurement, rounding: float) -> Verdict:
        pairs, length = self.pairs, measured.norm(DISPLACEMENT)
        lost_loss = self.loss is not None and not math.isfinite(measured.loss or 0)
        if lost_loss or not measured.is_finite:
            return self._refuse(0.25, self.proposed)
        if length > 2 * self.proposed + 2 * rounding * measured.norm(WEIGHTS):
            # Someone else has set the weights, and a refusal would undo that.
            self.phase, self.refusals, self.negligible = "repeating", 0, 0
            self.reach = max(self.reach, self.pace * math.sqrt(self.size))
            pairs.drop_lead()
            self._accept(measured)
            return Verdict("waiting", "hold", True)

        before, after = measured.dot(G_ACCEPTED, DISPLACEMENT), measured.dot(G, DISPLACEMENT)
        stiffness = max(pairs.stiffnesses, default=math.inf)
        credible = measured.norm(Y) <= INCREDIBLE * stiffness * measured.norm(S)
        usable = credible and measured.curves_upwards and not self._loss_rose(measured, before)
        lowest = 1 - measured.dot(G, S) / measured.dot(S, Y) if usable else math.inf
        if credible and not self.refusals and (self.is_whole or lowest < 0.5):
            self.gain *= math.sqrt(math.sqrt(min(max(lowest, 0.3), 3.0)))
            self.gain = min(max(self.gain, GAINS[0]), GAINS[1])

        is_clipped = abs(measured.norm(G) - self.steepest) < 1e-3 * self.steepest
        overshoot = CLIPPED_OVERSHOOT if is_clipped else OVERSHOOT
        # By the trapezoid rule the loss has fallen.
        if credible and after < -overshoot * before and not self._loss_rose(measured, before):
            row = pairs.add(measured) if usable else None
            pairs.drop_lead()
            if NEAREST < lowest < FARTHEST:
                pairs.lead[-1] = lowest - 1
            self.refusals, self.reach = 0, max(length, 0.8 * self.reach)
            self.stretch = 1.0 if usable else min(2 * self.stretch, LONGEST_STRETCH)
            self._accept(measured)
            return Verdict("jump", "propose", True, row)

        if not self.refusals and NEAREST < lowest < 1:
            # A mild overshoot has measured its line, so the next move starts from the lowest point.
            row, self.refusals, self.stretch = pairs.add(measured), 1, 1.0
            pairs.lead[-1] = lowest
            return Verdict("refused", "propose", False, row)
        row = pairs.add(measured) if usable and self.refusals == PATIENCE - 1 else None
        share = min(max(before / (before - after), 0.1), 0.5) if after > 0 > before else 0.25
        return self._refuse(share, length)._replace(row=row)

    def _refuse(self, share: float, length: float) -> Verdict:
        self.refusals += 1
        self.is_whole, self.proposed = False, share * length
        self.pairs.drop_lead()
        if self.refusals < PATIENCE:
            return Verdict("refused", "retreat", share=share)
        # The loss itself may have changed.
        self.phase, self.refusals, self.stretch = "repeating", 0, 1.0
        self.reach = max(length, 0.1 * self.reach)
        return Verdict("refused", "hold")

    def _loss_rose(self, measured: Measurement, slope: float) -> bool:
        """Clearly, since a closure may return only a part of what is minimised."""
        if self.loss is None or measured.loss is None:
            return False
        return measured.loss - self.loss > max(abs(slope), 0.1 * abs(self.loss))

    def _accept(self, measured: Measurement) -> None:
        self.steepest = max(self.steepest, measured.norm(G))
        has_loss = measured.loss is not None and math.isfinite(measured.loss)
        self.loss = measured.loss if has_loss else None
