"""The state of an accelerated optimizer that lasts between steps, and the operations on it."""

import warnings
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from enum import Enum

import torch

from aadl_dist.distributed.exchange import Exchange
from aadl_dist.distributed.layouts import taken_over
from aadl_dist.distributed.layouts.base import Layout
from aadl_dist.distributed.replicas import Relations, Replicas
from aadl_dist.distributed.topology import Greeting, Topology
from aadl_dist.engine.averaging import Average
from aadl_dist.engine.memory import HistoryTooLarge, Memory
from aadl_dist.engine.monitor import Findings, Monitor
from aadl_dist.engine.resuming import Resumption
from aadl_dist.engine.swapping import Raw, swapped_in
from aadl_dist.engine.tally import Tally
from aadl_dist.engine.trial import Safeguard
from aadl_dist.methods.interface import Method, Path, Schedule, Slots
from aadl_dist.optimizers import learning_rate_of, memory_of, named_momenta, parameters_of
from aadl_dist.options import Options
from aadl_dist.storage.shards import real_view
from aadl_dist.storage.vectors import Vectors

SHORTEST_STRIDE = 10

NO_ROOM_WARNING = (
    "aadl_dist: the run has become {path}, but a rank has no memory for the method that suits it, "
    "so all ranks go on without that method. history_device='cpu' or "
    "history_dtype=torch.bfloat16 may make it fit."
)
FOREIGN_HISTORY_WARNING = (
    "aadl_dist: the history restarts, because the one in the checkpoint does not belong to the "
    "current weights. The optimizer's own state was loaded. To resume exactly, load the model and "
    "the optimizer from the same checkpoint."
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
    """What a run is doing. Each value is a phrase for error messages.

    A step changes STARTING to RUNNING, and a load changes it back. TRIAL and AVERAGED last for one
    `with` block.
    """

    STARTING = "before the first step"
    RUNNING = "between steps"
    CAPTURED = "a CUDA graph, whose replays we do not see"
    TRIAL = "the safeguard"
    AVERAGED = "averaged_weights()"


@dataclass
class Clock:
    """Counts the steps, and identifies the current history."""

    steps: int = 0
    epoch: int = 0  # encodes when the history began. Ranks whose epochs differ all restart


@dataclass
class Counters:
    """The part of a run that a checkpoint keeps even without the history."""

    clock: Clock = field(default_factory=Clock)
    tally: Tally = field(default_factory=Tally)
    replicas: Relations | None = None
    monitor: Findings = field(default_factory=Findings)
    schedule: Schedule = field(default_factory=Schedule)
    pasts: str = ""  # see `Memory`
    dropped: list[str] = field(default_factory=list)  # the names of disabled methods


class Run:
    """Holds the methods, memory, schedule and counters of one accelerated optimizer."""

    def __init__(self, layout: Layout, slots: Slots, options: Options) -> None:
        self.layout, self.slots, self.options = layout, slots, options
        self.replicas = Replicas(layout, options)
        self.memory = Memory(slots, options, layout)
        self.average = Average(options.model)
        self.safeguard = Safeguard(options.safeguard, slots.tries_closure)
        self.clock, self.schedule, self.tally = Clock(), Schedule(), Tally()
        self.dropped: list[str] = []
        self.has_drifted = self.awaits_reset = False
        self.monitor = Monitor(parameters_of(layout.local_optimizer))
        self.phase = Phase.STARTING
        self.resumption: Resumption | None = None
        self.raw: Raw | None = None  # what `averaged_weights` has set aside
        self._lost_count = False
        self._warned: set[str] = set()

    @property
    def stride(self) -> int:
        """The sampling interval: the number of steps between stored iterates.

        By default it covers the momentum's memory, or else noise would look like a smooth path.
        """
        if not self.slots.has_average:
            return 1
        return self.options.store_each_nth or max(
            SHORTEST_STRIDE, memory_of(self.schedule.momentum)
        )

    @property
    def acting(self) -> list[Method]:
        """The methods that take part in the next step. Only these hold memory."""
        slots, path, idle = self.slots, self.schedule.path, None
        if slots.switch and path == "smooth":
            idle = slots.preconditioner
        # A short interval stores iterates before the path is known, and a smooth run needs them.
        elif slots.switch and (path == "noisy" or self.stride >= SHORTEST_STRIDE):
            idle = slots.extrapolation
        return [m for m in slots.methods if m is not idle and m.name not in self.dropped]

    @property
    def preconditions(self) -> bool:
        """Whether the preconditioner changes the steps, as opposed to being idle or absent."""
        has_begun = not self.slots.switch or self.schedule.path == "noisy"
        return has_begun and self.slots.preconditioner in self.acting

    @property
    def is_in_block(self) -> bool:
        return self.phase in (Phase.TRIAL, Phase.AVERAGED)

    def shake_hands(self, is_idle: bool = False) -> Topology:
        """Return the topology of the ranks. It communicates if there is no current one."""
        momentum = max(named_momenta(self.layout.global_optimizer), default=0.0)
        flags = is_idle, not self.tally.steps, self._lost_count
        return self.replicas.shake_hands(Greeting(self.clock.steps, momentum, *flags))

    @torch.no_grad()
    def start(self, is_idle: bool) -> bool:
        """Prepare for a step after `accelerate`, a load, or a change of the process group.

        The ranks shake hands, a loaded history is checked, and the memory is allocated. Returns
        False if all ranks are at their first step with learning rates of 0.
        """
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
            self.renew_factors()
        self._lost_count = False
        if self.replicas.start(self.warn_once) or self.phase is Phase.CAPTURED:
            self.restart()
        if self.finish_resuming():
            self.warn_once(LATE_MODEL_WARNING)
        if is_first_step:
            self.schedule.momentum = topology.momentum
            self.note_learning_rate()
        if self.memory.vectors is None:
            self.memory.follow_parameters(self.layout, self.acting, may_drop=True)
        self._provide()
        self.monitor.watch(parameters_of(self.layout.local_optimizer))
        self.phase = Phase.RUNNING
        return True

    def open_vectors(self, step: int, may_drop: bool = False) -> Vectors:
        """Return the vectors for writing. The history restarts if the parameters have changed.

        The vectors of parameters that have been frozen are freed only if `may_drop` is set.
        """
        self.memory.expire_exports()
        if self.memory.follow_parameters(self.layout, self.acting, may_drop):
            self.restart()
            self.replicas.topology.learn_shardings()
            self.monitor.watch(parameters_of(self.layout.local_optimizer))
        self.replicas.topology.announce(step)
        assert self.memory.vectors is not None
        return self.memory.vectors

    def change_path(self, path: Path, ranks: Exchange) -> None:
        """Switch to the methods that suit this path. All ranks must call it together.

        If any rank lacks the memory, all go on without the new method.
        """
        earlier, self.schedule.path = self.acting, path
        newcomers = [method for method in self.acting if method not in earlier]
        for method in newcomers:
            method.state = method.State()
        has_room = False
        with suppress(HistoryTooLarge):
            self._provide()
            has_room = True
        if newcomers and not ranks.all_gather([has_room]).all():
            self.drop(*newcomers)
            self.warn_once(NO_ROOM_WARNING.format(path=path))

    def drop(self, *methods: Method | None) -> None:
        """Disable these methods for the rest of the run. All ranks must call it together."""
        self.dropped += [method.name for method in methods if method]
        self._provide()

    def renew_factors(self) -> None:
        """Reset the preconditioner. Replicas must do so together, or they would drift apart."""
        if (preconditioner := self.slots.preconditioner) is not None:
            preconditioner.state = preconditioner.State()
            self._provide([method for method in self.acting if method is not preconditioner])
            self._provide()

    def note_learning_rate(self) -> None:
        peak = max(self.schedule.peak_learning_rate, learning_rate_of(self.layout.groups))
        self.schedule.peak_learning_rate = peak

    def learning_rate_share(self) -> float:
        """Return the learning rate as a fraction of its peak so far."""
        peak = self.schedule.peak_learning_rate
        return min(learning_rate_of(self.layout.groups) / peak, 1.0) if peak else 1.0

    def note_capture(self) -> None:
        self.phase = Phase.CAPTURED
        self.warn_once(BYPASSED_WARNING)

    def notice_takeover(self) -> None:
        """Change the layout if a framework has replaced the parameters since `accelerate`."""
        layout = taken_over(self.layout, [self.options.model])
        if layout is not self.layout:
            relations = self.replicas.save()
            self.layout, self.replicas = layout, Replicas(layout, self.options)
            self.replicas.load(relations)
            self._start_again()

    def restart(self, keeps_average: bool = False) -> None:
        """Discard the extrapolation's iterates. The schedule and the preconditioner stay."""
        if (extrapolation := self.slots.extrapolation) is not None:
            extrapolation.state = extrapolation.State()
        self.resumption, self.tally.regime = None, "starting"
        self.clock.epoch = 2 * self.clock.steps + 1
        if not keeps_average:
            self.average.restart()

    def lose_history(self, is_damaged: bool = False) -> None:
        """Discard all but the counters. Other ranks learn of `is_damaged` at the handshake."""
        self.restart()
        self.memory.adopt(None)
        self._lost_count = is_damaged
        for method in self.slots.methods:
            method.state = method.State()

    def reset(self) -> None:
        """Implement `reset_history`.

        With several ranks the schedule stays, so that one of them may call this alone.
        """
        self.put_raw_back()
        is_untouched = self.monitor.findings() == self.monitor.findings(up_to_now=False)
        if is_untouched and any(method.holds_trial for method in self.acting):
            self.awaits_reset = not self.replicas.are_absent
            if self.awaits_reset:  # all ranks must leave the trial point together
                return
            self.finish()
        if self.replicas.are_absent:
            self._rewind()
            self._start_again()
        self.restart()
        self.monitor = Monitor(parameters_of(self.layout.local_optimizer))

    def finish(self) -> None:
        """Put the last accepted point into the weights, in place of any trial point."""
        if self.slots.has_average or not self.clock.steps:
            return
        with self.averaged_weights():
            raw = {} if self.raw is None else self.raw.weights
            for parameter in parameters_of(self.layout.local_optimizer):
                if id(parameter) in raw:
                    raw[id(parameter)].copy_(real_view(parameter))

    def save(self) -> Counters:
        """Return the counters for a checkpoint."""
        findings = self.monitor.findings(up_to_now=not self.is_in_block)
        schedule, replicas = self.schedule, self.replicas.save()
        if not self.slots.switch:  # for an "auto" that loads it
            schedule = replace(schedule, path="smooth" if self.slots.extrapolation else "noisy")
        return Counters(
            self.clock, self.tally, replicas, findings, schedule, self.memory.pasts, self.dropped
        )

    def load(self, saved: Counters, is_lost: bool = False) -> None:
        """Take over a checkpoint's counters, and discard the current history.

        `is_lost` says that this rank could not read its counters. The other ranks then give theirs
        up at the handshake.
        """
        if saved.schedule.stored_at > saved.clock.steps or saved.pasts.strip("0123"):
            raise ValueError(f"the counters {saved} cannot be")
        self._rewind()
        self.clock, self.schedule, self.tally = saved.clock, saved.schedule, saved.tally
        self.memory.pasts, self.dropped, self._lost_count = saved.pasts, saved.dropped, is_lost
        self.has_drifted = self.awaits_reset = False
        self.replicas.load(saved.replicas)
        self.monitor = Monitor((), saved.monitor)
        self._start_again()

    def resume(self, resumption: Resumption) -> None:
        """Keep a loaded history until it can be checked against the model's weights."""
        self.resumption = resumption
        if resumption.raw is not None:
            # The model may be loaded later, yet the first gradient needs the raw weights.
            keys = set(map(id, parameters_of(self.layout.global_optimizer)))
            action = weakref.WeakMethod(self.put_raw_back)
            resumption.before_training_forward(
                lambda: (action() or bool)(), None if self.layout.has_master_weights else keys
            )

    def put_raw_back(self) -> bool:
        """Restore the raw weights of a checkpoint that was saved inside `averaged_weights`.

        Returns whether the weights changed.
        """
        resumption, vectors = self.resumption, self.memory.vectors
        if resumption is None or resumption.raw is None or vectors is None:
            return False
        self.layout.reshard()
        shown, model = self.slots.shown, self.options.model
        changed = resumption.put_raw_back(vectors, shown, self.layout, model)
        self.publish("load")
        return changed

    @torch.no_grad()
    def finish_resuming(self) -> bool:
        """Check a loaded history against the weights, and restart if it does not belong to them.

        Returns whether the raw weights were restored only by this call.
        """
        changed, resumption, self.resumption = self.put_raw_back(), self.resumption, None
        if resumption is None or self.memory.vectors is None:
            return False
        if resumption.has_left_eval_mode(self.layout):
            self.monitor = Monitor((), Findings())  # what it saw at the save has been undone
        if not resumption.belongs_to_weights(self.layout):
            self.restart()
            warnings.warn(FOREIGN_HISTORY_WARNING, RuntimeWarning, stacklevel=2)
        elif resumption.lacks_shown:
            self.average.restart() if self.slots.has_average else self.restart()
        self.memory.vectors.fill_missing(resumption.checksums)
        return changed

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Hold the averaged weights in the model for the length of the block."""
        if self.phase is Phase.AVERAGED:
            yield
            return
        self.finish_resuming()
        # Publishing may be collective, so every rank does it, with or without an average.
        self.replicas.meet_to_publish("averaged_weights")
        self.layout.reshard()
        vectors, model = self._vectors_to_show(), self.options.model
        with self.during(Phase.AVERAGED), ExitStack() as restore:
            restore.callback(self.publish, "averaged_weights")
            if vectors is not None:
                restore.callback(self.monitor.excuse_writes)
                blend = self._share_of_newest_steps()
                statistics = self.average.blended_statistics(blend)
                frozen = self.memory.frozen(self.layout)
                swap = swapped_in(vectors, self.slots.shown, blend, frozen, statistics, model)
                self.raw = restore.enter_context(swap)
                restore.callback(setattr, self, "raw", None)
            torch.no_grad()(self.layout.publish)()
            restore.callback(self.layout.reshard)
            yield

    @contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        """Set the phase for the length of the block. A load inside it leaves the run STARTING."""
        earlier, clock = self.phase, self.clock
        try:
            self.phase = phase
            yield
        finally:
            self.phase = earlier if self.clock is clock else Phase.STARTING

    def warn_once(self, message: str) -> None:
        """Issue a RuntimeWarning, unless this run has issued the same one before."""
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _share_of_newest_steps(self) -> float:
        """Return the weight of the current parameters in the average that is shown.

        It is 0 under local SGD, so that all replicas show the same model.
        """
        if not self.slots.has_average or self.replicas.use_local_sgd:
            return 0.0
        strides = (self.clock.steps - self.schedule.stored_at) / self.stride
        return self.average.weight(self.learning_rate_share(), min(strides, 1))

    def _rewind(self) -> None:
        self.clock, self.schedule, self.dropped = Clock(), Schedule(), []
        self.lose_history()

    def _provide(self, methods: list[Method] | None = None) -> None:
        """Allocate memory for these methods, by default the acting ones, and free the others'."""
        if self.memory.vectors is not None:
            chosen = self.acting if methods is None else methods
            self.memory.provide(self.memory.vectors, chosen, self.layout)

    def _start_again(self) -> None:
        if not self.is_in_block:
            self.phase = Phase.STARTING

    @torch.no_grad()
    def publish(self, occasion: str) -> None:
        """Make a write outside a step reach the next forward pass. All ranks must call it."""
        self.replicas.meet_to_publish(occasion)
        self.layout.publish()

    @torch.no_grad()
    def _vectors_to_show(self) -> Vectors | None:
        """Return the vectors that hold the average, or None if there is no valid average."""
        # If a step has followed the write, the next sync restarts the history. Otherwise, warn.
        was_replaced = self.monitor.findings(up_to_now=False).replaced
        is_bypassed = self.monitor.findings().replaced and not was_replaced
        if is_bypassed or self.phase is Phase.CAPTURED or self.monitor.is_trained_without_us():
            self.warn_once(BYPASSED_WARNING)
            return None
        exists = self.average.count or any(method.holds_trial for method in self.acting)
        if was_replaced or not exists:
            return None
        return self.memory.usable_vectors(self.layout, despite_growth=True)
