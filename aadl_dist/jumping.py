"""Making a jump, and taking it back if its trial fails."""

from collections.abc import Callable

from aadl_dist.bucket import Mean
from aadl_dist.distributed.layouts import Layout, parameters_of
from aadl_dist.history import History
from aadl_dist.mixing import Array
from aadl_dist.progress import has_zero_rate
from aadl_dist.shards import Shard
from aadl_dist.trial import Trial


def make_jump(
    history: History,
    layout: Layout,
    coefficients: Array,
    is_held: Callable[[Shard], bool],
    trial: Trial | None,
    mean: Mean | None,
) -> str | None:
    """Returns the cause of the skip if the jump did not stay."""
    before = None
    if trial:
        layout.publish_step()
        if (before := trial.measure()) is None:
            return "no_loss"
    kept = False
    try:
        history.jump(coefficients, is_held, mean)
        layout.publish()
        if trial and before is not None:
            after = trial.measure()
            if after is None or not after < before:
                return "no_loss" if after is None else "rejected"
        history.keep_jump()
        kept = True
    finally:
        if not kept:
            history.undo_jump()
            layout.publish()
    return None


def held_still(layout: Layout, by_gradient: bool) -> Callable[[Shard], bool]:
    """People also freeze a parameter with a rate of 0, or by giving it no gradient."""
    zero_rate = [has_zero_rate(group) for group in layout.owner.param_groups]
    # An optimizer that clears or never uses gradients says nothing by their absence.
    by_gradient &= any(p.grad is not None for p in parameters_of(layout.whole))
    return lambda shard: zero_rate[shard.group] or (by_gradient and shard.parameter.grad is None)
