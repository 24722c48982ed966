"""The part of a parameter that this rank steps."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial
from torch.utils.dlpack import to_dlpack


def local_tensor(tensor: Tensor) -> Tensor:
    """This rank's elements, as an alias outside autograd."""
    # In this order, because detaching a DTensor fails in inference mode.
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def real_view(tensor: Tensor) -> Tensor:
    local = local_tensor(tensor)
    return torch.view_as_real(local.resolve_conj()) if local.is_complex() else local


@torch.no_grad()
def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Set this rank's elements."""
    local = local_tensor(tensor)
    if tensor.layout != torch.strided:
        # An alias of a sparse tensor would not pass new indices on.
        tensor.copy_(values)
    # Constant buffers may be expanded or inference tensors, which cannot be written.
    elif not torch.equal(local, values.to(local.device)):
        local.copy_(values)


def with_own_storage(view: Tensor) -> Tensor:
    """The same memory where possible. Pickle writes all of a storage for each view of it."""
    if view.untyped_storage().nbytes() <= view.nbytes:
        return view
    shareable = view.numel() and view.device.type in ("cpu", "cuda")
    # Through a capsule, because a tensor's own export refuses any GPU but the current one.
    return torch.from_dlpack(to_dlpack(view)) if shareable else view.clone()


def shaped_like(parameter: Tensor, local: Tensor) -> Tensor:
    """`local`, sharded as `parameter` is. A complex parameter's last axis of 2 is kept."""
    if not isinstance(parameter, DTensor):
        return local
    whole = torch.empty((*parameter.shape, *local.shape[parameter.ndim :]), device="meta")
    return DTensor.from_local(
        local, parameter.device_mesh, parameter.placements, shape=whole.shape, stride=whole.stride()
    )


def _partial_terms(tensor: Tensor) -> int:
    """How many ranks' values add up to the tensor's, as under sequence parallelism."""
    if not isinstance(tensor, DTensor):
        return 1
    sizes = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    return math.prod(size for placement, size in sizes if placement == Partial("sum"))


class Shard(NamedTuple):
    """A trainable parameter of this rank. It holds no view, since wrappers rebind `.data`."""

    parameter: Tensor
    group: int
    sharding: Hashable
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, parameter: Tensor, group: int, sharding: Hashable) -> "Shard":
        local = real_view(parameter)
        return cls(parameter, group, sharding, local.shape, local.dtype, local.device)

    def same_as(self, other: "Shard") -> bool:
        return self.parameter is other.parameter and self[1:] == other[1:]

    def gradient(self) -> Tensor:
        """The dense local gradient, or zeros that take no memory."""
        gradient = self.parameter.grad
        if gradient is not None and gradient.layout == torch.strided:
            local = real_view(gradient)
            if local.shape == self.shape:
                # A sum over ranks takes the mean of copies, but a partial gradient is no copy.
                terms = _partial_terms(gradient)
                return local if terms == 1 else terms * local
        return torch.zeros((), dtype=self.dtype, device=self.device).expand(self.shape)
