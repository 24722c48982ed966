"""This rank's vectors, and the passes over them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from aadl_dist.distributed.collectives import Array
from aadl_dist.distributed.exchange import Exchange
from aadl_dist.methods.quasi_newton.decay import DecoupledDecay
from aadl_dist.storage.shards import Shard, real_view
from aadl_dist.storage.vectors import Bucket, Vector, chunk_limit

# The vectors whose products are measured. The edit is what the loop took back of our move.
S, Y, EDIT, ACCEPTED, G_ACCEPTED, WEIGHTS, G, S_LAST, Y_LAST = range(MEASURED := 9)


def needs(rows: int) -> dict[str, Vector]:
    """Return the vectors to allocate. One row of `move` and of `change` is spare: see `Part`."""
    return {
        "accepted": Vector("exact", is_position=True),
        "gradient": Vector("wide"),  # at the accepted point
        "move": Vector("compact", rows=rows),
        "change": Vector("compact", rows=rows),
        "work": Vector("wide", rows=2, is_saved=False),
    }


@dataclass
class Seen:
    """Sums over all ranks, at the weights that the optimizer was about to step."""

    products: list[list[float]]
    loss: float | None
    held: int  # weights in tensors that have a learning rate of 0, or no gradient
    rounding: float  # of the narrowest weights
    # Without a loss, the largest entry and the norm of the gradient before any weight decay.
    sizes: list[float]
    nonzero: int  # weights, counted only without a loss. The padding of flat shards is left out
    has_decay: bool  # decoupled

    def __post_init__(self) -> None:
        squares = self.dot(G, G) + self.dot(Y, Y) + self.dot(WEIGHTS, WEIGHTS)
        self.is_finite = math.isfinite(squares + (self.loss or 0))

    def dot(self, first: int, second: int) -> float:
        return self.products[first][second]

    def norm(self, vector: int) -> float:
        return math.sqrt(self.products[vector][vector])

    @property
    def curves_upwards(self) -> bool:
        return self.dot(S, Y) > 1e-14 * abs(self.dot(S, G_ACCEPTED)) and self.dot(Y, Y) > 0

    def overlap(self) -> float:
        """Return the multiple of the last pair whose removal makes this pair conjugate to it.

        On a quadratic, BFGS with conjugate pairs does as well as with exact line searches. It is 0
        if the loss is far from quadratic, or if little of the pair would remain.
        """
        last, cross = self.dot(S_LAST, Y_LAST), (self.dot(S, Y_LAST) + self.dot(S_LAST, Y)) / 2
        remains = cross * cross < 0.9 * last * self.dot(S, Y)
        return cross / last if remains and self.asymmetry() < 0.2 else 0.0

    def asymmetry(self, error: float = 0.0) -> float:
        """Return |s₁·y₂ - s₂·y₁| over the curvatures, beyond what an error in y would explain."""
        scale = math.sqrt(abs(self.dot(S, Y))) * math.sqrt(abs(self.dot(S_LAST, Y_LAST)))
        explained = error * (self.norm(S) * self.norm(Y_LAST) + self.norm(S_LAST) * self.norm(Y))
        excess = abs(self.dot(S, Y_LAST) - self.dot(S_LAST, Y)) - explained
        return max(excess, 0) / scale if scale else 0.0


class Part:
    """One bucket's vectors. The spare rows hold the direction, and the way back to the best point.

    `first` and `second` hold the weights and their gradient at first, and are then free for work.
    """

    def __init__(self, bucket: Bucket) -> None:
        self.bucket, self.sharding = bucket, bucket.sharding
        self.accepted, self.gradient = bucket["accepted"], bucket["gradient"]
        self.moves, self.changes = bucket["move"], bucket["change"]
        self.move_rows, self.change_rows = self.moves.unbind(), self.changes.unbind()
        self.first, self.second = bucket["work"]
        self.firsts, self.seconds = bucket.per_shard(self.first), bucket.per_shard(self.second)
        self.held: list[bool] = []
        self.decay: DecoupledDecay | None = None
        self.penalty: Tensor | float = 0.0  # the coefficient of the L2 term, which is weight decay
        self.peak = self.norm = self.nonzero = 0.0  # see `Seen`
        # Ordinary parameters need no views, which would take a tenth of a small model's step.
        self._plain = (
            [s.parameter for s in bucket.shards] if all(map(_is_plain, bucket.shards)) else None
        )
        # A pass makes a dozen temporaries, which must stay small beside the model.
        limit = chunk_limit(bucket.device)
        length = min(limit // 2, max(limit // 16, bucket.size // 16))
        self._spans = [slice(start, start + length) for start in range(0, bucket.size, length)]
        # On a steep slope, squares overflow float32.
        is_cheap = len(self._spans) == 1 and bucket.device.type != "mps"
        self._dtype = torch.float64 if is_cheap else self.first.dtype

    def capture(self, factor: float, needs_sizes: bool) -> None:
        """Copy the weights into `first`, and the gradient of what is minimised into `second`."""
        sources = [*self._weights(), *map(_whole_gradient, self.bucket.shards)]
        torch._foreach_copy_([*self.firsts, *self.seconds], sources)
        if factor != 1:
            self.second.mul_(factor)
        self.peak = self.norm = self.nonzero = 0.0
        if needs_sizes:
            norm = torch.linalg.vector_norm
            sizes = norm(self.second, math.inf), norm(self.second), norm(self.first, 0)
            self.peak, self.norm, self.nonzero = torch.stack(sizes).tolist()  # in one read
        if isinstance(self.penalty, Tensor):
            self.second.addcmul_(self.first, self.penalty)
        elif self.penalty:
            self.second.add_(self.first, alpha=self.penalty)
        if any(self.held):
            torch._foreach_zero_([v for v, h in zip(self.seconds, self.held, strict=True) if h])

    def penalty_at_weights(self, squared_norm: float) -> float:
        if isinstance(self.penalty, Tensor):
            return (self.penalty * self.first).dot(self.first).item() / 2
        return self.penalty and self.penalty * squared_norm / 2

    def follow_decay(self) -> Tensor:
        """Renew the penalty at a point that was just accepted. Return the rise in the loss."""
        if self.decay is None:
            return self.first.new_zeros(1)
        change = self.decay.penalty(self.first).sub_(self.penalty).mul_(self.first)
        self.gradient.add_(change)
        self.decay = None  # so the optimizer's update stands
        return change.dot(self.first)[None] / 2

    def count_at(self, peak: float, active: Tensor | None) -> Tensor:
        """Return how many free entries of the captured gradient have this magnitude."""
        magnitudes = (self.second - self.penalty * self.first).abs_()
        if active is not None:
            magnitudes.masked_fill_(active, 0)
        return (magnitudes >= 0.9999 * peak).sum()[None]

    def products(
        self, vectors: Sequence[Tensor], prepare: Callable[[Tensor, slice], None] | None = None
    ) -> Tensor:
        """Return the Gram matrix. `prepare` may rewrite the copy of each chunk."""
        grams = []
        for span in self._spans:
            chunks = (
                list(vectors) if len(self._spans) == 1 else [vector[span] for vector in vectors]
            )
            rows = torch.stack(chunks).to(self._dtype)
            if prepare:
                prepare(rows, span)
            grams.append(torch.mm(rows, rows.T))
        return grams[0] if len(grams) == 1 else torch.stack(grams).sum(0)

    def measure(self, expected: Tensor, active: Tensor | None, last: int | None) -> Array:
        """Return the products that `Seen` holds. Entries at active bounds are left out of y."""

        def subtract(rows: Tensor, span: slice) -> None:
            rows[:3].sub_(rows[3:6])
            if active is not None:
                rows[Y].masked_fill_(active[span], 0)

        vectors = [
            self.first,
            self.second,
            expected,
            self.accepted,
            self.gradient,
            self.first,
            self.second,
        ]
        vectors += [] if last is None else [self.move_rows[last], self.change_rows[last]]
        gram = np.zeros((MEASURED, MEASURED))
        gram[: len(vectors), : len(vectors)] = self.products(vectors, subtract).numpy(force=True)
        return gram

    def unchanged(self, active: Tensor | None, least_move: float) -> Tensor:
        """Return the free gradient's squared norm where the move left it unchanged, and in all."""

        def mask(rows: Tensor, span: slice) -> None:
            is_still = torch.isclose(rows[2], rows[3], rtol=least_move, atol=0)
            rows[0].masked_fill_(is_still | (rows[0] != rows[1]), 0)
            if active is not None:
                rows.masked_fill_(active[span], 0)

        vectors = [self.second, self.gradient, self.first, self.accepted]
        return self.products(vectors, mask).diagonal()[:2]

    def remember(self, row: int, active: Tensor | None) -> None:
        torch.sub(self.first, self.accepted, out=self.move_rows[row])
        torch.sub(self.second, self.gradient, out=self.change_rows[row])
        if active is not None:
            self.change_rows[row].masked_fill_(active, 0)

    def subtract_pair(self, row: int, other: int, multiple: float) -> None:
        for rows in (self.move_rows, self.change_rows):
            rows[row].sub_(rows[other], alpha=multiple)

    def accept(self) -> None:
        self.accepted.copy_(self.first)
        self.gradient.copy_(self.second)

    def differs_from_accepted(self) -> bool:
        torch._foreach_copy_(self.firsts, self._weights())
        return not torch.equal(self.first, self.accepted.to(self.first.dtype))

    def write(self, values: Tensor, spares_held: bool = True) -> None:
        if values is not self.first:
            self.first.copy_(values)
        weights, views = self._weights(), self.firsts
        if spares_held and any(self.held):
            weights, views = (
                [t for t, h in zip(x, self.held, strict=True) if not h] for x in (weights, views)
            )
        if weights:
            torch._foreach_copy_(weights, views)

    def _weights(self) -> list[Tensor]:
        return self._plain or self.bucket.weights()


def summed(ranks: Exchange, parts: Sequence[Part], terms: Iterable[Tensor], size: int) -> Array:
    """Return the sum over all ranks of one small tensor per part. A replica counts once."""
    total = np.zeros(size)
    for part, term in zip(parts, terms, strict=True):
        total += ranks.share(part.sharding) * term.numpy(force=True)
    return ranks.all_gather(total).sum(0)


def _is_plain(shard: Shard) -> bool:
    parameter = shard.parameter
    return type(parameter) in (Tensor, torch.nn.Parameter) and not parameter.is_complex()


def _whole_gradient(shard: Shard) -> Tensor:
    """Return the local gradient, after adding up the partial ones of sequence parallelism."""
    parameter, gradient = shard.parameter, shard.parameter.grad
    is_dense = type(gradient) is Tensor and gradient.layout == torch.strided
    if is_dense and gradient is not None and gradient.shape == shard.shape and not shard.aliases:
        return gradient
    if isinstance(gradient, DTensor) and isinstance(parameter, DTensor):
        return real_view(gradient.redistribute(placements=parameter.placements))
    return shard.gradient()
