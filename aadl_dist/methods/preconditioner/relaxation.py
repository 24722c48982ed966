"""The relaxation: one factor on the length of all whitened steps.

Each rank keeps a sample of four iterates, and the ranks gather the cosines between their
differences, the residuals. Residuals that point the same way show that the steps are too short.
Residuals that undo each other show that the weights only scatter round a minimum.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from aadl_dist.methods.preconditioner.batch import Batch
from aadl_dist.storage.matrices import unit

# After SHORT_RUN steps its limit falls towards 1. Residuals agree faintly all through a long run,
# which has the time to get there at the user's learning rate, and which longer steps only harm.
LARGEST, SHORT_RUN = 4.0, 700
# Of its logarithm, per unit of cosine. The evidence lags, so a faster rise would overshoot.
RISE, FALL = 1.2, 2.0
LEAK = 0.05  # towards 1, so that a larger factor needs stronger evidence
# Neighbouring residuals have a cosine of 0 in a random walk, and of -1/2 round a minimum. Longer
# steps help in the first case and harm in the second, so the midpoint is neutral.
NEUTRAL_RETURN, RETURN_WEIGHT = -0.25, 0.3
# Iterates lie this share of the steps so far apart, so the length of the run does not matter.
SPACING = 0.2
BACK_OFF = 0.8  # at each step at which most gradients surge
# An adaptive optimizer absorbs an outlying batch, so this many surges between refreshes are free.
FREE_SURGES = 2
# Below this cosine between the last two refresh periods, the weights swing to and fro, as the
# players of a GAN do. Longer steps would widen the swings, which far-apart iterates do not show.
SWING = -0.1
# Steps that move the weights by less than this share, as in fine-tuning, are limited by their
# length and not by noise. Whitening alone would slow them, by shortening their steepest directions.
SMALL_STEP = 0.002


class Evidence(NamedTuple):
    """Means over the matrices. All but the first are cosines, and need four iterates."""

    shortfall: float  # log(`SMALL_STEP` / the recent steps' length relative to the weights)
    agreement: float  # of the newest residual with the one before last
    turn: float  # of the newest residual with its neighbour
    zigzag: float  # of successive steps
    swing: float  # of the last two refresh periods


@dataclass
class Relaxation:
    """The factor, between 1 and `LARGEST`, and the step at which it last sampled the weights."""

    factor: float = 1.0
    sampled_at: int = 0  # the step of the newest iterate
    has_swung: bool = False  # since that iterate

    def is_due(self, step: int, refresh_period: int) -> bool:
        """Return whether the refresh at this step should sample another iterate."""
        spacing = max(refresh_period, SPACING * self.sampled_at) - refresh_period / 2
        return not self.sampled_at or step - self.sampled_at >= spacing

    def now(self, batch: Batch) -> Tensor:
        """Return the factor on the device, already reduced for surges since the last refresh."""
        return torch.pow(BACK_OFF, batch.notes.surges).mul_(self.factor).clamp_(1, self.factor)

    def scale(self, ratio: float) -> None:
        limit = LARGEST ** (SHORT_RUN / max(self.sampled_at, SHORT_RUN))
        self.factor = min(max(self.factor * ratio, 1.0), limit)

    def update(self, evidence: Evidence, is_due: bool, learning_rate_share: float) -> None:
        """Adjust the factor at a refresh, once there are four iterates."""
        swings = evidence.swing < SWING
        change = evidence.swing if swings else 0.0
        self.has_swung |= swings
        if is_due:
            # Momentum correlates neighbours, so only their opposition tells anything.
            trend = evidence.agreement + RETURN_WEIGHT * (min(evidence.turn, 0) - NEUTRAL_RETURN)
            # Long residuals hide a zigzag of single steps, as under RMSprop.
            trend += min(evidence.zigzag, 0.0) - LEAK * math.log(self.factor)
            # It must not undo the user's decay of the learning rate.
            may_rise = learning_rate_share >= 0.5 and not self.has_swung
            change += trend if may_rise else min(trend, 0.0)
            self.has_swung = swings
        self.scale(math.exp(change * (RISE if change > 0 else FALL)))


def evidence_of(batch: Batch, is_due: bool, steps: int) -> Tensor:
    """Sample the weights, `steps` after the last refresh, and return their `Evidence`.

    The first row holds the sums over the matrices, and the second the numbers of their terms.
    """
    recent = batch.sample_weights(is_due)
    moves, residuals = recent.diff(dim=1), batch.iterates.diff(dim=1)
    shortfall = (SMALL_STEP * steps * recent[:, -1].norm(dim=1) / moves[:, -1].norm(dim=1)).log()
    older, neighbour, newest = residuals.unbind(1)
    agreement, turn = _cosines(older, newest), _cosines(neighbour, newest)
    has_iterates = batch.iterates[:, 0].any(1) & (agreement != 0)
    counts = torch.stack([shortfall.isfinite(), *[has_iterates] * 4])
    counts &= batch.notes.pause.flatten() == 0
    shortfall.clamp_(-math.log(LARGEST), math.log(LARGEST))
    terms = [shortfall, agreement, turn, batch.notes.cosine.flatten(), _cosines(*moves.unbind(1))]
    return torch.stack([torch.stack(terms).where(counts, 0), counts]).sum(2)


def _cosines(left: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.vecdot(unit(left[:, None]), unit(right[:, None])).flatten()


def count_surges(votes: Sequence[tuple[Batch, Tensor]]) -> None:
    """Count a step at which most gradients surge, among batches that have the same replicas."""
    ballots = torch.cat([vote.flatten() for _, vote in votes])
    has_surged = (ballots.sum() >= 0) & ballots.any()
    for batch, _ in votes:
        batch.notes.surges.add_(has_surged)
