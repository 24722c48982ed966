"""The ring of differences that this rank keeps of its stored iterates.

Stride k starts at x_k and ends at the stored iterate g_k. The history holds

    anchor     the newest g_k, exactly
    residuals  r_k = g_k - x_k, in rows 0 .. m-1
    moves      u_k = g_k - g_(k-1), in rows m .. 2m-2

so u_k - r_k is the jump that began stride k. Between a jump and the next stored iterate, the row
that u_k is about to take holds that jump. The anchor stays put, which makes undoing it exact.

The running average is stored only from its third iterate on. Until then it follows from the anchor
and one row, so a run that jumps at every stride never pays for it.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aadl_dist.bucket import Bucket, Mean
from aadl_dist.fingerprints import element_marks
from aadl_dist.mixing import merge_triangles
from aadl_dist.options import Options
from aadl_dist.shards import Shard, real_view

# How much an element counts in a sum over ranks, given its sharding: 1 / its number of copies.
Share = Callable[[Hashable], float]
Groups = Sequence[dict[str, Any]]


@dataclass
class Cursor:
    """What the storage holds. These fields are part of the checkpoint format."""

    newest: int = 0  # the number k of the anchor
    residuals: int = 0
    averaged: int = 0  # iterates in the running average; 0 while there is no anchor
    after_jump: bool = False


class History:
    def __init__(self, shards: Sequence[Shard], options: Options) -> None:
        self.shards = shards
        self.capacity = options.history_depth - 1
        self.cursor = Cursor()
        kinds: dict[Hashable, list[Shard]] = defaultdict(list)
        for shard in shards:
            kinds[shard.group, shard.sharding, shard.dtype, shard.device].append(shard)
        self.buckets = [Bucket(kind, 2 * self.capacity - 1, options) for kind in kinds.values()]
        self._filled = [bucket for bucket in self.buckets if len(bucket.anchor)]

    @property
    def nbytes(self) -> int:
        return sum(bucket.nbytes for bucket in self.buckets)

    @property
    def precision(self) -> float:
        return max((torch.finfo(bucket.work_dtype).eps for bucket in self._filled), default=0.0)

    @property
    def average_weight(self) -> float:
        """The newest iterate's weight in the running average, which spans about the last eighth."""
        return 8 / (self.cursor.averaged + 7)

    def weights_are_finite(self) -> bool:
        return all(bucket.weights_are_finite() for bucket in self._filled)

    def slots(self) -> dict[int, dict[str, Tensor]]:
        """By each parameter's id: views of all that is kept for it, in its local shape."""
        slots: dict[int, dict[str, Tensor]] = {id(shard.parameter): {} for shard in self.shards}
        for bucket in self.buckets:
            rows = {f"row{index}": row for index, row in enumerate(bucket.ring)}
            for name, flat in {"anchor": bucket.anchor, "average": bucket.average, **rows}.items():
                for shard, view in zip(bucket.shards, bucket.per_shard(flat), strict=True):
                    slots[id(shard.parameter)][name] = view
        return slots

    def claim(self, marks: dict[int, Tensor]) -> bool:
        """Whether a loaded history belongs to the weights. Those without marks have never moved."""
        slots = self.slots()
        for shard in self.shards:
            key, weight = id(shard.parameter), real_view(shard.parameter)
            if key in marks:
                if not torch.equal(element_marks(weight).cpu(), marks[key]):
                    return False
            elif weight.shape == shard.shape and not weight.is_meta:
                slots[key]["anchor"].copy_(weight)
                slots[key]["average"].copy_(weight)
        return True

    def has_moved(self, keys: set[int]) -> bool:
        """Whether the history of any of these parameters holds more than `claim` would fill in."""
        slots = self.slots() if keys else {}
        for shard in (shard for shard in self.shards if id(shard.parameter) in keys):
            views = slots[id(shard.parameter)]
            anchor, average = views.pop("anchor"), views.pop("average")
            if (
                (anchor != real_view(shard.parameter).to(anchor.device)).any()
                or (self.cursor.averaged > 2 and (average != anchor).any())
                or any(views[f"row{row}"].any() for row in self._basis(self.cursor.residuals))
            ):
                return True
        return False

    def covers(self, shards: Sequence[Shard]) -> bool:
        return len(shards) == len(self.shards) and all(map(Shard.same_as, shards, self.shards))

    def restart(self) -> None:
        self.cursor = Cursor()

    def record(self, number: int, groups: Groups | None) -> bool:
        """Store the weights as iterate `number`. If they are not finite, restart and say False.

        Given the parameter groups, it also measures what `slopes` reports.
        """
        previous = self.cursor
        if not previous.averaged:
            for bucket in self.buckets:
                bucket.start()
            self.cursor = Cursor(number, averaged=1)
            return True
        if previous.averaged == 2:
            for bucket in self.buckets:
                bucket.set_average(*self._young_average())
        averaged = previous.averaged + 1
        self.cursor = Cursor(number, min(previous.residuals + 1, self.capacity), averaged)
        for bucket in self.buckets:
            witnesses = 0 if groups is None else 1 + bool(groups[bucket.group].get("weight_decay"))
            bucket.record(self._rows_of(number), previous.after_jump, witnesses)
            if averaged > 2:
                bucket.update_average(self.average_weight)
        window = self._window()
        finite = all(np.isfinite(bucket.gram[window]).all() for bucket in self.buckets)
        if not finite:
            self.restart()
        return finite

    def recompute_gram(self) -> None:
        for number in self._numbers(self.cursor.residuals):
            for bucket in self.buckets:
                bucket.recompute_gram(self._rows_of(number))

    def gram(self, share: Share) -> NDArray[np.float64]:
        """Inner products of the residuals and then the moves, oldest first, zero where absent."""
        present = np.arange(self.capacity) >= self.capacity - self.cursor.residuals
        present = np.concatenate([present, present[:-1]])
        total = np.zeros((len(present), len(present)))
        source, target = self._window(), np.ix_(present, present)
        for bucket in self._filled:
            total[target] += share(bucket.sharding) * bucket.gram[source]
        return total

    def triangle(self, share: Share) -> NDArray[np.float64]:
        """The R factor of the residuals, in the columns that `gram` gives them."""
        count = self.cursor.residuals
        padded = np.zeros((self.capacity, self.capacity))
        if count and self._filled:
            rows = self._basis(count)[:count]
            factor = merge_triangles(
                share(bucket.sharding) ** 0.5 * triangle
                for bucket in self._filled
                for triangle in bucket.triangles(rows)
            )
            padded[: len(factor), -count:] = factor
        return padded

    @np.errstate(invalid="ignore")
    def slopes(self, share: Share, groups: Groups) -> NDArray[np.float64]:
        """Rows: the loss and the weight decay's penalty. Columns: the newest residual and move."""
        total = np.zeros((2, 2))
        for bucket in self._filled:
            group = groups[bucket.group]
            sign, decay = -1 if group.get("maximize") else 1, float(group.get("weight_decay") or 0)
            total += share(bucket.sharding) * bucket.slopes * np.array([[sign], [decay]])
        return total

    def jump(
        self, coefficients: NDArray[np.float64], is_held: Callable[[Shard], bool], mean: Mean | None
    ) -> None:
        """Move the weights by a combination of the newest n residuals and n - 1 moves."""
        rows = self._basis((len(coefficients) + 1) // 2)
        terms = {row: c for row, c in zip(rows, coefficients.tolist(), strict=True) if c}
        for bucket in self.buckets:
            bucket.jump(terms, self._jump_row, [is_held(shard) for shard in bucket.shards], mean)

    def keep_jump(self) -> None:
        self.cursor.after_jump = True
        self.cursor.averaged = 1

    def undo_jump(self) -> None:
        for bucket in self.buckets:
            bucket.load_weights(bucket.anchor)

    def load_average(self) -> None:
        for bucket in self.buckets:
            if self.cursor.averaged > 2:
                bucket.load_weights(bucket.average)
            else:
                bucket.load_weights(bucket.anchor, *self._young_average())

    def _young_average(self) -> tuple[int, float]:
        """The row, and the multiple of it, by which the average differs from the anchor."""
        if self.cursor.averaged == 2:
            return self._rows_of(self.cursor.newest)[0], self.average_weight - 1
        return self._jump_row, float(self.cursor.after_jump)

    @property
    def _jump_row(self) -> int:
        return self._rows_of(self.cursor.newest + 1)[1]

    def _rows_of(self, number: int) -> tuple[int, int]:
        """Rows follow from the iterate's number, so replicas use the same ones after a restart."""
        return number % self.capacity, self.capacity + number % (self.capacity - 1)

    def _numbers(self, count: int) -> range:
        return range(self.cursor.newest - count + 1, self.cursor.newest + 1)

    def _basis(self, count: int) -> list[int]:
        pairs = [self._rows_of(number) for number in self._numbers(count)]
        return [residual for residual, _ in pairs] + [move for _, move in pairs[1:]]

    def _window(self) -> tuple[NDArray[np.intp], ...]:
        rows = np.array(self._basis(self.cursor.residuals), dtype=np.intp)
        return np.ix_(rows, rows)
