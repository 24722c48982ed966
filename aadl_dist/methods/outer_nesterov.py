"""An outer SGD with Nesterov momentum, whose gradient is the change since the last sync.

Under local SGD this is DiLoCo (Douillard et al., 2023).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from aadl_dist.distributed.collectives import Array
from aadl_dist.distributed.exchange import Exchange
from aadl_dist.methods.interface import Context, Method
from aadl_dist.options import Options
from aadl_dist.storage.vectors import Bucket, Vector

# The outer learning rate and momentum. A mean over replicas is a short step with little noise. It
# tolerates far more momentum than the step of one optimizer, whose learning rate is already tuned.
UNDER_LOCAL_SGD = (0.7, 0.9)
OTHERWISE = (0.6, 0.5)
# Full momentum overshoots in a run's first syncs. So under local SGD it starts from averaging
# alone, and reaches 0.5 after WARM_UP / (replicas - 1) syncs, since more replicas mean less noise.
WARM_UP = 20


@dataclass
class Outer:
    """The saved state. The anchor is the point at which the current inner steps began."""

    started_at: int = 0  # the anchor's first step; 0 while there is none
    syncs: int = 0  # outer steps since then


class OuterNesterov(Method):
    """Takes an outer step at each sync."""

    name, State = "outer_nesterov", Outer

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.needs = {"anchor": Vector("exact", is_position=True), "momentum": Vector("compact")}

    def on_gradients(self, step: Context) -> None:
        if self.state.started_at in (0, step.number):
            self._start(step.buckets, step.number)

    def at_iterate(self, step: Context) -> None:
        if not step.is_sync:
            return
        ranks, buckets = step.sync_ranks, step.vectors.filled
        lr, momentum = self._settings(ranks)
        if (rows := step.sync(_summary(buckets, ranks, lr, momentum))) is None:
            return
        change, length = (math.sqrt(math.fsum(column)) for column in rows.T)
        if not math.isfinite(change + length):
            step.give_up()
        elif not self.state.started_at or step.number <= self.options.wait_iterations:
            step.count("waiting" if self.state.started_at else "short_history", "starting")
            self.state = Outer()
        else:
            # The replicas of local SGD must come out equal, whatever their gradients and past.
            are_alike = not ranks.is_local_sgd or ranks.replicas_agree(rows)
            failure = step.try_move(
                lambda: _move(step, ranks, lr, momentum, are_alike), lambda: self._undo(buckets)
            )
            for bucket in buckets:
                bucket.store_weights("anchor")
            self.state.syncs += 1
            step.count(failure or "jump", "outer steps", length)

    def _settings(self, ranks: Exchange) -> tuple[float, float]:
        """Return the outer learning rate and momentum for this sync."""
        lr, momentum = UNDER_LOCAL_SGD if ranks.is_local_sgd else OTHERWISE
        given_lr, given = self.options.outer_lr, self.options.outer_momentum
        if ranks.is_local_sgd and given_lr is None and given is None:
            evidence = self.state.syncs * (ranks.replicas - 1)
            share = min(evidence / (evidence + WARM_UP) / momentum, 1)
            return 1 + share * (lr - 1), share * momentum
        return given_lr or lr, momentum if given is None else given

    def _start(self, buckets: Sequence[Bucket], number: int) -> None:
        for bucket in buckets:
            bucket.store_weights("anchor")
            bucket["momentum"].zero_()
        self.state.started_at = number

    @staticmethod
    def _undo(buckets: Sequence[Bucket]) -> None:
        for bucket in buckets:
            bucket.load_weights("anchor")
            bucket["momentum"].zero_()


def _summary(buckets: Sequence[Bucket], ranks: Exchange, lr: float, momentum: float) -> Array:
    """Return this rank's terms of the squared norms of the change, and of the resulting jump."""
    total = np.zeros(2)
    for bucket in buckets:
        lengths = []
        for span, weights in bucket.chunks_of_weights():
            change, velocity = _outer_gradient(bucket, span, weights, momentum)
            lengths += [
                change.norm(),
                (change - lr * change.add(velocity, alpha=momentum)).norm(),
            ]
        squares = np.square(torch.stack(lengths).tolist()).reshape(-1, 2)
        total += ranks.share(bucket.sharding) * squares.sum(0)
    return total


def _move(step: Context, ranks: Exchange, lr: float, momentum: float, are_alike: bool) -> None:
    """Take the outer step, and leave the weights from before it in the anchor for `_undo`."""
    is_held = step.held_still(by_gradient=not ranks.is_local_sgd)
    for bucket in step.vectors.filled:
        weights, held = bucket.weights(), list(map(is_held, bucket.shards))
        for chunk in bucket.chunks:
            anchor, stored = bucket["anchor"][chunk.span], bucket["momentum"][chunk.span]
            if not are_alike:
                anchor.copy_(ranks.mean(anchor))
                stored.copy_(ranks.mean(stored))
            iterate = chunk.read(weights).to(bucket.device)
            change, velocity = _outer_gradient(bucket, chunk.span, iterate, momentum)
            target = anchor.add(change.add_(velocity, alpha=momentum), alpha=-lr)
            parts = zip(chunk.pieces, *map(chunk.split, (target, velocity, iterate)), strict=True)
            for piece, new, speed, old in parts:
                if held[piece.member]:
                    new.copy_(old)
                    speed.zero_()
            stored.copy_(velocity)
            anchor.copy_(iterate)
            chunk.write(weights, target.to(bucket.dtype).to(bucket.weights_device))


def _outer_gradient(
    bucket: Bucket, span: slice, weights: Tensor, momentum: float
) -> tuple[Tensor, Tensor]:
    """Return a chunk's outer gradient, and the momentum buffer updated with it."""
    change = bucket["anchor"][span].to(bucket.work_dtype) - weights.to(bucket.device)
    return change, change.add(bucket["momentum"][span], alpha=momentum)
