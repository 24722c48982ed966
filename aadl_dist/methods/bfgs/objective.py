"""The function that the optimizer minimises, read from its gradients, groups and closure."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor, optim

from aadl_dist.storage.shards import local_tensor

DECOUPLED_WARNING = (
    "aadl_dist: 'quasi_newton' ignores this optimizer's weight_decay, because decoupled decay is "
    "the gradient of no loss. Put the penalty into the loss, or use Adam or SGD, whose "
    "weight_decay is such a penalty."
)
COUPLED_OPTIMIZERS = (
    optim.SGD,
    optim.Adam,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adamax,
    optim.ASGD,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
)
# What torch, pytorch-optimizer, and DeepSpeed's two Adams call the choice.
DECOUPLING_FLAGS = ("decoupled_weight_decay", "weight_decouple", "adam_w_mode", "adamw_mode")


def decay_is_coupled(optimizer: optim.Optimizer, group: dict[str, Any]) -> bool:
    for flag in DECOUPLING_FLAGS:
        if (decoupled := group.get(flag, getattr(optimizer, flag, None))) is not None:
            return not decoupled
    return isinstance(optimizer, COUPLED_OPTIMIZERS) and not isinstance(optimizer, optim.AdamW)


def minimised_loss(loss: Any, optimizer: optim.Optimizer) -> Tensor | None:
    """What a closure returned, if it is one number that all groups push the same way."""
    if isinstance(loss, Real):
        loss = torch.tensor(float(loss), dtype=torch.float64, device="cpu")
    if not isinstance(loss, Tensor) or loss.numel() != 1 or loss.is_complex():
        return None
    directions = {bool(group.get("maximize")) for group in optimizer.param_groups}
    if len(directions) != 1:
        return None
    value = local_tensor(loss).sum()
    return -value if directions.pop() else value


def forget_non_finite(optimizer: optim.Optimizer) -> None:
    """The optimizer has stepped on a refused gradient, and may yet have to carry the run."""
    for state in optimizer.state.values():
        for value in state.values() if isinstance(state, dict) else ():
            if isinstance(value, Tensor) and value.layout == torch.strided:
                local = local_tensor(value)
                local.masked_fill_(~local.isfinite(), 0)
