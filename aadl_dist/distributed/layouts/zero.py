"""Optimizers that shard their state by whole parameters."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from aadl_dist.distributed.layouts.base import PLAIN, Layout, Sharding, Update


class ZeroLayout(Layout):
    """ZeroRedundancyOptimizer: each rank steps some parameters whole, and broadcasts them.

    Our part comes between the two, so that a move goes out with ZeRO's own broadcast.
    """

    can_be_copied = False
    publishes_together = True

    def __init__(self, optimizer: Optimizer, model: nn.Module | None) -> None:
        super().__init__(optimizer, model)
        self._update: Update | None = None
        finish = weakref.WeakMethod(self._finish)
        hook = self.local_optimizer.register_step_post_hook(lambda *_: (finish() or bool)())
        weakref.finalize(self, hook.remove)

    def begin_step(self, begin: Callable[[], Update | None]) -> Update | None:
        self._update = None  # also if `begin` raises
        self._update = begin()
        return self._update and self

    def before(self, loss: Any, group: int | None = None) -> None:
        if self._update is not None:
            self._update.before(loss)

    def after(self) -> None:
        """The local optimizer's hook has seen to it."""

    @torch.compiler.disable
    def _finish(self) -> None:
        update, self._update = self._update, None
        if update is not None:
            update.after()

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
    """fairscale's OSS."""

    @property
    def group(self) -> Any:
        return self.optimizer.group

    def publish(self) -> None:
        self.optimizer._broadcast_params()
