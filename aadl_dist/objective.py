"""The function that an optimizer minimises, read from its groups, its scaler and its closure."""

from numbers import Real
from typing import Any

from torch import Tensor, optim

from aadl_dist.storage.shards import local_tensor

COUPLED_OPTIMIZERS = (
    *(optim.SGD, optim.Adam, optim.Adadelta, optim.Adagrad, optim.Adamax),
    *(optim.ASGD, optim.NAdam, optim.RAdam, optim.RMSprop),
)
# What torch, pytorch-optimizer, and DeepSpeed's two Adams call the choice.
DECOUPLING_FLAGS = ("decoupled_weight_decay", "weight_decouple", "adam_w_mode", "adamw_mode")


def gradient_factor(optimizer: optim.Optimizer, group: dict[str, Any]) -> float:
    """Return the factor from `.grad` to the objective's gradient, for `maximize` and a scaler."""
    return (-1 if group.get("maximize") else 1) / float(getattr(optimizer, "grad_scale", None) or 1)


def weight_decay(group: dict[str, Any]) -> float:
    return float(group.get("weight_decay") or 0)


def decay_is_coupled(optimizer: optim.Optimizer, group: dict[str, Any]) -> bool:
    """Return whether the weight decay is added to the gradient, and so is a penalty on the loss."""
    for flag in DECOUPLING_FLAGS:
        if (decoupled := group.get(flag, getattr(optimizer, flag, None))) is not None:
            return not decoupled
    return isinstance(optimizer, COUPLED_OPTIMIZERS) and not isinstance(optimizer, optim.AdamW)


def decoupled_decay(optimizer: optim.Optimizer, group: dict[str, Any]) -> Any:
    """Return the share by which a step shrinks the weights, whatever their gradient."""
    if not weight_decay(group) or decay_is_coupled(optimizer, group) or group.get("lr") is None:
        return 0.0
    return group["lr"] * weight_decay(group)


def minimised_loss(loss: Any, groups: list[dict[str, Any]]) -> float | None:
    """Return the objective's value, or None unless `loss` is one number with one sign for all."""
    if isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point():
        loss = local_tensor(loss).item()
    signs = {-1 if group.get("maximize") else 1 for group in groups}
    return signs.pop() * float(loss) if isinstance(loss, Real) and len(signs) == 1 else None
