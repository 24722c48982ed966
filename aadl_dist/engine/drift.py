"""Handling replicas that should be equal, but are found to differ at a sync."""

from aadl_dist.distributed.collectives import Array
from aadl_dist.distributed.repair import copy_from_first
from aadl_dist.distributed.topology import have_drifted
from aadl_dist.engine.local_sgd import average_replicas
from aadl_dist.engine.run import Run
from aadl_dist.storage.vectors import Vectors

DRIFT_WARNING = (
    "aadl_dist: replicas that began equal now differ, although they share their gradients. Likely "
    "causes are a learning rate or scheduler that differs between ranks, a step that was taken "
    "under no_sync or skipped on one rank, or weights that were changed on one rank. "
    "check_replicas(optimizer) names the first difference, and sync_replicas(optimizer) repairs it."
)
UNSHARED_GRADIENTS_WARNING = (
    "aadl_dist: ranks that began with equal weights now have different weights and gradients. If "
    "they are replicas of one model, wrap it in DistributedDataParallel, or pass local_sgd=True. "
    "If each trains a model of its own, pass distributed=False."
)
ROUNDING_WARNING = (
    "aadl_dist: replicas that share their gradients have come to differ under the preconditioner, "
    "most likely because their hardware or libraries round matrix products differently. They have "
    "taken the first replica's weights and optimizer state, and go on without the preconditioner. "
    "If their learning rates differ, make them equal."
)


def handle_drift(run: Run, vectors: Vectors, identities: Array, tokens: Array | None) -> bool:
    """Handle ranks that have become replicas or have drifted apart. Return whether to restart.

    `identities` and `tokens` are the gathered values of `Replicas.identity` and
    `Replicas.drift_token`. `tokens` is None if this sync did not check for drift.
    """
    replicas = run.replicas
    if replicas.merge(identities):
        run.shake_hands()
        replicas.start(run.warn_once)
        run.renew_factors()  # they are not those of replicas
        return True
    if tokens is None:
        return False
    had_drifted, run.has_drifted = run.has_drifted, have_drifted(tokens)
    if not run.has_drifted:
        return had_drifted  # the weights are equal again, unlike their histories
    share_gradients = replicas.share_gradients(vectors)
    if share_gradients and run.preconditions:
        copy_from_first(run.layout, replicas.topology, run.options.model)
        run.drop(run.slots.preconditioner)
        run.warn_once(ROUNDING_WARNING)
    elif replicas.switch_local_sgd_on():
        average_replicas(vectors, run.layout, replicas.topology)
    else:
        run.warn_once(DRIFT_WARNING if share_gradients else UNSHARED_GRADIENTS_WARNING)
        return False
    run.has_drifted = False
    return True
