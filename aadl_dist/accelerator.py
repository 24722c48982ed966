"""The cycle: count, record, summarise, decide, jump."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from aadl_dist.averaging import BufferAverage, swapped_in
from aadl_dist.decision import Decision, decide
from aadl_dist.distributed.collectives import Collectives
from aadl_dist.distributed.deepspeed import under_deepspeed
from aadl_dist.distributed.layouts import Finish, layout_of, parameters_of
from aadl_dist.distributed.team import Team, check_cooperation
from aadl_dist.guards import Guard
from aadl_dist.history import History, Share
from aadl_dist.jumping import held_still, make_jump
from aadl_dist.options import Options
from aadl_dist.progress import Progress, has_zero_rate, largest_momentum, start_up_steps
from aadl_dist.report import DRIFT_WARNING, FOREIGN_HISTORY_WARNING, RUNAWAY_WARNING, Stats
from aadl_dist.shards import local_tensor
from aadl_dist.summary import Summary
from aadl_dist.trial import Trial

logger = logging.getLogger("aadl_dist")
Closure = Callable[[], Any] | None


class Accelerator:
    def __init__(self, optimizer: Optimizer, options: Options) -> None:
        self.options = options
        self.layout = under_deepspeed(layout_of(optimizer, options.model), search_heap=True)
        check_cooperation(self.layout, options)
        self.history: History | None = None
        self.buffers = BufferAverage(options.model)
        self.guard = Guard()
        self.progress = Progress()
        self.progress.adopt_stride(options, 0.0)
        # For checkpoints. Parameters are named by their id.
        self.stateless: set[int] = set()  # stepped, yet given no state by the optimizer
        self.unchecked_marks: dict[int, Tensor] | None = None
        self.exports = WeakIdKeyDictionary()  # from a state dict's marks to the history it aliases
        self.unaveraged_weights: dict[int, Tensor] = {}
        self._team: Team | None = None
        self._started = False
        self._first_parameters: object = None  # the first group's list
        self._trainable: set[int] | None = None  # None from a load until the next step
        self._forbidden: str | None = None
        self._warned: set[str] = set()

    def before_step(self, closure: Closure) -> Finish:
        """Returns what to call after the optimizer's own step."""
        return self.layout.around_step(lambda: self._before_update(closure))

    def _before_update(self, closure: Closure) -> Finish:
        if all(map(has_zero_rate, self.layout.whole.param_groups)):
            # torch.distributed.checkpoint takes such a step to create the optimizer's state.
            return self._note_stateless
        if self._forbidden:
            raise RuntimeError(f"optimizer.step() was called inside {self._forbidden}")
        if self.options.safeguard is True and closure is None:
            raise ValueError(
                "safeguard=True evaluates the closure of optimizer.step(closure), but none was "
                "given: pass one, or make safeguard a callable that returns the loss"
            )
        if not self._started:
            self._start()
        if self.unchecked_marks is not None:
            self.check_loaded_history()
        return lambda: self._after_step(closure)

    @torch.no_grad()
    def team(self) -> Team:
        """Shakes hands on first use, which is late because wrappers may swap the parameters."""
        if self._team is None:
            self.layout.expose_shards()
            counters = {name: getattr(self.progress, name) for name in ("steps", "attempts")}
            team = Team(self.layout, self.options, counters, self._momentum())
            # A resumed run's replicas may have parted since they began equal.
            parted = self.progress.began_equal and team.same_shapes and not team.sharded
            if self.trains_apart or parted:
                team.declare_all_replicas()
            self._team = team
        return self._team

    def notice_deepspeed(self, search_heap: bool = False) -> None:
        """It may have taken the optimizer over since `accelerate`, and replaced the parameters."""
        groups = self.layout.whole.param_groups
        parameters = groups[0]["params"] if groups else None
        if self._started and parameters is self._first_parameters:
            return
        self._first_parameters = parameters
        layout = under_deepspeed(self.layout, search_heap)
        if layout is not self.layout:
            self.layout, self._team, self._started = layout, None, False

    def postpone_handshake(self) -> None:
        """Before the first step, the user may still put right what a handshake has found."""
        if not self._started:
            self._team = None

    @property
    def trains_apart(self) -> bool:
        if self.options.local_sgd is not None:
            return self.options.local_sgd
        return self.layout.trains_apart or self.progress.found_apart

    def restart(self) -> None:
        """Forget the iterates and what was learnt from them, but not the schedule."""
        self.guard = Guard()
        self.unchecked_marks = None
        self.progress.regime = "starting"
        if self.history is not None:
            self.history.restart()

    def resume(self, progress: Progress) -> None:
        """Take over a checkpoint's counters, under this run's own stride options."""
        self.restart()
        self.progress = progress
        progress.adopt_stride(self.options, 0.0)
        self._started, self._trainable = False, None
        self.notice_deepspeed()
        if self._team is not None:
            self._team.link.bytes_exchanged = 0

    def history_to_save(self) -> History | None:
        """None if parameters were added or moved. A freeze may be over by the next step."""
        self.layout.expose_shards()
        grown = self._trainable is not None and not self._trainable_ids() <= self._trainable
        if self.history is None or grown:
            return None
        shards = self.layout.shards(also={id(shard.parameter) for shard in self.history.shards})
        return self.history if self.history.covers(shards) else None

    @torch.no_grad()
    def check_loaded_history(self) -> None:
        """Not done at the load itself, since the model's weights may be loaded after it."""
        marks, self.unchecked_marks = self.unchecked_marks, None
        self.layout.expose_shards()
        if marks is not None and self.history is not None and not self.history.claim(marks):
            self.restart()
            warnings.warn(FOREIGN_HISTORY_WARNING, RuntimeWarning, stacklevel=2)

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        self.check_loaded_history()
        outer = self.unaveraged_weights
        with (
            self._forbid_steps("averaged_weights()"),
            swapped_in(self.history, self.buffers, self.layout) as unaveraged,
        ):
            self.unaveraged_weights = outer or unaveraged
            try:
                yield
            finally:
                self.unaveraged_weights = outer

    def stats(self) -> Stats:
        progress = self.progress
        return Stats(
            steps=progress.steps,
            jumps=progress.jumps,
            averages=progress.averages,
            skipped=dict(progress.skipped),
            regime=progress.regime,
            stride=progress.stride,
            history_bytes=0 if self.history is None else self.history.nbytes,
            syncs=progress.syncs,
            bytes_exchanged=progress.bytes_exchanged
            + (0 if self._team is None else self._team.link.bytes_exchanged),
        )

    def _start(self) -> None:
        team = self.team()
        if team.unequal_counters:
            self.postpone_handshake()
            raise RuntimeError(
                f"ranks resumed from different points (their {team.unequal_counters[0]} differ): "
                "load the optimizer's checkpoint on every rank"
            )
        if not self.progress.steps:
            self.progress.adopt_stride(self.options, team.momentum)
        self.progress.began_equal = team.all_are_replicas and not team.link.alone
        if self._trainable is None:
            self._trainable = self._trainable_ids()
        self._started = True

    def _after_step(self, closure: Closure) -> None:
        progress = self.progress
        if not progress.steps:
            self._note_stateless()
        if progress.steps + 1 - progress.stored_at < progress.stride:
            progress.steps += 1
        # GradScaler steps fused optimizers even on overflow. Reading its flag stalls a GPU, so
        # only a stored iterate does, and waits for the next step.
        elif not getattr(self.layout.owner, "found_inf", False):
            progress.steps += 1
            with torch.no_grad():
                self._store(closure)

    def _store(self, closure: Closure) -> None:
        attempt, sync = self.progress.count_stored_iterate(self.options)
        history = self._current_history()
        if sync and self.trains_apart:
            self._average_replicas(history)
        finite = self._record(history)
        if sync or (attempt and self.trains_apart):
            self._attempt(history, closure, finite, sync)

    def _attempt(self, history: History, closure: Closure, finite: bool, sync: bool) -> None:
        progress = self.progress
        link = self.team().link if sync else Collectives()
        loss = self._loss_for_trial(closure)
        mine = self._summarise(history, finite, loss is not None, sync)
        summary = mine if link.alone else mine.total(link.all_gather(mine.pack()))
        if sync:
            progress.syncs += 1
            if not self._keeps_history_after_sync(summary, history):
                progress.skipped["short_history"] += 1
                return

        # Hosts can round a solve differently, so the first rank decides for all.
        decision = Decision("nothing", "off", self.guard)
        if link.is_first:
            start_up = start_up_steps(self.layout.owner, self.options, summary.momentum)
            decision = decide(summary, self.options, self.guard, progress, start_up)
        if not link.alone:
            size = len(summary.gram)
            decision = Decision.unpack(link.from_first(decision.pack(size)), size)
        self.guard, progress.regime = decision.guard, decision.regime
        if decision.coefficients is None:
            self._count(decision.outcome)
            return

        trial = None
        if loss is not None and summary.has_trial:
            trial = Trial(loss, loss is closure, self.layout, link, self.options.model)
        # Replicas that train apart must come out equal, whatever their histories and gradients.
        meeting = self.trains_apart and not link.alone
        mean = link.mean if meeting and not summary.alike else None
        held = held_still(self.layout, by_gradient=not meeting)
        with self._forbid_steps("the safeguard"):
            failure = make_jump(history, self.layout, decision.coefficients, held, trial, mean)
        if failure is None:
            self.buffers.update(1)
        self._count(failure or decision.outcome)

    def _summarise(self, history: History, finite: bool, has_trial: bool, sync: bool) -> Summary:
        team, kind = self.team(), self.options.acceleration_type
        share: Share = team.share if sync else lambda _: 1.0
        return Summary(
            residuals=history.cursor.residuals,
            finite=finite,
            has_trial=has_trial,
            momentum=self._momentum(),
            precision=history.precision,
            drift=0 if self.trains_apart else team.drift_token(history),
            slopes=history.slopes(share, self.layout.owner.param_groups),
            gram=history.gram(share),
            triangle=history.triangle(share) if kind == "anderson" else np.zeros((0, 0)),
        )

    def _expire_exports(self) -> None:
        """A state dict aliases the history, so one kept past a change must not pass for valid."""
        for marks in list(self.exports):
            local_tensor(marks).add_(1)
        self.exports.clear()

    def _record(self, history: History) -> bool:
        self._expire_exports()
        self._note_stateless()
        with_slopes = self.options.acceleration_type == "auto"
        groups = self.layout.owner.param_groups if with_slopes else None
        finite = history.record(self.progress.stored, groups)
        if finite:
            self.buffers.update(history.average_weight)
        return finite

    def _current_history(self) -> History:
        self.layout.expose_shards()
        shards, trainable = self.layout.shards(), self._trainable_ids()
        # Under ZeRO a change may touch one rank's shards only, but all ranks must restart.
        if self.history is None or trainable != self._trainable or not self.history.covers(shards):
            self.restart()
            self.history = None  # free the old one first
            self.history, self._trainable = History(shards, self.options), trainable
            logger.debug("allocated a history of %d bytes", self.history.nbytes)
            self.team().learn_shardings()
        return self.history

    def _keeps_history_after_sync(self, summary: Summary, history: History) -> bool:
        if summary.drift and summary.finite and not self.trains_apart:
            automatic = self.options.distributed and self.options.local_sgd is None
            if automatic and self.team().all_are_replicas:
                logger.info("replicas train apart: switching local SGD on")
                self.progress.found_apart = True
                self._average_replicas(history)
                return self._restart_here(history)
            self._warn_once(DRIFT_WARNING)
        if self.progress.adopt_stride(self.options, summary.momentum):
            logger.info("momentum has grown: the stride is now %d", self.progress.stride)
            return self._restart_here(history)
        return True

    def _restart_here(self, history: History) -> bool:
        self.restart()
        self._record(history)
        return False

    def _average_replicas(self, history: History) -> None:
        link, groups = self.team().link, self.layout.owner.param_groups
        if link.alone or not link.all_gather([history.weights_are_finite()]).all():
            return
        for bucket in history.buckets:
            # The mean of equal numbers can round to another, which would move frozen weights.
            if not has_zero_rate(groups[bucket.group]):
                bucket.average_across_ranks(link.mean)

    def _loss_for_trial(self, closure: Closure) -> Closure:
        safeguard = self.options.safeguard
        if callable(safeguard):
            return safeguard
        return closure if safeguard or (safeguard is None and self.options.is_textbook) else None

    def _count(self, outcome: str) -> None:
        progress = self.progress
        logger.debug("step %d: %s, radius %.3g", progress.steps, outcome, self.guard.radius)
        if outcome == "jump":
            progress.jumps += 1
        elif outcome == "average":
            progress.averages += 1
        elif outcome != "nothing":
            progress.skipped[outcome] += 1
        if outcome == "rejected" and self.guard.jump_length:
            self.guard.shrink()
        elif outcome == "no_loss":
            self.guard.jump_length = 0.0
        if progress.regime == "coasting":
            self._warn_once(RUNAWAY_WARNING)

    def _note_stateless(self) -> None:
        owner = self.layout.owner
        stepped = (p for p in parameters_of(owner) if p.grad is not None)
        self.stateless.update(id(p) for p in stepped if not owner.state.get(p))

    def _trainable_ids(self) -> set[int]:
        return {id(p) for p in parameters_of(self.layout.whole) if p.requires_grad}

    def _momentum(self) -> float:
        return max(self.progress.momentum, largest_momentum(self.layout.whole.param_groups))

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    @contextmanager
    def _forbid_steps(self, place: str) -> Iterator[None]:
        earlier, self._forbidden = self._forbidden, place
        try:
            yield
        finally:
            self._forbidden = earlier
