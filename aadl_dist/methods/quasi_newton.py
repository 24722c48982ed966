"""For deterministic losses: a BFGS move at every step, judged by the next step's gradient."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from aadl_dist.distributed.exchange import Exchange
from aadl_dist.methods.base import Method, Proposal, Step
from aadl_dist.methods.bfgs import objective
from aadl_dist.methods.bfgs.bounds import Limits
from aadl_dist.methods.bfgs.first_guess import Lessons
from aadl_dist.methods.bfgs.pairs import G_ACCEPTED, G, Measurement
from aadl_dist.methods.bfgs.saved import SCHEMA, search_from
from aadl_dist.methods.bfgs.search import PHASES, WARM_UP, Search, Verdict
from aadl_dist.methods.bfgs.tensors import Tensors
from aadl_dist.methods.bfgs.workspace import needs
from aadl_dist.methods.window import Array
from aadl_dist.options import Options
from aadl_dist.storage.shards import Shard
from aadl_dist.storage.vectors import Bucket, Vectors

NOISE_WARNING = (
    "aadl_dist: 'quasi_newton' needs a deterministic loss, but the gradient keeps changing while "
    "the weights are held, as it does on mini-batches or under dropout. The optimizer now runs "
    "alone. Use all the data at each step, or resample only every 20 steps or more."
)
# Phases that `stats` calls otherwise.
REGIMES = {"repeating": "descending", "judging": "descending"}


class QuasiNewton(Method):
    name = saved_as = "quasi_newton"
    schema = SCHEMA
    stride = 1
    shown = "accepted"

    def __init__(self, options: Options) -> None:
        _refuse_unsuitable(options)
        super().__init__(options)
        self._capacity = options.history_depth - 1
        self.needs = needs(self._capacity)
        self.summary_size = 1 + Measurement.length_for(self._capacity) + 4
        self._tensors: Tensors | None = None
        self._share = 0.0  # of the move that is about to be made
        self.restart()

    @property
    def tensors(self) -> Tensors:
        assert self._tensors is not None
        return self._tensors

    @property
    def has_started(self) -> bool:
        return self._search.points > 0

    def allocate_extras(self, shards: Sequence[Shard]) -> Tensors:
        return Tensors(shards, self.options)

    def bind(self, vectors: Vectors | None) -> None:
        super().bind(vectors)
        self._tensors = None
        if vectors is not None:
            assert isinstance(vectors.extras, Tensors)
            self._tensors = vectors.extras
            self._tensors.bind(vectors.buckets)

    def restart(self) -> None:
        self._search, self._lessons = Search(), Lessons()
        self._watched_step = 0

    def watches(self, number: int, stores: bool, after_move: bool) -> bool:
        # Only the last steps of a long wait say anything about the curvature where it ends.
        waits = number <= self.options.wait_iterations - WARM_UP
        return not waits and self._search.phase != "handed over"

    def before_update(self, step: Step, buckets: Sequence[Bucket]) -> None:
        self._watched_step = step.number
        # GradScaler leaves the unscaling to a fused optimizer.
        scale = getattr(step.optimizer, "grad_scale", None)
        for bucket in buckets:
            group = step.optimizer.param_groups[bucket.group]
            decay = float(group.get("weight_decay") or 0)
            if decay and not objective.decay_is_coupled(step.optimizer, group):
                step.warn_once(objective.DECOUPLED_WARNING)
                decay = 0.0
            held = list(map(step.is_held, bucket.shards))
            space = self.tensors.space_of(bucket)
            space.capture(step.ranks, held, scale, bool(group.get("maximize")), decay)

    def record(self, step: Step) -> None:
        if step.ranks.train_apart:
            raise ValueError(
                "acceleration_type='quasi_newton' cannot be used with local_sgd, but these "
                "replicas train apart: it needs one gradient of one loss at every step"
            )
        if self._search.phase == "handed over":
            self.tensors.follow_weights()

    def summarise(self, step: Step) -> Array:
        standing = len(PHASES) * self._search.points + PHASES.index(self._search.phase)
        if self._watched_step != step.number:
            return np.pad([float(standing)], (0, self.summary_size - 1))
        loss = objective.minimised_loss(step.loss, step.optimizer)
        lead, counts = self._search.pairs.lead_terms(), self._search.phase == "warming up"
        sums = self.tensors.measure(step.ranks, lead, counts, loss)
        own = [loss is not None, self.tensors.rounding, self.tensors.shard_count]
        return np.concatenate([[standing], sums, own])

    def propose(self, summaries: Array, step: Step) -> Proposal:
        search, ranks = self._search, step.ranks
        standings, summaries = summaries[:, 0], summaries[:, 1:]
        if (standings != standings[0]).any():  # some rank has restarted alone
            self.restart()
            return Proposal("short_history", self._regime())
        if self._watched_step != step.number:
            return Proposal("noisy" if search.phase == "handed over" else "waiting", self._regime())
        with np.errstate(all="ignore"):
            sums = summaries.sum(0)
        loss, losses = sums[-4:-2].tolist()
        measured = Measurement.unpack(sums[:-4], loss / losses if losses else None)
        rounding, most_shards = summaries[:, -2:].max(0).tolist()

        lead, had_started = search.pairs.lead_terms(), self.has_started
        verdict = search.judge(measured, step.number > self.options.wait_iterations, rounding)
        self.tensors.update(verdict.row, lead, verdict.accepts, verdict.action == "retreat")
        if self.has_started and not had_started:
            self.tensors.bounds.start(ranks, int(most_shards))
        self._share = self._prepare_move(ranks, measured, verdict, int(most_shards))

        if search.phase == "handed over":
            step.warn_once(NOISE_WARNING)
            self.tensors.follow_weights()
        moves = verdict.action != "leave"
        if moves and not measured.is_finite:
            objective.forget_non_finite(step.optimizer)
        length = search.proposed if self._share else 0.0
        return Proposal(verdict.outcome, self._regime(), moves, length=length)

    def move(self, step: Step) -> None:
        self.tensors.write(self._share)

    def undo(self) -> None:
        self.tensors.write(0.0)

    def save(self) -> dict[str, Any]:
        return {"search": asdict(self._search), "lessons": asdict(self._lessons)}

    def load(self, saved: dict[str, Any]) -> None:
        self._search = search_from(saved["search"], self._capacity)
        self._lessons = Lessons(**saved["lessons"])

    def _prepare_move(
        self, ranks: Exchange, measured: Measurement, verdict: Verdict, most_shards: int
    ) -> float:
        """Returns the share that is to be taken of the move in the working vector."""
        search, pairs, tensors = self._search, self._search.pairs, self.tensors
        weight = 0.0 if verdict.row is None else self._lessons.add()
        if pairs.rows and (weight or verdict.action == "propose"):
            tensors.show_change(pairs.rows[-1], pairs.changes[-1])
        if verdict.action != "propose":
            if weight:
                tensors.guess.learn(ranks, weight)
            return verdict.share
        gradient = G if verdict.accepts else G_ACCEPTED
        slopes = [products[gradient] for products in measured.with_moves]
        mixing = torch.from_numpy(pairs.mixing(slopes, search.stretch, search.gain))
        refreshes = self._lessons.take_refresh(search.size)
        tensors.mix(ranks, mixing, weight, refreshes, self._lessons.strength(search.size))
        limits = Limits(search.reach, search.pace, search.size, most_shards)
        return search.settle(tensors.bounds.allow(ranks, limits, is_probe=not pairs.rows))

    def _regime(self) -> str:
        return REGIMES.get(self._search.phase, self._search.phase)


def _refuse_unsuitable(options: Options) -> None:
    for name in ("store_each_nth", "frequency"):
        if getattr(options, name) != 1:
            options.refuse(name, None, "which learns from every step")
    options.refuse("sync_frequency", 1, "which learns from every step")
    if options.local_sgd:
        options.refuse("local_sgd", None, "which needs one gradient of one loss at every step")
    options.refuse("average", False, "whose loss has no noise to average away")
    options.refuse("relaxation", 1, "which finds its own step length")
    options.refuse("reg_acc", 0, "which solves no least squares")
    if options.safeguard:
        options.refuse("safeguard", None, "which judges each move by the next step")
    options.refuse("compute_device", None, "which computes where its history is kept")
