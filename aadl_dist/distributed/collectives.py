"""Communication between ranks that cannot be mismatched with the user's own collectives."""

import json
import logging
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from aadl_dist.workarounds import register_twin

Array = NDArray[np.float64]

OCCASIONS = ("the handshake", "step", "averaged_weights", "check_replicas", "sync_replicas", "load")
# Every meeting opens with a message of this many numbers, since unequal sizes abort the process.
ROLL_CALL_SIZE = 160
# Ours must fire first: the other ranks' own timeout ends the job without a word of the cause.
TIMEOUT_SHARE = 0.9
# Once all ranks are known to be there, gloo has this long to connect them.
CONNECTING = timedelta(seconds=60)
LIKELY_CAUSES = (
    "Likely causes: one rank skipped a step, ran out of data under Join([ddp]), failed, or was "
    "alone in loading a checkpoint, removing the acceleration or entering averaged_weights. If "
    "only some ranks step this optimizer, pass distributed=False, or their group as process_group."
)

_private_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Collectives:
    """Communicates among the ranks of one process group. Without a group, this rank is alone.

    Numbers travel on a private group. Weights travel on the user's, but only after a roll call,
    which is a gather that checks that every rank is at the same point. Ranks are named by their
    global number, and `bytes_exchanged` counts the size of each result.
    """

    def __init__(
        self,
        group: Any = None,
        weights_device: torch.device | None = None,
        subgroups: Mapping[tuple[int, ...], Any] | None = None,
    ) -> None:
        self.group, self._subgroups = group, {} if subgroups is None else subgroups
        self.bytes_exchanged = 0
        self.ranks = (0,) if group is None else tuple(dist.get_process_group_ranks(group))
        self.rank = 0 if group is None else dist.get_rank()
        self.alone, self.is_first = len(self.ranks) == 1, self.rank == self.ranks[0]
        self._weights_device = weights_device
        self.serial = 0.0  # tells this optimizer's roll calls from others' on the same group
        self.announce("the handshake")

    def announce(self, occasion: str, step: int = 0) -> None:
        """Make the next gather a roll call, which checks that all ranks are at this point."""
        self._point, self._all_here = (OCCASIONS.index(occasion), step), False

    def all_gather(self, numbers: ArrayLike) -> Array:
        """Return the numbers of all ranks, one row each. Every rank must pass equally many."""
        row = np.asarray(numbers, dtype=np.float64)
        if self.alone:
            return row[None]
        if not self._all_here and (rows := self._call_roll(row.ravel())) is not None:
            return rows.reshape(len(rows), *row.shape)
        return self._all_gather(torch.from_numpy(row)).numpy()

    def all_gather_json(self, value: Any) -> dict[int, Any]:
        """Return each rank's value, by rank, as it comes back from JSON."""
        payload = json.dumps(value).encode()
        if self.alone:
            return {self.rank: json.loads(payload)}
        longest = int(self.all_gather([len(payload)]).max())
        rows = self._all_gather(_as_tensor(payload.ljust(longest))).numpy()
        return {rank: json.loads(row.tobytes()) for rank, row in zip(self.ranks, rows, strict=True)}

    def text_from_first(self, text: str, longest: int) -> str:
        """Return the first rank's text, padded with spaces to `longest` bytes."""
        sent = self._broadcast(_as_tensor(text.encode().ljust(longest)), self.ranks)
        return sent.numpy().tobytes().decode()

    def bytes_from_first(self, payload: bytes, ranks: Sequence[int]) -> bytes:
        """Return the payload of `ranks[0]`. Only `ranks` take part."""
        if len(ranks) == 1:
            return payload
        size = int(self._broadcast(torch.tensor([len(payload)], device="cpu"), ranks))
        content = _as_tensor(payload if self.rank == ranks[0] else bytes(size))
        return self._broadcast(content, ranks).numpy().tobytes()

    def total(self, values: Tensor, group: Any = None) -> Tensor:
        """Return the sum over all ranks, in float32 or wider. A gather must come first.

        The result is bitwise the same on every rank.
        """
        dtype = torch.promote_types(values.dtype, torch.float32)
        total = values.to(self._carrier(values.device), dtype, copy=True).contiguous()
        with self._explained():
            dist.all_reduce(total, group=group or self.group)
        self.bytes_exchanged += total.nbytes
        return total.to(values.device)

    def mean(self, values: Tensor) -> Tensor:
        """Return the mean over all ranks, in float32 or wider. A gather must come first."""
        return self.total(values).div_(len(self.ranks))

    def copy_first(self, values: Tensor, ranks: Sequence[int]) -> None:
        """Overwrite a contiguous tensor with that of `ranks[0]`. A gather must come first."""
        values.copy_(self._broadcast(values, ranks, self.group))

    def sum_within(self, group: Any, tensors: Sequence[Tensor]) -> None:
        """Sum tensors in place over a subgroup, in one all_reduce. A gather must come first."""
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        parts = self.total(flat, group).split_with_sizes([tensor.numel() for tensor in tensors])
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.copy_(part.view_as(tensor))

    def _carrier(self, device: torch.device) -> torch.device:
        """Return the nearest device whose tensors the user's group can send."""
        types = [pair.split(":")[0] for pair in dist.get_backend_config(self.group).split(",")]
        choices = (device, self.group.bound_device_id, self._weights_device)
        return next((d for d in choices if d and d.type in types), torch.device(types[0]))

    def _call_roll(self, row: Array) -> Array | None:
        """Raise RuntimeError unless all ranks are at the announced point.

        Returns the ranks' rows if they were short enough to be sent along, and otherwise None.
        """
        mine, fits = np.zeros(ROLL_CALL_SIZE), len(row) + 4 <= ROLL_CALL_SIZE
        mine[:4] = *self._point, self.serial, len(row)
        if fits:
            mine[4 : 4 + len(row)] = row
        rows = self._all_gather(torch.from_numpy(mine)).numpy()
        if len(strays := np.flatnonzero((rows[:, :4] != mine[:4]).any(1))):
            other = rows[strays[0]]
            whose = " of another optimizer" if other[2] != mine[2] and other[0] == mine[0] else ""
            raise RuntimeError(
                f"aadl_dist: the ranks are out of step. Rank {self.rank} is at {_place(mine)}, but "
                f"rank {self.ranks[strays[0]]} is at {_place(other)}{whose}. {LIKELY_CAUSES}"
            )
        self._all_here = True
        return rows[:, 4 : 4 + len(row)] if fits else None

    def _all_gather(self, row: Tensor) -> Tensor:
        with self._explained():
            group = _private_group(self.group)
            row = row.to(self._carrier(row.device)) if group is self.group else row
            rows = [torch.empty_like(row) for _ in self.ranks]
            dist.all_gather(rows, row, group=group)
        self.bytes_exchanged += row.nbytes * len(rows)
        return torch.stack(rows).cpu()

    def _broadcast(self, values: Tensor, ranks: Sequence[int], group: Any = None) -> Tensor:
        """Return the tensor of `ranks[0]`, sent over `group` or else over the private group."""
        first, *others = map(self.ranks.index, ranks)
        with self._explained():
            group = group or _private_group(self.group)
            carried = values.to(self._carrier(values.device)) if group is self.group else values
            if len(ranks) == len(self.ranks):
                dist.broadcast(carried, group=group, group_src=first)
            elif group is self.group and tuple(ranks) in self._subgroups:
                dist.broadcast(carried, ranks[0], self._subgroups[tuple(ranks)])
            elif self.rank == ranks[0]:
                # Point to point, because making a sub-group would need every rank of the world.
                for other in others:
                    dist.send(carried, group=group, group_dst=other)
            else:
                group.recv([carried], first, 0).wait()
        self.bytes_exchanged += values.nbytes
        return carried.to(values.device)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn the failure of a collective into an error that names its likely causes."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        # torch's own logging of a failure raises the last two for a group that it does not know.
        except (RuntimeError, ValueError, TypeError) as error:
            raise RuntimeError(
                f"aadl_dist: rank {self.rank} could not reach the other ranks at "
                f"{_place(self._point)}. {LIKELY_CAUSES}"
            ) from error


def timeout_of(group: Any) -> Any:
    """Return a process group's timeout, or None if its backend has none."""
    backend = group._get_backend(group._device_types[0])
    return getattr(getattr(backend, "options", None), "_timeout", None)


def _private_group(group: Any) -> Any:
    """Return our own gloo group of the same ranks, or `group` itself if gloo cannot start.

    Gloo is used because its timeouts can be caught.
    """
    if group not in _private_groups:
        timeout = timeout_of(group)
        # MPI's has neither a timeout nor a store to meet through.
        _private_groups[group] = timeout and _start_gloo(group, timeout * TIMEOUT_SHARE)
    return _private_groups[group] or group


def _start_gloo(group: Any, timeout: timedelta) -> Any:
    """Return a new gloo group of the same ranks. If it fails on any rank, return None on all."""
    shared, rank = dist.distributed_c10d._get_process_group_store(group), group.rank()
    # A store can outlive its groups, and then still holds their addresses.
    store = dist.PrefixStore(f"aadl_dist/{shared.add(f'aadl_dist/rank{rank}', 1)}", shared)

    def meet(stage: str) -> None:
        if store.add(stage, 1) == group.size():
            store.set(f"all {stage}", "yes")
        store.wait([f"all {stage}"], timeout + CONNECTING * (stage == "tried"))

    meet("arrived")
    private: Any = None
    with suppress(RuntimeError, AttributeError):  # the latter if torch was built without gloo
        private = dist.ProcessGroupGloo(store, rank, group.size(), min(timeout, CONNECTING))
    store.add("failed", private is None)
    meet("tried")
    if store.add("failed", 0):
        logging.getLogger("aadl_dist").info("gloo cannot start, so the job's own group is used")
        return None
    private._set_default_timeout(timeout)
    register_twin(private, group)
    return private


def _place(point: Any) -> str:
    occasion, step = OCCASIONS[int(point[0])], int(point[1])
    return f"step {step}" if occasion == "step" else occasion


def _as_tensor(payload: bytes) -> Tensor:
    return torch.frombuffer(bytearray(payload), dtype=torch.uint8)
