"""The relaxation: one factor on the length of all whitened steps.

Each rank keeps a sample of four iterates, and the ranks gather the cosines between their
differences, the residuals. Residuals that point the same way show that the steps are too short. The
best length is near where they stop doing so. Until there are four iterates, only steps that are
tiny beside the weights are lengthened.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from aadl_dist.distributed.collectives import Array
from aadl_dist.methods.preconditioner.batch import Batch
from aadl_dist.methods.preconditioner.factor import TINY

LARGEST = 4.0
GAIN = 2.0  # of its logarithm, per unit of cosine
LEAK = 0.1  # towards 1, or a faint agreement would drive a long run to the limit
# Iterates lie this share of the steps so far apart, so the length of the run does not matter.
SPACING = 0.2
BACK_OFF = 0.8  # at each step at which most gradients surge
# Below this cosine between the last two refresh periods, the weights swing to and fro, as the
# players of a GAN do. Longer steps would widen the swings, which far-apart iterates do not show.
SWING = -0.1
# Steps that move the weights by less than this share, as in fine-tuning, are limited by their
# length and not by noise. Whitening alone would slow them, by shortening their steepest directions.
SMALL_STEP = 0.002
EVIDENCE = 6  # numbers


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
        return torch.pow(BACK_OFF, batch.notes.surges).mul_(self.factor).clamp_(min=1)

    def back_off(self, surges: float) -> None:
        """Reduce the factor for this many steps at which the gradients surged."""
        self.factor = max(self.factor * BACK_OFF**surges, 1.0)

    def update(self, evidence: Array, step: int, is_due: bool, learning_rate_share: float) -> None:
        """Adjust the factor at a refresh, given the sum of `evidence_of` over all ranks."""
        young, shortfall, matrices, *sums = evidence.tolist()
        agreement, zigzag, swing = (total / (matrices or 1) for total in sums)
        change = swing if swing < SWING else 0.0
        self.has_swung |= change < 0
        if is_due:
            # Long residuals hide a zigzag of single steps, as under RMSprop.
            trend = agreement + min(zigzag, 0.0) - LEAK * math.log(self.factor)
            # It must not undo the user's decay of the learning rate.
            may_rise = learning_rate_share >= 0.5 and not self.has_swung
            change += trend if may_rise else min(trend, 0.0)
            self.sampled_at, self.has_swung = step, swing < SWING
        # Only the first estimate falls between two iterates. Steps that became tiny after it
        # belong to a run that is converging, and are left alone.
        began_tiny = young and not matrices and (self.factor > 1 or not is_due)
        growth = shortfall / young if began_tiny else GAIN * change
        self.factor = min(max(self.factor * math.exp(growth), 1.0), LARGEST)


def evidence_of(batch: Batch, is_due: bool, steps: int) -> Tensor:
    """Sample the weights, `steps` after the last refresh, and return sums over the matrices.

    Of those without four iterates: their number, and log(`SMALL_STEP` / their relative step). Of
    the others: their number, and the cosines between residuals, steps and refresh periods.
    """
    recent = batch.sample_weights(is_due)
    moves, is_active = recent.diff(dim=1), batch.notes.pause.flatten() == 0
    swings, has_iterates = _cosines(*moves.unbind(1)), batch.iterates[:, 0].any(1)
    shortfall = (SMALL_STEP * steps * recent[:, -1].norm(dim=1) / moves[:, -1].norm(dim=1)).log()
    is_young = is_active & ~has_iterates & shortfall.isfinite()
    shortfall = shortfall.clamp_(-math.log(LARGEST), math.log(LARGEST)).where(is_young, 0)
    # The residual in between is left out, because momentum correlates neighbours.
    older, _, newest = batch.iterates.diff(dim=1).unbind(1)
    cosines = _cosines(older, newest)
    terms = torch.stack([torch.ones_like(cosines), cosines, batch.notes.cosine.flatten(), swings])
    terms.mul_(is_active & has_iterates & (cosines != 0))
    return torch.cat([is_young[None], shortfall[None], terms]).sum(1)


def _cosines(*pair: Tensor) -> Tensor:
    units = (rows / rows.norm(dim=1, keepdim=True).add_(TINY) for rows in pair)
    return torch.linalg.vecdot(*units).nan_to_num_(0.0, 0.0, 0.0)


def count_surges(votes: Sequence[tuple[Batch, Tensor]]) -> None:
    """Count a step at which most gradients surge, among batches that have the same replicas."""
    ballots = torch.cat([vote.flatten() for _, vote in votes])
    has_surged = (ballots.sum() >= 0) & ballots.any()
    for batch, _ in votes:
        batch.notes.surges.add_(has_surged)
