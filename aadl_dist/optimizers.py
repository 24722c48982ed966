"""Reading an optimizer's parameter groups."""

from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

LONGEST_MEMORY = 1000


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def named_momenta(optimizer: Optimizer) -> list[float]:
    found = []
    for group in optimizer.param_groups:
        betas = group.get("betas")
        first_beta = betas[0] if isinstance(betas, Sequence) and betas else None
        values = (group.get("momentum"), first_beta)
        found += [float(value) for value in values if isinstance(value, Real | Tensor)]
    return found


def memory_of(momentum: float) -> int:
    """In steps."""
    return round(1 / max(1 - momentum, 1 / LONGEST_MEMORY))


def has_zero_rate(group: dict[str, Any]) -> bool:
    rate = group.get("lr")
    # Reading a rate that lives on a GPU would stall every step.
    return not (isinstance(rate, Tensor) and rate.device.type != "cpu") and bool(rate == 0)
