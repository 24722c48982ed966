"""The counters of a run, and the schedule of stored iterates, attempts and syncs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from aadl_dist.options import Options
from aadl_dist.report import SKIP_CAUSES

SHORTEST_STRIDE = 10
LONGEST_STRIDE = 1000
# What an optimizer that names no momentum may be hiding.
ASSUMED_MOMENTUM = 0.99


@dataclass
class Progress:
    """These fields are part of the checkpoint format."""

    steps: int = 0
    stride: int = SHORTEST_STRIDE
    momentum: float = 0.0  # the largest seen
    stored: int = 0
    stored_at: int = 0  # the step of the newest stored iterate
    attempts: int = 0
    syncs: int = 0
    bytes_exchanged: int = 0
    jumps: int = 0
    averages: int = 0
    skipped: dict[str, int] = field(default_factory=lambda: dict.fromkeys(SKIP_CAUSES, 0))
    regime: str = "starting"
    began_equal: bool = False  # all ranks were replicas at the first step
    found_apart: bool = False  # local SGD has switched itself on

    def count_stored_iterate(self, options: Options) -> tuple[bool, bool]:
        """Whether an attempt falls on this stored iterate, and whether a sync does."""
        period = options.frequency or 1
        attempt = self.steps // period > self.stored_at // period
        self.stored += 1
        self.stored_at = self.steps
        self.attempts += attempt
        return attempt, attempt and self.attempts % options.sync_frequency == 0

    def adopt_stride(self, options: Options, momentum: float) -> bool:
        """Whether it changed. A stride shorter than momentum's memory makes noise look smooth."""
        self.momentum = max(self.momentum, momentum)
        memory = memory_of(self.momentum)
        previous, self.stride = self.stride, options.store_each_nth or max(SHORTEST_STRIDE, memory)
        return self.stride != previous


def memory_of(momentum: float) -> int:
    return round(1 / max(1 - momentum, 1 / LONGEST_STRIDE))


def largest_momentum(groups: Sequence[dict[str, Any]]) -> float:
    return max([0.0, *_named_momenta(groups)])


def start_up_steps(optimizer: Optimizer, options: Options, momentum: float) -> int:
    """How long "auto" holds back. Momentum overshoots at first, and jumps would add to that.

    The default stride outlasts a named momentum, so its first jump comes later than this anyway.
    """
    foreign = type(optimizer).__module__.partition(".")[0] != "torch"
    if foreign and not options.store_each_nth and not _named_momenta(optimizer.param_groups):
        momentum = ASSUMED_MOMENTUM
    return 2 * memory_of(momentum)


def _named_momenta(groups: Sequence[dict[str, Any]]) -> list[float]:
    found = []
    for group in groups:
        betas = group.get("betas")
        first_beta = betas[0] if isinstance(betas, Sequence) and betas else None
        values = (group.get("momentum"), first_beta)
        found += [float(value) for value in values if isinstance(value, Real | Tensor)]
    return found


def has_zero_rate(group: dict[str, Any]) -> bool:
    rate = group.get("lr")
    # Reading a rate that lives on a GPU would stall every step.
    return not (isinstance(rate, Tensor) and rate.device.type != "cpu") and bool(rate == 0)
