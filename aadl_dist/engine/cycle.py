"""What every type and layout does in a step: count, record, exchange, propose, move."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from aadl_dist.distributed.collectives import Collectives
from aadl_dist.engine.memory import check_dtype, is_out_of_memory
from aadl_dist.engine.moving import held_still, make_move
from aadl_dist.engine.run import Phase, Run
from aadl_dist.engine.trial import Safeguard, Trial
from aadl_dist.methods.base import Proposal, Step
from aadl_dist.methods.window import Array
from aadl_dist.optimizers import has_zero_rate, is_dummy_step, parameters_of
from aadl_dist.storage.vectors import Vectors

Closure = Callable[[], Any] | None

# A type that syncs at every step would otherwise pay for a checksum at every step.
STEPS_PER_DRIFT_CHECK = 10
MEMORY_WARNING = (
    "aadl_dist: a rank ran out of memory while recording an iterate, so the history restarts. "
    "Lower history_depth, or pass history_dtype=torch.bfloat16 or history_device='cpu'."
)


class Status(NamedTuple):
    """What a rank tells the others at an attempt. Once gathered, each has one number per rank."""

    had_memory: Any
    has_loss: Any
    is_sound: Any  # the method has an iterate, so the weights were finite
    momentum: Any
    squared_distance: Any  # of the weights from their average
    averaged: Any  # iterates in the average
    drift_token: Any
    identity: Any


class Cycle:
    """`before_write` is called before the vectors change."""

    def __init__(self, run: Run, before_write: Callable[[], None]) -> None:
        check_dtype(run.options, parameters_of(run.layout.local_optimizer))
        self.run, self._before_write = run, before_write
        self._safeguard = Safeguard(run.options.safeguard, run.method.tries_closure)
        self._closure: Closure = None
        self._vectors: Vectors | None = None  # once this step has work for the method
        self._kind_of_step = (False, False)  # whether it stores, and whether it follows a move
        self._had_memory = True  # for all of this step's work so far
        self._identity = 0  # a checksum of the weights, taken before the update where possible

    def begin(self, closure: Closure) -> "Cycle | None":
        """None for a step that does not count. Otherwise `before` and `after` follow."""
        run, optimizer = self.run, self.run.layout.global_optimizer
        is_idle = all(map(has_zero_rate, optimizer.param_groups))
        if is_idle and (run.is_in_block or run.replicas.are_absent):
            return None
        if is_idle and closure is None and is_dummy_step(optimizer):
            return None
        if run.is_in_block:
            raise RuntimeError(f"optimizer.step() was called inside {run.phase.value}")
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            run.note_capture()
            return None
        self._safeguard.require(closure)
        if (run.phase is not Phase.RUNNING or run.replicas.are_outdated) and not run.start(is_idle):
            return None
        # Where ranks have rates of their own, the others may be counting this step.
        if is_idle and run.schedule.steps and not run.replicas.have_own_rates:
            return None
        self._closure, self._vectors, self._had_memory, self._identity = closure, None, True, 0
        self._kind_of_step = run.schedule.next_step_stores, run.schedule.has_just_moved
        return self

    def before(self, loss: Any, group: int | None = None) -> None:
        method, number = self.run.method, self.run.schedule.steps + 1
        if self._vectors or method.watches(number, *self._kind_of_step):
            with torch.no_grad(), (vectors := self._prepare(number)).staged():
                buckets = [b for b in vectors.buckets if group in (None, b.group)]
                with self._costing_the_history_at_most():
                    method.before_update(self._step(number, loss), buckets)
                    if self._kind_of_step[0]:
                        self._identity = self._identity or self.run.replicas.identity()

    def after(self, loss: Any) -> None:
        run, is_watched = self.run, self._vectors is not None
        has_work = is_watched or self._kind_of_step[0]
        try:
            # GradScaler steps fused optimizers even on overflow. Reading its flag stalls a GPU, so
            # only a step with work to do does, and leaves that work to the next one.
            if not (has_work and getattr(run.layout.local_optimizer, "found_inf", False)):
                run.schedule.count_step()
                run.tally.count_step()
                if has_work:
                    with torch.no_grad(), (vectors := self._prepare(run.schedule.steps)).staged():
                        self._work(vectors, None if self._closure is None else loss, is_watched)
        except (KeyboardInterrupt, SystemExit):
            run.method.restart()  # it may be anywhere between two consistent states
            raise
        finally:
            self._closure = self._vectors = None

    def _prepare(self, number: int) -> Vectors:
        run = self.run
        if self._vectors is None:
            self._before_write()
            if run.memory.follow_parameters(run.layout):
                run.restart()
                run.replicas.topology.learn_shardings()
            run.replicas.topology.collectives.announce("step", number)
            self._vectors = run.memory.vectors
        assert self._vectors is not None
        return self._vectors

    def _work(self, vectors: Vectors, loss: Any, is_watched: bool) -> None:
        run, number = self.run, self.run.schedule.steps
        if is_watched and (plan := run.method.after_update(step := self._step(number, loss))):
            self._carry_out(plan, step, None)
        if not self._kind_of_step[0]:
            return
        attempt, at_sync = run.schedule.count_stored_iterate(run.options)
        if at_sync and run.replicas.are_apart:
            is_sound = False
            with self._costing_the_history_at_most():
                is_sound = vectors.weights_are_finite()
            run.replicas.average(vectors, is_sound)
        step = self._step(number, loss, at_sync)
        with self._costing_the_history_at_most():
            run.method.record(step)
        if at_sync or (attempt and run.replicas.train_apart):
            self._attempt(vectors, step)
        if run.method.shown == "average" and self._is_shared(step) and self._had_memory:
            # A failure that is passed over must skip no collective, so these come first.
            statistics = run.average.read_statistics(
                step.ranks.mean if run.replicas.are_apart else None
            )
            with self._costing_the_history_at_most():
                run.average.update(vectors, statistics)

    def _attempt(self, vectors: Vectors, step: Step) -> None:
        run, loss = self.run, self._safeguard.choose(self._closure)
        checks_drift = run.method.stride is None or step.number % STEPS_PER_DRIFT_CHECK == 0
        checks_drift &= step.at_sync and not step.ranks.alone
        status, summaries = self._gather(vectors, step, loss is not None, checks_drift)
        if not status.had_memory.all():
            self._had_memory = False
            run.method.restart()
            run.warn_once(MEMORY_WARNING)
            self._carry_out(Proposal("no_memory", "starting"), step, None)
            return
        distance = math.sqrt(status.squared_distance.sum())
        step.momentum, step.is_finite = float(status.momentum.max()), math.isfinite(distance)
        if step.at_sync:
            run.average.note_distance(math.inf if np.ptp(status.averaged) else distance)
            run.tally.note_distance(distance)
            changed = step.is_finite and self._relations_changed(vectors, status, checks_drift)
            if changed | run.adopt_stride(step.momentum):
                run.restart()
                run.method.record(step)
                self._carry_out(Proposal("short_history", "starting"), step, None)
                return
        plan, trial = run.method.propose(summaries, step), None
        if plan.moves and loss is not None and status.has_loss.all():
            ranks = run.replicas.topology.collectives if step.at_sync else Collectives()
            trial = Trial(self._safeguard, loss, run.layout, ranks, run.options.model)
        if self._carry_out(plan, step, trial):
            run.schedule.note_move()

    def _gather(
        self, vectors: Vectors, step: Step, has_loss: bool, checks_drift: bool
    ) -> tuple[Status, Array]:
        """With the method's summaries."""
        run, size = self.run, len(Status._fields)
        mine = np.zeros(size + run.method.summary_size)
        with self._costing_the_history_at_most():
            distance = run.average.squared_distance(vectors, step.ranks.share)
            status = Status(
                had_memory=self._had_memory,
                has_loss=has_loss,
                is_sound=run.method.has_started or not run.method.needs,
                momentum=run.momentum,
                squared_distance=distance * step.at_sync,
                averaged=run.average.count,
                drift_token=run.replicas.drift_token(vectors) if checks_drift else 0,
                identity=self._identity or run.replicas.identity(),
            )
            mine = np.concatenate([status, run.method.summarise(step)])
        rows = step.ranks.all_gather(mine)
        return Status(*rows[:, :size].T), rows[:, size:]

    def _relations_changed(self, vectors: Vectors, status: Status, checks_drift: bool) -> bool:
        run, replicas = self.run, self.run.replicas
        if not status.is_sound.all():
            return False
        if replicas.have_merged(status.identity):
            replicas.note_merge(status.identity)
            run.shake_hands()
            replicas.start(run.warn_once)
            return True
        return checks_drift and replicas.follow_drift(status.drift_token, vectors, run.warn_once)

    def _carry_out(self, plan: Proposal, step: Step, trial: Trial | None) -> bool:
        """Whether a move was made, and stayed."""
        run, failure = self.run, None
        if plan.moves:
            with run.during(Phase.TRIAL):
                failure = make_move(run.method, self._prepare(step.number), step, run.layout, trial)
        moved, outcome = plan.moves and not failure, failure or plan.outcome
        restarts_average = plan.restarts_average or (moved and run.method.moves_restart_average)
        if restarts_average and self._is_shared(step):
            run.average.restart()
        run.method.conclude(outcome)
        run.tally.count_attempt(outcome, plan.regime, plan.length)
        if step.at_sync and not step.ranks.alone:
            run.tally.count_sync()
        return moved

    def _is_shared(self, step: Step) -> bool:
        """Replicas that train apart have one average: of the points at which they met."""
        return step.at_sync or not self.run.replicas.are_apart

    @contextmanager
    def _costing_the_history_at_most(self) -> Iterator[None]:
        """Running out of memory is no error, since this rank must still tell the others."""
        try:
            yield
        except Exception as error:
            self.run.method.restart()  # the average looks after itself
            if not is_out_of_memory(error):
                raise
            self._had_memory = False
            self.run.warn_once(MEMORY_WARNING)

    def _step(self, number: int, loss: Any, at_sync: bool = False) -> Step:
        run, ranks = self.run, self.run.replicas.exchange(at_sync)
        # Replicas that train apart must come out equal, whatever their gradients.
        is_held = held_still(run.layout, by_gradient=not ranks.train_apart)
        counts = number, run.schedule.stored, run.schedule.momentum, *self._kind_of_step
        return Step(
            *counts, run.layout.local_optimizer, ranks, loss, is_held, run.warn_once, at_sync
        )
