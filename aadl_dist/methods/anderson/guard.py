"""When a jump may be made, how far it may go, and when it is taken back."""

import math
from dataclasses import dataclass
from typing import Literal

from aadl_dist.distributed.collectives import Array
from aadl_dist.methods.anderson.ring import Landing, Slopes
from aadl_dist.methods.anderson.window import Window
from aadl_dist.schema import Signed

# Cosines between strides. On noise, a jump only averages progress away.
GATE, NOISE = 0.6, 0.3
# After this many noisy attempts in a row, gradients are no longer read, which spares mini-batch
# training a pass over them, and two of three transfers to a history on the host.
LONG_NOISE = 10
FIRST_RADIUS, LEAST_RADIUS, GREATEST_RADIUS = 2.0, 0.25, 1e4
TURNED_BACK = -0.7  # a cosine
EXPLODED_GRADIENT = 100
MOST_STRIKES, FORGIVEN = 20, 0.25  # the latter for each jump that stays

Fault = Literal["turning", "runaway", "erased"]  # each is a cause of skips, and a regime


def is_uphill(loss_slope: float, penalty_slope: float) -> bool:
    """Weight decay may rightly pull against the loss, so it must be uphill with and without."""
    return loss_slope > 0 and loss_slope + penalty_slope > 0


def was_erased(window: Window) -> bool:
    """Whether the newest move is the one that plain strides led to expect, despite its jump."""
    if len(window.residuals) < 3:
        return False
    earlier, before, after = window.residuals[-3:]
    jump = window.moves[-1] - after
    was_plain = window.norm(window.moves[-2] - before) < 0.01 * window.norm(before)
    decay = window.norm(before) / window.norm(earlier) if window.norm(earlier) else 0.0
    # Where plain strides converge fast, they undo a jump by themselves.
    if not (was_plain and decay > 0.7):
        return False
    surplus = window.moves[-1] - decay * before
    length, limit = window.norm(surplus), window.norm(jump)
    return length < 0.8 * limit and length * window.cosine(surplus, jump) < 0.3 * limit


@dataclass(frozen=True)
class Jump:
    """One that awaits judgement."""

    length: float  # in units of the residual before it
    residual: float
    number: int  # of the stored iterate that it began at


@dataclass
class Guard:
    """What is remembered between attempts."""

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
    uphill: int = 0  # rises with strides that end uphill, and falls with the others
    turning: float = 0  # likewise, for jumps after which the path curls

    @property
    def is_in_long_noise(self) -> bool:
        return self.noisy >= LONG_NOISE

    def admit(self, jump: Array, window: Window, number: int, bounded: bool) -> Array:
        """The jump, cut to the radius if `bounded`, and noted for judgement."""
        residual = window.norm(window.newest)
        length = window.norm(jump) / residual
        self.jump = Jump(min(length, self.radius) if bounded else length, residual, number)
        return jump * (self.jump.length / length)

    def condemns(self, landing: Landing, loss: float | None) -> bool:
        """Only what is beyond doubt: a good jump often ends a little way up a valley's wall."""
        if (
            self.loss is not None
            and loss is not None
            and not -math.inf < loss <= self.loss + abs(self.loss)
        ):
            return True
        if not self.gradient:
            return False
        # On a parabola, ending more steeply than it can have begun, the jump has raised the loss.
        steepest_start = self.gradient * math.sqrt(landing.squared_jump)
        exploded = not math.sqrt(landing.squared_gradient) <= EXPLODED_GRADIENT * self.gradient
        return exploded or is_uphill(landing.slope - steepest_start, landing.penalty)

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
        penalty = slopes.move_penalty - slopes.residual_penalty
        if turned_back or window.norm(after) > 2 * self.jump.residual:
            self.shrink()
        elif age == 1 and is_uphill(slopes.move - slopes.residual, penalty):
            self.radius = max(self.radius / 2, LEAST_RADIUS)
        elif self.jump.length > self.radius / 2:
            self.radius = min(1.5 * self.radius, GREATEST_RADIUS)
        self.jump = None

    def finds_erasure(self, window: Window, number: int) -> bool:
        """An optimizer's own master weights overwrite a jump within its next step."""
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
        """Each doubles the pause."""
        self.strikes = min(self.strikes + 1, MOST_STRIKES)
        self.fault, self.paused_until = fault, number + 2 ** (self.strikes - 1)
