"""The ring of differences that this rank keeps of its stored iterates.

Sampling interval k starts at x_k and ends at the stored iterate g_k. The history holds

    anchor     the newest g_k, exactly
    residuals  r_k = g_k - x_k, in rows 0 .. m-1
    moves      u_k = g_k - g_(k-1), in rows m .. 2m-2

so u_k - r_k is the jump that began interval k. Between a jump and the next stored iterate, the row
that u_k is about to take holds that jump. The anchor stays put, which makes undoing it exact.
During the step that stores g_k, the row that r_k is about to take holds the gradient.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from aadl_dist.distributed.collectives import Array
from aadl_dist.distributed.exchange import Exchange
from aadl_dist.methods.anderson.ring import EndOfJump, Mean, Ring
from aadl_dist.methods.anderson.window import merge_triangles, newest_indices
from aadl_dist.methods.interface import Context
from aadl_dist.objective import gradient_factor, weight_decay
from aadl_dist.storage.shards import Shard
from aadl_dist.storage.vectors import Bucket, Workspace


@dataclass
class Cursor:
    """How far the ring is filled."""

    newest: int = 0  # the number k of the anchor; 0 while there is none
    residuals: int = 0
    after_jump: bool = False
    has_start: bool = False  # whether the anchor holds x_0, before any iterate is stored


class Rings(Workspace):
    """The ring of each bucket."""

    def __init__(self, buckets: Sequence[Bucket], capacity: int) -> None:
        self.each, self.capacity = [Ring(bucket) for bucket in buckets], capacity
        self.precision = max((torch.finfo(b.work_dtype).eps for b in buckets), default=0.0)


class History:
    """The rings at a cursor. It holds no state of its own."""

    def __init__(self, rings: Rings, cursor: Cursor) -> None:
        self._rings, self.capacity, self.precision = rings.each, rings.capacity, rings.precision
        self.cursor = cursor

    def recompute_grams(self) -> None:
        if self.cursor.residuals > min(self.capacity, self.cursor.newest):
            raise ValueError(f"it cannot hold {self.cursor.residuals} residuals")
        for number in self._numbers(self.cursor.residuals):
            for ring in self._rings:
                ring.recompute_gram(self._rows_of(number))

    def record_start(self, buckets: Sequence[Bucket]) -> None:
        """Store the weights as x_0 if the history is empty, before the optimizer updates them."""
        if not self.cursor.newest:
            for ring in self._rings_of(buckets):
                ring.start()
            self.cursor.has_start = True

    def keep_gradients(self, buckets: Sequence[Bucket]) -> None:
        """Copy the gradients, before the update whose result `record` will store."""
        for ring in self._rings_of(buckets) if self.cursor.newest else ():
            ring.keep_gradient(self._rows_of(self.cursor.newest + 1)[0])

    def record(self, step: Context, finds_held: bool = False) -> bool:
        """Store the weights as the newest iterate, and return whether they are finite."""
        with step.phase("record"):
            return self._record(step, finds_held)

    def _record(self, step: Context, finds_held: bool) -> bool:
        cursor, number, after_jump = self.cursor, step.schedule.stored, self.cursor.after_jump
        has_anchor = cursor.newest or cursor.has_start
        cursor.newest, cursor.after_jump, cursor.has_start = number, False, False
        if not has_anchor:
            return all([ring.start() for ring in self._rings])  # noqa: C419
        cursor.residuals = min(cursor.residuals + 1, self.capacity)
        for ring in self._rings:
            decay = weight_decay(step.groups[ring.bucket.group])
            ring.record(self._rows_of(number), after_jump, bool(decay), finds_held)
        rows = self._basis(cursor.residuals)
        if not (is_finite := all(np.isfinite(r.gram.diagonal()[rows]).all() for r in self._rings)):
            cursor.residuals = 0
        return is_finite

    def keep_newest(self, count: int) -> None:
        """Forget all but this many residuals."""
        self.cursor.residuals = min(self.cursor.residuals, count)

    def gram(self, ranks: Exchange, group: int | None = None) -> Array:
        """Return the inner products of the residuals and the moves, oldest first, 0 if absent."""
        count, size = self.cursor.residuals, 2 * self.capacity - 1
        rows, total = self._basis(count), np.zeros((size, size))
        places = newest_indices(self.capacity, count)
        target = np.ix_(places, places) if count < self.capacity else ...
        for ring in self._rings if count else ():
            if group in (None, ring.bucket.group):
                total[target] += ranks.share(ring.bucket.sharding) * ring.gram.take(rows, 0).take(
                    rows, 1
                )
        return total

    def triangle(self, ranks: Exchange) -> Array:
        """Return the R factor of the residuals, in the columns that `gram` gives them."""
        count = self.cursor.residuals
        padded = np.zeros((self.capacity, self.capacity))
        if count and self._rings:
            rows = self._basis(count)[:count]
            factor = merge_triangles(
                ranks.share(ring.bucket.sharding) ** 0.5 * triangle
                for ring in self._rings
                for triangle in ring.triangles(rows)
            )
            padded[: len(factor), -count:] = factor
        return padded

    @np.errstate(invalid="ignore")
    def slopes(self, ranks: Exchange, step: Context) -> Array:
        """Return the fields of `Slopes` in one row, with the basis in the order of `gram`."""
        count = self.cursor.residuals
        square, products = 0.0, np.zeros((2, 2 * self.capacity - 1))
        rows, places = self._basis(count), newest_indices(self.capacity, count)
        for ring in self._rings:
            unit, decay = _factors(step, ring)
            share = ranks.share(ring.bucket.sharding)
            square += share * unit**2 * ring.slopes[0, -1]
            products[:, places] += share * np.array([[unit], [decay]]) * ring.slopes[:, rows]
        return np.concatenate([[square], products.ravel()])

    @np.errstate(invalid="ignore")
    def end_of_jump(self, step: Context) -> Array:
        """Return the fields of `EndOfJump` for the buckets that are about to be stepped."""
        total = np.zeros(len(EndOfJump._fields))
        for ring in self._rings_of(step.buckets) if self.cursor.after_jump else ():
            unit, decay = _factors(step, ring)
            factors = step.ranks.share(ring.bucket.sharding) * np.array([unit**2, 1, unit, decay])
            total += factors * ring.end_of_jump(self._jump_row, bool(decay))
        return total

    def jump(
        self,
        terms: list[float],
        is_held: Callable[[Shard], bool],
        mean: Mean | None,
        is_bounded: bool,
        spares_entries: bool,
    ) -> None:
        """Move the weights by a combination of the newest n residuals and n - 1 moves."""
        rows = self._basis((len(terms) + 1) // 2)
        by_row = {row: term for row, term in zip(rows, terms, strict=True) if term}
        for ring in self._rings:
            held = [is_held(shard) for shard in ring.bucket.shards]
            ring.jump(by_row, self._jump_row, held, mean, is_bounded, spares_entries)
        self.cursor.after_jump = True

    def holds_jump(self, buckets: Sequence[Bucket]) -> bool:
        """Return whether the weights are exactly where the jump left them."""
        rings = self._rings_of(buckets)
        return self.cursor.after_jump and all(ring.holds_jump(self._jump_row) for ring in rings)

    def undo_jump(self) -> None:
        for ring in self._rings:
            ring.bucket.load_weights("anchor")
        self.cursor.after_jump = False

    @property
    def _jump_row(self) -> int:
        return self._rows_of(self.cursor.newest + 1)[1]

    def _rings_of(self, buckets: Sequence[Bucket]) -> list[Ring]:
        return [ring for ring in self._rings if ring.bucket in buckets]

    def _rows_of(self, number: int) -> tuple[int, int]:
        """Rows follow from the iterate's number, so replicas use the same ones after a restart."""
        return number % self.capacity, self.capacity + number % (self.capacity - 1)

    def _numbers(self, count: int) -> range:
        return range(self.cursor.newest - count + 1, self.cursor.newest + 1)

    def _basis(self, count: int) -> list[int]:
        pairs = [self._rows_of(number) for number in self._numbers(count)]
        return [residual for residual, _ in pairs] + [move for _, move in pairs[1:]]


def _factors(step: Context, ring: Ring) -> tuple[float, float]:
    """Return the factors of `.grad` and of the weights in the gradient of what is minimised."""
    group = step.groups[ring.bucket.group]
    return gradient_factor(step.optimizer, group), weight_decay(group)
