"""A model's buffers as text in the header of a checkpoint."""

import base64
import io
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from aadl_dist.engine.buffers import Named, floating_buffers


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
        names = floating_buffers(self._model)
        return (
            dict(zip(names, self._values, strict=True)) if len(names) == len(self._values) else {}
        )

    def __getitem__(self, name: str) -> Tensor:
        return self._named[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._named)

    def __len__(self) -> int:
        return len(self._named)
