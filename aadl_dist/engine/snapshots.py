"""Saving attributes and tensors so that an `ExitStack` restores them."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from aadl_dist.storage.shards import local_tensor, overwrite
from aadl_dist.workarounds import before_any_forward


def keep_attribute(restore: ExitStack, owner: object, name: str) -> None:
    """Make `restore` set the attribute back to its current value."""
    restore.callback(setattr, owner, name, getattr(owner, name))


def keep_buffers(restore: ExitStack, module: nn.Module) -> None:
    """Make `restore` put back the module's own buffers, but not those of its children."""
    attributes = {name: value for name, value in vars(module).items() if _is_plain(name, value)}
    restore.callback(_put_buffers_back, module, dict(module._buffers), attributes)
    for buffer in module.buffers(recurse=False):
        _keep_values(restore, buffer)


class ModuleSnapshot:
    """Saves what a forward or backward may change, for each module just before it first runs."""

    def __init__(self, restore: ExitStack, with_gradients: bool, alone: bool) -> None:
        self._restore = restore
        self._alone = alone
        self._with_gradients = with_gradients
        self._seen: dict[int, object] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Save each module that runs inside the block."""
        with before_any_forward(self._keep_module), warnings.catch_warnings():
            # It warns that the hook fires twice for a compiled module, which is harmless here.
            warnings.filterwarnings("ignore", message=r"Using `torch.compile\(module\)`")
            yield

    def keep_model(self, model: nn.Module) -> None:
        """Save a model and its training modes at once, since compiled code may bypass the hook."""
        self._keep_module(model)
        for module in model.modules():
            keep_attribute(self._restore, module, "training")

    def keep_gradients(self, parameters: Any) -> None:
        """Save these parameters' gradients, if the evaluation may run a backward pass."""
        for parameter in filter(self._is_new, parameters if self._with_gradients else ()):
            keep_attribute(self._restore, parameter, "grad")
            _keep_values(self._restore, parameter.grad)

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


def _keep_values(restore: ExitStack, tensor: Tensor | None) -> None:
    if tensor is not None and not nn.parameter.is_lazy(tensor):
        # An alias, because FSDP1 points a tensor at other storage as it works.
        target = local_tensor(tensor) if tensor.layout == torch.strided else tensor
        restore.callback(overwrite, target, target.detach().clone())


def _put_buffers_back(
    module: nn.Module, buffers: dict[str, Any], attributes: dict[str, Any]
) -> None:
    """Undo the replacement, addition or removal of a module's buffers.

    The plain attributes are then restored too, since they may describe a cache that was resized.
    """
    now = module._buffers
    if now.keys() == buffers.keys() and all(now[name] is buffers[name] for name in now):
        return
    for name, buffer in buffers.items():
        # It follows a model that was moved meanwhile, as the parameters do.
        if buffer is not None and (current := now.get(name)) is not None:
            buffers[name] = buffer.to(current.device)
    for name in now.keys() - buffers.keys():
        delattr(module, name)
    for name, buffer in buffers.items():
        now[name] = buffer
    vars(module).update(attributes)


def _is_plain(name: str, value: object) -> bool:
    return name != "training" and isinstance(value, int | float | Tensor | None)
