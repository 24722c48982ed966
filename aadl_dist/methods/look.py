"""The look at the step after a jump, whose gradient and loss may condemn it."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from aadl_dist.methods.base import Step
from aadl_dist.methods.safeguards import Guard, is_uphill
from aadl_dist.methods.window import Array
from aadl_dist.storage.ring import Landing
from aadl_dist.storage.shards import local_tensor
from aadl_dist.storage.vectors import Bucket

EXPLODED_GRADIENT = 100


def loss_entry(loss: Any) -> list[float]:
    """Whether this rank's closure returned a loss, and its value."""
    if isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point():
        loss = local_tensor(loss).sum().item()
    return [1.0, float(loss)] if isinstance(loss, Real) else [0.0, 0.0]


@np.errstate(all="ignore")
def mean_loss(entries: Array) -> float | None:
    ranks, total = entries.sum(0).tolist()
    return total / ranks if ranks else None


def gradient_scale(optimizer: Optimizer) -> float:
    """GradScaler leaves the unscaling to a fused optimizer."""
    return float(getattr(optimizer, "grad_scale", None) or 1)


def is_from_torch(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.partition(".")[0] == "torch"


def condemns(landing: Landing, loss: float | None, guard: Guard) -> bool:
    """Only what is beyond doubt: a good jump often ends a little way up a valley's wall."""
    if landing.edited:
        return False  # going back would lose what someone has written
    if guard.has_loss and loss is not None and not -math.inf < loss <= guard.loss + abs(guard.loss):
        return True
    if not guard.gradient:
        return False
    # On a parabola, ending more steeply than it can have begun, the jump has raised the loss.
    steepest_start = guard.gradient * math.sqrt(landing.squared_jump)
    exploded = not math.sqrt(landing.squared_gradient) <= EXPLODED_GRADIENT * guard.gradient
    return exploded or is_uphill(landing.slope - steepest_start, landing.penalty)


def hide_gradients(step: Step, buckets: Sequence[Bucket]) -> list[tuple[Tensor, Tensor]]:
    """Keep them out of the optimizer's state. Returns those that are to be put back."""
    parameters = (
        p for b in buckets for shard in b.shards for p in (shard.parameter, *shard.aliases)
    )
    hidden = [(p, p.grad) for p in parameters if p.grad is not None]
    for parameter, gradient in hidden:
        # torch's optimizers skip a parameter without a gradient, but others may raise.
        parameter.grad = None if is_from_torch(step.optimizer) else torch.zeros_like(gradient)
    return hidden
