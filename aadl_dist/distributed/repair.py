"""Finding and repairing differences between ranks that should be equal."""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.serialization import default_restore_location

from aadl_dist.distributed.collectives import Collectives
from aadl_dist.distributed.layouts.base import Layout, Ranks
from aadl_dist.distributed.topology import Topology
from aadl_dist.optimizers import parameters_of
from aadl_dist.storage.checksums import exact_digest
from aadl_dist.storage.shards import local_tensor, overwrite, real_view, shaped_like

# Replicas count as unrelated if their distance from the mean exceeds this fraction of their norm.
UNRELATED = 0.1
EQUAL = 1e-6  # the mean of equal numbers can round to another


class Replicated(NamedTuple):
    """A named tensor, with the lines of ranks along which it is copied."""

    name: str
    tensor: Tensor
    axes: list[Ranks]


def check(layout: Layout, topology: Topology, model: nn.Module | None) -> None:
    """Raise RuntimeError on every rank, naming the first value that differs between replicas."""
    weights, stepped, buffers = _replicated(layout, topology, model)
    state = layout.local_optimizer.state
    items = [(f"parameter {name}", tensor, axes) for name, tensor, axes in weights]
    items += [
        (f"optimizer state {key!r} of parameter {name}", value, axes)
        for name, parameter, axes in stepped
        for key, value in state.get(parameter, {}).items()
    ]
    items += [(f"buffer {name}", tensor, axes) for name, tensor, axes in buffers]
    mine = {name: (exact_digest(value), axes) for name, value, axes in items if axes}
    reports = topology.collectives.all_gather_json(mine)

    kinds = ("parameter", "optimizer", "buffer")
    differences = (
        (kinds.index(name.split()[0]), position, name, sorted((rank, other)))
        for rank, report in reports.items()
        for position, (name, (checksum, axes)) in enumerate(report.items())
        # Looking both ways round a line also finds an entry that its first rank lacks.
        for other in {axis[(axis.index(rank) + 1) % len(axis)] for axis in axes}
        if reports[other].get(name, [None])[0] != checksum
    )
    if first := min(differences, default=None):
        kind, _, name, (one, other) = first
        note = " BatchNorm's statistics differ until DDP's next forward." if kind == 2 else ""
        raise RuntimeError(
            f"replicas differ: {name} is not the same on ranks {one} and {other}.{note} "
            "sync_replicas(optimizer) copies the first replica's values to the others."
        )


def copy_from_first(layout: Layout, topology: Topology, model: nn.Module | None) -> None:
    """Give every replica the first one's parameters, buffers and optimizer state."""
    collectives = topology.collectives
    weights, stepped, buffers = _replicated(layout, topology, model)
    for _, tensor, axes in (*weights, *buffers):
        overwrite(tensor, from_first(collectives, local_tensor(tensor), axes))
    layout.publish()
    for _, parameter, axes in stepped:
        if axes:
            _sync_state(collectives, layout.local_optimizer.state, parameter, axes)
    topology.unequal_steps = False


def start_as_one(layout: Layout, topology: Topology) -> bool:
    """Give all replicas the first one's weights if theirs are unrelated. Return whether it did."""
    parameters = [
        p for p in parameters_of(layout.global_optimizer) if p.is_floating_point() or p.is_complex()
    ]
    weights, collectives = [real_view(p) for p in parameters], topology.counterparts
    lengths = [[float((w - collectives.mean(w)).norm()), float(w.float().norm())] for w in weights]
    spreads, sizes = topology.collectives.all_gather(lengths).max(0).T
    # What is equal, such as a frozen base or a norm layer's ones, says nothing of the rest.
    differing = spreads > EQUAL * sizes
    if not np.linalg.norm(spreads[differing]) > UNRELATED * np.linalg.norm(sizes[differing]):
        return False
    for parameter in parameters:
        overwrite(parameter, from_first(collectives, local_tensor(parameter), [collectives.ranks]))
    layout.publish()
    return True


def entries_from_first(layout: Layout, topology: Topology, entries: list[Any]) -> Iterator[Any]:
    """Yield the first replica's checkpoint entry for each parameter.

    A rank that only sends keeps its own tensors, so that its history is restored in place.
    """
    shardings = layout.state_shardings()
    for parameter, entry in zip(parameters_of(layout.local_optimizer), entries, strict=True):
        local = {key: local_tensor(value) for key, value in entry.items()}
        first = from_first(
            topology.collectives, local, topology.replica_axes(shardings[id(parameter)])
        )
        yield entry if first is local else first


def _replicated(
    layout: Layout, topology: Topology, model: nn.Module | None
) -> Iterator[list[Replicated]]:
    """Yield three lists: all parameters, those whose state this rank keeps, and the buffers."""
    layout.reshard()
    parameters = list(parameters_of(layout.global_optimizer))
    buffers = list(model.named_buffers()) if model is not None else []
    names = {id(p): str(index) for index, p in enumerate(parameters)}
    if model is not None:
        names |= {id(tensor): repr(name) for name, tensor in (*model.named_parameters(), *buffers)}
    topology.learn_shardings()
    buffer_tensors = [buffer for _, buffer in buffers]
    for tensors, shardings in (
        (parameters, layout.shardings(parameters)),
        (list(parameters_of(layout.local_optimizer)), layout.state_shardings()),
        (buffer_tensors, layout.shardings(buffer_tensors)),
    ):
        yield [
            Replicated(names[id(t)], t, topology.replica_axes(shardings[id(t)])) for t in tensors
        ]


def _sync_state(collectives: Collectives, state: Any, parameter: Tensor, axes: list[Ranks]) -> None:
    """Replace a parameter's whole optimizer state by the first replica's.

    It is not copied in place, since a rank that skipped steps may lack it.
    """
    described = {
        key: (local_tensor(value), True) if isinstance(value, DTensor) else (value, False)
        for key, value in state.get(parameter, {}).items()
    }
    entry = {
        key: shaped_like(parameter, value) if is_sharded else value
        for key, (value, is_sharded) in from_first(
            collectives, described, axes, parameter.device
        ).items()
    }
    state.pop(parameter, None)
    if entry:
        state[parameter] = entry


def from_first(
    collectives: Collectives, value: Any, axes: list[Ranks], device: torch.device | str = "cpu"
) -> Any:
    """Return the first replica's value, by taking that of the first rank along each axis in turn.

    Tensors that are sent from a GPU arrive on `device`, however deep they lie in the value.
    """

    def place(storage: Any, origin: str) -> Any:
        return storage if origin == "cpu" else default_restore_location(storage, str(device))

    for axis in axes:
        stream = io.BytesIO()
        if collectives.rank == axis[0]:
            # A view would be saved with all of its storage.
            torch.save(_compact(value), stream)
        payload = collectives.bytes_from_first(stream.getvalue(), axis)
        if collectives.rank != axis[0]:
            # State may be any object. As in broadcast_object_list, the sender is the same job.
            value = torch.load(io.BytesIO(payload), map_location=place, weights_only=False)
    return value


def _compact(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _compact(item) for key, item in value.items()}
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else value
