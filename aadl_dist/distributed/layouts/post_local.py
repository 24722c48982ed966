"""The layout of torch's own local SGD."""

from typing import Any

from aadl_dist.distributed.layouts.base import Layout


class PostLocalLayout(Layout):
    """The layout of PostLocalSGDOptimizer, which wraps a plain optimizer and averages replicas."""

    is_local_sgd = True
    can_be_copied = False

    @property
    def global_optimizer(self) -> Any:
        return self.optimizer.optim

    @property
    def stepper(self) -> Any:
        """The inner optimizer, so that the averaging is not taken for a part of its step."""
        return self.optimizer.optim

    @property
    def group(self) -> Any:
        return self.optimizer.averager.process_group
