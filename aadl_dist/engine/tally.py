"""Counting what happened, for `stats`."""

import logging
from dataclasses import dataclass, field

logger = logging.getLogger("aadl_dist")


@dataclass
class Tally:
    """The counters behind `Stats`. Unlike the clock, they outlast `reset_history`."""

    steps: int = 0
    syncs: int = 0
    regime: str = "starting"
    outcomes: dict[str, int] = field(default_factory=dict)
    last_jump_step: int = 0
    last_jump_length: float = 0.0

    def count(self, outcome: str, regime: str, length: float = 0.0) -> None:
        """Record and log one outcome, with the regime that it leaves the run in."""
        logger.debug("step %d: %s, %s, length %.3g", self.steps, outcome, regime, length)
        self.outcomes[outcome] = self.outcomes.get(outcome, 0) + 1
        self.regime = "off" if outcome == "no_loss" else regime
        if outcome == "jump":
            self.last_jump_step, self.last_jump_length = self.steps, float(length)
