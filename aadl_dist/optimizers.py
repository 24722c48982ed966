"""Reading parameters and hyperparameters from an optimizer's groups."""

import itertools
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

LONGEST_MEMORY = 1000
# A layout enters an optimizer's parameters here if its framework takes them out between steps.
HIDDEN_PARAMETERS: WeakKeyDictionary[Optimizer, list[list[Tensor]]] = WeakKeyDictionary()


def parameters_by_group(optimizer: Optimizer) -> list[list[Tensor]]:
    """Return the parameters of each group, including those that a framework hides."""
    hidden = HIDDEN_PARAMETERS.get(optimizer) if HIDDEN_PARAMETERS else None
    return hidden or [group["params"] for group in optimizer.param_groups]


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return itertools.chain.from_iterable(parameters_by_group(optimizer))


def named_momenta(optimizer: Optimizer) -> list[float]:
    """Return every group's `momentum` and first beta, where it has them."""
    found = []
    for group in optimizer.param_groups:
        betas = group.get("betas")
        first_beta = betas[0] if isinstance(betas, Sequence) and betas else None
        values = (group.get("momentum"), first_beta)
        found += [float(value) for value in values if isinstance(value, Real | Tensor)]
    return found


def learning_rate_of(groups: list[dict[str, Any]]) -> float:
    """Return the largest learning rate, or 0 if there is none. It may read from a device."""
    rates = (group.get("lr") for group in groups)
    return max((abs(float(rate)) for rate in rates if isinstance(rate, Real | Tensor)), default=0.0)


def memory_of(momentum: float) -> int:
    """Return the number of steps over which this momentum averages the gradients."""
    return round(1 / max(1 - momentum, 1 / LONGEST_MEMORY))


def has_zero_lr(group: dict[str, Any], read_device: bool = False) -> bool:
    """Return whether a group's learning rate is 0.

    One that lives on a GPU counts as nonzero unless `read_device` is set, because reading it would
    stall every step.
    """
    if type(rate := group.get("lr")) is float:
        return rate == 0
    # Reading a rate that lives on a GPU would stall every step, so only moves do.
    is_readable = read_device or not isinstance(rate, Tensor) or rate.device.type == "cpu"
    return is_readable and bool(rate == 0)


def is_dummy_step(optimizer: Optimizer) -> bool:
    """Return whether this is the step that torch.distributed.checkpoint takes to create state.

    That step is taken on an optimizer without state, with all gradients set to 0.
    """
    if optimizer.state:
        return False
    gradients = [p.grad for p in parameters_of(optimizer) if p.requires_grad]
    local = (g.to_local() if isinstance(g, DTensor) else g for g in gradients)
    return bool(gradients) and all(g is not None and not g.any() for g in local)


def is_from_torch(optimizer: Optimizer) -> bool:
    """Return whether the optimizer's class is one of torch's own."""
    return type(optimizer).__module__.partition(".")[0] == "torch"
