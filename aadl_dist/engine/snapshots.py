"""Setting attributes and tensors aside, so that an `ExitStack` puts them back."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from aadl_dist.storage.shards import local_tensor, overwrite


def keep_attribute(restore: ExitStack, owner: object, name: str) -> None:
    restore.callback(setattr, owner, name, getattr(owner, name))


def keep_tensor(restore: ExitStack, owner: object, name: str) -> None:
    """Both the attribute, which may be rebound, and its values."""
    tensor = getattr(owner, name)
    restore.callback(_rebind, owner, name, tensor)
    if tensor is not None and not nn.parameter.is_lazy(tensor):
        # An alias, because FSDP1 points a tensor at other storage as it works.
        target = local_tensor(tensor) if tensor.layout == torch.strided else tensor
        restore.callback(overwrite, target, target.detach().clone())


def keep_buffers(restore: ExitStack, module: nn.Module) -> None:
    """The module's own, and not its children's."""
    for name, _ in module.named_buffers(recurse=False, remove_duplicate=False):
        keep_tensor(restore, module, name)


def _rebind(owner: object, name: str, tensor: Tensor | None) -> None:
    """It follows a model that was moved meanwhile, as the parameters do."""
    current = getattr(owner, name)
    if tensor is not None and current is not None:
        tensor = tensor.to(current.device)
    setattr(owner, name, tensor)
