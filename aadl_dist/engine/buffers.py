"""Finding and writing a model's buffers. Only running statistics are averaged."""

import torch
from torch import Tensor, nn

from aadl_dist.storage.shards import local_tensor, overwrite

Named = dict[str, Tensor]

# What wrappers put into a name, so that it may differ between the saving and the loading run.
WRAPPER_NAMES = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def is_statistic(name: str) -> bool:
    """Return whether a buffer is named like a running statistic, as `running_mean` is."""
    return name.rpartition(".")[2].lstrip("_").startswith("running_")


def statistics_of(model: nn.Module | None) -> Named:
    """Return aliases of this rank's part of the running statistics, by name."""
    return {name: b for name, b in floating_buffers(model).items() if is_statistic(name)}


def write_buffers(live: Named, values: Named) -> None:
    """Overwrite each live buffer that has a value of the same name and shape."""
    for name, buffer in live.items():
        if name in values and values[name].shape == buffer.shape:
            overwrite(buffer, values[name].to(buffer))


def floating_buffers(model: nn.Module | None) -> Named:
    return {name: b for name, b in buffers_of(model).items() if b.is_floating_point()}


def buffers_of(model: nn.Module | None) -> Named:
    """Return aliases of this rank's part of the dense buffers, by their names without wrappers."""
    found: Named = {}
    for name, buffer in () if model is None else model.named_buffers():
        if buffer.layout == torch.strided and not nn.parameter.is_lazy(buffer):
            bare = ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)
            found[name if bare in found else bare] = local_tensor(buffer)
    return found
