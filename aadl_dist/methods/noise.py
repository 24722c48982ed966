"""The noise test, by which "auto" tells mini-batches from a deterministic loss.

The gradients of a deterministic loss can be predicted from the last few, even where the optimizer
oscillates: that is the model that Anderson acceleration fits. Fresh noise cannot be predicted. So
the test measures the fraction of the newest gradient's squared norm that its predecessors leave
unexplained.
"""

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from aadl_dist.distributed.collectives import Array
from aadl_dist.methods.interface import Context, Path, Switch
from aadl_dist.storage.containers import Containers
from aadl_dist.storage.matrices import (
    Matrix,
    by_parameter,
    matrices_of,
    sample_of,
    scratch_container,
)
from aadl_dist.storage.vectors import Vectors, Workspace

GRADIENTS, ENTRIES = 5, 256  # that are sampled of each matrix
# Before the first iterate is stored, so that a noisy run never allocates Anderson's history.
FIRST_TEST = 9
SYNCS_PER_TEST = 5
# The path can turn noisy above the first unexplained fraction, and smooth below the second.
NOISY, SMOOTH = 0.1, 0.01
# Kinks and overshooting make a deterministic gradient hard to predict too, and jumps still help
# there. So below CERTAIN, the path is noisy only after PATIENCE sampling intervals without a jump.
# Before the first jump, only gradients that overshoot are given that benefit of the doubt.
CERTAIN, PATIENCE = 0.7, 3
STRIDES_TO_FIRST_JUMP = 4


class Samples(Workspace):
    """Holds a few entries of the newest gradients of each matrix, in one ring buffer each."""

    def __init__(self, vectors: Vectors) -> None:
        self.rings: list[tuple[Matrix, Tensor]] = []
        found = []
        for matrix in (matrix for shard in vectors.shards for matrix in matrices_of(shard)):
            container = scratch_container(matrix, 0, GRADIENTS, ENTRIES)
            width = min(container.capacity // GRADIENTS, ENTRIES, matrix.size)
            ring = torch.zeros(GRADIENTS, width, device=matrix.shard.device, dtype=torch.float32)
            container.contents.append(ring)
            self.rings.append((matrix, ring))
            found.append((matrix, {"gradients": container}))
        self._containers = by_parameter(vectors.shards, found, ["gradients"])

    def containers(self) -> Containers:
        return self._containers


class NoiseTest(Switch):
    """Classifies the path as noisy or smooth, from samples of consecutive gradients."""

    name = "noise"

    def make_workspace(self, vectors: Vectors, optimizer: Optimizer) -> Samples:
        return Samples(vectors)

    def on_gradients(self, step: Context) -> None:
        """Sample the gradients if a test is at most a few steps away."""
        steps_left = step.schedule.stored_at + step.stride - step.number
        next_sync = step.schedule.attempts // self.options.sync_frequency + 1
        is_near = steps_left < GRADIENTS and (step.stride < GRADIENTS or _is_due(step, next_sync))
        if not (is_near or 0 <= FIRST_TEST - step.number < GRADIENTS):
            return
        for matrix, ring in step.vectors.workspaces[self.name].rings:
            if matrix.size and step.is_ready(matrix.shard):
                gradient = matrix.view(matrix.shard.gradient())
                ring[step.number % GRADIENTS].copy_(sample_of(gradient[None], ring.shape[1])[0])

    def judge(self, step: Context) -> Path:
        """Return the path from now on. If a test is due, the ranks gather their Gram matrices."""
        path, sync = step.schedule.path, step.schedule.attempts // self.options.sync_frequency
        is_first = step.number == FIRST_TEST < step.stride and not step.ranks.is_one_replica
        if not (is_first or (step.is_sync and step.number >= FIRST_TEST and _is_due(step, sync))):
            return path
        ranks, order = step.sync_ranks, (step.number + 1 + np.arange(GRADIENTS)) % GRADIENTS
        rings = step.vectors.workspaces[self.name].rings
        total = np.zeros((GRADIENTS, GRADIENTS))
        for (matrix, _), ring in zip(rings, _on_host([ring for _, ring in rings]), strict=True):
            gram = ring[order] @ ring[order].T
            # Each matrix has the same weight, unless it has missed a gradient.
            if np.isfinite(gram).all() and gram.diagonal().all():
                total += ranks.share(matrix.shard.sharding) * gram / gram.trace()
        rows = ranks.all_gather([*total.ravel(), step.schedule.moved_at])
        gram, moved_at = rows[:, :-1].sum(0).reshape(total.shape), rows[:, -1].max()
        if not gram[-1, -1]:
            return "smooth" if path == "unknown" else path
        share, lengths = unexplained_share(gram), np.sqrt(gram.diagonal())
        if path == "noisy":
            return "noisy" if share > SMOOTH else "smooth"
        # An overshoot reverses the gradient.
        overshoot = max(-float((gram / np.outer(lengths, lengths)).min()), 0.0)
        strides = (step.number - (moved_at or STRIDES_TO_FIRST_JUMP * step.stride)) / step.stride
        threshold = NOISY if strides >= PATIENCE else CERTAIN + overshoot / 2
        if not moved_at:  # no jump has shown the path to be smooth
            threshold = min(threshold, NOISY + 2 * overshoot)
        return "noisy" if share > threshold else "smooth"


def unexplained_share(gram: Array) -> float:
    """Return the fraction of the last vector's squared norm that is orthogonal to the others.

    It uses Gaussian elimination, which every host rounds alike. A LAPACK solve need not.
    """
    squares = gram.diagonal()
    for index in range(len(gram) - 1):
        if gram[index, index] > 1e-10 * squares[index]:
            gram = gram - np.outer(gram[index], gram[index]) / gram[index, index]
    return float(gram[-1, -1] / squares[-1])


def _is_due(step: Context, sync: int) -> bool:
    """Return whether the sync with this number includes a test.

    The second does, to catch noise that the large mean of the first gradients has hidden.
    """
    return step.schedule.path == "unknown" or sync == 2 or sync % SYNCS_PER_TEST == 0


def _on_host(rings: list[Tensor]) -> list[Array]:
    """Return the rings as float64 arrays, in one transfer from the device."""
    if not rings:
        return []
    joined = torch.cat([ring.to(rings[0].device) for ring in rings], 1).numpy(force=True)
    return np.split(joined.astype(float), np.cumsum([ring.shape[1] for ring in rings])[:-1], 1)
