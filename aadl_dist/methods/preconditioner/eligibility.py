"""Deciding which weights are preconditioned."""

import inspect
from typing import Any

from torch.optim import Optimizer

from aadl_dist.storage.shards import Shard

# The classes whose `step` is a direction plus a weight decay, by package. Other optimizers may
# keep their own weights, as schedule-free ones do, or project them. Muon and SOAP whiten already.
KNOWN_STEPS = {
    "torch": {
        *("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam"),
        *("RMSprop", "Adagrad", "Adadelta", "Adafactor"),
    },
    "deepspeed": {"FusedAdam", "DeepSpeedCPUAdam"},
    "apex": {"FusedAdam"},
    "bitsandbytes": {"Optimizer8bit"},
    "torchao": {"_AdamBase"},
    "transformers": {"AdamW", "Adafactor"},
}


def obstacle(shard: Shard, optimizer: Optimizer) -> str | None:
    """Return why a parameter is not preconditioned, as a key of `report.OBSTACLES`, or None."""
    asked = choice_of(optimizer.param_groups[shard.group])
    if asked is False:
        return "exempt"
    if shard.is_on_manifold:
        return "manifold"
    return None if asked or _is_known(optimizer) else "unknown_optimizer"


def choice_of(group: dict[str, Any]) -> bool | None:
    """Return a parameter group's "precondition" setting. Raise TypeError if it is invalid."""
    choice = group.get("precondition")
    if not isinstance(choice, bool | None):
        raise TypeError(
            f"'precondition' in a parameter group must be True, False or None, got {choice!r}"
        )
    return choice


def _is_known(optimizer: Optimizer) -> bool:
    """Return whether the class that defines the optimizer's `step` is in `KNOWN_STEPS`."""
    step = inspect.unwrap(type(optimizer).step)
    package, owner = step.__module__.partition(".")[0], step.__qualname__.rpartition(".")[0]
    return owner in KNOWN_STEPS.get(package, ())
