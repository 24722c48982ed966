"""The loss trial, which evaluates the loss before and after a jump without side effects."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from aadl_dist.distributed.collectives import Collectives
from aadl_dist.distributed.layouts.base import Layout
from aadl_dist.engine.snapshots import ModuleSnapshot
from aadl_dist.optimizers import parameters_of


class Safeguard:
    """Chooses the loss that a trial evaluates, and finds out whether it needs autograd."""

    def __init__(self, option: bool | Callable[[], Any] | None, tries_closure: bool) -> None:
        self._option = option
        self.uses_closure = option is True or (option is None and tries_closure)
        # None until a callable has run under no_grad, or has failed to.
        self.needs_autograd: bool | None = True if self.uses_closure else None

    def require(self, closure: Callable[[], Any] | None) -> None:
        """Raise ValueError if `safeguard=True`, but the step has no closure."""
        if self._option is True and closure is None:
            raise ValueError(
                "safeguard=True evaluates the closure of optimizer.step(closure), but none was "
                "given: pass one, or make safeguard a callable that returns the loss. GradScaler "
                "passes no closure, and so neither does Lightning with precision='16-mixed', "
                "unless AccelerationCallback is used."
            )

    def choose(self, closure: Callable[[], Any] | None) -> Callable[[], Any] | None:
        """Return the function that a trial evaluates, or None if there is no trial."""
        return self._option if callable(self._option) else closure if self.uses_closure else None

    def evaluate(self, attempt: Callable[[bool | None], float | None]) -> float | None:
        """Return `attempt(needs_autograd)`, trying again with autograd if it fails without."""
        try:
            loss = attempt(self.needs_autograd)
        except RuntimeError as error:
            if self.needs_autograd or "grad" not in str(error):
                raise
        else:
            self.needs_autograd = bool(self.needs_autograd)
            return loss
        self.needs_autograd = True
        return attempt(True)


@dataclass
class Trial:
    """Accepts or rejects a jump by the mean loss over some ranks."""

    _safeguard: Safeguard
    _loss: Callable[[], Any]
    _layout: Layout
    _collectives: Collectives
    _model: nn.Module | None

    def judge(self, move: Callable[[], None], undo: Callable[[], None]) -> str | None:
        """Make the move, and undo it unless the loss falls. Return why it failed, or None."""
        self._layout.publish()
        if (before := self._measure()) is None:
            return "no_loss"
        failure: str | None = "raised"
        try:
            move()
            self._layout.publish()
            after = self._measure()
            failure = "no_loss" if after is None else None if after < before else "rejected"
        finally:
            if failure:
                undo()
                self._layout.publish()
        return failure

    def _measure(self) -> float | None:
        """Return the mean loss, or None if no rank has one. If any rank raises, all do."""
        failure = loss = None
        try:
            loss = self._safeguard.evaluate(self._evaluate)
        except Exception as error:
            failure = error
        failed, has_loss, losses = self._collectives.all_gather(
            [failure is not None, loss is not None, loss or 0.0]
        ).T
        if failure is not None:
            raise failure
        if failed.any():
            ranks = [
                rank for rank, flag in zip(self._collectives.ranks, failed, strict=True) if flag
            ]
            raise RuntimeError(
                f"aadl_dist: the safeguard raised an exception on ranks {ranks}, so the jump was "
                "not made. See the traceback of those ranks for the cause."
            )
        if not has_loss.any():
            return None
        # fsum is exact, so every host reaches the same verdict.
        return math.fsum(losses / has_loss.sum()) if np.isfinite(losses).all() else math.inf

    def _evaluate(self, autograd: bool | None) -> float | None:
        """Return this rank's loss, leaving buffers, gradients and random state as they were."""
        parameters = list(parameters_of(self._layout.global_optimizer))
        with ExitStack() as restore:
            snapshot = ModuleSnapshot(restore, autograd is not False, self._collectives.alone)
            if self._model is not None:
                snapshot.keep_model(self._model)
            snapshot.keep_gradients(parameters)
            restore.enter_context(_same_random_state(self._layout.devices()))
            # An enclosing autocast would otherwise reuse its casts of other weights.
            torch.clear_autocast_cache()
            restore.callback(torch.clear_autocast_cache)
            try:
                with snapshot.watching(), torch.set_grad_enabled(bool(autograd)):
                    loss = self._loss()
            finally:
                self._layout.reshard()
        if isinstance(loss, Tensor):
            loss = loss.detach()
            loss = loss.full_tensor() if isinstance(loss, DTensor) else loss
        try:
            return None if loss is None else float(loss)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(
                f"the safeguard must return one number or None, got {loss!r}"
            ) from error


@contextmanager
def _same_random_state(devices: set[torch.device]) -> Iterator[None]:
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        restore.enter_context(torch.random.fork_rng([], device_type="cpu"))
        for device in (device for device in devices if device.type != "cpu"):
            restore.enter_context(torch.random.fork_rng([device], device_type=device.type))
        yield
