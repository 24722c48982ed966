"""Finding and repairing differences between ranks that should be equal."""

import io
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.serialization import default_restore_location

from aadl_dist import checkpoint
from aadl_dist.accelerator import Accelerator
from aadl_dist.distributed.collectives import Collectives
from aadl_dist.distributed.layouts import Ranks, parameters_of
from aadl_dist.distributed.team import Team
from aadl_dist.fingerprints import exact_digest
from aadl_dist.shards import local_tensor, shaped_like
from aadl_dist.snapshots import overwrite


class Replicated(NamedTuple):
    name: str
    tensor: Tensor
    axes: list[Ranks]


@torch.no_grad()
def check(accelerator: Accelerator) -> None:
    team = _team_of_replicas(accelerator, "check_replicas")
    weights, stepped, buffers = _replicated(accelerator, team)
    state = accelerator.layout.owner.state
    items = [(f"parameter {name}", tensor, axes) for name, tensor, axes in weights]
    items += [
        (f"optimizer state {key!r} of parameter {name}", value, axes)
        for name, parameter, axes in stepped
        for key, value in state.get(parameter, {}).items()
    ]
    items += [(f"buffer {name}", tensor, axes) for name, tensor, axes in buffers]
    mine = {name: (exact_digest(value), axes) for name, value, axes in items if axes}
    payloads = team.link.all_gather_bytes(json.dumps(mine).encode())
    reports = dict(zip(team.link.ranks, map(json.loads, payloads), strict=True))

    kinds = ("parameter", "optimizer", "buffer")
    differences = (
        (kinds.index(name.split()[0]), position, name, sorted((rank, other)))
        for rank, report in reports.items()
        for position, (name, (mark, axes)) in enumerate(report.items())
        # Looking both ways round a line also finds an entry that its first rank lacks.
        for other in {axis[(axis.index(rank) + 1) % len(axis)] for axis in axes}
        if reports[other].get(name, [None])[0] != mark
    )
    if first := min(differences, default=None):
        kind, _, name, (one, other) = first
        note = " BatchNorm's statistics do so until DDP's next forward." if kind == 2 else ""
        raise RuntimeError(
            f"replicas differ: {name} is not the same on ranks {one} and {other}.{note} "
            "sync_replicas(optimizer) copies the first replica's values to the others."
        )


@torch.no_grad()
def sync(accelerator: Accelerator) -> None:
    team = _team_of_replicas(accelerator, "sync_replicas")
    link, layout = team.link, accelerator.layout
    if link.alone:
        return
    accelerator.check_loaded_history()
    weights, stepped, buffers = _replicated(accelerator, team)
    for _, tensor, axes in (*weights, *buffers):
        overwrite(tensor, _from_first(link, local_tensor(tensor), axes))
    layout.publish()

    for _, parameter, axes in stepped:
        if axes:
            _sync_state(link, layout.owner.state, parameter, axes)

    header, entries = checkpoint.export(accelerator)
    entries = [
        _entry_from_first(link, entry, axes)
        for entry, (_, _, axes) in zip(entries, stepped, strict=True)
    ]
    # The counters are one run's, while the buffers' averages belong to a pipeline stage.
    buffer_averages = _from_first(link, accelerator.buffers.values, [team.plain_twins])
    checkpoint.restore(accelerator, _from_first(link, header, [link.ranks]), entries)
    accelerator.buffers.values = buffer_averages
    team.unequal_counters = []


def _team_of_replicas(accelerator: Accelerator, caller: str) -> Team:
    if accelerator.options.distributed is False:
        raise RuntimeError(f"{caller} must communicate, but the optimizer has distributed=False")
    accelerator.notice_deepspeed(search_heap=True)
    team = accelerator.team()
    if team.lone_ranks and not team.link.alone:
        accelerator.postpone_handshake()
        raise RuntimeError(
            f"{caller} cannot tell that ranks {team.lone_ranks} are replicas of any other: their "
            "weights began unlike all others, as pipeline stages are. Start "
            "replicas from equal weights, as DDP does, or pass local_sgd=True."
        )
    accelerator.layout.reshard()
    return team


def _replicated(accelerator: Accelerator, team: Team) -> Iterator[list[Replicated]]:
    """All parameters, those whose state this rank keeps, and the buffers."""
    layout, model = accelerator.layout, accelerator.options.model
    parameters = list(parameters_of(layout.whole))
    buffers = list(model.named_buffers()) if model is not None else []
    names = {id(p): str(index) for index, p in enumerate(parameters)}
    if model is not None:
        names |= {id(tensor): repr(name) for name, tensor in (*model.named_parameters(), *buffers)}
    team.learn_shardings()
    buffer_tensors = [buffer for _, buffer in buffers]
    for tensors, shardings in (
        (parameters, layout.shardings(parameters)),
        (list(parameters_of(layout.owner)), layout.state_shardings()),
        (buffer_tensors, layout.shardings(buffer_tensors)),
    ):
        yield [Replicated(names[id(t)], t, team.replica_axes(shardings[id(t)])) for t in tensors]


def _sync_state(link: Collectives, state: Any, parameter: Tensor, axes: list[Ranks]) -> None:
    """Entries are replaced whole, since a rank that skipped steps may lack them."""
    described = {
        key: (local_tensor(value), True) if isinstance(value, DTensor) else (value, False)
        for key, value in state.get(parameter, {}).items()
    }
    entry = {
        key: shaped_like(parameter, value) if is_sharded else value
        for key, (value, is_sharded) in _from_first(link, described, axes, parameter.device).items()
    }
    state.pop(parameter, None)
    if entry:
        state[parameter] = entry


def _entry_from_first(link: Collectives, entry: Any, axes: list[Ranks]) -> Any:
    """A rank that only sends keeps its own tensors, so that its history is restored in place."""
    local = {key: local_tensor(value) for key, value in entry.items()}
    first = _from_first(link, local, axes)
    return entry if first is local else first


def _from_first(
    link: Collectives, value: Any, axes: list[Ranks], device: torch.device | str = "cpu"
) -> Any:
    """The value of the first replica: along each axis in turn, that of its first rank.

    Tensors that are sent from a GPU arrive on `device`, however deep they lie in the value.
    """

    def place(storage: Any, origin: str) -> Any:
        return storage if origin == "cpu" else default_restore_location(storage, str(device))

    for axis in axes:
        stream = io.BytesIO()
        if link.rank == axis[0]:
            # A view would be saved with all of its storage.
            torch.save(_compact(value), stream)
        payload = link.bytes_from_first(stream.getvalue(), axis)
        if link.rank != axis[0]:
            # State may be any object. As in broadcast_object_list, the sender is the same job.
            value = torch.load(io.BytesIO(payload), map_location=place, weights_only=False)
    return value


def _compact(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _compact(item) for key, item in value.items()}
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else value
