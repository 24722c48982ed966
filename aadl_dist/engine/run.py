"""One accelerated run between its steps: its parts, its phase, and what users may ask of it."""

import warnings
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from enum import Enum
from typing import Any

import torch

from aadl_dist.distributed.layouts.base import Layout
from aadl_dist.distributed.layouts.deepspeed import under_deepspeed
from aadl_dist.distributed.replicas import Replicas
from aadl_dist.distributed.topology import Greeting, Topology
from aadl_dist.engine.averaging import Average
from aadl_dist.engine.memory import Memory
from aadl_dist.engine.neglect import MANY_WRITES, NEGLECT_WARNING, WriteCounter
from aadl_dist.engine.resuming import Resumption
from aadl_dist.engine.schedule import Schedule
from aadl_dist.engine.swapping import Raw, swapped_in
from aadl_dist.engine.tally import Tally
from aadl_dist.methods import method_for
from aadl_dist.optimizers import named_momenta, parameters_of
from aadl_dist.options import Options
from aadl_dist.storage.vectors import Vectors

FOREIGN_HISTORY_WARNING = (
    "aadl_dist: the history restarts, because the checkpoint's does not belong to the current "
    "weights. The optimizer's own state was loaded."
)


class Phase(Enum):
    """A step takes STARTING to RUNNING, and a load takes it back. The last two are blocks."""

    STARTING = "before the first step"
    RUNNING = "between steps"
    CAPTURED = "a CUDA graph, whose replays we do not see"
    TRIAL = "the safeguard"
    AVERAGED = "averaged_weights()"


class Run:
    def __init__(self, layout: Layout, options: Options) -> None:
        self.layout, self.options = layout, options
        self.method = method_for(options)
        self.replicas = Replicas(layout, options)
        self.memory = Memory(self.method)
        self.average = Average(options.model)
        self.schedule, self.tally = Schedule(), Tally()
        self.writes = WriteCounter(layout)
        self.phase = Phase.STARTING
        self.resumption: Resumption | None = None
        self.raw: Raw | None = None  # what `averaged_weights` has set aside
        self._lost_count = False
        self._warned: set[str] = set()
        self.adopt_stride(0.0)

    @property
    def has_history(self) -> bool:
        return self.average.count > 0 or self.method.has_started

    @property
    def is_in_block(self) -> bool:
        return self.phase in (Phase.TRIAL, Phase.AVERAGED)

    @property
    def momentum(self) -> float:
        return max([self.schedule.momentum, *named_momenta(self.layout.global_optimizer)])

    def adopt_stride(self, momentum: float) -> bool:
        fixed = self.method.stride or self.options.store_each_nth
        return self.schedule.adopt_stride(fixed, momentum)

    def shake_hands(self, is_idle: bool = False) -> Topology:
        counters = self.schedule.steps, self.schedule.attempts
        flags = is_idle, not self.tally.steps, self._lost_count
        return self.replicas.shake_hands(Greeting(*counters, self.momentum, *flags))

    @torch.no_grad()
    def start(self, is_idle: bool = False) -> bool:
        """Before a step. False if no rank has anything to do yet."""
        regrouped, is_first_step = self.replicas.are_outdated, not self.schedule.steps
        if is_first_step:
            self.replicas.forget_handshake()  # it may be from before a return to step 0
        topology = self.shake_hands(is_idle)
        if is_first_step and topology.all_are_idle:
            return False
        if (regrouped or topology.count_was_lost) and not topology.collectives.alone:
            self.restart()
            if topology.unequal_counters:
                self.schedule = Schedule()
                topology.declare_counters_equal()
        self._lost_count = False
        if self.replicas.start(self.warn_once):
            self.restart()
        if not self.schedule.steps:
            self.adopt_stride(topology.momentum)
        if self.finish_resuming():
            self.warn_once(
                "aadl_dist: the model was loaded after the optimizer, so this step's gradient was "
                "taken at the checkpoint's averaged weights. Load the model first."
            )
        if self.phase is Phase.CAPTURED:
            self.restart()
        self.memory.start(self.layout)
        self.writes, self.phase = WriteCounter(self.layout), Phase.RUNNING
        return True

    def note_capture(self) -> None:
        self.phase = Phase.CAPTURED
        self.warn_once(NEGLECT_WARNING)

    def notice_deepspeed(self) -> None:
        """It may have taken the optimizer over since `accelerate`, and replaced the parameters."""
        layout = under_deepspeed(self.layout, [self.options.model])
        if layout is not self.layout:
            saved = self.replicas.save()
            self.layout, self.replicas = layout, Replicas(layout, self.options)
            self.replicas.load(saved)
            self._start_again()

    def restart(self) -> None:
        """Forget the iterates and what was learnt from them, but not the schedule."""
        self.resumption = None
        for part in (self.method, self.average, self.tally):
            part.restart()

    def reset(self) -> None:
        """Across ranks the schedule stays, so that one of them may do this alone."""
        self.put_raw_back()
        self.restart()
        self.average, self.writes = Average(self.options.model), WriteCounter(self.layout)
        if self.replicas.are_absent:
            self.schedule = Schedule()
            self._start_again()

    def save(self) -> dict[str, Any]:
        counters = {"schedule": asdict(self.schedule), "tally": asdict(self.tally)}
        return {**counters, "replicas": self.replicas.save()}

    def load(self, saved: dict[str, Any] | None, is_lost: bool = False) -> None:
        """Take over a checkpoint's counters, or fresh ones, under this run's own stride.

        If one rank's are lost, the others give theirs up at the handshake.
        """
        self._lost_count = is_lost
        saved = saved or {"schedule": {}, "tally": {}, "replicas": {}}
        self.restart()
        self.average = Average(self.options.model)
        self.schedule, self.tally = Schedule(**saved["schedule"]), Tally(**saved["tally"])
        self.replicas.load(saved["replicas"])
        self.writes = WriteCounter(self.layout, expects_load=True)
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
        writes = self.writes.unusual_writes
        changed = resumption.put_raw_back(
            vectors, self.method.shown, self.layout, self.options.model
        )
        self._publish("load")
        self.writes.excuse(writes)
        return changed

    @torch.no_grad()
    def finish_resuming(self) -> bool:
        """At a loaded history's first use. Whether the raw weights only now came back."""
        changed, resumption, self.resumption = self.put_raw_back(), self.resumption, None
        if resumption is None or self.memory.vectors is None:
            return False
        if not resumption.belongs_to_weights(self.layout):
            self.restart()
            warnings.warn(FOREIGN_HISTORY_WARNING, RuntimeWarning, stacklevel=2)
        elif resumption.lacks_shown:
            self.average.restart() if self.method.shown == "average" else self.restart()
        self.memory.vectors.fill_missing(resumption.checksums)
        if self.writes.unusual_writes < 2 * MANY_WRITES:
            self.writes.excuse(0)  # they were the load's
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
            restore.callback(self.writes.excuse, self.writes.unusual_writes)
            restore.callback(self._publish, "averaged_weights")
            if vectors is not None:
                name, statistics = self.method.shown, self.average.statistics
                swap = swapped_in(vectors, name, statistics, self.layout, model)
                self.raw = restore.enter_context(swap)
                restore.callback(setattr, self, "raw", None)
            torch.no_grad()(self.layout.publish)()
            restore.callback(self.layout.reshard)
            yield

    @contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        earlier, schedule = self.phase, self.schedule
        try:
            self.phase = phase
            yield
        finally:
            self.phase = earlier
            if self.schedule is not schedule:
                self._start_again()

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _start_again(self) -> None:
        self.adopt_stride(0.0)
        if not self.is_in_block:
            self.phase = Phase.STARTING

    @torch.no_grad()
    def _publish(self, occasion: str) -> None:
        self.replicas.meet_to_publish(occasion)
        self.layout.publish()

    @torch.no_grad()
    def _vectors_to_show(self) -> Vectors | None:
        exists = self.average.count if self.method.shown == "average" else self.method.has_started
        vectors = self.memory.usable_vectors(self.layout, despite_growth=True) if exists else None
        is_neglected = self.phase is Phase.CAPTURED or self.writes.is_trained_elsewhere()
        was_written = self.writes.unusual_writes > 0 or self.writes.has_changed()
        # Between syncs, a replica that trains apart may rightly be far from the common average.
        if vectors and not is_neglected and (was_written or not self.replicas.train_apart):
            distance = self.average.squared_distance(vectors, lambda _: 1.0) ** 0.5
            if self.average.is_left_behind(distance):
                # The next sync would restart it, which is news only if no step came since.
                vectors, is_neglected = None, was_written
        if is_neglected:
            self.warn_once(NEGLECT_WARNING)
        return None if is_neglected else vectors
