"""torch's own local SGD."""

from typing import Any

from aadl_dist.distributed.layouts.base import Layout


class PostLocalLayout(Layout):
    """PostLocalSGDOptimizer: a shell round a plain optimizer, whose replicas train apart."""

    trains_apart = True
    can_be_copied = False

    @property
    def global_optimizer(self) -> Any:
        return self.optimizer.optim

    @property
    def group(self) -> Any:
        return self.optimizer.averager.process_group
