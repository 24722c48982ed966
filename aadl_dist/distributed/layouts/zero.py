"""Optimizers that shard their state by whole parameters."""

from typing import Any

from aadl_dist.distributed.layouts.base import PLAIN, Layout, Sharding


class ZeroLayout(Layout):
    """The layout of ZeroRedundancyOptimizer: each rank steps and broadcasts some parameters.

    The methods run between the step and the broadcast, so the broadcast also publishes their
    changes.
    """

    can_be_copied = False
    publishes_together = True

    @property
    def stepper(self) -> Any:
        return self.local_optimizer

    def publish_from_step(self) -> None:
        pass

    @property
    def local_optimizer(self) -> Any:
        return self.optimizer.optim

    @property
    def group(self) -> Any:
        return self.optimizer.process_group

    def publish(self) -> None:
        self.optimizer._sync_params()

    def state_shardings(self) -> dict[int, Sharding]:
        (owned,) = self.distinct_shardings()
        return {
            key: owned if sharding == PLAIN else sharding
            for key, sharding in super().state_shardings().items()
        }

    def distinct_shardings(self) -> list[Sharding]:
        return [Sharding.across(self.group)]


class OssLayout(ZeroLayout):
    """The layout of fairscale's OSS, which works like ZeroRedundancyOptimizer."""

    @property
    def group(self) -> Any:
        return self.optimizer.group

    def publish(self) -> None:
        self.optimizer._broadcast_params()
