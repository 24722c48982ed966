"""The part of a parameter that this rank steps, and walking many of them in flat chunks."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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


class Piece(NamedTuple):
    """`tensors[member][where]`, which has `size` elements."""

    member: int
    where: tuple[Any, ...]
    size: int


@dataclass(frozen=True)
class Chunk:
    """The elements at `span` of some tensors laid end to end, whatever their strides."""

    span: slice
    pieces: list[Piece]

    def read(self, tensors: Sequence[Tensor]) -> Tensor:
        """Flat values, which may alias the tensors."""
        parts = [view.reshape(-1) for view in self._views(tensors)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def split(self, flat: Tensor) -> Sequence[Tensor]:
        return flat.split_with_sizes([piece.size for piece in self.pieces])

    def write(self, tensors: Sequence[Tensor], flat: Tensor) -> None:
        for view, part in zip(self._views(tensors), self.split(flat), strict=True):
            view.copy_(part.view_as(view))

    def add(self, tensors: Sequence[Tensor], flat: Tensor, held: Sequence[bool]) -> None:
        views = self._views(tensors)
        for piece, view, part in zip(self.pieces, views, self.split(flat), strict=True):
            if not held[piece.member]:
                view.add_(part.view_as(view))

    def _views(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensors[m][index] if index else tensors[m] for m, index, _ in self.pieces]


def plan_chunks(shapes: Sequence[torch.Size], limit: int) -> list[Chunk]:
    """Cut large tensors and pack small ones into chunks of at most `limit` elements."""
    chunks: list[Chunk] = []
    pieces: list[Piece] = []
    start = stop = 0
    for member, shape in enumerate(shapes):
        for index, size in _cut(shape, limit):
            if stop + size - start > limit:
                chunks.append(Chunk(slice(start, stop), pieces))
                start, pieces = stop, []
            pieces.append(Piece(member, index, size))
            stop += size
    return [*chunks, Chunk(slice(start, stop), pieces)] if pieces else chunks


def _cut(shape: Sequence[int], limit: int) -> Iterator[tuple[tuple[Any, ...], int]]:
    size = math.prod(shape)
    if size <= limit:
        if size:
            yield (), size
        return
    row_size = size // shape[0]
    if row_size > limit:
        for row in range(shape[0]):
            for index, piece_size in _cut(shape[1:], limit):
                yield (row, *index), piece_size
        return
    rows = limit // row_size
    for first in range(0, shape[0], rows):
        yield (slice(first, first + rows),), min(rows, shape[0] - first) * row_size
