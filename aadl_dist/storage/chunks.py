"""Processing many tensors in flat chunks, so that no pass needs a model-sized temporary."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Piece(NamedTuple):
    """The part `tensors[member][where]` of a chunk, which has `size` elements."""

    member: int
    where: tuple[Any, ...]
    size: int


@dataclass(frozen=True)
class Chunk:
    """The elements at `span` of some tensors laid end to end, whatever their strides."""

    span: slice
    pieces: list[Piece]

    def read(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return the chunk's values as a flat tensor, which may alias the tensors."""
        parts = [view.reshape(-1) for view in self._views(tensors)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def split(self, flat: Tensor) -> Sequence[Tensor]:
        """Return views of a flat chunk, one for each piece."""
        return flat.split_with_sizes([piece.size for piece in self.pieces])

    def write(self, tensors: Sequence[Tensor], flat: Tensor) -> None:
        """Copy flat values into the tensors."""
        for view, part in zip(self._views(tensors), self.split(flat), strict=True):
            view.copy_(part.view_as(view))

    def add(self, tensors: Sequence[Tensor], flat: Tensor, held: Sequence[bool]) -> None:
        """Add flat values to the tensors, except to those that are marked in `held`."""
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
    """Yield the index and size of each piece of a tensor, none larger than `limit`."""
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
