"""One file per sharding scheme, with the private names of torch and DeepSpeed that it needs."""

import torch
from torch import nn
from torch.optim import Optimizer

from aadl_dist.distributed.layouts.base import Layout
from aadl_dist.distributed.layouts.deepspeed import under_deepspeed as taken_over
from aadl_dist.distributed.layouts.post_local import PostLocalLayout
from aadl_dist.distributed.layouts.zero import OssLayout, ZeroLayout

__all__ = ["layout_of", "taken_over"]

# By name, so that neither fairscale nor torch.distributed.optim has to be imported.
LAYOUTS = {
    "ZeroRedundancyOptimizer": ZeroLayout,
    "OSS": OssLayout,
    "PostLocalSGDOptimizer": PostLocalLayout,
}


def layout_of(optimizer: Optimizer, model: nn.Module | None) -> Layout:
    """Return the layout for an optimizer. Raise TypeError or ValueError if it is unsupported."""
    if getattr(optimizer, "_overlap_with_ddp", False):
        raise ValueError(
            "ZeroRedundancyOptimizer with overlap_with_ddp=True updates the weights during "
            "backward and not in step(), so it cannot be accelerated: pass overlap_with_ddp=False"
        )
    inner = getattr(optimizer, "optim", optimizer)
    if isinstance(inner, torch.optim.LBFGS):
        raise TypeError(
            "LBFGS cannot be accelerated: it already extrapolates from a history of its own, "
            "which a jump would invalidate. Use it as it is, or accelerate another optimizer with "
            "acceleration_type='quasi_newton'."
        )
    names = [cls.__name__ for cls in type(optimizer).__mro__]
    layout = next((LAYOUTS[name] for name in names if name in LAYOUTS), Layout)(optimizer, model)
    if not hasattr(layout.global_optimizer, "_optimizer_state_dict_post_hooks"):
        raise TypeError(
            f"{type(optimizer).__name__} does not call Optimizer.__init__, so it has no hooks for "
            "checkpoints. If it wraps another optimizer, accelerate that one."
        )
    return layout
