"""Local SGD: replicas take their own steps, and each sync replaces them by their mean."""

from collections.abc import Callable

from aadl_dist.distributed.layouts.base import Layout
from aadl_dist.distributed.topology import Topology, have_drifted
from aadl_dist.optimizers import has_zero_lr
from aadl_dist.storage.vectors import Vectors

SHARED_GRADIENTS_WARNING = (
    "aadl_dist: local_sgd=True, but the replicas are still equal at a sync. DDP averages their "
    "gradients at every step, so drop either DDP or local_sgd. Without DDP, give each rank data of "
    "its own."
)


def average_replicas(
    vectors: Vectors, layout: Layout, topology: Topology, warn: Callable[[str], None] | None = None
) -> None:
    """Replace each replica's weights by the mean, unless some weights are not finite.

    If `warn` is given, it is called when the replicas have never been found to differ.
    """
    groups = (layout.groups[bucket.group] for bucket in vectors.buckets)
    moving = [not has_zero_lr(group, read_device=True) for group in groups]
    checks = warn is not None and not topology.has_parted and any(moving)
    token = topology.drift_token(vectors) if checks else 0
    rows = topology.collectives.all_gather([vectors.weights_are_finite(), token, *moving])
    topology.has_parted |= have_drifted(rows[:, 1])
    if warn and checks and not topology.has_parted:
        warn(SHARED_GRADIENTS_WARNING)
    # The mean of equal numbers can round to another, which would move frozen weights.
    for bucket, is_moving in zip(vectors.buckets, rows[:, 2:].max(0), strict=True):
        if is_moving and rows[:, 0].all():
            bucket.map_weights(topology.counterparts.mean)
