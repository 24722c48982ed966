"""The preconditioner's schedule, its communication and its report.

Each rank whitens the rows that it holds. A refresh is a step at which the factors are updated: the
ranks gather the relaxation's evidence, and add up the covariances of the columns. No other step
communicates or waits for a device.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from aadl_dist.methods.interface import Context, Method
from aadl_dist.methods.preconditioner.batch import (
    CHANGES,
    CONTAINER_NAMES,
    SGD_PAUSE,
    Batch,
    Plan,
    can_be_saved,
    has_dense_gradient,
)
from aadl_dist.methods.preconditioner.eligibility import choice_of, obstacle
from aadl_dist.methods.preconditioner.relaxation import (
    BACK_OFF,
    FREE_SURGES,
    Evidence,
    Relaxation,
    count_surges,
    evidence_of,
)
from aadl_dist.objective import decoupled_decay
from aadl_dist.options import Options
from aadl_dist.storage.containers import Containers
from aadl_dist.storage.matrices import COLUMNS, ROWS, by_parameter, in_batches, matrices_of
from aadl_dist.storage.vectors import Vectors, Workspace

# The steps of the first refreshes, which change the factors most, and the later period.
FIRST_REFRESHES, REFRESH_PERIOD = (2, 8), 20
FOURTH_ITERATE = 60  # the step from which the relaxation has its cosines
# The columns of what a rank tells the others at a refresh. The relaxation's evidence comes last.
SURGES, SQUARED_LENGTH, BATCHES, EVIDENCE = range(4)


@dataclass
class Progress:
    """The preconditioner's saved numbers."""

    relaxation: Relaxation = field(default_factory=Relaxation)
    has_factors: bool = False  # whether any rank had a matrix at the last refresh
    length: float = 0.0  # of the change that it made to that step


class Batches(Workspace):
    """This rank's eligible matrices, in batches of one shape, and why the others are left out."""

    def __init__(self, vectors: Vectors, optimizer: Optimizer) -> None:
        obstacles = [(shard, obstacle(shard, optimizer)) for shard in vectors.shards]
        eligible = [shard for shard, found in obstacles if not found]
        plans = [Plan.of(m) for shard in eligible for m in matrices_of(shard) if can_be_saved(m)]
        self.obstacles = Counter(found for _, found in obstacles if found)
        weights = sum(len(shard.flat.pieces) if shard.flat else 1 for shard in eligible)
        self.obstacles += Counter(no_matrix=weights - len(plans))
        batches = in_batches(plans, lambda plan: plan.matrix, lambda plan: plan.forms)
        self.every = [Batch(members, vectors.options) for members in batches]
        self.filled = [batch for batch in self.every if batch.size]
        self.sparse: set[int] = set()  # the numbers of shards whose last gradient was sparse
        self._plans, found = plans, ((plan.matrix, plan.containers) for plan in plans)
        self._containers = by_parameter(eligible, found, CONTAINER_NAMES)

    def containers(self) -> Containers:
        return self._containers

    def derived(self) -> list[Tensor]:
        return [side.root for batch in self.every for side in (batch.rows, batch.columns)]

    def shared_covariances(self) -> list[tuple[list[Any], Tensor]]:
        """Return each covariance with the process groups to sum it over, in parameter order."""
        return [
            (plan.matrix.groups_cutting(across), plan.containers[name].contents[0])
            for plan in self._plans
            for name, across in (("row_covariance", COLUMNS), ("column_covariance", ROWS))
            if name in plan.containers
        ]


class Preconditioner(Method):
    """Replaces the optimizer's step on each weight matrix by a whitened and relaxed one.

    With `waits_for_noise`, it only estimates its factors until the path is found to be noisy.
    """

    name, State = "preconditioner", Progress
    state: Progress

    def __init__(self, options: Options, waits_for_noise: bool) -> None:
        super().__init__(options)
        self._waits_for_noise = waits_for_noise
        self._votes: dict[Any, list[tuple[Batch, Tensor]]] = defaultdict(list)

    def make_workspace(self, vectors: Vectors, optimizer: Optimizer) -> Batches:
        return Batches(vectors, optimizer)

    def resume(self, vectors: Vectors) -> None:
        """Compute the inverse roots, which are not saved."""
        _renew_roots(vectors.workspaces[self.name])

    def on_gradients(self, step: Context) -> None:
        """Copy the weights before the optimizer steps, and look for surges of the gradients."""
        if (age := step.number - self.options.wait_iterations) <= 0:
            return
        batches, is_starting = self._batches(step), age <= FIRST_REFRESHES[-1]
        follows_iterate = step.stride > 1 and step.schedule.stored_at == step.number - 1
        loss_scale = getattr(step.optimizer, "grad_scale", None)
        with step.phase("precondition"):
            for batch in (b for b in batches.filled if step.is_ready(b.matrices[0].shard)):
                group, shards = step.groups[batch.group], [m.shard for m in batch.matrices]
                dense = list(map(has_dense_gradient, shards))
                for shard, is_dense in zip(shards, dense, strict=True):
                    if is_dense:
                        batches.sparse.discard(shard.number)
                    elif shard.has_gradient:
                        batches.sparse.add(shard.number)
                if any(dense) and choice_of(group) is not False:
                    decay = decoupled_decay(step.optimizer, group)
                    size = batch.remember_start(decay, follows_iterate)
                    size = size if loss_scale is None else size / loss_scale
                    vote = batch.notice_surges(size, is_starting, _is_adaptive(group))
                    self._votes[batch.sharding, vote.device].append((batch, vote))

    def after_step(self, step: Context) -> None:
        """Record and replace the optimizer's step, and refresh the factors if that is due."""
        if (age := step.number - self.options.wait_iterations) <= 0:
            step.count("waiting", "starting")
            return
        batches, state = self._batches(step), self.state
        acts = state.has_factors and (step.schedule.path == "noisy" or not self._waits_for_noise)
        steps_left, spacing, changes = _place(age)
        row, is_first = divmod(steps_left, spacing)
        overflow, lengths = getattr(step.optimizer, "found_inf", None), {}
        with step.phase("precondition"):
            for votes in self._votes.values():
                count_surges(votes)
            for batch in batches.filled:
                if (own_step := batch.take_step(overflow)) is None:
                    continue
                if row < changes and is_first <= 1:
                    batch.record(own_step, row, is_second=not is_first)
                if acts:
                    difference = batch.correct(own_step, state.relaxation.now(batch))
                    if not steps_left:
                        lengths[batch] = difference.norm()
            if not steps_left:
                self._relax(step, age, spacing * changes, lengths)
                self._refresh_factors(step, changes)
        if acts:
            step.publish()
            step.count("jump", "preconditioning", state.length)
        elif age > FIRST_REFRESHES[0] and not self._waits_for_noise:
            step.count("no_matrix", "off")

    def clean_up(self, step: Context) -> None:
        """Take checksums of the weights, so that the next step notices writes by the loop."""
        for batch, _ in (vote for votes in self._votes.values() for vote in votes):
            batch.note_weights(step.stores)
        self._votes.clear()

    def report(self, vectors: Vectors) -> dict[str, Any]:
        """Return the relaxation, and how many matrices are and are not preconditioned."""
        batches: Batches = vectors.workspaces[self.name]
        found, acted_on = batches.obstacles.copy(), 0
        for batch in batches.filled:
            pauses = (batch.notes.pause > SGD_PAUSE).view(len(batch.matrices), -1).any(1).tolist()
            for matrix, is_paused in zip(batch.matrices, pauses, strict=True):
                is_sparse = matrix.shard.number in batches.sparse
                found.update(["sparse"] if is_sparse else ["written"] if is_paused else [])
                acted_on += not (is_sparse or is_paused)
        return {
            "preconditioned": acted_on,
            "not_preconditioned": dict(found),
            "relaxation": self.state.relaxation.factor,
        }

    def _batches(self, step: Context) -> Batches:
        return step.vectors.workspaces[self.name]

    def _relax(self, step: Context, age: int, period: int, lengths: dict[Batch, Tensor]) -> None:
        """Gather the ranks' evidence at a refresh, and update the relaxation."""
        batches, relaxation = self._batches(step), self.state.relaxation
        if is_due := relaxation.is_due(step.number, REFRESH_PERIOD):
            relaxation.sampled_at = step.number
        mine, numbers = np.zeros(EVIDENCE + 2 * len(Evidence._fields)), []
        for batch in batches.filled:
            surges = batch.notes.surges
            others = torch.stack([surges.max(), lengths.get(batch, surges.new_zeros(()))])
            numbers.append(torch.cat([others, evidence_of(batch, is_due, period).flatten()]))
            surges.fill_(-FREE_SURGES * _is_adaptive(step.groups[batch.group]))
        read = torch.stack([n.to(numbers[0]) for n in numbers]).tolist() if numbers else []
        for batch, (surged, length, *terms) in zip(batches.filled, read, strict=True):
            share = step.ranks.share(batch.sharding)
            mine += [0, share * length * length, 1, *np.multiply(share, terms)]
            mine[SURGES] = max(mine[SURGES], surged)
        rows = step.ranks.all_gather(mine)
        length = math.sqrt(rows[:, SQUARED_LENGTH].sum())
        self.state.length = length if math.isfinite(length) else 0.0
        self.state.has_factors = bool(rows[:, BATCHES].any())

        sums, counts = rows[:, EVIDENCE:].sum(0).reshape(2, -1)
        evidence = Evidence(*(sums / np.where(counts, counts, 1)).tolist())
        relaxation.scale(BACK_OFF ** float(rows[:, SURGES].max()))
        if counts[-1]:
            relaxation.update(evidence, is_due, step.learning_rate_share)
        # Steps that become tiny only later belong to a run that is converging.
        elif age == FIRST_REFRESHES[-1] or (age < FOURTH_ITERATE and relaxation.factor > 1):
            relaxation.scale(math.exp(evidence.shortfall))

    def _refresh_factors(self, step: Context, changes: int) -> None:
        """Learn from the recorded changes. All ranks in `step.ranks` call it together."""
        batches = self._batches(step)
        for batch in batches.every:
            batch.rows.keep_own_share()
            batch.columns.keep_own_share()
            if not all(matrix.shard.number in batches.sparse for matrix in batch.matrices):
                batch.learn(changes)
        step.ranks.add_up(batches.shared_covariances())
        _renew_roots(batches)


def _is_adaptive(group: dict[str, Any]) -> bool:
    """Return whether the optimizer divides by the gradient's size, for which it needs an `eps`."""
    return "eps" in group


def _renew_roots(batches: Batches) -> None:
    for batch in batches.filled:
        batch.rows.refresh()
        batch.columns.refresh()


def _place(age: int) -> tuple[int, int, int]:
    """Return the steps until the next refresh, and the spacing and number of its samples.

    `age` counts the steps since `wait_iterations`. Each sample is the change between two steps.
    """
    end = next((n for n in FIRST_REFRESHES if n >= age), age + -age % REFRESH_PERIOD)
    start = max(end - REFRESH_PERIOD, 0, *(n for n in FIRST_REFRESHES if n < end))
    spacing = max((end - start) // CHANGES, 2)
    return end - age, spacing, min((end - start) // spacing, CHANGES)
