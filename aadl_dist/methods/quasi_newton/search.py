"""The line search, on numbers alone. It tries one length per step of the optimizer.

All ranks run it on the same gathered numbers. It uses only +, -, *, / and square roots, which every
host rounds alike, so they reach the same verdicts without being told.
"""

import math
from dataclasses import dataclass, field
from typing import Literal

from aadl_dist.schema import Signed

# Without a loss, the trapezoid rule says that it fell if the slope ends under this share of the
# descent at the start.
OVERSHOOT = 0.8
GROWTH = 4.0
MOST_TRIES = 20
LEAST_SHARE = 0.15
LEG = 0.3  # the share of a doubtful move that is tried in its place

# "persist" and "contradict" are retreats. In the latter, the loss rose against the slopes.
Verdict = Literal["accept", "extend", "shorten", "retreat", "persist", "contradict", "fail"]


@dataclass
class Trial:
    length: float = 0.0
    slope: Signed | None = None  # None where the loss is undefined
    rise: Signed | None = None  # of the loss, from the accepted point. None if it is not known
    change: float = 0.0  # ‖y‖


@dataclass
class Line:
    """The state of the search along one direction."""

    length: float  # the next to try
    longest: float  # that the constraints allow
    shortest: float  # that moves any entry by more than the tolerance
    low: Trial = field(default_factory=Trial)  # the farthest that was too short
    high: Trial | None = None  # the nearest that was too long
    tries: int = 0
    is_vouched: bool = False  # the gradient at the accepted point has been repeated
    again: float | None = None  # ‖y‖ at a trial point that is being tried a second time

    @property
    def has_failed(self) -> bool:
        return self.tries >= MOST_TRIES or (self.high is not None and self.length <= self.shortest)

    def judge(
        self, descent: float, trial: Trial, may_extend: bool, is_doubtful: bool = False
    ) -> Verdict:
        """Return the verdict on a trial and, unless it is accepted, set the next step length.

        `descent` is the slope at the accepted point. A doubtful trial is never accepted.
        """
        self.tries += 1
        if not self.low.length:
            self.low = Trial(0.0, descent, 0.0)
        verdict: Verdict = "retreat"
        if fell(descent, trial) and is_doubtful:
            self.high, self.length = trial, self.low.length + LEG * (self.length - self.low.length)
            return "fail" if self.has_failed else "shorten"
        if fell(descent, trial):
            # Wherever the slope has risen, the pair tells the next direction how far to go.
            is_short = trial.slope is not None and trial.slope <= descent
            if not (is_short and may_extend and self.high is None and self.length < self.longest):
                return "accept"
            self.low, self.length = trial, min(GROWTH * self.length, self.longest)
            return "extend"
        # A shorter move changes the gradient less, unless the loss itself has changed.
        if self.high and trial.change >= 0.7 * self.high.change:
            verdict = "persist"
        elif self.tries > 2 and trial.slope is not None and trial.slope < descent / 2 < 0:
            verdict = "contradict"
        self.high = trial
        self.length = self.low.length + _lowest(self.low, trial) * (trial.length - self.low.length)
        return "fail" if self.has_failed else verdict


def fell(descent: float, trial: Trial) -> bool:
    if trial.slope is None or descent >= 0:
        return False
    return trial.slope < -OVERSHOOT * descent if trial.rise is None else trial.rise < 0


def _lowest(low: Trial, high: Trial) -> float:
    """Return where the minimum is expected, as a share of the way from one to the other."""
    if high.slope is None or low.slope is None or low.slope >= 0:
        return 0.2
    width = high.length - low.length
    left, right = low.slope * width, high.slope * width
    if high.rise is None or low.rise is None:
        share = left / (left - right) if right > 0 else 0.25
    else:  # of the cubic through both values and slopes
        middle = left + right - 3 * (high.rise - low.rise)
        root = math.sqrt(max(middle * middle - left * right, 0.0))
        share = (root + middle - left) / (right - left + 2 * root or math.inf)
    return min(share, 0.7) if share > LEAST_SHARE else LEAST_SHARE
