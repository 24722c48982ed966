"""The chunked passes over one bucket's ring. `history.py` says what its rows mean."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aadl_dist.distributed.collectives import Array
from aadl_dist.storage.vectors import Bucket

# Outside this range of squared norms, float32 products may have vanished or overflowed.
SAFE_SQUARES = (1e-20, 1e30)
# How much of the way to a bound one jump may go.
SHARE_OF_ROOM = 0.75

Mean = Callable[[Tensor], Tensor]


class EndOfJump(NamedTuple):
    """Inner products of the jump, and of the gradient and the weights at the extrapolated point."""

    squared_gradient: float = 0.0
    squared_jump: float = 0.0
    slope: float = 0.0
    penalty: float = 0.0


class Ring:
    """The history of one bucket, and its inner products."""

    def __init__(self, bucket: Bucket) -> None:
        self.bucket, self.anchor, self.rows = bucket, bucket["anchor"], bucket["row"]
        self.gram = np.zeros((len(self.rows), len(self.rows)))
        # The products of the gradient and of the weights with each row, and then with the gradient.
        self.slopes = np.zeros((2, len(self.rows) + 1))
        self._has_gradient = False
        self._moving: dict[int, Tensor] = {}  # for the chunks in which some gradient is 0

    def start(self) -> bool:
        """Store the weights as the anchor of an empty ring, and return whether they are finite."""
        self.bucket.store_weights("anchor")
        self.rows.zero_()
        self.slopes[:], self._has_gradient = 0, False
        return self.bucket.weights_are_finite()

    def keep_gradient(self, row: int) -> None:
        """Copy the gradient to the next residual's row, since the update may overwrite it."""
        torch._foreach_copy_(self.bucket.views("row", row), self.bucket.gradients())
        self._has_gradient = True

    def record(
        self, rows: tuple[int, int], after_jump: bool, with_weights: bool, finds_held: bool
    ) -> None:
        """In one pass: store the residual and the move, and update the anchor and the Gram.

        After `keep_gradient` it also measures `slopes`, those of the weights only if asked to.
        """
        has_gradient, self._has_gradient = self._has_gradient, False
        weights = self.bucket.weights()
        scratch, kept = self._scratch(), self._scratch()
        wide_ring = self._ring_reader()
        products = self._partial_sums(2, len(self.rows))
        # The rows of `slopes` that are asked for, and a last column to flag gradients of 0.
        sums = self._partial_sums(1 + with_weights, len(self.rows) + 2)
        # Replicas must agree on them, which their terms of a sum need not.
        finds_held &= has_gradient and not any(s.has_partial_gradient for s in self.bucket.shards)
        moving = []
        for index, chunk in enumerate(self.bucket.chunks):
            iterate = chunk.read(weights).to(self.bucket.device, self.bucket.work_dtype)
            ring = self.rows[:, chunk.span]
            residual, move = ring[rows[0]], ring[rows[1]]
            anchor = self.anchor[chunk.span]
            if has_gradient:
                gradient = self._for_products(kept[: len(anchor)].copy_(residual))
                if finds_held:
                    moving.append(residual.bool())
                    sums[index, 0, -1] = moving[-1].view(torch.uint8).min()
            if after_jump:
                # The move's row holds the jump, which must not leak into the residual.
                difference = torch.sub(iterate, anchor, out=scratch[: len(anchor)])
                torch.sub(difference, move, out=residual)
                move.copy_(difference)
            else:
                residual.copy_(torch.sub(iterate, anchor, out=move))
            anchor.copy_(iterate)
            ring = wide_ring(chunk.span)
            if has_gradient:
                factors = [gradient, self._for_products(iterate)] if with_weights else [gradient]
                for factor, out in zip(factors, sums[index], strict=False):
                    torch.mv(ring, factor, out=out[:-2])
                    torch.dot(factor, gradient, out=out[-2])
            _multiply(ring, rows, products[index])
        self._set_gram(rows, products)
        found = sums.numpy(force=True)
        self.slopes[: 1 + with_weights] = _total(found[:, :, :-1])
        self._moving = {i: mask for i, mask in enumerate(moving) if not found[i, 0, -1]}

    def end_of_jump(self, row: int, with_weights: bool) -> Array:
        """Return the fields of `EndOfJump`, before the update that follows the jump in `row`."""
        gradients, sums = self.bucket.gradients(), self._partial_sums(4)
        for chunk, outs in zip(self.bucket.chunks, sums, strict=True):
            gradient, jump = map(
                self._for_products, (chunk.read(gradients), self.rows[row, chunk.span])
            )
            factors = [(gradient, gradient), (jump, jump), (gradient, jump)]
            if with_weights:
                factors.append((self._for_products(self.anchor[chunk.span]) + jump, jump))
            for (left, right), out in zip(factors, outs, strict=False):
                torch.dot(left, right, out=out)
        return _total(sums.numpy(force=True))

    def holds_jump(self, row: int) -> bool:
        return all(
            torch.equal(
                weights.to(self.anchor), (self.anchor[span] + self.rows[row, span]).to(self.anchor)
            )
            for span, weights in self.bucket.chunks_of_weights()
        )

    def recompute_gram(self, rows: tuple[int, int]) -> None:
        """Repeat the sums of `record` in the same order, so that a resume is bitwise exact."""
        products = self._partial_sums(2, len(self.rows))
        for ring, out in zip(self._ring_chunks(), products, strict=True):
            _multiply(ring, rows, out)
        self._set_gram(rows, products)

    def triangles(self, rows: Sequence[int]) -> Iterator[Array]:
        """Yield each chunk's R factor, with the given rows as its columns."""
        for chunk in self.bucket.chunks:
            columns = self._for_products(self.rows[list(rows), chunk.span]).T
            yield torch.linalg.qr(columns, mode="r").R.cpu().double().numpy()

    def jump(
        self,
        terms: dict[int, float],
        target: int,
        held: Sequence[bool],
        mean: Mean | None,
        is_bounded: bool,
        spares_entries: bool,
    ) -> None:
        """Add Σ coefficient · row to the weights, and leave that jump in the target row."""
        # The target comes first, because the sum overwrites it.
        (first, scale), *others = sorted(terms.items(), key=lambda term: term[0] != target)
        weights = self.bucket.weights()
        in_place = self.rows.dtype == self.bucket.work_dtype
        scratch = self._scratch()
        moving, self._moving = self._moving if spares_entries else {}, {}
        for index, chunk in enumerate(self.bucket.chunks):
            ring = self.rows[:, chunk.span]
            stored = ring[target]
            jump = stored if in_place else scratch[: len(stored)]
            # Elementwise sums round alike on every replica; a BLAS product need not.
            torch.mul(ring[first].to(self.bucket.work_dtype), scale, out=jump)
            for row, coefficient in others:
                jump.add_(ring[row], alpha=coefficient)
            if mean is not None:
                jump.copy_(mean(jump))
            if index in moving:
                jump.mul_(moving[index])
            if is_bounded:
                _stop_short_of_bounds(jump, self.anchor[chunk.span].to(jump.dtype))
            if self.anchor.dtype != self.bucket.work_dtype:
                _round_to_reachable(jump, self.anchor[chunk.span])
            if any(held[piece.member] for piece in chunk.pieces):
                for piece, part in zip(chunk.pieces, chunk.split(jump), strict=True):
                    if held[piece.member]:
                        part.fill_(-0.0)  # the one number whose addition changes no bit
            if not in_place:
                stored.copy_(jump)
            if self.bucket.device == self.bucket.weights_device:
                chunk.add(weights, stored, held)
            else:  # the weights' device may lack the history's dtype
                point = (self.anchor[chunk.span] + stored).to(self.bucket.dtype)
                chunk.write(weights, point.to(self.bucket.weights_device))

    def _scratch(self) -> Tensor:
        return self.anchor.new_empty(self.bucket.longest_chunk, dtype=self.bucket.work_dtype)

    def _for_products(self, values: Tensor) -> Tensor:
        return values.to(self.bucket.compute_device, self.bucket.work_dtype)

    def _partial_sums(self, *shape: int) -> Tensor:
        """Return zeros for all chunks in one piece, since small ones would fragment the heap."""
        size = (len(self.bucket.chunks), *shape)
        return torch.zeros(size, dtype=self.bucket.work_dtype, device=self.bucket.compute_device)

    def _ring_reader(self) -> Callable[[slice], Tensor]:
        """Return a reader of the ring's columns, in which each result overwrites the last."""
        dtype, device = self.bucket.work_dtype, self.bucket.compute_device
        if self.rows.dtype == dtype and self.bucket.device == device:
            return lambda span: self.rows[:, span]
        buffer = torch.empty(len(self.rows), self.bucket.longest_chunk, dtype=dtype, device=device)
        return lambda span: buffer[:, : span.stop - span.start].copy_(self.rows[:, span])

    def _ring_chunks(self) -> Iterator[Tensor]:
        return map(self._ring_reader(), (chunk.span for chunk in self.bucket.chunks))

    @np.errstate(invalid="ignore")
    def _set_gram(self, rows: tuple[int, int], products: Tensor) -> None:
        for row, total in zip(rows, _total(products.numpy(force=True)), strict=True):
            safe = SAFE_SQUARES[0] < total[row] < SAFE_SQUARES[1]
            if self.bucket.work_dtype == torch.float32 and not safe:
                total[:] = 0
                for ring in map(_widen, self._ring_chunks()):
                    total += (ring @ ring[row]).cpu().numpy()
            self.gram[row] = self.gram[:, row] = total


def _multiply(ring: Tensor, rows: tuple[int, int], products: Tensor) -> None:
    # Unlike `mm`, `mv` does not drop to TF32; and with `out` it ignores an enclosing autocast.
    for row, out in zip(rows, products, strict=True):
        torch.mv(ring, ring[row], out=out)


@np.errstate(invalid="ignore")
def _total(partial_sums: Array) -> Array:
    """Add the chunks in float64: one float32 sum of 10⁷ products keeps only three digits."""
    return partial_sums.sum(0, dtype=np.float64)


def _widen(values: Tensor) -> Tensor:
    return (values.cpu() if values.device.type == "mps" else values).double()


def _stop_short_of_bounds(jump: Tensor, anchor: Tensor) -> None:
    """Clamp the jump so that only the optimizer takes an entry down through 0, or out through ±1.

    Variances end at 0, and probabilities and correlations at ±1, and beyond those the loss is NaN.
    It goes by entry, because a flat shard does not know its tensors.
    """
    # No boolean masks, which take a CPU several times as long. Room that is not positive is
    # beyond a bound, and unlimited. Below a positive weight it ends at 0, below any other at -1.
    below = torch.le(anchor, 0, out=torch.empty_like(anchor)).add_(anchor)
    above = torch.threshold(anchor, -1, 1).neg_().add_(1)
    below, above = (torch.threshold_(room, 0, torch.inf) for room in (below, above))
    jump.clamp_(below.mul_(-SHARE_OF_ROOM), above.mul_(SHARE_OF_ROOM))


def _round_to_reachable(jump: Tensor, anchor: Tensor) -> None:
    """Make the jump one that narrow weights can take exactly, so none leaks into a residual."""
    largest = torch.finfo(anchor.dtype).max
    point = jump.add_(anchor).clamp_(-largest, largest).to(anchor.dtype)
    jump.copy_(point).sub_(anchor)
