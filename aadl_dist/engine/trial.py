"""The loss trial: evaluate before and after a jump, and leave no trace of having done so."""

import math
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from aadl_dist.distributed.collectives import Collectives
from aadl_dist.distributed.layouts.base import Layout
from aadl_dist.engine.snapshots import keep_attribute, keep_buffers, keep_tensor
from aadl_dist.optimizers import parameters_of


@dataclass
class Trial:
    """Measures the mean loss over some ranks, at whatever the weights are now."""

    _loss: Callable[[], Any]
    _with_gradients: bool
    _layout: Layout
    _collectives: Collectives
    _model: nn.Module | None

    def measure(self) -> float | None:
        """None if no rank has a loss. If any rank raises, all do."""
        failure = loss = None
        try:
            loss = self._evaluate()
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
            raise RuntimeError(f"the loss trial raised on ranks {ranks}; the jump was not made")
        if not has_loss.any():
            return None
        # fsum is exact, so every host reaches the same verdict.
        return math.fsum(losses / has_loss.sum()) if np.isfinite(losses).all() else math.inf

    def _evaluate(self) -> float | None:
        parameters = list(parameters_of(self._layout.global_optimizer))
        with ExitStack() as restore:
            snapshot = _ModuleSnapshot(restore, self._with_gradients, self._collectives.alone)
            if self._model is not None:
                snapshot.keep_model(self._model)
            snapshot.keep_gradients(parameters)
            restore.enter_context(_same_random_state(self._layout.devices()))
            # An enclosing autocast would otherwise reuse its casts of other weights.
            torch.clear_autocast_cache()
            restore.callback(torch.clear_autocast_cache)
            try:
                with snapshot.watching(), torch.set_grad_enabled(self._with_gradients):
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


class _ModuleSnapshot:
    """Saves what a forward or backward may change, for each module just before it first runs."""

    def __init__(self, restore: ExitStack, with_gradients: bool, alone: bool) -> None:
        self._restore = restore
        self._alone = alone
        self._with_gradients = with_gradients
        self._seen: dict[int, object] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        hook = torch.compiler.disable(lambda module, _: self._keep_module(module))
        with nn.modules.module.register_module_forward_pre_hook(hook), warnings.catch_warnings():
            # It warns that the hook fires twice for a compiled module, which is harmless here.
            warnings.filterwarnings("ignore", message=r"Using `torch.compile\(module\)`")
            yield

    def keep_model(self, model: nn.Module) -> None:
        """Earlier than the hook can, and also where compiled code bypasses it."""
        self._keep_module(model)
        for module in model.modules():
            keep_attribute(self._restore, module, "training")

    def keep_gradients(self, parameters: Any) -> None:
        for parameter in filter(self._is_new, parameters if self._with_gradients else ()):
            keep_tensor(self._restore, parameter, "grad")

    def _keep_module(self, root: nn.Module) -> None:
        if id(root) in self._seen:
            return
        for module in filter(self._is_new, root.modules()):
            keep_buffers(self._restore, module)
            self.keep_gradients(module.parameters(recurse=False))
            if isinstance(module, DistributedDataParallel):
                # A no_grad forward clears it, and training would skip a broadcast of the buffers.
                keep_attribute(self._restore, module, "require_forward_param_sync")
                keep_attribute(self._restore, module, "require_backward_grad_sync")
                if self._alone:
                    # Under local SGD the other ranks may not be running a trial.
                    module.require_forward_param_sync = module.require_backward_grad_sync = False

    def _is_new(self, item: object) -> bool:
        is_new = id(item) not in self._seen
        self._seen[id(item)] = item
        return is_new


@contextmanager
def _same_random_state(devices: set[torch.device]) -> Iterator[None]:
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        restore.enter_context(torch.random.fork_rng([], device_type="cpu"))
        for device in (device for device in devices if device.type != "cpu"):
            restore.enter_context(torch.random.fork_rng([device], device_type=device.type))
        yield
