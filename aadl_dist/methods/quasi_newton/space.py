"""This rank's vectors, and the passes over them."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from aadl_dist.distributed.collectives import Array
from aadl_dist.distributed.exchange import Exchange
from aadl_dist.storage.shards import Shard, real_view
from aadl_dist.storage.vectors import Bucket, Vector, chunk_limit

# The vectors whose products are measured. The edit is what the loop took back of our move.
S, Y, EDIT, ACCEPTED, G_ACCEPTED, WEIGHTS, G, S_LAST, Y_LAST = range(MEASURED := 9)


def needs(rows: int) -> dict[str, Vector]:
    """One row of `move` and of `change` holds no pair: see `Part`."""
    return {
        "accepted": Vector("exact", is_position=True),
        "gradient": Vector("wide"),  # at the accepted point
        "move": Vector("compact", rows=rows),
        "change": Vector("compact", rows=rows),
        "work": Vector("wide", rows=2, is_saved=False),
    }


class Seen(NamedTuple):
    """Sums over all ranks, at the weights that the optimizer was about to step."""

    products: list[list[float]]
    loss: float | None
    held: int  # weights in tensors that are frozen by their rate, or have no gradient
    rounding: float  # of the narrowest weights

    def dot(self, first: int, second: int) -> float:
        return self.products[first][second]

    def norm(self, vector: int) -> float:
        return math.sqrt(self.products[vector][vector])

    @property
    def is_finite(self) -> bool:
        return math.isfinite(
            self.dot(G, G) + self.dot(Y, Y) + self.dot(WEIGHTS, WEIGHTS) + (self.loss or 0)
        )

    @property
    def curves_upwards(self) -> bool:
        return self.dot(S, Y) > 1e-14 * abs(self.dot(S, G_ACCEPTED)) and self.dot(Y, Y) > 0

    def asymmetry(self, error: float = 0.0) -> float:
        """Of this pair and the last one, against their curvatures, beyond a relative error in y."""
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
        self.penalty = 0.0  # the coupled weight decay
        # A pass makes a dozen temporaries, which must stay small beside the model.
        limit = chunk_limit(bucket.device)
        length = min(limit // 2, max(limit // 16, bucket.size // 16))
        self._spans = [slice(start, start + length) for start in range(0, bucket.size, length)]
        # On a steep slope, squares overflow float32.
        is_cheap = len(self._spans) == 1 and bucket.device.type != "mps"
        self._dtype = torch.float64 if is_cheap else self.first.dtype

    def capture(self, held: list[bool], factor: float, penalty: float) -> None:
        """The weights, and the gradient of what is minimised."""
        self.held, self.penalty = held, penalty
        sources = [*self.bucket.weights(), *map(_whole_gradient, self.bucket.shards)]
        torch._foreach_copy_([*self.firsts, *self.seconds], sources)
        if factor != 1:
            self.second.mul_(factor)
        if penalty:
            self.second.add_(self.first, alpha=penalty)
        if any(held):
            torch._foreach_zero_([v for v, h in zip(self.seconds, held, strict=True) if h])

    def products(
        self, vectors: Sequence[Tensor], prepare: Callable[[Tensor, slice], None] | None = None
    ) -> Tensor:
        """The Gram matrix. `prepare` may rewrite the copy of each chunk."""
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

    def measure(self, expected: Tensor, pinned: Tensor | None, last: int | None) -> Array:
        """The products that `Seen` holds. `pinned` entries are left out of the pair."""

        def subtract(rows: Tensor, span: slice) -> None:
            rows[:3].sub_(rows[3:6])
            if pinned is not None:
                rows[Y].masked_fill_(pinned[span], 0)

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

    def unchanged(self, pinned: Tensor | None, least_move: float) -> Tensor:
        """The free gradient's square: where a weight's move left it as it was, and everywhere."""

        def mask(rows: Tensor, span: slice) -> None:
            is_still = torch.isclose(rows[2], rows[3], rtol=least_move, atol=0)
            rows[0].masked_fill_(is_still | (rows[0] != rows[1]), 0)
            if pinned is not None:
                rows.masked_fill_(pinned[span], 0)

        vectors = [self.second, self.gradient, self.first, self.accepted]
        return self.products(vectors, mask).diagonal()[:2]

    def remember(self, row: int, pinned: Tensor | None) -> None:
        torch.sub(self.first, self.accepted, out=self.move_rows[row])
        torch.sub(self.second, self.gradient, out=self.change_rows[row])
        if pinned is not None:
            self.change_rows[row].masked_fill_(pinned, 0)

    def accept(self) -> None:
        self.accepted.copy_(self.first)
        self.gradient.copy_(self.second)

    def differs_from_accepted(self) -> bool:
        pairs = zip(self.bucket.weights(), self.bucket.views("accepted"), strict=True)
        return not all(torch.equal(weight, known.to(weight.device)) for weight, known in pairs)

    def write(self, values: Tensor, spares_held: bool = True) -> None:
        if values is not self.first:
            self.first.copy_(values)
        weights, views = self.bucket.weights(), self.firsts
        if spares_held and any(self.held):
            weights, views = (
                [t for t, h in zip(x, self.held, strict=True) if not h] for x in (weights, views)
            )
        if weights:
            torch._foreach_copy_(weights, views)


def summed(ranks: Exchange, parts: Sequence[Part], terms: Iterable[Tensor], size: int) -> Array:
    """Over all ranks, from one small tensor per part. A replicated entry counts once."""
    total = np.zeros(size)
    for part, term in zip(parts, terms, strict=True):
        total += ranks.share(part.sharding) * term.numpy(force=True)
    return ranks.all_gather(total).sum(0)


def _whole_gradient(shard: Shard) -> Tensor:
    """Under sequence parallelism, the ranks' gradients have yet to be added up."""
    parameter, gradient = shard.parameter, shard.parameter.grad
    is_dense = type(gradient) is Tensor and gradient.layout == torch.strided
    if is_dense and gradient is not None and gradient.shape == shard.shape and not shard.aliases:
        return gradient
    if isinstance(gradient, DTensor) and isinstance(parameter, DTensor):
        return real_view(gradient.redistribute(placements=parameter.placements))
    return shard.gradient()
