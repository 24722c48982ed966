"""Flat storage for shards of one kind, and the chunked passes over it.

All model-sized memory of the history is here. `history.py` says what the rows mean.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aadl_dist.options import Options
from aadl_dist.shards import Shard, plan_chunks, real_view

# A CPU wants chunks that stay in cache; a GPU wants few kernel launches.
CPU_CHUNK = 1 << 18
DEVICE_CHUNK = 1 << 22
# Outside this range of squared norms, float32 products may have vanished or overflowed.
SAFE_SQUARES = (1e-20, 1e30)

Mean = Callable[[Tensor], Tensor]


class Bucket:
    """Shards with the same parameter group, sharding, dtype and device."""

    def __init__(self, shards: Sequence[Shard], rows: int, options: Options) -> None:
        self.shards = shards
        _, self.group, self.sharding, _, dtype, self._weights_device = shards[0]
        self._device = options.history_device or self._weights_device
        self._compute_device = options.compute_device or self._device
        wide = torch.promote_types(dtype, torch.float32)
        self.work_dtype = torch.promote_types(wide, options.history_dtype or wide)
        limit = CPU_CHUNK if self._compute_device.type == "cpu" else DEVICE_CHUNK
        self._chunks = plan_chunks([shard.shape for shard in shards], limit)
        self._sizes = [shard.shape.numel() for shard in shards]
        size = sum(self._sizes)
        self._longest_chunk = min(size, limit)
        # Tensors made in inference mode could not be updated by the steps that follow it.
        with torch.inference_mode(False):
            self.anchor = torch.zeros(size, dtype=dtype, device=self._device)
            self.average = self.anchor.new_zeros(size, dtype=wide)
            self.ring = self.anchor.new_zeros(rows, size, dtype=options.history_dtype or wide)
        self.gram = np.zeros((rows, rows))
        self.slopes = np.zeros((2, 2))

    @property
    def nbytes(self) -> int:
        return self.anchor.nbytes + self.average.nbytes + self.ring.nbytes

    def weights(self) -> list[Tensor]:
        return [real_view(shard.parameter) for shard in self.shards]

    def weights_are_finite(self) -> bool:
        weights = self.weights()
        return bool(torch.stack([c.read(weights).isfinite().all() for c in self._chunks]).all())

    def per_shard(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split_with_sizes(self._sizes)
        return [part.view(shard.shape) for part, shard in zip(parts, self.shards, strict=True)]

    def start(self) -> None:
        """Make the weights the anchor."""
        for slot, weight in zip(self.per_shard(self.anchor), self.weights(), strict=True):
            slot.copy_(weight)

    def record(self, rows: tuple[int, int], after_jump: bool, witnesses: int) -> None:
        """In one pass: store the residual and the move, and update the anchor and the Gram.

        `slopes` gets their products with the first `witnesses` of the gradient and the weights.
        """
        gradients = [shard.gradient() for shard in self.shards] if witnesses else []
        weights = self.weights()
        scratch = self._scratch()
        wide_ring = self._ring_reader()
        products, slopes = self._partial_sums(2, len(self.ring)), self._partial_sums(2, 2)
        for index, chunk in enumerate(self._chunks):
            iterate = chunk.read(weights).to(self._device, self.work_dtype)
            ring = self.ring[:, chunk.span]
            residual, move = ring[rows[0]], ring[rows[1]]
            anchor = self.anchor[chunk.span]
            if after_jump:
                # The move's row holds the jump, which must not leak into the residual.
                difference = torch.sub(iterate, anchor, out=scratch[: len(anchor)])
                torch.sub(difference, move, out=residual)
                move.copy_(difference)
            else:
                residual.copy_(torch.sub(iterate, anchor, out=move))
            anchor.copy_(iterate)
            ring = wide_ring(chunk.span)
            if witnesses:
                for kind, vector in enumerate([chunk.read(gradients), iterate][:witnesses]):
                    vector = self._for_products(vector)
                    for row, out in zip(rows, slopes[index, kind], strict=True):
                        torch.dot(ring[row], vector, out=out)
            _multiply(ring, rows, products[index])
        self._set_gram(rows, products)
        self.slopes = _total(slopes)

    def recompute_gram(self, rows: tuple[int, int]) -> None:
        """The same sums as `record`, in the same order, so a resumed run is bitwise equal."""
        products = self._partial_sums(2, len(self.ring))
        for ring, out in zip(self._ring_chunks(), products, strict=True):
            _multiply(ring, rows, out)
        self._set_gram(rows, products)

    def triangles(self, rows: Sequence[int]) -> Iterator[NDArray[np.float64]]:
        """Each chunk's R factor, with the given rows as its columns."""
        for chunk in self._chunks:
            columns = self._for_products(self.ring[list(rows), chunk.span]).T
            yield torch.linalg.qr(columns, mode="r").R.cpu().double().numpy()

    def jump(
        self, terms: dict[int, float], target: int, held: Sequence[bool], mean: Mean | None
    ) -> None:
        """Add Σ coefficient · row to the weights, and leave that jump in the target row."""
        # The target comes first, because the sum overwrites it.
        (first, scale), *others = sorted(terms.items(), key=lambda term: term[0] != target)
        weights = self.weights()
        in_place = self.ring.dtype == self.work_dtype
        scratch = self._scratch()
        for chunk in self._chunks:
            ring = self.ring[:, chunk.span]
            stored = ring[target]
            jump = stored if in_place else scratch[: len(stored)]
            # Elementwise sums round alike on every replica; a BLAS product need not.
            torch.mul(ring[first].to(self.work_dtype), scale, out=jump)
            for row, coefficient in others:
                jump.add_(ring[row], alpha=coefficient)
            if mean is not None:
                jump.copy_(mean(jump))
            if self.anchor.dtype != self.work_dtype:
                _round_to_reachable(jump, self.anchor[chunk.span])
            if any(held[piece.member] for piece in chunk.pieces):
                for piece, part in zip(chunk.pieces, chunk.split(jump), strict=True):
                    if held[piece.member]:
                        part.zero_()
            if not in_place:
                stored.copy_(jump)
            chunk.add(weights, stored.to(self._weights_device), held)

    def load_weights(self, flat: Tensor, row: int = 0, scale: float = 0) -> None:
        """Set the weights to `flat`, plus a multiple of a row."""
        weights = self.weights()
        for chunk in self._chunks:
            values = flat[chunk.span]
            chunk.write(
                weights, values.add(self.ring[row, chunk.span], alpha=scale) if scale else values
            )

    def set_average(self, row: int, scale: float) -> None:
        """To the anchor, plus a multiple of a row."""
        for span in (chunk.span for chunk in self._chunks):
            self.average[span].copy_(self.anchor[span]).add_(self.ring[row, span], alpha=scale)

    def update_average(self, weight: float) -> None:
        for span in (chunk.span for chunk in self._chunks):
            self.average[span].lerp_(self.anchor[span].to(self.average.dtype), weight)

    def average_across_ranks(self, mean: Mean) -> None:
        weights = self.weights()
        for chunk in self._chunks:
            chunk.write(weights, mean(chunk.read(weights)))

    def _scratch(self) -> Tensor:
        return self.anchor.new_empty(self._longest_chunk, dtype=self.work_dtype)

    def _for_products(self, values: Tensor) -> Tensor:
        return values.to(self._compute_device, self.work_dtype)

    def _partial_sums(self, *shape: int) -> Tensor:
        """In one piece: small results between large temporaries would fragment the heap."""
        size = (len(self._chunks), *shape)
        return torch.zeros(size, dtype=self.work_dtype, device=self._compute_device)

    def _ring_reader(self) -> Callable[[slice], Tensor]:
        """Gives the ring's columns ready for products. Each result overwrites the last."""
        if self.ring.dtype == self.work_dtype and self._device == self._compute_device:
            return lambda span: self.ring[:, span]
        size = (len(self.ring), self._longest_chunk)
        buffer = torch.empty(size, dtype=self.work_dtype, device=self._compute_device)
        return lambda span: buffer[:, : span.stop - span.start].copy_(self.ring[:, span])

    def _ring_chunks(self) -> Iterator[Tensor]:
        return map(self._ring_reader(), (chunk.span for chunk in self._chunks))

    @np.errstate(invalid="ignore")
    def _set_gram(self, rows: tuple[int, int], products: Tensor) -> None:
        for row, total in zip(rows, _total(products), strict=True):
            safe = SAFE_SQUARES[0] < total[row] < SAFE_SQUARES[1]
            if self.work_dtype == torch.float32 and not safe:
                total[:] = 0
                for ring in map(_widen, self._ring_chunks()):
                    total += (ring @ ring[row]).cpu().numpy()
            self.gram[row] = self.gram[:, row] = total


def _multiply(ring: Tensor, rows: tuple[int, int], products: Tensor) -> None:
    # Unlike `mm`, `mv` does not drop to TF32; and with `out` it ignores an enclosing autocast.
    for row, out in zip(rows, products, strict=True):
        torch.mv(ring, ring[row], out=out)


@np.errstate(invalid="ignore")
def _total(partial_sums: Tensor) -> NDArray[np.float64]:
    """Chunks are added in float64: one float32 sum of 10⁷ products keeps only three digits."""
    return partial_sums.cpu().numpy().sum(0, dtype=np.float64)


def _widen(values: Tensor) -> Tensor:
    return (values.cpu() if values.device.type == "mps" else values).double()


def _round_to_reachable(jump: Tensor, anchor: Tensor) -> None:
    """Make the jump one that narrow weights can take exactly, so none leaks into a residual."""
    largest = torch.finfo(anchor.dtype).max
    landing = jump.add_(anchor).clamp_(-largest, largest).to(anchor.dtype)
    jump.copy_(landing).sub_(anchor)
