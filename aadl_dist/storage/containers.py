"""Carrying a method's tensors through a checkpoint whose shapes do not depend on the layout.

`torch.distributed.checkpoint` refuses a tensor whose whole shape has changed, and keeps one copy
of any tensor that is not sharded. So numbers that differ between ranks are packed into this rank's
part of a sharded tensor of fixed shape. They mean nothing once that tensor is cut differently.
"""

import math
from collections.abc import Container as Axes
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor import Shard as Along
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from aadl_dist.storage.shards import Shard, local_tensor, on_mesh, shaped_like


class Container(NamedTuple):
    """Pairs the shape and sharding of one saved tensor with the live tensors that fill it."""

    outline: Tensor  # on the meta device, and a DTensor if it is sharded
    cut: str  # how the ranks divide it; empty if its contents survive resharding
    contents: list[Tensor]

    @classmethod
    def like(cls, shard: Shard, *contents: Tensor) -> "Container":
        """Return a container with the parameter's own shape and sharding."""
        outline = shaped_like(shard.parameter, torch.empty(shard.shape, device="meta"))
        return cls(outline, "", list(contents))

    @classmethod
    def divided(
        cls, shard: Shard, shape: Sequence[int], mesh_axes: Axes[int], dim: int = 0
    ) -> "Container":
        """Return an empty container of this global shape, cut along `dim` over these mesh axes."""
        if not isinstance(shard.parameter, DTensor):
            return cls(torch.empty(shape, device="meta"), "", [])
        mesh = shard.parameter.device_mesh
        placements = [Along(dim) if axis in mesh_axes else Replicate() for axis in range(mesh.ndim)]
        local, _ = compute_local_shape_and_global_offset(torch.Size(shape), mesh, placements)
        outline = on_mesh(torch.empty(local, device="meta"), shard.parameter, placements, shape)
        sizes = (size for axis, size in enumerate(mesh.shape) if axis in mesh_axes and size > 1)
        return cls(outline, "x".join(map(str, sizes)), [])

    @classmethod
    def joined(cls, shard: Shard, parts: Sequence["Container"]) -> "Container":
        """Return a container for a flat shard, with the contents of its pieces' containers."""
        assert shard.flat is not None
        contents = [torch.zeros(0, device=shard.device), *(t for p in parts for t in p.contents)]
        shape = shard.shape if shard.flat.is_rigid else (sum(t.numel() for t in contents),)
        return cls(torch.empty(shape, device="meta"), f"flat {shard.flat.ranks}", contents)

    @property
    def capacity(self) -> int:
        """The number of values that it holds on this rank. Any further ones are not saved."""
        return local_tensor(self.outline).numel()

    def pack(self) -> Tensor:
        """Return the tensor to save, which is a view of the contents where they fit exactly."""
        shape = local_tensor(self.outline).shape
        parts = [tensor.reshape(-1) for tensor in self.contents]
        if (spare := self.capacity - sum(map(len, parts))) > 0:
            parts.append(parts[-1].new_zeros(spare))
        flat = (
            parts[0]
            if len(parts) == 1
            else torch.cat([part.to(parts[-1].device) for part in parts])
        )
        return shaped_like(self.outline, flat[: math.prod(shape)].view(shape))

    def unpack(self, saved: Tensor) -> None:
        """Fill the contents from this rank's part of a saved tensor."""
        flat = saved.reshape(-1)
        for tensor in self.contents:
            part, flat = flat[: tensor.numel()], flat[tensor.numel() :]
            if len(part) == tensor.numel():
                tensor.copy_(part.view_as(tensor))

    def clear(self) -> None:
        for tensor in self.contents:
            tensor.zero_()


Containers = dict[int, dict[str, Container]]  # by a parameter's id, and then by name
