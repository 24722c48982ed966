"""The only caller of torch.distributed's collectives."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike, NDArray
from torch import Tensor


class Collectives:
    """The ranks of one process group. Without a group, one rank that talks to nobody.

    Ranks are named by their global number. `bytes_exchanged` counts the size of each result.
    """

    def __init__(self, group: Any = None, weights_device: torch.device | None = None) -> None:
        self.group = group
        self.bytes_exchanged = 0
        self.ranks = (0,) if group is None else tuple(dist.get_process_group_ranks(group))
        self.rank = 0 if group is None else dist.get_rank()
        self._device_types = ["cpu"]
        self._device = torch.device("cpu")
        if group is None:
            return
        pairs = dist.get_backend_config(group).split(",")
        self._device_types = [pair.split(":")[0] for pair in pairs]
        if "cpu" not in self._device_types:
            if weights_device is None or weights_device.type not in self._device_types:
                weights_device = torch.device(self._device_types[0])
            self._device = group.bound_device_id or weights_device

    @property
    def alone(self) -> bool:
        return len(self.ranks) == 1

    @property
    def is_first(self) -> bool:
        return self.rank == self.ranks[0]

    def all_gather(self, numbers: ArrayLike) -> NDArray[np.float64]:
        """One row per rank. Every rank must pass equally many numbers."""
        row = np.asarray(numbers, dtype=np.float64)
        return (
            row[None] if self.alone else self._all_gather(torch.from_numpy(row)).numpy(force=True)
        )

    def all_gather_bytes(self, payload: bytes) -> list[bytes]:
        if self.alone:
            return [payload]
        sizes = self.all_gather([len(payload)])[:, 0].astype(int)
        rows = self._all_gather(_as_tensor(payload.ljust(sizes.max()))).numpy(force=True)
        return [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]

    def from_first(self, numbers: NDArray[np.float64]) -> NDArray[np.float64]:
        if self.alone:
            return numbers
        return self._broadcast(torch.from_numpy(numbers), self.ranks).numpy(force=True)

    def bytes_from_first(self, payload: bytes, ranks: Sequence[int]) -> bytes:
        """The payload of `ranks[0]`. Only `ranks` take part."""
        if len(ranks) == 1:
            return payload
        size = int(self._broadcast(torch.tensor([len(payload)], device="cpu"), ranks))
        content = _as_tensor(payload if self.rank == ranks[0] else bytes(size))
        return self._broadcast(content, ranks).numpy(force=True).tobytes()

    def mean(self, values: Tensor) -> Tensor:
        """The mean over all ranks, in float32 or wider, bitwise the same on each."""
        device = values.device if values.device.type in self._device_types else self._device
        dtype = torch.promote_types(values.dtype, torch.float32)
        total = values.to(device, dtype, copy=True).contiguous()
        dist.all_reduce(total, group=self.group)
        self.bytes_exchanged += total.nbytes
        return total.div_(len(self.ranks)).to(values.device)

    def total(self, row: Tensor) -> Tensor:
        """The sum of the ranks' rows, without waiting for a device."""
        return row if self.alone else self._all_gather(row).sum(0).to(row.device)

    def copy_first(self, values: Tensor, ranks: Sequence[int]) -> None:
        """Overwrite a contiguous tensor with that of `ranks[0]`. Only `ranks` take part."""
        values.copy_(self._broadcast(values, ranks))

    def _all_gather(self, row: Tensor) -> Tensor:
        row = row.to(self._device)
        rows = [torch.empty_like(row) for _ in self.ranks]
        dist.all_gather(rows, row, group=self.group)
        self.bytes_exchanged += row.nbytes * len(rows)
        return torch.stack(rows)

    def _broadcast(self, values: Tensor, ranks: Sequence[int]) -> Tensor:
        values = values.to(self._device)
        if len(ranks) == len(self.ranks):
            dist.broadcast(values, ranks[0], group=self.group)
        elif self.rank == ranks[0]:
            # Point to point, because making a sub-group would need every rank of the world.
            for rank in ranks[1:]:
                dist.send(values, rank, group=self.group)
        else:
            dist.recv(values, ranks[0], group=self.group)
        self.bytes_exchanged += values.nbytes
        return values


def _as_tensor(payload: bytes) -> Tensor:
    return torch.frombuffer(bytearray(payload), dtype=torch.uint8)
