"""The cycle that every type and layout runs: count, record, exchange, propose, move."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from enum import Enum
from typing import Any

import numpy as np
import torch

from aadl_dist.distributed.collectives import Collectives
from aadl_dist.distributed.layouts.base import Layout
from aadl_dist.distributed.layouts.deepspeed import under_deepspeed
from aadl_dist.distributed.replicas import DRIFT_WARNING, Replicas
from aadl_dist.distributed.topology import Topology
from aadl_dist.engine.averaging import Average
from aadl_dist.engine.memory import Memory
from aadl_dist.engine.moving import held_still, make_move
from aadl_dist.engine.schedule import Schedule
from aadl_dist.engine.tally import Tally
from aadl_dist.engine.trial import Trial
from aadl_dist.methods import method_for
from aadl_dist.methods.base import Proposal, Step
from aadl_dist.optimizers import has_zero_rate, named_momenta
from aadl_dist.options import Options
from aadl_dist.report import SKIP_CAUSES, Stats
from aadl_dist.storage.checksums import DIGEST_MODULUS
from aadl_dist.storage.vectors import Vectors

Closure = Callable[[], Any] | None

# A type that syncs at every step would otherwise pay for a checksum at every step.
STEPS_PER_DRIFT_CHECK = 10
FOREIGN_HISTORY_WARNING = (
    "aadl_dist: the history restarts, because the checkpoint's does not belong to the current "
    "weights. The optimizer's own state was loaded."
)


class Phase(Enum):
    """The next step takes STARTING to RUNNING, and a load takes it back. The others are blocks."""

    STARTING = "before the first step"
    RUNNING = "between steps"
    TRIAL = "the safeguard"
    AVERAGED = "averaged_weights()"


class Cycle:
    """`before_write` is called before the vectors change."""

    def __init__(self, layout: Layout, options: Options, before_write: Callable[[], None]) -> None:
        self.layout, self.options, self._before_write = layout, options, before_write
        self.method = method_for(options)
        self.replicas = Replicas(layout, options)
        self.memory = Memory(self.method)
        self.average = Average(options.model)
        self.schedule, self.tally = Schedule(), Tally()
        self.phase = Phase.STARTING
        self._closure: Closure = None
        self._watched = False  # whether the method has seen this update's gradients
        self._kind_of_step = (False, False)  # whether it stores, and whether it follows a move
        self._warned: set[str] = set()
        self._adopt_stride(0.0)

    @property
    def has_history(self) -> bool:
        return self.average.count > 0 or self.method.has_started

    def begin(self, closure: Closure) -> "Cycle | None":
        """None for a step that does not count. Otherwise `before` and `after` follow."""
        if all(map(has_zero_rate, self.layout.global_optimizer.param_groups)):
            # torch.distributed.checkpoint takes such a step to create the optimizer's state.
            return None
        if self.phase in (Phase.TRIAL, Phase.AVERAGED):
            raise RuntimeError(f"optimizer.step() was called inside {self.phase.value}")
        if self.options.safeguard is True and closure is None:
            raise ValueError(
                "safeguard=True evaluates the closure of optimizer.step(closure), but none was "
                "given: pass one, or make safeguard a callable that returns the loss"
            )
        if self.phase is Phase.STARTING:
            self._start()
        self._closure, self._watched = closure, False
        self._kind_of_step = self.schedule.next_step_stores, self.schedule.has_just_moved
        return self

    def before(self, loss: Any, group: int | None = None) -> None:
        if self._watched or self.method.watches(self.schedule.steps + 1, *self._kind_of_step):
            self._show_gradients(loss, group)

    def after(self, loss: Any) -> None:
        closure, self._closure = self._closure, None
        stores = self.schedule.next_step_stores
        # GradScaler steps fused optimizers even on overflow. Reading its flag stalls a GPU, so
        # only a step with work to do does, and leaves that work to the next one.
        if (stores or self._watched) and getattr(self.layout.local_optimizer, "found_inf", False):
            return
        self.schedule.count_step()
        self.tally.count_step()
        if stores or self._watched:
            with torch.no_grad():
                self._act(stores, closure, None if closure is None else loss)

    def shake_hands(self) -> Topology:
        counters = {"steps": self.schedule.steps, "attempts": self.schedule.attempts}
        return self.replicas.shake_hands(counters, self._momentum())

    def notice_deepspeed(self) -> None:
        """It may have taken the optimizer over since `accelerate`, and replaced the parameters."""
        layout = under_deepspeed(self.layout, [self.options.model])
        if layout is not self.layout:
            saved = self.replicas.save()
            self.layout, self.replicas = layout, Replicas(layout, self.options)
            self.replicas.load(saved)
            self.phase = Phase.STARTING

    def restart(self) -> None:
        """Forget the iterates and what was learnt from them, but not the schedule."""
        self.memory.expect_nothing()
        for part in (self.method, self.average, self.tally):
            part.restart()

    @torch.no_grad()
    def check_loaded_history(self) -> None:
        """Not done at the load itself, since the model's weights may be loaded after it."""
        if not self.memory.matches_weights(self.layout):
            self.restart()
            warnings.warn(FOREIGN_HISTORY_WARNING, RuntimeWarning, stacklevel=2)

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        self.check_loaded_history()
        name = self.method.shown
        exists = self.average.count if name == "average" else self.method.has_started
        vectors = self.memory.vectors if exists else None
        with self._during(Phase.AVERAGED), self.average.swapped_in(vectors, name, self.layout):
            yield

    def stats(self) -> Stats:
        tally, outcomes, vectors = self.tally, dict(self.tally.outcomes), self.memory.vectors
        jumps, averages, _ = (outcomes.pop(name, 0) for name in ("jump", "average", "nothing"))
        skipped = dict.fromkeys(SKIP_CAUSES, 0) | outcomes
        sizes = (vectors.nbytes if vectors else 0), tally.syncs, self.replicas.bytes_exchanged
        stride = self.schedule.stride
        return Stats(tally.steps, jumps, averages, skipped, tally.regime, stride, *sizes)

    def save(self) -> dict[str, Any]:
        counters = {"schedule": asdict(self.schedule), "tally": asdict(self.tally)}
        return {**counters, "replicas": self.replicas.save()}

    def load(self, saved: dict[str, Any] | None) -> None:
        """Take over a checkpoint's counters, or fresh ones, under this run's own stride."""
        saved = saved or {"schedule": {}, "tally": {}, "replicas": {}}
        self.restart()
        self.memory.adopt(self.memory.vectors)
        self.schedule, self.tally = Schedule(**saved["schedule"]), Tally(**saved["tally"])
        self.replicas.load(saved["replicas"])
        self._adopt_stride(0.0)
        self.phase = Phase.STARTING

    @torch.no_grad()
    def _start(self) -> None:
        topology = self.shake_hands()
        self.replicas.start()
        if not self.schedule.steps:
            self._adopt_stride(topology.momentum)
        self.memory.start(self.layout)
        self.check_loaded_history()
        self.phase = Phase.RUNNING

    @torch.no_grad()
    def _show_gradients(self, loss: Any, group: int | None) -> None:
        vectors = self.memory.vectors if self._watched else self._current_vectors()
        assert vectors is not None
        self._watched = True
        buckets = [bucket for bucket in vectors.buckets if group in (None, bucket.group)]
        self.method.before_update(self._step(loss, ahead=1), buckets)

    def _act(self, stores: bool, closure: Closure, loss: Any) -> None:
        if self._watched and (proposal := self.method.after_update(step := self._step(loss))):
            self._carry_out(proposal, step, None, at_sync=False)
        if not stores:
            return
        attempt, at_sync = self.schedule.count_stored_iterate(self.options)
        vectors = self.memory.vectors if self._watched else self._current_vectors()
        assert vectors is not None
        if at_sync and self.replicas.train_apart:
            self.replicas.average(vectors)
        step = self._step(loss, at_sync)
        self.method.record(step)
        if at_sync or (attempt and self.replicas.train_apart):
            self._attempt(vectors, step, closure, at_sync)
        if self.method.shown == "average":
            self.average.update(vectors) if self.method.has_started else self.average.restart()

    def _attempt(self, vectors: Vectors, step: Step, closure: Closure, at_sync: bool) -> None:
        loss = self._loss_for_trial(closure)
        checks_drift = not (step.ranks.alone or self.replicas.train_apart) and (
            self.method.stride is None or step.number % STEPS_PER_DRIFT_CHECK == 0
        )
        token = self.replicas.topology.drift_token(vectors) if checks_drift else 0
        mine = [loss is not None, self._momentum(), token, self.method.has_started]
        rows = step.ranks.all_gather(np.concatenate([mine, self.method.summarise(step)]))
        has_loss, momentum, tokens, finite = rows[:, : len(mine)].T
        step.momentum = float(momentum.max())
        drifted = sum(map(int, tokens)) % DIGEST_MODULUS > 0 and bool(finite.all())
        if at_sync and not self._keeps_history(vectors, drifted, step.momentum):
            self.restart()
            self.method.record(step)
            self.tally.count_attempt("short_history", "starting", at_sync)
            return
        proposal, trial = self.method.propose(rows[:, len(mine) :], step), None
        if proposal.moves and loss is not None and has_loss.all():
            ranks = self.replicas.topology.collectives if at_sync else Collectives()
            trial = Trial(loss, loss is closure, self.layout, ranks, self.options.model)
        if self._carry_out(proposal, step, trial, at_sync):
            self.schedule.note_move()

    def _keeps_history(self, vectors: Vectors, drifted: bool, momentum: float) -> bool:
        if drifted and self.replicas.take_drift_for_local_sgd():
            self.replicas.average(vectors)
            return False
        if drifted:
            self._warn_once(DRIFT_WARNING)
        return not self._adopt_stride(momentum)

    def _carry_out(self, plan: Proposal, step: Step, trial: Trial | None, at_sync: bool) -> bool:
        """Whether a move was made, and stayed."""
        failure = None
        if plan.moves:
            with self._during(Phase.TRIAL):
                failure = make_move(self.method, step, self.layout, trial)
        if plan.restarts_average or (plan.moves and not failure):
            self.average.restart()
        self.method.conclude(failure or plan.outcome)
        self.tally.count_attempt(failure or plan.outcome, plan.regime, at_sync)
        return plan.moves and not failure

    def _current_vectors(self) -> Vectors | None:
        self._before_write()
        if self.memory.follow_parameters(self.layout):
            self.restart()
            self.replicas.topology.learn_shardings()
        return self.memory.vectors

    def _step(self, loss: Any = None, at_sync: bool = False, ahead: int = 0) -> Step:
        schedule, ranks = self.schedule, self.replicas.exchange(at_sync)
        # Replicas that train apart must come out equal, whatever their gradients.
        is_held = held_still(self.layout, by_gradient=not ranks.train_apart)
        counts = schedule.steps + ahead, schedule.stored, schedule.momentum, *self._kind_of_step
        return Step(*counts, self.layout.local_optimizer, ranks, loss, is_held, self._warn_once)

    def _loss_for_trial(self, closure: Closure) -> Closure:
        safeguard = self.options.safeguard
        if callable(safeguard):
            return safeguard
        return closure if safeguard or (safeguard is None and self.method.tries_closure) else None

    def _adopt_stride(self, momentum: float) -> bool:
        fixed = self.method.stride or self.options.store_each_nth
        return self.schedule.adopt_stride(fixed, momentum)

    def _momentum(self) -> float:
        return max([self.schedule.momentum, *named_momenta(self.layout.global_optimizer)])

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    @contextmanager
    def _during(self, phase: Phase) -> Iterator[None]:
        earlier, self.phase = self.phase, phase
        try:
            yield
        finally:
            # A load inside the block has changed the phase for good.
            self.phase = earlier if self.phase is phase else self.phase
