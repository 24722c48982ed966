"""The passes over one bucket's vectors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from aadl_dist.distributed.exchange import Exchange
from aadl_dist.methods.bfgs.first_guess import Views
from aadl_dist.storage.shards import real_view
from aadl_dist.storage.vectors import CPU_CHUNK, DEVICE_CHUNK, Bucket, Vector

# Multiples of stored pairs, as (row, coefficient).
Terms = Sequence[tuple[int, float]]


def needs(pairs: int) -> dict[str, Vector]:
    return {
        "accepted": Vector("exact", is_position=True),
        "gradient": Vector("wide"),  # at the accepted point
        "move": Vector("compact", rows=pairs),
        "change": Vector("compact", rows=pairs),
        "work": Vector("wide", rows=2, is_saved=False),
    }


class Workspace:
    """Within a step, the two working vectors hold in turn:

    | After     | `first`                        | `second`                  |
    | `capture` | the weights                    | their gradient            |
    | `project` | the newest change, of length 1 | what the guess multiplies |
    | `combine` | nothing                        | the move                  |
    """

    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket
        self.accepted, self.gradient = bucket["accepted"], bucket["gradient"]
        self._moves, self._changes = bucket["move"], bucket["change"]
        self.first, self.second = bucket["work"]
        self.firsts, self.seconds = bucket.per_shard(self.first), bucket.per_shard(self.second)
        self.accepteds = bucket.per_shard(self.accepted)
        self._zero = self.first.new_zeros(1)
        self._held = [False] * len(bucket.shards)
        self._are_plain = all(
            type(shard.parameter) in (Tensor, nn.Parameter) and not shard.parameter.is_complex()
            for shard in bucket.shards
        )
        # A pass makes several temporaries, which must stay small beside the model.
        limit = CPU_CHUNK if self.first.device.type == "cpu" else DEVICE_CHUNK
        length = min(limit // 2, max(limit // 16, bucket.size // 8))
        vectors = (self.first, self.second, self.accepted, self.gradient)
        matrices = (self._moves, self._changes)
        self._chunks = list(
            zip(*(tensor.split(length, -1) for tensor in (*vectors, *matrices)), strict=True)
        )

    def views(self) -> Views:
        parts = zip(self.bucket.shards, self.firsts, self.seconds, strict=True)
        return {id(s.parameter): (first.view(-1), second.view(-1)) for s, first, second in parts}

    def capture(
        self, ranks: Exchange, held: list[bool], scale: Tensor | None, maximize: bool, decay: float
    ) -> None:
        self._held = held
        torch._foreach_copy_(self.firsts, self._weights())
        torch._foreach_copy_(self.seconds, [ranks.gradient(s) for s in self.bucket.shards])
        if scale is not None:
            self.second.div_(scale.to(self.second.device))
        if maximize:
            self.second.neg_()
        if decay:
            self.second.add_(self.first, alpha=decay)
        self._clear_held()

    def measure(self, lead: Terms, counts: bool) -> list[Tensor]:
        """Per chunk: the inner products that `Measurement` names, and how many weights are real."""
        results = []
        for weights, gradient, accepted, before, moves, changes in self._chunks:
            rows = torch.stack([gradient, gradient, before, weights, weights, weights])
            change, _, _, move, displacement, _ = rows.unbind()
            change.sub_(before)
            move.copy_(displacement.sub_(accepted))
            _subtract(move, change, moves, changes, lead)
            products = torch.mm(rows, rows.T), torch.mm(moves.to(rows.dtype), rows[:3].T)
            size = self._zero
            if counts:
                # The padding of flat shards has neither a value nor a gradient.
                size = size + weights.logical_or(gradient).sum()
            results.append(torch.cat([products[0].view(-1), products[1].view(-1), size]))
        return results

    def remember(self, row: int, lead: Terms) -> None:
        for weights, gradient, accepted, before, moves, changes in self._chunks:
            move, change = weights - accepted, gradient - before
            _subtract(move, change, moves, changes, lead)
            moves[row], changes[row] = move, change

    def accept(self) -> None:
        self.accepted.copy_(self.first)
        self.gradient.copy_(self.second)

    def show_change(self, row: int, length: float) -> None:
        torch.div(self._changes[row], length, out=self.first)

    def project(self, coefficients: Tensor) -> None:
        """The gradient, less what the stored changes explain."""
        coefficients = coefficients.to(self.second)
        for _, out, _, gradient, _, changes in self._chunks:
            torch.addmv(gradient, changes.to(out.dtype).T, coefficients, alpha=-1, out=out)

    def products_with_changes(self) -> list[Tensor]:
        return [torch.mv(changes.to(out.dtype), out) for _, out, _, _, _, changes in self._chunks]

    def combine(self, coefficients: Tensor) -> None:
        """A sum of the stored moves and, by the last coefficient, of the whitened vector."""
        coefficients = coefficients.to(self.second)
        of_moves, of_whitened = coefficients[:-1], coefficients[-1]
        for _, out, _, _, moves, _ in self._chunks:
            out.mul_(of_whitened).addmv_(moves.to(out.dtype).T, of_moves)
        self._clear_held()

    def recall_move(self) -> None:
        torch.sub(self.first, self.accepted, out=self.second)

    def write(self, share: float) -> None:
        """Set the weights to the accepted point, plus a share of the move."""
        values, weights = self.accepteds, self._weights()
        if share:
            torch.add(self.accepted, self.second, alpha=share, out=self.first)
            values = self.firsts
        moving = [index for index, held in enumerate(self._held) if not held]
        if moving:
            torch._foreach_copy_([weights[i] for i in moving], [values[i] for i in moving])

    def _weights(self) -> list[Any]:
        parameters = [shard.parameter for shard in self.bucket.shards]
        return parameters if self._are_plain else list(map(real_view, parameters))

    def _clear_held(self) -> None:
        if any(self._held):
            torch._foreach_zero_([v for v, h in zip(self.seconds, self._held, strict=True) if h])


def _subtract(move: Tensor, change: Tensor, moves: Tensor, changes: Tensor, terms: Terms) -> None:
    # Elementwise sums round alike on every replica; a BLAS product need not.
    for row, coefficient in terms:
        move.sub_(moves[row], alpha=coefficient)
        change.sub_(changes[row], alpha=coefficient)
