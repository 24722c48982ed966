"""The ring of differences that this rank keeps of its stored iterates.

Stride k starts at x_k and ends at the stored iterate g_k. The history holds

    anchor     the newest g_k, exactly
    residuals  r_k = g_k - x_k, in rows 0 .. m-1
    moves      u_k = g_k - g_(k-1), in rows m .. 2m-2

so u_k - r_k is the jump that began stride k. Between a jump and the next stored iterate, the row
that u_k is about to take holds that jump. The anchor stays put, which makes undoing it exact.
During the step that stores g_k, the row that r_k is about to take holds the gradient.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from aadl_dist.methods.window import Array, merge_triangles
from aadl_dist.storage.ring import Landing, Mean, Ring, Slopes
from aadl_dist.storage.shards import Shard
from aadl_dist.storage.vectors import Bucket, Vectors

Share = Callable[[Hashable], float]
Groups = Sequence[dict[str, Any]]


@dataclass
class Cursor:
    newest: int = 0  # the number k of the anchor; 0 while there is none
    residuals: int = 0
    after_jump: bool = False


class History:
    def __init__(self, depth: int) -> None:
        self.capacity = depth - 1
        self.cursor = Cursor()
        self._rings: list[Ring] = []

    @property
    def precision(self) -> float:
        return max((torch.finfo(ring.bucket.work_dtype).eps for ring in self._rings), default=0.0)

    def bind(self, vectors: Vectors | None) -> None:
        self._rings = [] if vectors is None else [Ring(bucket) for bucket in vectors.filled]

    def restart(self) -> None:
        self.cursor = Cursor()

    def resume(self, cursor: Cursor) -> None:
        self.cursor = cursor
        for number in self._numbers(cursor.residuals):
            for ring in self._rings:
                ring.recompute_gram(self._rows_of(number))

    def forget_all_but(self, residuals: int) -> None:
        self.cursor.residuals = min(self.cursor.residuals, residuals)

    def keep_gradients(self, buckets: Sequence[Bucket]) -> None:
        """Before the update whose result `record` will store."""
        for ring in self._rings_of(buckets) if self.cursor.newest else ():
            ring.keep_gradient(self._rows_of(self.cursor.newest + 1), self.cursor.after_jump)

    def record(self, number: int, groups: Groups) -> bool:
        """Store the weights as iterate `number`. If they are not finite, restart and say False."""
        previous = self.cursor
        if not previous.newest:
            for ring in self._rings:
                ring.start()
            self.cursor = Cursor(number)
            return True
        self.cursor = Cursor(number, min(previous.residuals + 1, self.capacity))
        for ring in self._rings:
            decay = _sign_and_decay(groups[ring.bucket.group])[1]
            ring.record(self._rows_of(number), previous.after_jump, bool(decay))
        window = self._window()
        finite = all(np.isfinite(ring.gram[window]).all() for ring in self._rings)
        if not finite:
            self.restart()
        return finite

    def gram(self, share: Share, group: int | None = None) -> Array:
        """Inner products of the residuals and then the moves, oldest first, zero where absent."""
        present = np.arange(self.capacity) >= self.capacity - self.cursor.residuals
        present = np.concatenate([present, present[:-1]])
        total = np.zeros((len(present), len(present)))
        source, target = self._window(), np.ix_(present, present)
        for ring in self._rings:
            if group in (None, ring.bucket.group):
                total[target] += share(ring.bucket.sharding) * ring.gram[source]
        return total

    def triangle(self, share: Share) -> Array:
        """The R factor of the residuals, in the columns that `gram` gives them."""
        count = self.cursor.residuals
        padded = np.zeros((self.capacity, self.capacity))
        if count and self._rings:
            rows = self._basis(count)[:count]
            factor = merge_triangles(
                share(ring.bucket.sharding) ** 0.5 * triangle
                for ring in self._rings
                for triangle in ring.triangles(rows)
            )
            padded[: len(factor), -count:] = factor
        return padded

    @np.errstate(invalid="ignore")
    def slopes(self, share: Share, groups: Groups, scale: float) -> Array:
        """The `Slopes` of what the optimizer minimises. Its gradients are `scale` too large."""
        total = np.zeros(len(Slopes._fields))
        for ring in self._rings:
            sign, decay = _sign_and_decay(groups[ring.bucket.group])
            unit = sign / scale
            factors = np.array([unit**2, unit, unit, decay, decay, 1])
            total += share(ring.bucket.sharding) * factors * ring.slopes
        return total

    @np.errstate(invalid="ignore")
    def landing(
        self, buckets: Sequence[Bucket], share: Share, groups: Groups, scale: float
    ) -> Array:
        """These buckets' `Landing`, likewise. Without a jump to undo, it counts as edited."""
        total = np.array(Landing(edited=float(not self.cursor.after_jump)))
        for ring in self._rings_of(buckets) if self.cursor.after_jump else ():
            sign, decay = _sign_and_decay(groups[ring.bucket.group])
            factors = np.array([1, scale**-2, 1, sign / scale, decay])
            found = ring.landing(self._jump_row, bool(decay))
            total += share(ring.bucket.sharding) * factors * found
        return total

    def jump(
        self, terms: Array, is_held: Callable[[Shard], bool], mean: Mean | None, fenced: bool
    ) -> None:
        """Move the weights by a combination of the newest n residuals and n - 1 moves."""
        rows = self._basis((len(terms) + 1) // 2)
        by_row = {row: term for row, term in zip(rows, terms.tolist(), strict=True) if term}
        for ring in self._rings:
            held = [is_held(shard) for shard in ring.bucket.shards]
            ring.jump(by_row, self._jump_row, held, mean, fenced)
        self.cursor.after_jump = True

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

    def _window(self) -> tuple[NDArray[np.intp], ...]:
        rows = np.array(self._basis(self.cursor.residuals), dtype=np.intp)
        return np.ix_(rows, rows)


def _sign_and_decay(group: dict[str, Any]) -> tuple[int, float]:
    return -1 if group.get("maximize") else 1, float(group.get("weight_decay") or 0)
