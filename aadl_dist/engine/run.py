"""One accelerated run between its steps: its parts, its phase, and what users may ask of it."""

import warnings
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Enum

import torch

from aadl_dist.distributed.collectives import Array
from aadl_dist.distributed.layouts.base import Layout
from aadl_dist.distributed.layouts.deepspeed import under_deepspeed
from aadl_dist.distributed.replicas import Relations, Replicas
from aadl_dist.distributed.topology import Greeting, Topology
from aadl_dist.engine.averaging import Average
from aadl_dist.engine.memory import Memory
from aadl_dist.engine.method import Method
from aadl_dist.engine.monitor import Findings, Monitor
from aadl_dist.engine.resuming import Resumption
from aadl_dist.engine.swapping import Raw, swapped_in
from aadl_dist.engine.tally import Tally
from aadl_dist.optimizers import named_momenta, parameters_of
from aadl_dist.schema import conform
from aadl_dist.storage.shards import real_view
from aadl_dist.storage.vectors import Vectors

FOREIGN_HISTORY_WARNING = (
    "aadl_dist: the history restarts, because the checkpoint's does not belong to the current "
    "weights. The optimizer's own state was loaded."
)
LATE_MODEL_WARNING = (
    "aadl_dist: the model was loaded after the optimizer, so this step's gradient was taken at the "
    "checkpoint's averaged weights. Load the model first."
)
BYPASSED_WARNING = (
    "aadl_dist: the weights have changed without this optimizer's step(), so averaged_weights "
    "leaves them as they are. Likely causes: a framework has replaced the optimizer (accelerate "
    "the one that it made), step was fetched before accelerate() or is replayed by a CUDA graph, "
    "or other weights were loaded."
)


class Phase(Enum):
    """A step takes STARTING to RUNNING, and a load takes it back. The last two are blocks."""

    STARTING = "before the first step"
    RUNNING = "between steps"
    CAPTURED = "a CUDA graph, whose replays we do not see"
    TRIAL = "the safeguard"
    AVERAGED = "averaged_weights()"


@dataclass
class Clock:
    steps: int = 0
    epoch: int = 0  # tells when the history began. Ranks whose epochs differ all restart


@dataclass
class Counters:
    """What a checkpoint keeps even without the history."""

    clock: Clock = field(default_factory=Clock)
    tally: Tally = field(default_factory=Tally)
    replicas: Relations | None = None
    monitor: Findings = field(default_factory=Findings)
    schedule: dict = field(default_factory=dict)


class Run:
    def __init__(self, layout: Layout, method: Method) -> None:
        self.layout, self.method, self.options = layout, method, method.options
        self.replicas = Replicas(layout, self.options)
        self.memory = Memory(method, layout)
        self.average = Average(self.options.model)
        self.clock, self.tally = Clock(), Tally()
        self.monitor = Monitor(parameters_of(layout.local_optimizer))
        self.phase = Phase.STARTING
        self.resumption: Resumption | None = None
        self.raw: Raw | None = None  # what `averaged_weights` has set aside
        self._lost_count = False
        self._warned: set[str] = set()

    @property
    def has_history(self) -> bool:
        return self.average.count > 0 or self.method.state != self.method.State()

    @property
    def is_in_block(self) -> bool:
        return self.phase in (Phase.TRIAL, Phase.AVERAGED)

    def shake_hands(self, is_idle: bool = False) -> Topology:
        momentum = max(named_momenta(self.layout.global_optimizer), default=0.0)
        flags = is_idle, not self.tally.steps, self._lost_count
        return self.replicas.shake_hands(Greeting(self.clock.steps, momentum, *flags))

    @torch.no_grad()
    def start(self, is_idle: bool) -> bool:
        """Before a step. False if no rank has anything to do yet."""
        regrouped, is_first_step = self.replicas.are_outdated, not self.clock.steps
        if is_first_step:
            self.replicas.forget_handshake()  # it may be from before a return to step 0
        topology = self.shake_hands(is_idle)
        if is_first_step and topology.all_are_idle:
            return False
        if (regrouped or topology.count_was_lost) and not topology.collectives.alone:
            if topology.unequal_steps:
                self._rewind()
                topology.unequal_steps = False
            self.restart()
        self._lost_count = False
        if self.replicas.start(self.warn_once) or self.phase is Phase.CAPTURED:
            self.restart()
        if self.finish_resuming():
            self.warn_once(LATE_MODEL_WARNING)
        self.memory.start(self.layout)
        self.monitor.watch(parameters_of(self.layout.local_optimizer))
        self.phase = Phase.RUNNING
        return True

    def open_vectors(self, step: int) -> Vectors:
        """For a step that is going to write them."""
        self.memory.expire_exports()
        if self.memory.follow_parameters(self.layout):
            self.restart()
            self.replicas.topology.learn_shardings()
            self.monitor.watch(parameters_of(self.layout.local_optimizer))
        self.replicas.topology.collectives.announce("step", step)
        assert self.memory.vectors is not None
        return self.memory.vectors

    def follow_relations(self, identities: Array, drift_tokens: Array | None) -> bool:
        """At a sync. Whether ranks have become replicas, or have begun to train apart."""
        replicas, vectors = self.replicas, self.memory.vectors
        if replicas.merge(identities):
            self.shake_hands()
            replicas.start(self.warn_once)
            return True
        assert vectors is not None
        return drift_tokens is not None and replicas.drift(drift_tokens, vectors, self.warn_once)

    def note_capture(self) -> None:
        self.phase = Phase.CAPTURED
        self.warn_once(BYPASSED_WARNING)

    def notice_deepspeed(self) -> None:
        """It may have taken the optimizer over since `accelerate`, and replaced the parameters."""
        layout = under_deepspeed(self.layout, [self.options.model])
        if layout is not self.layout:
            relations = self.replicas.save()
            self.layout, self.replicas = layout, Replicas(layout, self.options)
            self.replicas.load(relations)
            self._start_again()

    def restart(self, keeps_average: bool = False, is_shared: bool = True) -> None:
        """Forget the iterates and what was learnt from them, but not the schedule.

        A replica that trains apart may do so between syncs, and keeps what it shares with others.
        """
        self.resumption, self.method.state = None, self.method.State()
        self.clock.epoch = 2 * self.clock.steps + 1
        self.tally.read().regime, self.tally.loss, self.tally.gradient_norm = "starting", None, None
        if is_shared and not keeps_average:
            self.average.restart()

    def reset(self) -> None:
        """Across ranks the schedule stays, so that one of them may do this alone."""
        self.put_raw_back()
        if self.replicas.are_absent:
            self._rewind()
            self._start_again()
        self.restart()
        self.monitor = Monitor(parameters_of(self.layout.local_optimizer))

    def finish(self) -> None:
        """A trial point must not stay in the weights."""
        if not self.method.leaves_trials or not self.clock.steps:
            return
        with self.averaged_weights():
            raw = {} if self.raw is None else self.raw.weights
            for parameter in parameters_of(self.layout.local_optimizer):
                if id(parameter) in raw:
                    raw[id(parameter)].copy_(real_view(parameter))

    def save(self) -> Counters:
        findings = self.monitor.findings(up_to_now=not self.is_in_block)
        schedule = vars(self.method.schedule)
        return Counters(self.clock, self.tally.read(), self.replicas.save(), findings, schedule)

    def load(self, saved: Counters, is_lost: bool = False) -> None:
        """If one rank's counters are lost, the others give theirs up at the handshake."""
        self.restart()
        schedule = conform(type(self.method.schedule), saved.schedule)
        if getattr(schedule, "stored_at", 0) > saved.clock.steps:
            raise ValueError(f"the schedule {schedule} cannot be")
        self.method.schedule = schedule
        self.clock, self.tally, self._lost_count = saved.clock, saved.tally, is_lost
        self.replicas.load(saved.replicas)
        self.monitor = Monitor((), saved.monitor)
        self._start_again()

    def resume(self, resumption: Resumption) -> None:
        self.resumption = resumption
        if resumption.raw is not None:
            # The model may be loaded later, yet the first gradient needs the raw weights.
            keys = set(map(id, parameters_of(self.layout.global_optimizer)))
            action = weakref.WeakMethod(self.put_raw_back)
            resumption.before_training_forward(
                lambda: (action() or bool)(), None if self.layout.has_master_weights else keys
            )

    def put_raw_back(self) -> bool:
        """After loading what was saved inside `averaged_weights`. Whether the weights changed."""
        resumption, vectors = self.resumption, self.memory.vectors
        if resumption is None or resumption.raw is None or vectors is None:
            return False
        self.layout.reshard()
        shown, model = self.method.shown, self.options.model
        changed = resumption.put_raw_back(vectors, shown, self.layout, model)
        self._publish("load")
        return changed

    @torch.no_grad()
    def finish_resuming(self) -> bool:
        """At a loaded history's first use. Whether the raw weights only now came back."""
        changed, resumption, self.resumption = self.put_raw_back(), self.resumption, None
        if resumption is None or self.memory.vectors is None:
            return False
        if resumption.has_left_eval_mode(self.layout):
            self.monitor = Monitor((), Findings())  # what it saw at the save has been undone
        if not resumption.belongs_to_weights(self.layout):
            self.restart()
            warnings.warn(FOREIGN_HISTORY_WARNING, RuntimeWarning, stacklevel=2)
        elif resumption.lacks_shown:
            self.average.restart() if self.method.shown == "average" else self.restart()
        self.memory.vectors.fill_missing(resumption.checksums)
        return changed

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        if self.phase is Phase.AVERAGED:
            yield
            return
        self.finish_resuming()
        # Publishing may be collective, so every rank does it, with or without an average.
        self.replicas.meet_to_publish("averaged_weights")
        self.layout.reshard()
        vectors, model = self._vectors_to_show(), self.options.model
        with self.during(Phase.AVERAGED), ExitStack() as restore:
            restore.callback(self._publish, "averaged_weights")
            if vectors is not None:
                # Replicas that train apart show one model: that of the points where they met.
                restore.callback(self.monitor.excuse_writes)
                strides = (
                    0 if self.replicas.are_apart else self.method.newest_share(self.clock.steps)
                )
                blend = self.average.weight(strides)
                statistics = self.average.blended_statistics(blend)
                swap = swapped_in(vectors, self.method.shown, blend, statistics, self.layout, model)
                self.raw = restore.enter_context(swap)
                restore.callback(setattr, self, "raw", None)
            torch.no_grad()(self.layout.publish)()
            restore.callback(self.layout.reshard)
            yield

    @contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        earlier, clock = self.phase, self.clock
        try:
            self.phase = phase
            yield
        finally:
            self.phase = earlier if self.clock is clock else Phase.STARTING

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _rewind(self) -> None:
        self.clock, self.method.schedule = Clock(), type(self.method.schedule)()

    def _start_again(self) -> None:
        if not self.is_in_block:
            self.phase = Phase.STARTING

    @torch.no_grad()
    def _publish(self, occasion: str) -> None:
        self.replicas.meet_to_publish(occasion)
        self.layout.publish()

    @torch.no_grad()
    def _vectors_to_show(self) -> Vectors | None:
        # The next sync restarts the history, which is news only if no step has come since.
        was_replaced = self.monitor.findings(up_to_now=False).replaced
        is_bypassed = self.monitor.findings().replaced and not was_replaced
        if is_bypassed or self.phase is Phase.CAPTURED or self.monitor.is_trained_without_us():
            self.warn_once(BYPASSED_WARNING)
            return None
        exists = self.average.count if self.method.shown == "average" else self.has_history
        if was_replaced or not exists:
            return None
        return self.memory.usable_vectors(self.layout, despite_growth=True)
