"""What the types share that act once in a stride: their schedule, their average and their trial.

Every `stride` steps an iterate is stored, and goes into the average. Some stored iterates are
attempts to jump, and some attempts are syncs. Only replicas that train apart attempt between syncs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from aadl_dist.distributed.collectives import Array
from aadl_dist.distributed.exchange import Exchange
from aadl_dist.engine.method import Method
from aadl_dist.engine.run import Phase
from aadl_dist.engine.step import Step
from aadl_dist.engine.trial import Safeguard, Trial
from aadl_dist.optimizers import memory_of, named_momenta
from aadl_dist.options import Options
from aadl_dist.storage.vectors import Vector

SHORTEST_STRIDE = 10


@dataclass
class Schedule:
    momentum: float = 0.0  # the largest that any rank's optimizer has named
    stored: int = 0
    stored_at: int = 0  # the step of the newest stored iterate
    attempts: int = 0
    moved_at: int = 0  # the step of the newest attempt whose move stayed


class Iterate(NamedTuple):
    is_attempt: bool
    is_sync: bool
    ranks: Exchange


class Periodic(Method):
    schedule: Schedule
    tries_closure: ClassVar[bool] = False  # whether `safeguard=None` makes a trial of a closure

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.schedule, self.needs = Schedule(), {"average": Vector("wide", is_position=True)}
        self._safeguard = Safeguard(options.safeguard, self.tries_closure)
        self._all_have_a_loss = False

    @property
    def stride(self) -> int:
        """One that is shorter than momentum's memory would make noise look smooth."""
        natural = max(SHORTEST_STRIDE, memory_of(self.schedule.momentum))
        return self.options.store_each_nth or natural

    def newest_share(self, steps: int) -> float:
        return min((steps - self.schedule.stored_at) / self.stride, 1)

    def stores(self, step: Step) -> bool:
        return step.number - self.schedule.stored_at >= self.stride

    def before(self, step: Step) -> None:
        self._safeguard.require(step.closure)
        if step.number == 1:
            self.schedule.momentum = step.run.replicas.topology.momentum
        if self.stores(step) and not step.void_if_overflowed():
            step.note_identity()

    def store_iterate(self, step: Step) -> Iterate:
        """Counts it. At a sync of local SGD, the weights become the replicas' mean."""
        schedule, replicas, vectors = self.schedule, step.run.replicas, step.vectors
        period = self.options.frequency or 1
        is_due = step.number // period > schedule.stored_at // period
        schedule.stored, schedule.stored_at = schedule.stored + 1, step.number
        schedule.attempts += is_due
        is_sync = is_due and schedule.attempts % self.options.sync_frequency == 0
        if is_sync and replicas.are_apart:
            with step.phase("local SGD"):
                replicas.average(vectors, step.warn_once)
        return Iterate(
            is_sync or (is_due and replicas.train_apart), is_sync, replicas.exchange(is_sync)
        )

    def exchange(self, step: Step, iterate: Iterate, numbers: ArrayLike) -> Array | None:
        """As `Step.sync`. The history also restarts if a higher momentum lengthens the stride."""
        momenta = named_momenta(step.run.layout.global_optimizer)
        mine = [
            max([self.schedule.momentum, *momenta]),
            self._safeguard.choose(step.closure) is not None,
        ]
        with step.phase("sync"):
            rows = step.sync(iterate.ranks, np.append(mine, numbers), checks_drift=True)
        if rows is None:
            return None
        self._all_have_a_loss, stride = bool(rows[:, 1].all()), self.stride
        if iterate.is_sync:
            self.schedule.momentum = float(rows[:, 0].max())
        if self.stride != stride:
            step.run.restart()
            step.count("short_history", "starting")
            return None
        return rows[:, 2:]

    def try_move(
        self, step: Step, ranks: Exchange, move: Callable[[], None], undo: Callable[[], None]
    ) -> str | None:
        """Make the move, under the safeguard if there is one. Returns why it did not stay."""
        run, loss = step.run, self._safeguard.choose(step.closure)

        def flushed(action: Callable[[], None]) -> None:
            with step.phase("jump"):
                action()
                step.vectors.flush()

        failure = None
        if loss is None or not self._all_have_a_loss:
            flushed(move)
            step.publish()
        else:
            trial = Trial(self._safeguard, loss, run.layout, ranks.collectives, run.options.model)
            with run.during(Phase.TRIAL):
                failure = trial.judge(lambda: flushed(move), lambda: flushed(undo))
        if failure is None:
            self.schedule.moved_at = step.number
        return failure

    def update_average(self, step: Step, iterate: Iterate, restarts: bool = False) -> None:
        """Replicas that train apart have one average: of the points at which they met."""
        run = step.run
        if iterate.is_sync or not run.replicas.are_apart:
            if restarts:
                run.average.restart()
            with step.phase("average"):
                mean = iterate.ranks.mean if run.replicas.are_apart else None
                run.average.update(step.vectors, mean)

    def give_up(self, step: Step, iterate: Iterate) -> None:
        """Some rank's weights are not finite."""
        step.run.restart(is_shared=iterate.is_sync)
        step.count("non_finite", "diverged")
