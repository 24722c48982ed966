"""Seeing this rank's part of a weight as a stack of matrices."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from torch import Tensor
from torch.distributed.tensor import DTensor

from aadl_dist.storage.containers import Container
from aadl_dist.storage.shards import Shard, whole_shape
from aadl_dist.storage.vectors import chunk_limit

STACK, ROWS, COLUMNS = range(3)
# A weight of three dimensions whose last two are at least this long holds one matrix per expert.
SHORTEST_EXPERT = 8
FEWEST_ROWS = 16  # of a container that every rank needs a part of
FEWEST_ENTRIES = 32  # of a sample, which otherwise is at most a quarter of its matrix

Item = TypeVar("Item")
Shape = tuple[int, int, int]


class Matrix(NamedTuple):
    """Shapes are (stack, rows, columns). A vector has one column."""

    shard: Shard
    shape: Shape  # of this rank's part
    whole: Shape
    cuts: dict[int, int]  # which of the three dimensions each sharded axis of the mesh divides

    @classmethod
    def of(cls, shard: Shard, finds_experts: bool = True) -> "Matrix":
        """Take the first dimension that is longer than 1 for the rows, and the rest for columns."""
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
        return local.reshape(self.shape)

    def axes_cutting(self, *dimensions: int) -> list[int]:
        return [axis for axis, dimension in self.cuts.items() if dimension in dimensions]

    def groups_cutting(self, dimension: int) -> list[Any]:
        """Return the process groups whose ranks hold the other parts along this dimension."""
        parameter: Any = self.shard.parameter
        groups = (parameter.device_mesh.get_group(axis) for axis in self.axes_cutting(dimension))
        return [group for group in groups if group.size() > 1]


def is_matrix(matrix: Matrix) -> bool:
    return matrix.shard.parameter.ndim > 1 and min(matrix.whole[ROWS:]) > 1


def sample_of(stacks: Tensor, count: int) -> Tensor:
    """Return `count` evenly spaced entries of each item along the first dimension."""
    flat = stacks.flatten(1)
    spacing = flat.shape[1] // max(count, 1)
    # An odd spacing does not keep to a few columns, whose number is usually even.
    return flat[:, :: max(spacing - 1 | 1, 1)][:, :count]


def scratch_container(matrix: Matrix, numbers: int, samples: int, entries: int) -> Container:
    """Return room on each rank for a few numbers, and for samples of up to `entries` in all."""
    # A multiple of the first dimension reaches every rank that holds a part of that.
    first = matrix.shard.parameter.shape[0]
    height = first * math.ceil(FEWEST_ROWS / first)
    entries = min(entries, max(math.prod(matrix.whole) // 4, FEWEST_ENTRIES))
    width = numbers + math.ceil(samples * entries / height)
    return Container.divided(matrix.shard, (height, width), matrix.cuts)


def even_block(length: int, largest: int) -> int:
    """Return the size of equal blocks, none over `largest`, that cover `length`."""
    return math.ceil(length / math.ceil(length / largest)) if length else 0


def fitting_block(length: int, largest: int, fits: Callable[[int], bool]) -> int:
    """Return the largest even block that `fits`, or 1."""
    blocks = (even_block(length, size) for size in range(largest, 0, -1))
    return next((block for block in blocks if block <= 1 or fits(block)), 0)


def in_batches(
    items: Iterable[Item], matrix_of: Callable[[Item], Matrix], form_of: Callable[[Item], Hashable]
) -> Iterator[list[Item]]:
    """Yield lists of like matrices, few enough that stacking them needs no large temporary."""
    kinds = defaultdict(list)
    for item in items:
        shard, shape, whole, cuts = matrix_of(item)
        form = form_of(item), whole, str(cuts)
        kinds[shard.group, shard.sharding, shard.dtype, shard.device, shape, form].append(item)
    for (*_, device, shape, _), members in kinds.items():
        most = max(chunk_limit(device) // (math.prod(shape) or 1), 1)
        yield from (members[start : start + most] for start in range(0, len(members), most))
