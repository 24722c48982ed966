"""Counting what happened, for `stats`."""

import logging
from dataclasses import dataclass, field

logger = logging.getLogger("aadl_dist")


@dataclass
class Tally:
    steps: int = 0
    syncs: int = 0
    regime: str = "starting"
    outcomes: dict[str, int] = field(default_factory=dict)

    def count_step(self) -> None:
        self.steps += 1

    def count_attempt(self, outcome: str, regime: str, at_sync: bool) -> None:
        logger.debug("step %d: %s, %s", self.steps, outcome, regime)
        self.outcomes[outcome] = self.outcomes.get(outcome, 0) + 1
        self.regime = regime
        self.syncs += at_sync

    def restart(self) -> None:
        self.regime = "starting"
