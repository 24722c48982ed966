"""When a jump may be made, how far it may go, and when it is taken back."""

import math
from dataclasses import dataclass
from typing import Literal

from aadl_dist.distributed.collectives import Array
from aadl_dist.methods.anderson.ring import EndOfJump
from aadl_dist.methods.anderson.window import Slopes, Window, is_uphill
from aadl_dist.schema import Signed

# Cosines between residuals. On noise, a jump only averages progress away.
GATE, NOISE = 0.6, 0.3
# After this many noisy attempts in a row, gradients are no longer read, which spares mini-batch
# training a pass over them, and two of three transfers to a history on the host.
LONG_NOISE = 10
FIRST_RADIUS, LEAST_RADIUS, GREATEST_RADIUS = 2.0, 0.25, 1e4
TURNED_BACK = -0.7  # a cosine
EXPLODED_GRADIENT = 100
# On a convex loss a jump ends less steeply downhill than it began. If it ends this many times as
# steeply, it may have crossed a logarithm's pole, where the loss is NaN but not its gradient.
STEEPENED = 1.5
MOST_STRIKES, FORGIVEN = 20, 0.25  # the latter for each jump that stays

Fault = Literal["turning", "runaway", "erased"]  # each is a cause of skips, and a regime


def was_erased(window: Window) -> bool:
    """Return whether the newest move is what plain steps would have made, despite its jump."""
    if len(window.residuals) < 3:
        return False
    earlier, before, after = window.residuals[-3:]
    jump = window.moves[-1] - after
    was_plain = window.norm(window.moves[-2] - before) < 0.01 * window.norm(before)
    decay = window.norm(before) / window.norm(earlier) if window.norm(earlier) else 0.0
    # Where plain steps converge fast, they undo a jump by themselves.
    if not (was_plain and decay > 0.7):
        return False
    surplus = window.moves[-1] - decay * before
    length, limit = window.norm(surplus), window.norm(jump)
    return length < 0.8 * limit and length * window.cosine(surplus, jump) < 0.3 * limit


@dataclass(frozen=True)
class Jump:
    """A jump that has yet to be judged."""

    length: float  # in units of the residual before it
    residual: float
    number: int  # of the stored iterate that it began at


@dataclass
class Guard:
    """The trust radius, and what else the safeguards remember between attempts."""

    radius: float = FIRST_RADIUS  # the longest jump, in units of the newest residual
    jump: Jump | None = None
    # What the step after a jump is compared with.
    gradient: float = 0.0  # its norm, which falls by at most half per attempt; 0 if unknown
    steepest: float = 0.0
    loss: Signed | None = None
    # Pauses.
    fault: Fault = "turning"
    paused_until: float = 0  # the number of a stored iterate
    strikes: float = 0  # rises with jumps that were taken back or erased, and falls with the others
    threats: int = 0  # jumps taken back from one of the run's steepest gradients
    erasures: int = 0  # in a row
    # Those of "auto" alone.
    noisy: int = 0  # attempts in a row, up to LONG_NOISE
    uphill: int = 0  # rises with intervals that end uphill, and falls with the others
    turning: float = 0  # likewise, for jumps after which the path curls
    uphill_jumps: int = 0  # proposed in a row

    @property
    def is_in_long_noise(self) -> bool:
        return self.noisy >= LONG_NOISE

    def admit(self, jump: Array, window: Window, number: int, bounded: bool) -> Array:
        """Return the jump, cut to the trust radius if `bounded`, and note it for judgement."""
        residual = window.norm(window.newest)
        length = window.norm(jump) / residual
        self.jump = Jump(min(length, self.radius) if bounded else length, residual, number)
        return jump * (self.jump.length / length)

    def rejects(self, end: EndOfJump, loss: float | None) -> bool:
        """Return whether the jump has clearly failed. A good one often ends a little uphill."""
        if (
            self.loss is not None
            and loss is not None
            and not -math.inf < loss <= self.loss + abs(self.loss)
        ):
            return True
        if not self.gradient:
            return False
        # On a parabola, ending more steeply than it can have begun, the jump has raised the loss.
        steepest_start = self.gradient * math.sqrt(end.squared_jump)
        exploded = not math.sqrt(end.squared_gradient) <= EXPLODED_GRADIENT * self.gradient
        has_risen = is_uphill(end.slope - steepest_start, end.penalty)
        return exploded or has_risen or self.suspects_barrier(end)

    def suspects_barrier(self, end: EndOfJump) -> bool:
        """Return whether the jump ends far more steeply downhill than it can have begun."""
        steepest_start = self.gradient * math.sqrt(end.squared_jump)
        return max(end.slope, end.slope + end.penalty) < -STEEPENED * steepest_start < 0

    def judge_last_jump(
        self, window: Window, slopes: Slopes, loss: float | None, number: int
    ) -> None:
        """Shrink the radius after a jump that overshot; grow it after one that it held back."""
        gradient = math.sqrt(slopes.squared_gradient)
        self.gradient = max(gradient, self.gradient / 2) if 0 < gradient < math.inf else 0.0
        self.steepest = max(self.steepest, self.gradient)
        self.loss = loss if loss is not None and math.isfinite(loss) else None
        if self.jump is None:
            return
        self.strikes = max(self.strikes - FORGIVEN, 0)
        age, after, turned_back = number - self.jump.number, window.newest, False
        if 0 < age <= len(window.moves):
            after = window.residuals[-age]
            turned_back = window.cosine(window.moves[-age] - after, after) < TURNED_BACK
        # Momentum can hide an overshoot from the residual, but not from the gradient.
        if turned_back or window.norm(after) > 2 * self.jump.residual:
            self.shrink()
        elif age == 1 and slopes.is_uphill(window.moves[-1] - window.newest):
            self.radius = max(self.radius / 2, LEAST_RADIUS)
        elif self.jump.length > self.radius / 2:
            self.radius = min(1.5 * self.radius, GREATEST_RADIUS)
        self.jump = None

    def finds_erasure(self, window: Window, number: int) -> bool:
        """Return whether the last jump was overwritten, as by an optimizer's master weights."""
        if self.jump is None or self.jump.number != number - 1 or len(window.residuals) < 2:
            return False
        self.erasures = self.erasures + 1 if was_erased(window) else 0
        if self.erasures:
            self.radius, self.jump = min(self.radius, FIRST_RADIUS), None
            self.strike("erased", number)
        return self.erasures > 0

    def shrink(self) -> None:
        if self.jump is not None:
            self.radius = max(min(self.radius, self.jump.length) / 2, LEAST_RADIUS)
        self.jump = None

    def strike(self, fault: Fault, number: int) -> None:
        """Pause the jumps, for twice as long as after the last strike."""
        self.strikes = min(self.strikes + 1, MOST_STRIKES)
        self.fault, self.paused_until = fault, number + 2 ** (self.strikes - 1)
