"""One call of `optimizer.step`: the order in which methods act, and the context that they see."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, cached_property
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from aadl_dist.distributed.collectives import Array
from aadl_dist.distributed.exchange import Exchange
from aadl_dist.distributed.layouts.base import Sharding
from aadl_dist.engine.drift import handle_drift
from aadl_dist.engine.local_sgd import average_replicas
from aadl_dist.engine.run import Phase, Run
from aadl_dist.engine.trial import Trial
from aadl_dist.objective import minimised_loss
from aadl_dist.optimizers import (
    has_zero_lr,
    is_dummy_step,
    is_from_torch,
    named_momenta,
    parameters_of,
)
from aadl_dist.storage.shards import Shard
from aadl_dist.storage.vectors import Bucket, Vectors
from aadl_dist.workarounds import is_profiling

Closure = Callable[[], Any] | None
STEPS_PER_DRIFT_CHECK = 10  # for a method that syncs at every step
# The columns that the engine adds to a sync.
EPOCH, RESET, REPLACED, DRIVEN, DRIFT_TOKEN, IDENTITY, MOMENTUM, HAS_TRIAL, HAS_LOSS = range(
    STATUS := 9
)


def begin_step(run: Run, closure: Closure) -> "Step | None":
    """Start the run if necessary, and return the new `Step`, or None if the step does not count.

    A step does not count while a CUDA graph is captured, nor usually if all learning rates are 0.
    """
    is_idle = all(map(has_zero_lr, run.layout.groups))
    if is_idle and (run.is_in_block or run.replicas.are_absent):
        return None
    if is_idle and closure is None and is_dummy_step(run.layout.global_optimizer):
        return None
    if run.is_in_block:
        raise RuntimeError(
            f"optimizer.step() was called inside {run.phase.value}, where the model may not hold "
            "the weights that are being trained. Move the call outside it."
        )
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        run.note_capture()
        return None
    run.safeguard.require(closure)
    run.memory.note_frozen(run.layout)
    if run.phase is not Phase.RUNNING:
        run.memory.note_gradients(run.layout)
    if (run.phase is not Phase.RUNNING or run.replicas.are_outdated) and not run.start(is_idle):
        return None
    # Where ranks have learning rates of their own, the others may be counting this step.
    if is_idle and run.clock.steps and not run.replicas.have_own_lrs:
        return None
    step = Step(run, closure)
    step.before_closure()
    return step


class Step:
    """Runs the methods through one step of the optimizer.

    Methods see it as the `Context` of `methods/interface.py`, which documents those names.
    """

    def __init__(self, run: Run, closure: Closure) -> None:
        self._run, self._methods, self.closure = run, run.acting, closure
        self.optimizer, self.groups = run.layout.local_optimizer, run.layout.groups
        self.warn_once, self.count = run.warn_once, run.tally.count
        self.number, self.schedule, self.stride = run.clock.steps + 1, run.schedule, run.stride
        self.stores = self.number - self.schedule.stored_at >= self.stride
        period, attempts = run.options.frequency or 1, self.schedule.attempts + 1
        self._is_due = self.stores and self.number // period > self.schedule.stored_at // period
        self.is_sync = self._is_due and attempts % run.options.sync_frequency == 0
        self.is_attempt = self.is_sync or (self._is_due and run.replicas.is_local_sgd)
        self.returned: Any = None
        self.loop_drives = False
        self._turn: int | None = None
        self.is_last_group = True
        self._identity: int | None = None
        self._hidden: list[tuple[Tensor, Tensor]] = []  # parameters and their gradients
        self._has_gradients = self._is_void = self._is_over = False
        self._has_synced = self._all_have_a_trial = self._has_given_up = False

    # The moments of a step, in order.

    def before_closure(self) -> None:
        """Sample the weights for the monitor, and call each method's `before_closure`."""
        self._run.monitor.sample_before_step()
        self._each("before_closure")

    def before(self, loss: Any, turn: int | None = None, is_last: bool = True) -> None:
        """Show the methods the gradients: all of them, or those of the shards with this `turn`."""
        run, self.returned, self._turn, self.is_last_group = self._run, loss, turn, is_last
        self._has_gradients = True
        if run.memory.note_gradients(run.layout):
            vars(self).pop("vectors", None)
        if self.stores and not self.overflowed() and self._identity is None:
            run.replicas.tell_parts_from_replicas(self.number)
            # Ranks that have become replicas are equal until their optimizers step.
            self._identity = run.replicas.identity()
        if not self._is_void:
            self._each("on_gradients")

    def after(self) -> None:
        """Let the methods act on the optimizer's step, and store an iterate if one is due."""
        run = self._run
        if not self._has_gradients:  # the optimizer never called its closure
            self.before(None)
        self._restore_gradients()
        if not self._is_void:
            run.clock.steps = self.number
            run.tally.steps += 1
            self._each("after_step")
            if self.stores:
                self._guarded(self._store_iterate)
        self.clean_up()
        if run.slots.switch and not self._is_void:
            self._guarded(self._choose_method)

    def clean_up(self) -> None:
        """End the step, also after an exception. Further calls do nothing."""
        if not self._is_over:
            self._is_over = True
            self._restore_gradients()
            self._each("clean_up")
            self._run.monitor.sample_after_step()

    def _restore_gradients(self) -> None:
        while self._hidden:
            parameter, gradient = self._hidden.pop()
            parameter.grad = gradient

    def _store_iterate(self) -> None:
        """Average the replicas of local SGD, let the methods jump, and update the average."""
        run, schedule, vectors = self._run, self.schedule, self.vectors
        schedule.stored, schedule.stored_at = schedule.stored + 1, self.number
        schedule.attempts += self._is_due
        is_local = run.replicas.use_local_sgd
        if self.is_sync and is_local:
            with self.phase("local SGD"):
                warn = self.warn_once if run.options.local_sgd else None
                average_replicas(vectors, run.layout, run.replicas.topology, warn)
                self.publish()
        for method in self._methods:
            method.at_iterate(self)
        if self.is_sync and not self._has_synced:
            self._check_weights()
        if run.awaits_reset:
            for bucket in vectors.filled if any(m.holds_trial for m in self._methods) else ():
                bucket.load_weights(run.slots.shown)
            self.publish()
            run.restart()
            run.awaits_reset = False
        # The replicas of local SGD have one average, which is over their means at the syncs.
        if run.slots.has_average and not self._has_given_up and (self.is_sync or not is_local):
            with self.phase("average"):
                run.note_learning_rate()
                weight = run.average.weight(self.learning_rate_share)
                run.average.update(vectors, weight, self.sync_ranks.mean if is_local else None)

    def _check_weights(self) -> None:
        """Make the sync that no method has made, and restart if any weight is not finite."""
        if (rows := self.sync([self.vectors.weights_are_finite()])) is None:
            return
        if not rows.all():
            self.give_up()
        elif self._run.tally.last_jump_step != self._run.tally.steps:
            is_noisy = self._run.slots.switch and self.schedule.path == "noisy"
            self.count(*(("noisy", "noisy") if is_noisy else ("nothing", "off")))

    def _choose_method(self) -> None:
        assert self._run.slots.switch is not None
        if (path := self._run.slots.switch.judge(self)) != self.schedule.path:
            self._run.change_path(path, self.sync_ranks)

    def _each(self, moment: str) -> None:
        self._guarded(lambda: [getattr(method, moment)(self) for method in self._methods])

    def _guarded(self, action: Callable[[], object]) -> None:
        """Run `action` without autograd, and restart the history if it raises."""
        had_gradients = torch.is_grad_enabled()
        try:
            torch.set_grad_enabled(False)  # as `no_grad` does, in a third of its time
            action()
        except BaseException:
            self._run.restart(keeps_average=True)  # it may be between two consistent states
            raise
        finally:
            torch.set_grad_enabled(had_gradients)

    # The context.

    @cached_property
    def vectors(self) -> Vectors:
        return self._run.open_vectors(self.number, may_drop=self.stores)

    @property
    def buckets(self) -> Sequence[Bucket]:
        return [bucket for bucket in self.vectors.filled if self.is_ready(bucket.shards[0])]

    def is_ready(self, shard: Shard) -> bool:
        return self._turn is None or cast(Sharding, shard.sharding).turn == self._turn

    @property
    def ranks(self) -> Exchange:
        return self._run.replicas.exchange(at_sync=False)

    @property
    def sync_ranks(self) -> Exchange:
        return self._run.replicas.exchange(self.is_sync)

    @property
    def loss(self) -> float | None:
        if self.returned is not None and "_loss" not in vars(self):
            self._loss = minimised_loss(self.returned, self.groups)
        return vars(self).get("_loss")

    @property
    def learning_rate_share(self) -> float:
        return self._run.learning_rate_share()

    def sync(self, numbers: ArrayLike) -> Array | None:
        """Gather the method's numbers together with the engine's status, and act on the latter."""
        run, ranks, vectors, self._has_synced = self._run, self.sync_ranks, self.vectors, True
        is_strided = run.slots.has_average
        checks_drift = not ranks.alone and (is_strided or self.number % STEPS_PER_DRIFT_CHECK == 0)
        momenta = named_momenta(run.layout.global_optimizer) if is_strided else []
        findings = run.monitor.take_verdict()
        status = [
            run.clock.epoch,
            run.awaits_reset,
            findings.replaced,
            findings.loop_drives,
            run.replicas.drift_token(vectors) if checks_drift else 0,
            self._identity or 0,
            max([self.schedule.momentum, *momenta]),
            run.safeguard.choose(self.closure) is not None,
            self.returned is not None or run.options.safeguard is not None,
        ]
        with self.phase("sync"):
            rows = ranks.all_gather(np.concatenate([status, np.asarray(numbers, float)]))
        self.loop_drives = bool(rows[:, DRIVEN].any())
        run.awaits_reset = bool(rows[:, RESET].any())
        # Only one stage of a pipeline has a loss, but a closure may also return none at all.
        self._all_have_a_trial = bool(rows[:, HAS_TRIAL].all() and rows[:, HAS_LOSS].any())
        if self.is_sync:
            self.schedule.momentum = float(rows[:, MOMENTUM].max())
        # A higher momentum may have lengthened the sampling interval.
        restarts = rows[:, REPLACED].any() or run.stride != self.stride
        if not ranks.alone:
            tokens = rows[:, DRIFT_TOKEN] if checks_drift else None
            restarts |= handle_drift(run, vectors, rows[:, IDENTITY], tokens)
            restarts |= np.ptp(rows[:, EPOCH]) > 0
            run.tally.syncs += self.is_sync
        if not restarts:
            return rows[:, STATUS:]
        run.restart(keeps_average=not self.is_sync)
        run.clock.epoch -= 1  # so that it differs from that of a lone restart after this step
        self.count("short_history", "starting")
        return None

    def try_move(self, move: Callable[[], None], undo: Callable[[], None]) -> str | None:
        run, failure = self._run, None
        loss = run.safeguard.choose(self.closure)

        def jump() -> None:
            with self.phase("jump"):
                move()

        if loss is None or not self._all_have_a_trial:
            jump()
            self.publish()
        else:
            collectives, model = self.sync_ranks.collectives, run.options.model
            with run.during(Phase.TRIAL):
                failure = Trial(run.safeguard, loss, run.layout, collectives, model).judge(
                    jump, undo
                )
        if failure is None:
            self.schedule.moved_at = self.number
        return failure

    def publish(self) -> None:
        layout = self._run.layout
        layout.publish_from_step() if self._has_gradients else layout.publish()

    def hide_gradients(self) -> None:
        self._hidden = [(p, p.grad) for p in parameters_of(self.optimizer) if p.grad is not None]
        # torch's optimizers skip a parameter without a gradient, but others may raise.
        may_skip = is_from_torch(self.optimizer)
        for parameter, gradient in self._hidden:
            parameter.grad = None if may_skip else torch.zeros_like(gradient)

    def overflowed(self) -> bool:
        self._is_void = bool(getattr(self.optimizer, "found_inf", False))
        self._is_void = self._is_void and not any(m.judges_overflow for m in self._methods)
        return self._is_void

    def held_still(self, by_gradient: bool = True) -> Callable[[Shard], bool]:
        zero_lr = cache(lambda index: has_zero_lr(self.groups[index], read_device=True))
        # An optimizer that clears or never uses gradients says nothing by their absence.
        parameters = parameters_of(self._run.layout.global_optimizer)
        by_gradient &= any(p.grad is not None for p in parameters)
        return lambda shard: zero_lr(shard.group) or (by_gradient and not shard.has_gradient)

    def restart_average(self) -> None:
        if (self.is_sync and self._has_synced) or not self._run.replicas.use_local_sgd:
            self._run.average.restart()

    def give_up(self) -> None:
        self._has_given_up = True
        self._run.restart(keeps_average=not self.is_sync)
        self.count("non_finite", "diverged")

    def phase(self, name: str) -> AbstractContextManager[object]:
        is_casting = any(map(torch.is_autocast_enabled, self.vectors.device_types))
        return _range(name, self.vectors) if is_casting or is_profiling() else nullcontext()


@contextmanager
def _range(name: str, vectors: Vectors) -> Iterator[None]:
    """Open a profiler range in which autocast is off."""
    with torch.profiler.record_function(f"aadl_dist::{name}"), vectors.without_autocast():
        yield
