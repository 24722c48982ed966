"""When a jump may be made, and how far: the gate, the uphill watch, the radius, the pauses."""

from dataclasses import dataclass

import numpy as np

from aadl_dist.methods.window import Array, Window

GATE_COSINE = 0.6
# A jump itself turns the next residual, so an open gate stays open on less.
OPEN_GATE_COSINE = 0.3
NOISE_COSINE = 0.3
# After this many noisy attempts in a row, a single coherent stride is taken for chance.
LONG_NOISE = 10

FIRST_RADIUS = 2.0
LEAST_RADIUS = 0.25
GREATEST_RADIUS = 1e4
TURNED_BACK_COSINE = -0.7

UPHILL_PAUSE = 2
MOST_UPHILL = 16
COASTING_COSINE = 0.5
COASTING_WARNING = 12

FAULTS = ("turning", "runaway", "erased")  # each is a cause of skips, and a regime
MOST_STRIKES = 20
# A residual this many times longer than all before it is not the optimizer's work.
FOREIGN_RESIDUAL = 10


def coherence(window: Window) -> float:
    """The newest residual's best cosine with an older one.

    Neighbours overlap through momentum and prove nothing, so they count only if there is no other.
    """
    older = window.residuals[:-2] if len(window.residuals) > 2 else window.residuals[:1]
    return max(window.cosine(residual, window.newest) for residual in older)


def is_uphill(loss_slope: float, penalty_slope: float) -> bool:
    """Weight decay may rightly pull against the loss, so it must be uphill with and without."""
    return loss_slope > 0 and loss_slope + penalty_slope > 0


def residuals_since_edit(window: Window) -> int | None:
    """How many residuals follow the last stride in which someone replaced the weights, if any."""
    lengths = window.norms(window.residuals)
    jumps = window.norms(window.moves - window.residuals[1:])
    usual = np.maximum(FOREIGN_RESIDUAL * np.maximum.accumulate(lengths)[:-1], 2 * jumps)
    (edited,) = np.nonzero(lengths[1:] > usual)
    return int(len(jumps) - 1 - edited[-1]) if len(edited) else None


def was_erased(window: Window) -> bool:
    """Whether the newest move is the one that plain strides led to expect, despite its jump."""
    if len(window.residuals) < 3:
        return False
    earlier, before, after = window.residuals[-3:]
    jump = window.moves[-1] - after
    was_plain = window.norm(window.moves[-2] - before) < 0.01 * window.norm(before)
    pace = window.norm(before) / window.norm(earlier) if window.norm(earlier) else 0.0
    # Where plain strides converge fast, they undo a jump by themselves.
    if not (was_plain and pace > 0.7):
        return False
    surplus = window.moves[-1] - pace * before
    length, limit = window.norm(surplus), window.norm(jump)
    return length < 0.8 * limit and length * window.cosine(surplus, jump) < 0.3 * limit


@dataclass
class Guard:
    """What is remembered between attempts."""

    radius: float = FIRST_RADIUS  # the longest jump, in units of the newest residual
    uphill: float = 0  # rises with strides that end uphill, and falls with the others
    coasting: float = 0  # likewise, for those that also keep their direction
    noisy: float = 0  # attempts in a row, up to LONG_NOISE
    # The jump that awaits judgement. A length of 0 means that there is none.
    jump_length: float = 0.0
    jump_residual: float = 0.0
    jump_number: float = 0
    # What the step after a jump is compared with.
    gradient: float = 0.0  # its norm, which falls by at most half per attempt; 0 if unknown
    steepest: float = 0.0
    has_loss: float = 0
    loss: float = 0.0
    # Backing off.
    turning: float = 0  # rises with jumps after which the path curls, and falls with the others
    strikes: float = 0  # likewise, for jumps that were taken back or erased
    fault: float = 0  # the last pause's place in FAULTS
    threats: float = 0  # jumps taken back from a gradient among the run's steepest
    erasures: float = 0  # in a row
    paused_until: float = 0  # the number of a stored iterate

    @property
    def is_in_long_noise(self) -> bool:
        return self.noisy >= LONG_NOISE

    def note_regime(self, is_noisy: bool) -> None:
        self.noisy = min(self.noisy + 1, LONG_NOISE) if is_noisy else 0

    def note_level(self, gradient: float, loss: float | None) -> None:
        self.gradient = max(gradient, self.gradient / 2) if 0 < gradient < np.inf else 0.0
        self.steepest = max(self.steepest, self.gradient)
        self.has_loss = float(loss is not None and np.isfinite(loss))
        self.loss = loss if loss and self.has_loss else 0.0

    def strike(self, fault: str, number: int) -> None:
        """Each doubles the pause."""
        self.strikes = min(self.strikes + 1, MOST_STRIKES)
        self.pause(fault, number, 2 ** (self.strikes - 1))

    def pause(self, fault: str, number: int, strides: float) -> None:
        self.fault, self.paused_until = FAULTS.index(fault), number + strides

    def forget_path(self) -> None:
        """The faults stay: they belong to the dynamics, wherever the weights are put."""
        self.radius, self.jump_length = min(self.radius, FIRST_RADIUS), 0.0

    def watch_slope(self, window: Window, uphill: bool, momentum_is_covered: bool) -> None:
        """Coherent strides that keep ending uphill are inertia, which jumps would pump up."""
        self.uphill = min(self.uphill + 1, MOST_UPHILL) if uphill else max(self.uphill - 2, 0)
        carried = window.cosine(window.residuals[-2], window.newest) > COASTING_COSINE
        rises = uphill and carried and not momentum_is_covered
        self.coasting = min(self.coasting + 1, MOST_UPHILL) if rises else max(self.coasting - 1, 0)

    def judge_last_jump(self, window: Window, number: int, ended_uphill: bool) -> None:
        """Shrink the radius after a jump that overshot; grow it after one that it held back.

        Momentum can hide an overshoot from the residual, but not from the gradient.
        """
        if not self.jump_length:
            return
        age = number - int(self.jump_number)
        after, turned_back = window.newest, False
        if 0 < age <= len(window.moves):
            after = window.residuals[-age]
            turned_back = window.cosine(window.moves[-age] - after, after) < TURNED_BACK_COSINE
        if turned_back or window.norm(after) > 2 * self.jump_residual:
            self.shrink()
        elif ended_uphill and age == 1:
            self.radius = max(self.radius / 2, LEAST_RADIUS)
        elif self.jump_length > self.radius / 2:
            self.radius = min(1.5 * self.radius, GREATEST_RADIUS)
        self.jump_length = 0.0

    def shrink(self) -> None:
        self.radius = max(min(self.radius, self.jump_length) / 2, LEAST_RADIUS)
        self.jump_length = 0.0

    def admit(self, jump: Array, window: Window, number: int, bounded: bool) -> Array:
        """The jump, cut to the radius if `bounded`, and noted for judgement."""
        self.jump_number = number
        self.jump_residual = window.norm(window.newest)
        length = window.norm(jump) / self.jump_residual
        self.jump_length = min(length, self.radius) if bounded else length
        return jump * (self.jump_length / length)
