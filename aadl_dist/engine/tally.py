"""Counting what happened, for `stats`."""

import logging
import math
from dataclasses import dataclass, field

logger = logging.getLogger("aadl_dist")
# Weights this much nearer to their average than they once were have come to rest.
SETTLED = 3e-3


@dataclass
class Tally:
    steps: int = 0
    syncs: int = 0
    regime: str = "starting"
    outcomes: dict[str, int] = field(default_factory=dict)
    regimes: dict[str, int] = field(default_factory=dict)
    last_jump_step: int = 0
    last_jump_length: float = 0.0
    # Of the weights from their average. Their ratio tells convergence from noise.
    last_distance: float = 0.0
    greatest_distance: float = 0.0

    @property
    def has_settled(self) -> bool:
        """Then strides disagree through rounding, which says nothing of the loss's noise."""
        return self.last_distance < SETTLED * self.greatest_distance

    def count_step(self) -> None:
        self.steps += 1

    def count_sync(self) -> None:
        self.syncs += 1

    def count_attempt(self, outcome: str, regime: str, length: float) -> None:
        logger.debug("step %d: %s, %s, length %.3g", self.steps, outcome, regime, length)
        self.outcomes[outcome] = self.outcomes.get(outcome, 0) + 1
        self.regimes[regime] = self.regimes.get(regime, 0) + (
            regime != "noisy" or not self.has_settled
        )
        self.regime = regime
        if outcome == "jump":
            self.last_jump_step, self.last_jump_length = self.steps, float(length)

    def note_distance(self, distance: float) -> None:
        if math.isfinite(distance):
            self.last_distance = distance
            self.greatest_distance = max(self.greatest_distance, distance)

    def restart(self) -> None:
        self.regime = "starting"
