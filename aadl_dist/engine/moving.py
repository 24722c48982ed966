"""Making a method's move, and taking it back if its trial fails."""

from collections.abc import Callable
from functools import cache

from aadl_dist.distributed.layouts.base import Layout
from aadl_dist.engine.trial import Trial
from aadl_dist.methods.base import Method, Step
from aadl_dist.optimizers import has_zero_rate, parameters_of
from aadl_dist.storage.shards import Shard
from aadl_dist.storage.vectors import Vectors


def make_move(
    method: Method, vectors: Vectors, step: Step, layout: Layout, trial: Trial | None
) -> str | None:
    """Returns the cause of the skip if the move did not stay."""
    before = None
    if trial:
        layout.publish_step()
        if (before := trial.measure()) is None:
            return "no_loss"
    kept = False
    try:
        method.move(step)
        vectors.flush()
        layout.publish()
        if trial and before is not None:
            after = trial.measure()
            if after is None or not after < before:
                return "no_loss" if after is None else "rejected"
        kept = True
    finally:
        if not kept:
            method.undo()
            vectors.flush()
            layout.publish()
    return None


def held_still(layout: Layout, by_gradient: bool) -> Callable[[Shard], bool]:
    """People also freeze a parameter with a rate of 0, or by giving it no gradient."""
    groups = layout.local_optimizer.param_groups
    zero_rate = cache(lambda index: has_zero_rate(groups[index], read_device=True))
    # An optimizer that clears or never uses gradients says nothing by their absence.
    by_gradient &= any(p.grad is not None for p in parameters_of(layout.global_optimizer))
    return lambda shard: zero_rate(shard.group) or (by_gradient and not shard.has_gradient)
