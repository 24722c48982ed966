"""When a jump may be made, and how far: the gate, the uphill watch and the trust radius."""

from dataclasses import dataclass

from aadl_dist.methods.window import Array, Window

GATE_COSINE = 0.6
# A jump itself turns the next residual, so an open gate stays open on less.
OPEN_GATE_COSINE = 0.3
NOISE_COSINE = 0.3

FIRST_RADIUS = 2.0
LEAST_RADIUS = 0.25
GREATEST_RADIUS = 1e4
TURNED_BACK_COSINE = -0.7

UPHILL_PAUSE = 2
MOST_UPHILL = 16
COASTING_COSINE = 0.5
COASTING_WARNING = 12


def coherence(window: Window) -> float:
    """The newest residual's best cosine with an older one.

    Neighbours overlap through momentum and prove nothing, so they count only if there is no other.
    """
    older = window.residuals[:-2] if len(window.residuals) > 2 else window.residuals[:1]
    return max(window.cosine(residual, window.newest) for residual in older)


def is_uphill(loss_slope: float, penalty_slope: float) -> bool:
    """Weight decay may rightly pull against the loss, so it must be uphill with and without."""
    return loss_slope > 0 and loss_slope + penalty_slope > 0


@dataclass
class Guard:
    """What is remembered between attempts."""

    radius: float = FIRST_RADIUS  # the longest jump, in units of the newest residual
    uphill: float = 0  # rises with strides that end uphill, and falls with the others
    coasting: float = 0  # likewise, for those that also keep their direction
    # The jump that awaits judgement. A length of 0 means that there is none.
    jump_length: float = 0.0
    jump_residual: float = 0.0
    jump_number: float = 0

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
