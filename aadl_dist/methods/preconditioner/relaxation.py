"""The relaxation: one factor on the length of all whitened steps.

Each rank keeps a sample of four iterates, and the ranks gather the cosines between their
differences, the residuals. Residuals that point the same way show that the steps are too short. The
best length is near where they stop doing so.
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
EVIDENCE = 3  # numbers


@dataclass
class Relaxation:
    """The factor, between 1 and `LARGEST`, and the step at which it last sampled the weights."""

    factor: float = 1.0
    sampled_at: int = 0  # the step of the newest iterate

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

    def update(self, evidence: Array, learning_rate_share: float) -> None:
        """Adjust the factor, given the sum of `evidence_of` over all batches and ranks."""
        matrices, agreement, zigzag = evidence.tolist()
        if not matrices:
            return
        # Long residuals hide a zigzag of single steps, as under RMSprop.
        change = (agreement + min(zigzag, 0.0)) / matrices - LEAK * math.log(self.factor)
        if learning_rate_share < 0.5:  # it must not undo the user's decay
            change = min(change, 0.0)
        self.factor = min(max(self.factor * math.exp(GAIN * change), 1.0), LARGEST)


def evidence_of(batch: Batch) -> Tensor:
    """Return the number of matrices that have moved, and two sums of cosines over them.

    The first is of the cosines between residuals, and the second of those between successive steps.
    """
    # The residual in between is left out, because momentum correlates neighbours.
    older, _, newest = batch.iterates.diff(dim=1).unbind(1)
    older, newest = (r / r.norm(dim=1, keepdim=True).add_(TINY) for r in (older, newest))
    cosines = torch.linalg.vecdot(older, newest).nan_to_num_(0.0, 0.0, 0.0)
    counts = batch.iterates[:, 0].any(1) & (cosines != 0) & (batch.notes.pause.flatten() == 0)
    terms = torch.stack([torch.ones_like(cosines), cosines, batch.notes.cosine.flatten()])
    return terms.mul_(counts).sum(1)


def count_surges(votes: Sequence[tuple[Batch, Tensor]]) -> None:
    """Count a step at which most gradients surge, among batches that have the same replicas."""
    ballots = torch.cat([vote.flatten() for _, vote in votes])
    has_surged = (ballots.sum() >= 0) & ballots.any()
    for batch, _ in votes:
        batch.notes.surges.add_(has_surged)
