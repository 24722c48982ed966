"""Counting what happened, for `stats`."""

import logging
import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from aadl_dist.schema import Signed

logger = logging.getLogger("aadl_dist")
# Strides this much shorter than they once were have come to rest.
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
    # Lengths of strides. Their ratio tells convergence from noise.
    last_distance: float = 0.0
    greatest_distance: float = 0.0
    # At the accepted point, for a type that has one.
    loss: Signed | None = None
    gradient_norm: float | None = None

    def __post_init__(self) -> None:
        self._unread: list[tuple[int, str, Tensor]] = []

    @property
    def has_settled(self) -> bool:
        """Then strides disagree through rounding, which says nothing of the loss's noise."""
        return self.last_distance < SETTLED * self.greatest_distance

    def count(self, outcome: str, regime: str, length: float = 0.0, step: int = 0) -> None:
        step = step or self.steps
        logger.debug("step %d: %s, %s, length %.3g", step, outcome, regime, length)
        self.outcomes[outcome] = self.outcomes.get(outcome, 0) + 1
        is_telling = regime != "noisy" or not self.has_settled
        self.regimes[regime] = self.regimes.get(regime, 0) + is_telling
        self.regime = regime
        if outcome == "jump":
            self.last_jump_step, self.last_jump_length = step, float(length)

    def count_later(self, regime: str, length: Tensor) -> None:
        """A move whose length is still on a device, where 0 and NaN mean that it was not made."""
        self._unread.append((self.steps, regime, length))

    def read(self) -> "Tally":
        unread, self._unread = self._unread, []
        lengths = torch.stack(
            [length.to(unread[0][2]) for *_, length in unread] or [torch.ones(())]
        )
        for (step, regime, _), length in zip(unread, lengths.tolist(), strict=False):
            if not math.isfinite(length):
                self.count("non_finite", "diverged", step=step)
            else:
                self.count("jump" if length else "stalled", regime, length, step)
        return self

    def note_distance(self, distance: float) -> None:
        if math.isfinite(distance):
            self.last_distance = distance
            self.greatest_distance = max(self.greatest_distance, distance)
