"""Testing whether the gradients are those of a single deterministic loss.

If so, the gradient repeats when the weights are held, and two short pairs are symmetric:
s₁·y₂ = s₂·y₁. Each test costs evaluations, so it is made on suspicion, and ever more rarely.
"""

from dataclasses import dataclass

# Each change of the loss adds 1 to the doubt, which a step lowers by so much. So the points of a
# physics-informed net may be drawn anew every 20 steps, but not every few.
FORGETTING, MOST_DOUBT = 1 / 18, 2.5
# A gradient that has not been at its least for so many moves is suspect.
PATIENCE, GROWN = 15, 1.01
# The asymmetry of two short pairs, against their curvatures. Along a flat direction, a smooth net's
# slight nonlinearity shows as much, so what that could explain counts only from 1.
LOPSIDED = 0.1
LINEAR = 0.02  # or the pairs show only kinks or rounding, which need not be symmetric
FLAT = 0.5  # the share of the gradient's square that a short move may leave exactly as it was


@dataclass
class Watch:
    doubt: float = 0.0
    repeated_at: int = 0  # a step
    wait: int = 0  # steps, before a mere suspicion is worth another repeat
    least_gradient: float = 0.0  # that of the best point; 0 while there is none
    since_best: int = 0
    patience: int = PATIENCE
    trusts_loss: bool = True  # a closure may return only a part of what is minimised

    @property
    def finds_noise(self) -> bool:
        return self.doubt > MOST_DOUBT

    def may_repeat(self, step: int) -> bool:
        return step - self.repeated_at > self.wait

    def note_repeat(self, step: int, agrees: bool) -> None:
        self.doubt = max(self.doubt - FORGETTING * (step - self.repeated_at), 0) + (not agrees)
        self.repeated_at, self.wait = step, 0 if self.doubt else 3 * self.wait + 8
        self.least_gradient *= agrees

    def note_point(self, gradient: float) -> bool:
        """Return whether this accepted point is the best so far."""
        is_best = gradient < self.least_gradient or not self.least_gradient
        self.least_gradient = gradient if is_best else self.least_gradient
        self.since_best = 0 if is_best else self.since_best + 1
        return is_best

    def concludes(self, is_lopsided: bool, gradient: float, is_flat: bool) -> bool:
        """Return whether the test of symmetry shows that the gradient is that of no loss."""
        self.patience = 2 * self.since_best
        return is_flat or (is_lopsided and gradient > GROWN * self.least_gradient)
