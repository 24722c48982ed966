"""One call of `optimizer.step`: the engine's part of it, and all that a type may ask of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from aadl_dist.distributed.collectives import Array
from aadl_dist.distributed.exchange import Exchange
from aadl_dist.engine.run import Phase, Run
from aadl_dist.objective import minimised_loss
from aadl_dist.optimizers import has_zero_rate, is_dummy_step, parameters_of
from aadl_dist.storage.shards import Shard
from aadl_dist.storage.vectors import Bucket, Vectors
from aadl_dist.workarounds import is_profiling

Closure = Callable[[], Any] | None


def begin_step(run: Run, closure: Closure) -> "Step | None":
    """None for a step that does not count."""
    is_idle = all(map(has_zero_rate, run.layout.groups))
    if is_idle and (run.is_in_block or run.replicas.are_absent):
        return None
    if is_idle and closure is None and is_dummy_step(run.layout.global_optimizer):
        return None
    if run.is_in_block:
        raise RuntimeError(f"optimizer.step() was called inside {run.phase.value}")
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        run.note_capture()
        return None
    if (run.phase is not Phase.RUNNING or run.replicas.are_outdated) and not run.start(is_idle):
        return None
    # Where ranks have rates of their own, the others may be counting this step.
    if is_idle and run.clock.steps and not run.replicas.have_own_rates:
        return None
    return Step(run, closure)


@contextmanager
def _range(name: str, casting: list[str]) -> Iterator[None]:
    with torch.profiler.record_function(f"aadl_dist::{name}"), ExitStack() as blocks:
        for device in casting:
            blocks.enter_context(torch.autocast(device, enabled=False))
        yield


class Step:
    def __init__(self, run: Run, closure: Closure) -> None:
        self.run, self.closure = run, closure
        self.number = run.clock.steps + 1
        self.optimizer = run.layout.local_optimizer  # to be read only
        self.groups = run.layout.groups  # all parameter groups, by `bucket.group`
        self.warn_once = run.warn_once
        self._returned: Any = None
        self._group: int | None = None
        self._has_begun = self._is_void = False
        self._identity: int | None = None

    def before(self, loss: Any, group: int | None = None) -> None:
        """The gradients of this group, or of all, are ready."""
        self._returned, self._group = loss, group
        if not self._has_begun:
            self._has_begun = True
            self.run.monitor.sample_before_step()
        self._call(self.run.method.before)

    def after(self) -> None:
        if not self._has_begun:  # the optimizer never called its closure
            self.before(None)
        if not self._is_void:
            self.run.clock.steps = self.number
            self.run.tally.steps += 1
            self._call(self.run.method.after)
        self.run.monitor.sample_after_step()

    def _call(self, action: Callable[["Step"], None]) -> None:
        had_gradients = torch.is_grad_enabled()
        try:
            torch.set_grad_enabled(False)  # as `no_grad` does, in a third of its time
            if "vectors" in vars(self):
                self.vectors.stage(True)
            action(self)
        except BaseException:
            self.run.restart(keeps_average=True)  # it may be between two consistent states
            raise
        finally:
            torch.set_grad_enabled(had_gradients)
            if "vectors" in vars(self):
                self.vectors.stage(False)

    @cached_property
    def vectors(self) -> Vectors:
        """The history restarts here if the parameters have changed, so ask before using `state`."""
        vectors = self.run.open_vectors(self.number)
        vectors.stage(True)
        return vectors

    @property
    def buckets(self) -> Sequence[Bucket]:
        """Those that the optimizer is about to step."""
        return [bucket for bucket in self.vectors.filled if self._group in (None, bucket.group)]

    @property
    def is_last_group(self) -> bool:
        return self._group in (None, len(self.groups) - 1)

    @cached_property
    def ranks(self) -> Exchange:
        """The ranks that take this step together: under local SGD, only this one."""
        return self.run.replicas.exchange(at_sync=False)

    @cached_property
    def loss(self) -> float | None:
        """This rank's, if there is a closure. It may have to be read from a device."""
        return minimised_loss(self._returned, self.groups)

    def void_if_overflowed(self) -> bool:
        """GradScaler steps a fused optimizer even on overflow. Such a step then has no `after`.

        Reading the flag stalls a GPU, so ask only in a step that reads from it anyway.
        """
        self._is_void = bool(getattr(self.optimizer, "found_inf", False))
        return self._is_void

    def held_still(self, by_gradient: bool = True) -> Callable[[Shard], bool]:
        """People also freeze a parameter with a rate of 0, or by giving it no gradient."""
        zero_rate = cache(lambda index: has_zero_rate(self.groups[index], read_device=True))
        # An optimizer that clears or never uses gradients says nothing by their absence.
        parameters = parameters_of(self.run.layout.global_optimizer)
        by_gradient &= any(p.grad is not None for p in parameters)
        return lambda shard: zero_rate(shard.group) or (by_gradient and not shard.has_gradient)

    def phase(self, name: str) -> AbstractContextManager[object]:
        """A named range for `torch.profiler`, outside any autocast."""
        casting = list(filter(torch.is_autocast_enabled, self.vectors.device_types))
        return _range(name, casting) if casting or is_profiling() else nullcontext()

    def note_identity(self) -> None:
        """In `before`, ahead of a `sync`: new replicas are equal until their optimizers step."""
        if self._identity is None:
            self._identity = self.run.replicas.identity()

    def sync(
        self, ranks: Exchange, numbers: ArrayLike, checks_drift: bool = False, reads: bool = True
    ) -> Array | None:
        """Every rank's `numbers`, one row each, by one all_gather.

        None if the history had to restart, as it then has on all ranks: because one of them had
        restarted alone, weights were replaced, or the ranks' relations have changed. Without
        `reads`, nothing is read from a device, and only the first of these is found.
        """
        run, vectors = self.run, self.vectors
        checks_drift &= not ranks.alone
        replaced = reads and run.monitor.take_verdict()
        token = run.replicas.drift_token(vectors) if checks_drift else 0
        identity = (self._identity or 0) if reads and not ranks.alone else 0
        status = [run.clock.epoch, replaced, token, identity]
        rows = ranks.all_gather(np.concatenate([status, np.asarray(numbers, float)]))
        restarts = replaced
        if not ranks.alone:
            epochs, verdicts, tokens, identities = rows[:, :4].T
            restarts = np.ptp(epochs) or verdicts.any()
            restarts = (
                run.follow_relations(identities, tokens if checks_drift else None) or restarts
            )
            run.tally.syncs += reads
        if restarts:
            run.restart(is_shared=not (ranks.alone and run.replicas.are_apart))
            run.clock.epoch -= 1  # so that it differs from that of a lone restart after this step
            self.count("short_history", "starting")
        return None if restarts else rows[:, 4:]

    def publish(self) -> None:
        """Make what was written to this rank's weights reach the next forward. All ranks do."""
        self.vectors.flush()
        self.run.layout.publish_from_step()

    def count(self, outcome: str, regime: str, length: float = 0.0) -> None:
        """For `stats`: "jump", "average", "nothing", or the cause of a skip. See report.py."""
        self.run.tally.count(outcome, regime, length)
