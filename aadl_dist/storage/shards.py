"""The part of a parameter that this rank steps."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement
from torch.utils.dlpack import to_dlpack


def local_tensor(tensor: Tensor) -> Tensor:
    """Return this rank's elements, as an alias outside autograd."""
    # In this order, because detaching a DTensor fails in inference mode.
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def real_view(tensor: Tensor) -> Tensor:
    """Return this rank's elements as real numbers. A complex tensor gains a last axis of 2."""
    local = local_tensor(tensor)
    return torch.view_as_real(local.resolve_conj()) if local.is_complex() else local


@torch.no_grad()
def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Set this rank's elements of a tensor. A dense one is written only if they differ."""
    local = local_tensor(tensor)
    if tensor.layout != torch.strided:
        # An alias of a sparse tensor would not pass new indices on.
        tensor.copy_(values)
    # Constant buffers may be expanded or inference tensors, which cannot be written.
    elif not torch.equal(local, values.to(local.device)):
        local.copy_(values)


def with_own_storage(view: Tensor) -> Tensor:
    """Return a tensor whose storage is no larger than the view, without a copy where possible.

    Pickle writes all of a storage for each view of it.
    """
    if view.untyped_storage().nbytes() <= view.nbytes:
        return view
    shareable = view.numel() and view.device.type in ("cpu", "cuda")
    # Through a capsule, because a tensor's own export refuses any GPU but the current one.
    return torch.from_dlpack(to_dlpack(view)) if shareable else view.clone()


def part_of(whole: Tensor, like: Tensor) -> Tensor:
    """Return the elements of `whole` that this rank holds of `like`, without communicating."""
    if not isinstance(like, DTensor):
        return whole
    mesh: Any = like.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return whole.new_empty(0)
    # The placements' own split, because no offset describes a strided shard.
    placement: Any
    for placement, size, index in zip(like.placements, mesh.shape, coordinate, strict=True):
        if not placement.is_replicate():
            whole = placement._split_tensor(whole, size, with_padding=False)[0][index]
    return whole


def shaped_like(tensor: Tensor, local: Tensor) -> Tensor:
    """Return `local` sharded as `tensor` is. A complex parameter's last axis of 2 is kept."""
    if not isinstance(tensor, DTensor):
        return local
    shape = (*tensor.shape, *local.shape[tensor.ndim :])
    return on_mesh(local, tensor, tensor.placements, shape)


def map_local(tensor: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Return `function` of this rank's elements, sharded as the tensor is."""
    return shaped_like(tensor, function(local_tensor(tensor)))


def on_mesh(
    local: Tensor, like: DTensor, placements: Sequence[Placement], shape: Sequence[int]
) -> Tensor:
    """Return `local` as a DTensor on the mesh of `like`, without moving it to another device.

    `DTensor.from_local` would move any tensor but a meta one to the mesh's device, even if
    offloaded.
    """
    whole, outline = torch.empty(shape, device="meta"), torch.empty_like(local, device="meta")
    settings: Any = {"shape": whole.shape, "stride": whole.stride()}
    spec = DTensor.from_local(outline, like.device_mesh, placements, **settings)._spec
    return DTensor(local, spec, requires_grad=False)


def _partial_terms(tensor: Tensor) -> int:
    """Return how many ranks' values add up to the tensor's, as under sequence parallelism."""
    if not isinstance(tensor, DTensor):
        return 1
    sizes = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    return math.prod(size for placement, size in sizes if placement == Partial("sum"))


class Piece(NamedTuple):
    """A contiguous range of one weight's entries, within a flat shard."""

    shape: Sequence[int]  # of the whole weight
    start: int  # in the weight
    size: int
    offset: int  # in the shard


class Flat(NamedTuple):
    """Describes the contents of a shard that was cut without regard to the weights' shapes."""

    pieces: list[Piece]
    ranks: int  # that share the weights
    group: Any = None  # their process group, if each of them has a piece of every weight
    is_rigid: bool = False  # a checkpoint takes only tensors of the shard's own shape and dtype


class Shard(NamedTuple):
    """Describes this rank's part of a trainable parameter.

    It holds no view of the values, because wrappers rebind `.data`.
    """

    parameter: Tensor
    group: int
    sharding: Hashable
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    number: int = 0  # its place among all the optimizer's parameters, of any rank
    aliases: tuple[Tensor, ...] = ()  # other parameters that lie within its memory
    flat: Flat | None = None  # filled in when its memory is allocated

    @classmethod
    def of(cls, parameter: Tensor, group: int, sharding: Hashable, number: int = 0) -> "Shard":
        local = real_view(parameter)
        return cls(parameter, group, sharding, local.shape, local.dtype, local.device, number)

    def same_as(self, other: "Shard") -> bool:
        """Return whether both describe the same parameter, with nothing about it changed."""
        return self.parameter is other.parameter and self[1:6] == other[1:6]

    @property
    def is_on_manifold(self) -> bool:
        return getattr(self.parameter, "manifold", None) is not None

    @property
    def has_gradient(self) -> bool:
        return self.parameter.grad is not None or any(a.grad is not None for a in self.aliases)

    @property
    def has_partial_gradient(self) -> bool:
        return self.parameter.grad is not None and _partial_terms(self.parameter.grad) > 1

    def gradient(self) -> Tensor:
        """Return the dense local gradient, with those of its aliases added, or zeros if none."""
        if not self.aliases:
            return self._own_gradient()
        weight = real_view(self.parameter)
        total = torch.empty_like(weight).copy_(self._own_gradient())
        for alias in self.aliases:
            view = real_view(alias)
            offset = view.storage_offset() - weight.storage_offset()
            total.as_strided(view.shape, view.stride(), offset).add_(
                Shard.of(alias, 0, 0).gradient()
            )
        return total

    def _own_gradient(self) -> Tensor:
        gradient = self.parameter.grad
        if gradient is not None:
            local = real_view(gradient if gradient.layout == torch.strided else gradient.to_dense())
            if local.shape == self.shape:
                # A sum over ranks takes the mean of copies, but a partial gradient is no copy.
                terms = _partial_terms(gradient)
                return local if terms == 1 else terms * local
        return torch.zeros((), dtype=self.dtype, device=self.device).expand(self.shape)


def whole_shape(shard: Shard) -> torch.Size:
    """Return a shard's shape over all ranks. A complex parameter's last axis of 2 is kept."""
    parameter = shard.parameter
    if not isinstance(parameter, DTensor) or parameter.device_mesh.get_coordinate() is None:
        return shard.shape
    return parameter.shape + shard.shape[parameter.ndim :]


def without_aliases(shards: list[Shard]) -> list[Shard]:
    """Return the shards without those that lie within another's memory, which lists them instead.

    Otherwise a jump would move the shared elements twice.
    """
    by_storage = defaultdict(list)
    for index, shard in enumerate(shards):
        if shard.shape.numel() and type(shard.parameter) in (Tensor, torch.nn.Parameter):
            by_storage[shard.parameter.untyped_storage()._cdata, shard.dtype].append(index)
    kept = dict(enumerate(shards))
    for indices in (indices for indices in by_storage.values() if len(indices) > 1):
        host, end = 0, 0
        extents = {index: _extent(real_view(shards[index].parameter)) for index in indices}
        for index in sorted(indices, key=lambda index: (extents[index][0], -extents[index][1])):
            start, stop = extents[index]
            if stop <= end:
                aliases = (*kept[host].aliases, kept.pop(index).parameter)
                kept[host] = kept[host]._replace(aliases=aliases)
            elif stop - start == shards[index].shape.numel():  # it has no gaps
                host, end = index, stop
    return list(kept.values())


def _extent(tensor: Tensor) -> tuple[int, int]:
    """Return the range of storage offsets that a tensor spans."""
    span = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()), int(tensor.storage_offset()) + span + 1
