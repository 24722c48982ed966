"""Anderson acceleration for any PyTorch optimizer, sharded or not.

The names below, and the two callbacks in `integrations`, are the public interface.
"""

from aadl_dist.api import (
    accelerate,
    averaged_weights,
    check_replicas,
    distributed_accelerate,
    remove_acceleration,
    reset_history,
    stats,
    sync_replicas,
)
from aadl_dist.fixed_point import FixedPointResult, fixed_point
from aadl_dist.report import Stats

__version__ = "0.3.1"
__all__ = [
    "FixedPointResult",
    "Stats",
    "accelerate",
    "averaged_weights",
    "check_replicas",
    "distributed_accelerate",
    "fixed_point",
    "remove_acceleration",
    "reset_history",
    "stats",
    "sync_replicas",
]
