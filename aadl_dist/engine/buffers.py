"""Finding, writing and serializing a model's buffers. Only running statistics are averaged."""

import base64
import io
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import cast

import numpy as np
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
    return {name: b for name, b in _floating_buffers(model).items() if is_statistic(name)}


def write_buffers(live: Named, values: Named) -> None:
    """Overwrite each live buffer that has a value of the same name and shape."""
    for name, buffer in live.items():
        if name in values and values[name].shape == buffer.shape:
            overwrite(buffer, values[name].to(buffer))


def as_text(values: Named) -> str:
    """Return tensors as text, since FSDP1 drops those that belong to no parameter from a load."""
    archive = io.BytesIO()
    if values:
        arrays = {
            name: (v.float() if v.dtype == torch.bfloat16 else v).cpu().numpy()
            for name, v in values.items()
        }
        np.savez(archive, **arrays)  # type: ignore[arg-type]
    return base64.b64encode(archive.getvalue()).decode()


def from_text(text: str, model: nn.Module | None) -> Named:
    """Return the tensors that `as_text` has encoded. Raise ValueError if the text is damaged."""
    try:
        arrays = np.load(io.BytesIO(base64.b64decode(text))) if text else {}
        values = {key: torch.from_numpy(array) for key, array in arrays.items()}
    except Exception as error:  # zipfile raises many kinds
        raise ValueError(f"the buffers cannot be read: {error!r}") from error
    return cast(Named, _InOrder(list(values.values()), model)) if "arr_0" in values else values


class _InOrder(Mapping[str, Tensor]):
    """Names the buffers of format 1, which saved only their order.

    The names are looked up on first use, because a pickle may restore the model later.
    """

    def __init__(self, values: list[Tensor], model: nn.Module | None) -> None:
        self._values, self._model = values, model

    @cached_property
    def _named(self) -> Named:
        names = _floating_buffers(self._model)
        return (
            dict(zip(names, self._values, strict=True)) if len(names) == len(self._values) else {}
        )

    def __getitem__(self, name: str) -> Tensor:
        return self._named[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._named)

    def __len__(self) -> int:
        return len(self._named)


def _floating_buffers(model: nn.Module | None) -> Named:
    return {name: b for name, b in buffers_of(model).items() if b.is_floating_point()}


def buffers_of(model: nn.Module | None) -> Named:
    """Return aliases of this rank's part of the dense buffers, by their names without wrappers."""
    found: Named = {}
    for name, buffer in () if model is None else model.named_buffers():
        if buffer.layout == torch.strided and not nn.parameter.is_lazy(buffer):
            bare = ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)
            found[name if bare in found else bare] = local_tensor(buffer)
    return found
