"""The change since the last sync as the gradient of an outer SGD with Nesterov momentum.

Under local SGD this is DiLoCo (Douillard et al., 2023).
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from aadl_dist.methods.base import Method, Proposal, Step
from aadl_dist.methods.window import Array
from aadl_dist.options import Options
from aadl_dist.schema import Schema, count, magnitude
from aadl_dist.storage.chunks import Chunk
from aadl_dist.storage.vectors import Bucket, Vector

# The rate and the momentum. A mean over replicas is a short and quiet step, which can bear far
# more momentum than one optimizer's own, whose rate is already tuned.
UNDER_LOCAL_SGD = (0.7, 0.9)
OTHERWISE = (0.6, 0.5)
# A change this many times longer than recent ones, and such a share of the weights, is a load.
SURPRISE, LOADED_SHARE = 20.0, 0.3
REACH_DECAY = 0.9


class OuterNesterov(Method):
    name = saved_as = "outer_nesterov"
    schema: ClassVar[Schema] = {"started_at": count, "reach": magnitude}
    own_options = ("outer_lr", "outer_momentum")
    moves_restart_average = False

    def __init__(self, options: Options) -> None:
        options.refuse("relaxation", 1.0, "whose step outer_lr scales")
        options.refuse("reg_acc", 0, "which solves nothing")
        options.refuse("average", False, "which keeps no iterates: use averaged_weights")
        super().__init__(options)
        self.needs = {"anchor": Vector("exact", is_position=True), "momentum": Vector("compact")}
        self.summary_size = 4
        self.restart()
        self._alike = True
        self._moved: list[tuple[Bucket, Chunk]] = []

    @property
    def has_started(self) -> bool:
        return self._started_at > 0

    def restart(self) -> None:
        self._started_at, self._reach = 0, 0.0  # the anchor's first step; recent changes' length

    def watches(self, number: int, stores: bool, after_move: bool) -> bool:
        return not self.has_started

    def before_update(self, step: Step, buckets: Sequence[Bucket]) -> None:
        self._anchor_here(buckets)
        self._started_at = step.number

    def record(self, step: Step) -> None:
        if not self.has_started:
            self._start_after(step)

    def summarise(self, step: Step) -> Array:
        """With the squared lengths of the change, the jump that it would bring, and the weights."""
        total = np.zeros(3)
        rate, momentum = self._settings(step)
        for bucket in self._buckets if step.at_sync else ():
            lengths = []
            for span, weights in bucket.chunks_of_weights():
                change, velocity = self._outer_gradient(bucket, span, weights, momentum)
                jump = change - rate * change.add(velocity, alpha=momentum)
                lengths += [change.norm(), jump.norm(), weights.to(change).norm()]
            squares = np.square(torch.stack(lengths).tolist()).reshape(-1, 3)
            total += step.ranks.share(bucket.sharding) * squares.sum(0)
        return np.array([self._started_at, *total])

    def propose(self, summaries: Array, step: Step) -> Proposal:
        if not step.at_sync:
            return Proposal("nothing", "outer steps")
        started_at = summaries[:, 0]
        change, length, size = (math.sqrt(math.fsum(column)) for column in summaries[:, 1:].T)
        self._alike = bool((summaries == summaries[0]).all())
        if not math.isfinite(change + length):
            self.restart()
            return Proposal("non_finite", "diverged")
        is_load = 0 < SURPRISE * self._reach < change > LOADED_SHARE * size
        if is_load or (started_at != started_at[0]).any() or self._started_at > step.number:
            self._start_after(step)
            return Proposal("short_history", "starting")
        if step.number <= self.options.wait_iterations:
            self._start_after(step)
            return Proposal("waiting", "starting")
        self._reach = max(change, REACH_DECAY * self._reach)
        return Proposal("jump", "outer steps", moves=True, length=length)

    def move(self, step: Step) -> None:
        """Until `conclude`, the anchor holds the weights from before the move."""
        rate, momentum = self._settings(step)
        self._moved = []
        for bucket in self._buckets:
            weights, held = bucket.weights(), [step.is_held(shard) for shard in bucket.shards]
            for chunk in bucket.chunks:
                anchor, stored = bucket["anchor"][chunk.span], bucket["momentum"][chunk.span]
                if step.ranks.train_apart and not self._alike:
                    anchor.copy_(step.ranks.mean(anchor))
                    stored.copy_(step.ranks.mean(stored))
                iterate = chunk.read(weights).to(bucket.device)
                change, velocity = self._outer_gradient(bucket, chunk.span, iterate, momentum)
                target = anchor.add(change.add_(velocity, alpha=momentum), alpha=-rate)
                parts = zip(
                    chunk.pieces, *map(chunk.split, (target, velocity, iterate)), strict=True
                )
                for piece, new, speed, old in parts:
                    if held[piece.member]:
                        new.copy_(old)
                        speed.zero_()
                stored.copy_(velocity)
                anchor.copy_(iterate)
                self._moved.append((bucket, chunk))
                chunk.write(weights, target.to(bucket.weights_device))

    def undo(self) -> None:
        for bucket, chunk in self._moved:
            chunk.write(bucket.weights(), bucket["anchor"][chunk.span])
        self._anchor_here(self._buckets)

    def conclude(self, outcome: str) -> None:
        self._moved = []
        for bucket in self._buckets if outcome in ("jump", "no_loss") else ():
            bucket.store_weights("anchor")

    def save(self) -> dict[str, Any]:
        return {"started_at": self._started_at, "reach": self._reach}

    def load(self, saved: dict[str, Any]) -> None:
        self._started_at, self._reach = saved["started_at"], saved["reach"]

    @property
    def _buckets(self) -> list[Bucket]:
        return [] if self.vectors is None else self.vectors.filled

    def _settings(self, step: Step) -> tuple[float, float]:
        rate, momentum = UNDER_LOCAL_SGD if step.ranks.train_apart else OTHERWISE
        given = self.options.outer_momentum
        return self.options.outer_lr or rate, momentum if given is None else given

    def _outer_gradient(
        self, bucket: Bucket, span: slice, weights: Tensor, momentum: float
    ) -> tuple[Tensor, Tensor]:
        """The gradient, and the momentum buffer after it."""
        change = bucket["anchor"][span].to(bucket.work_dtype) - weights.to(bucket.device)
        return change, change.add(bucket["momentum"][span], alpha=momentum)

    def _start_after(self, step: Step) -> None:
        self._anchor_here(self._buckets)
        self._started_at, self._reach = step.number + 1, 0.0

    @staticmethod
    def _anchor_here(buckets: Sequence[Bucket]) -> None:
        for bucket in buckets:
            bucket.store_weights("anchor")
            bucket["momentum"].zero_()
