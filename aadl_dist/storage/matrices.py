"""Viewing this rank's part of a weight as a stack of matrices."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from aadl_dist.storage.containers import Container, Containers
from aadl_dist.storage.shards import Piece, Shard, whole_shape
from aadl_dist.storage.vectors import chunk_limit

STACK, ROWS, COLUMNS = range(3)
# A weight of three dimensions whose last two are at least this long holds one matrix per expert.
SHORTEST_EXPERT = 8
CHUNKS_PER_DEVICE_BATCH = 8  # a batch takes dozens of kernel launches, whatever its size
FEWEST_ROWS = 16  # of a container that every rank needs a part of
FEWEST_ENTRIES = 32  # of a sample, which otherwise is at most a quarter of its matrix

Item = TypeVar("Item")
Shape = tuple[int, int, int]


class Matrix(NamedTuple):
    """Describes a weight as a stack of matrices, of shape (stack, rows, columns).

    A vector has one column.
    """

    shard: Shard
    shape: Shape  # of this rank's part
    whole: Shape
    cuts: dict[int, int]  # which of the three dimensions each sharded axis of the mesh divides
    offset: int = 0  # in a flat shard

    @classmethod
    def of(cls, shard: Shard, finds_experts: bool = True) -> "Matrix":
        """Return a shard's matrix, whose rows are its first dimension that is longer than 1.

        The later dimensions are the columns. With `finds_experts`, a three-dimensional weight whose
        last two dimensions are long is a stack of matrices instead.
        """
        whole, parameter = whole_shape(shard), shard.parameter
        rows = next((dim for dim, length in enumerate(whole) if length != 1), len(whole))
        if finds_experts and parameter.ndim == 3 and min(whole[1:3]) >= SHORTEST_EXPERT:
            rows = 1
        placements: Any = parameter.placements if isinstance(parameter, DTensor) else ()
        cuts = {
            axis: (placement.dim >= rows) + (placement.dim > rows)
            for axis, placement in enumerate(placements)
            if not placement.is_replicate()
        }

        def fold(shape: tuple[int, ...]) -> Shape:
            sides = shape[:rows], shape[rows : rows + 1], shape[rows + 1 :]
            return math.prod(sides[STACK]), math.prod(sides[ROWS]), math.prod(sides[COLUMNS])

        return cls(shard, fold(shard.shape), fold(whole), cuts)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def view(self, local: Tensor) -> Tensor:
        """Return the matrices of a tensor that has the shard's shape. It may be a copy."""
        if self.shard.flat:
            local = local.reshape(-1)[self.offset : self.offset + self.size]
        return local.reshape(self.shape)

    def target(self, local: Tensor) -> Tensor:
        """Return a view of the same entries, which can be written but may have another shape."""
        return self.view(local) if self.shard.flat else local

    def container(self, shape: Sequence[int], *dimensions: int) -> Container:
        """Return a container of this global shape, divided among the ranks as `dimensions` are."""
        if not self.shard.flat:
            return Container.divided(self.shard, shape, self.axes_cutting(*dimensions))
        size = min(math.prod(shape), self.size) if self.shard.flat.is_rigid else math.prod(shape)
        return Container(torch.empty(size, device="meta"), "", [])

    def axes_cutting(self, *dimensions: int) -> list[int]:
        """Return the axes of the device mesh that divide any of these dimensions."""
        return [axis for axis, dimension in self.cuts.items() if dimension in dimensions]

    def groups_cutting(self, dimension: int) -> list[Any]:
        """Return the process groups whose ranks hold the other parts along this dimension."""
        axes, flat = self.axes_cutting(dimension), self.shard.flat
        parameter: Any = self.shard.parameter
        groups = (flat.group if flat else parameter.device_mesh.get_group(axis) for axis in axes)
        return [group for group in groups if group.size() > 1]


def matrices_of(shard: Shard) -> list[Matrix]:
    """Return the matrices in a shard. Weights with only one row or one column are left out."""
    if shard.flat:
        found = (_whole_rows(shard, piece) for piece in shard.flat.pieces)
        return [matrix for matrix in found if matrix is not None]
    matrix = Matrix.of(shard)
    return [matrix] if shard.parameter.ndim > 1 and min(matrix.whole[ROWS:]) > 1 else []


def _whole_rows(shard: Shard, piece: Piece) -> Matrix | None:
    """Return the matrix of the complete rows in a piece of a flat shard, or None if it has none."""
    sides = [length for length in piece.shape if length != 1]
    if len(sides) < 2 or not math.prod(sides):
        return None
    columns = math.prod(sides[1:])
    skipped = min(-piece.start % columns, piece.size)
    shape = 1, (piece.size - skipped) // columns, columns
    if shard.flat and shard.flat.group is not None:
        return Matrix(shard, shape, (1, sides[0], columns), {0: ROWS}, piece.offset + skipped)
    return Matrix(shard, shape, shape, {}, piece.offset + skipped) if shape[ROWS] else None


def by_parameter(
    shards: Iterable[Shard],
    found: Iterable[tuple[Matrix, dict[str, Container]]],
    names: Sequence[str],
) -> Containers:
    """Return the containers of these shards' matrices. Those within one flat shard are joined.

    A flat shard has all `names`, even without a matrix, because other ranks' may have one.
    """
    parts, joined = defaultdict(list), {}
    for matrix, containers in found:
        parts[id(matrix.shard.parameter)].append(containers)
    for shard in shards:
        own = parts[id(shard.parameter)]
        if shard.flat:
            joined[id(shard.parameter)] = {
                f"flat_{name}": Container.joined(shard, [c[name] for c in own if name in c])
                for name in names
            }
        elif own:
            joined[id(shard.parameter)] = own[0]
    return joined


def lengths(matrices: Tensor) -> Tensor:
    """Return the Frobenius norm of each matrix, in a shape that broadcasts against the matrices."""
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)


def unit(matrices: Tensor) -> Tensor:
    """Return each matrix scaled to norm 1. One that is 0 or not finite becomes 0."""
    return (matrices / lengths(matrices)).nan_to_num_(0.0, 0.0, 0.0)


def sample_of(stacks: Tensor, count: int) -> Tensor:
    """Return `count` evenly spaced entries of each item along the first dimension."""
    flat = stacks.flatten(1)
    spacing = flat.shape[1] // max(count, 1)
    # An odd spacing does not keep to a few columns, whose number is usually even.
    return flat[:, :: max(spacing - 1 | 1, 1)][:, :count]


def scratch_container(matrix: Matrix, numbers: int, samples: int, entries: int) -> Container:
    """Return a container with room for `numbers` on each rank, and for samples of the matrix.

    There are `samples` of them, each with up to `entries` entries over all ranks.
    """
    # A multiple of the first dimension reaches every rank that holds a part of that.
    first = 1 if matrix.shard.flat else matrix.shard.parameter.shape[0]
    height = first * math.ceil(FEWEST_ROWS / first)
    entries = min(entries, max(math.prod(matrix.whole) // 4, FEWEST_ENTRIES))
    width = numbers + math.ceil(samples * entries / height)
    return matrix.container((height, width), STACK, ROWS, COLUMNS)


def even_block(length: int, largest: int) -> int:
    """Return the size of equal blocks, none over `largest`, that cover `length`."""
    return math.ceil(length / math.ceil(length / largest)) if length else 0


def fitting_block(length: int, largest: int, fits: Callable[[int], bool]) -> int:
    """Return the largest size from `even_block` that `fits`, or else 1."""
    blocks = (even_block(length, size) for size in range(largest, 0, -1))
    return next((block for block in blocks if block <= 1 or fits(block)), 0)


def in_batches(
    items: Iterable[Item], matrix_of: Callable[[Item], Matrix], form_of: Callable[[Item], Hashable]
) -> Iterator[list[Item]]:
    """Yield lists of matrices of one form, few enough that stacking them takes little memory."""
    kinds = defaultdict(list)
    for item in items:
        shard, shape, whole, cuts, _ = matrix_of(item)
        form = form_of(item), whole, str(cuts)
        kinds[shard.group, shard.sharding, shard.dtype, shard.device, shape, form].append(item)
    for (*_, device, shape, _), members in kinds.items():
        limit = chunk_limit(device) * (1 if device.type == "cpu" else CHUNKS_PER_DEVICE_BATCH)
        most = max(limit // (math.prod(shape) or 1), 1)
        yield from (members[start : start + most] for start in range(0, len(members), most))
