"""Decoupled weight decay, as the L2 penalty that has the same fixed points.

AdamW stands still where g / (√v + ε) + λ w = 0, that is where g + λ (√v + ε) w = 0. So its decay is
a penalty whose coefficient differs by entry, and follows the optimizer's second moment v.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from aadl_dist.objective import weight_decay
from aadl_dist.storage.shards import Shard, real_view
from aadl_dist.storage.vectors import Bucket

MOMENTS = ("max_exp_avg_sq", "exp_avg_sq")  # AMSGrad divides by the first


class DecoupledDecay:
    """One bucket's decay during one step. Create it before the optimizer updates its state."""

    def __init__(
        self, optimizer: Optimizer, group: dict[str, Any], bucket: Bucket, held: list[bool]
    ) -> None:
        self._state, self._group, self._bucket = optimizer.state, group, bucket
        self._shards = [None if h else s for s, h in zip(bucket.shards, held, strict=True)]
        entries = (self._state.get(shard.parameter, {}) for shard in self._shards if shard)
        self._earlier = [
            (entry, {key: _copy(entry[key]) for key in (*MOMENTS, "step") if key in entry})
            for entry in entries
        ]

    def is_supported(self) -> bool:
        """Return whether the optimizer, which has stepped, keeps a second moment like Adam's."""
        shards = (shard for shard in self._shards if shard and shard.shape.numel())
        return all(self._moment(shard) is not None for shard in shards)

    def penalty(self, like: Tensor) -> Tensor:
        """Return each entry's coefficient. It is 0 where there has never been a gradient."""
        flat, group = torch.zeros_like(like), self._group
        for shard, view in zip(self._shards, self._bucket.per_shard(flat), strict=True):
            if shard and (moment := self._moment(shard)) is not None:
                steps = float(self._state[shard.parameter].get("step", group.get("step", 0)))
                view.copy_(moment).div_(1 - float(group["betas"][1]) ** steps or 1)
        flat.nan_to_num_(0, 0).sqrt_()
        eps = eps if isinstance(eps := group.get("eps"), float) else 0.0
        return flat.add_(flat > 0, alpha=eps).mul_(weight_decay(group))

    def undo_update(self) -> None:
        """Restore the second moment, so that the loss stays the same during a line search."""
        for entry, earlier in self._earlier:
            for key, value in earlier.items():
                entry[key] = entry[key].copy_(value) if isinstance(value, Tensor) else value

    def _moment(self, shard: Shard) -> Tensor | None:
        entry = self._state.get(shard.parameter, {})
        moment = next((entry[key] for key in MOMENTS if key in entry), None)
        if not isinstance(moment, Tensor) or "betas" not in self._group:
            return None
        moment = real_view(moment)
        return moment if moment.shape == shard.shape and moment.is_floating_point() else None


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
