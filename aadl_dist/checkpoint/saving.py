"""Turning a run into a header and one state-dict entry per parameter."""

import json
import warnings
from dataclasses import asdict
from functools import cache, partial

import torch
from torch import Tensor

from aadl_dist.checkpoint.buffers import as_text
from aadl_dist.checkpoint.format import (
    CHECKSUMS,
    PLACEHOLDER,
    PREFIX,
    SHOWN,
    VERSION,
    Entry,
    SavedHistory,
    cuts_of,
)
from aadl_dist.checkpoint.ledger import Ledger
from aadl_dist.engine.memory import NoRoomForHistory
from aadl_dist.engine.run import Run
from aadl_dist.engine.swapping import Raw
from aadl_dist.optimizers import parameters_of
from aadl_dist.schema import array_as_text
from aadl_dist.storage.checksums import element_checksums
from aadl_dist.storage.containers import Container
from aadl_dist.storage.shards import (
    local_tensor,
    map_local,
    real_view,
    shaped_like,
    with_own_storage,
)
from aadl_dist.storage.vectors import Vectors
from aadl_dist.workarounds import state_dict_being_set

NO_RAW_WARNING = (
    "aadl_dist: this state dict was taken inside averaged_weights without the history "
    "(save_history=False, or parameters were just added), so it lacks the raw weights. A run "
    "resumed from it goes on from the averaged ones."
)


def save_header(run: Run, ledger: Ledger, with_history: bool) -> str:
    """Return the JSON header: the counters, and the numbers that describe the history."""
    history, raw = None, _raw(run)
    vectors = run.memory.usable_vectors(run.layout) if with_history else None
    if vectors and run.clock.steps:
        left_out = ledger.left_out(run.layout.local_optimizer, run.tally.steps > 0)
        history = SavedHistory(
            history_depth=run.options.history_depth,
            stride=run.stride,
            complete=run.resumption is not None or not vectors.have_moved(left_out),
            trainable=run.memory.covered,
            averaged=run.average.count,
            statistics=as_text(run.average.statistics),
            methods={m.name: asdict(m.state) for m in run.acting if m.name in vectors.workspaces},
            cuts=cuts_of(vectors.containers()),
            raw=raw and as_text(raw.statistics),
            blend=raw.blend if raw else 0.0,
        )
    elif run.raw is not None:
        warnings.warn(NO_RAW_WARNING, RuntimeWarning, stacklevel=2)
    header = {"version": VERSION, **asdict(run.save()), "history": history and asdict(history)}
    return json.dumps(header, default=array_as_text)


@torch.inference_mode(False)
@torch.no_grad()
def save_entries(run: Run, ledger: Ledger, with_history: bool) -> list[Entry]:
    """Return our tensors for each parameter that this rank steps, as views where possible."""
    parameters = list(parameters_of(run.layout.local_optimizer))
    left_out = ledger.left_out(run.layout.local_optimizer, run.tally.steps > 0)
    if not with_history and any(method.holds_trial for method in run.acting):
        return _accepted_point(run, parameters, left_out)
    if not with_history or left_out.issuperset(map(id, parameters)):
        return [{} for _ in parameters]
    vectors, raw = run.memory.usable_vectors(run.layout), _raw(run)
    layout, memory = run.layout, run.memory
    idle = [method for method in run.slots.methods if method not in run.acting]
    # torch.distributed.checkpoint loads only the keys that a fresh optimizer shows, and in place.
    is_fresh = not run.clock.steps
    if vectors is None or (is_fresh and idle):
        shards, raw = layout.expose_shards(memory.wanted(layout)), None
        try:
            vectors = memory.allocate(shards, run.slots.methods if is_fresh else run.acting, layout)
        except NoRoomForHistory:
            return [{} for _ in parameters]
    containers, shown = vectors.containers(), PREFIX + run.slots.shown
    absent = [method for method in run.slots.methods if method.name not in vectors.workspaces]
    outlines = memory.outline_of(vectors.shards, absent, layout).containers() if absent else {}
    # `set_optimizer_state_dict` refuses a template whose tensors are on two devices.
    beside_parameters = (
        run.options.history_device is not None and state_dict_being_set() is not None
    )
    rigid = _rigid(vectors)

    def entry(parameter: Tensor) -> Entry:
        (average,) = containers[id(parameter)][run.slots.shown].contents
        device = parameter.device if beside_parameters else average.device
        tensors = _placeholders(outlines.get(id(parameter), {}), device)
        tensors |= {PREFIX + name: c.pack() for name, c in containers[id(parameter)].items()}
        tensors[CHECKSUMS] = shaped_like(parameter, _checksums(run, parameter, raw is not None))
        if raw is not None and id(parameter) in raw.weights:
            if run.resumption is None:
                tensors[SHOWN] = tensors[shown]
            weights = raw.weights[id(parameter)].to(local_tensor(tensors[shown])).contiguous()
            tensors[shown] = shaped_like(parameter, weights)
        if id(parameter) in rigid:
            tensors = {name: tensor.to(parameter.dtype) for name, tensor in tensors.items()}
        tensors = {name: map_local(t, partial(_export, device)) for name, t in tensors.items()}
        memory.note_export(tensors[CHECKSUMS], vectors)
        return tensors

    return [entry(p) if id(p) in containers and id(p) not in left_out else {} for p in parameters]


def save_everything(run: Run, ledger: Ledger) -> tuple[str, list[Entry]]:
    """Return the header and entries regardless of `save_history`, for copies and for replicas."""
    exists = run.memory.usable_vectors(run.layout) is not None
    return save_header(run, ledger, exists), save_entries(run, ledger, exists)


def _accepted_point(run: Run, parameters: list[Tensor], left_out: set[int]) -> list[Entry]:
    """Return the point to resume from without a history, while the model holds a trial point."""
    vectors = run.memory.usable_vectors(run.layout)
    slots = vectors.slots() if vectors and run.raw is None else {}

    def entry(parameter: Tensor) -> Entry:
        accepted = slots[id(parameter)][run.slots.shown].to(parameter.device, copy=True)
        tensors = {PREFIX + run.slots.shown: accepted, CHECKSUMS: _checksums(run, parameter, False)}
        return {name: shaped_like(parameter, tensor) for name, tensor in tensors.items()}

    left_out = left_out | (_rigid(vectors) if vectors else set())
    return [entry(p) if id(p) in slots and id(p) not in left_out else {} for p in parameters]


def _rigid(vectors: Vectors) -> set[int]:
    """Return the ids of the flat shards whose saved tensors must have their shape and dtype."""
    return {id(shard.parameter) for shard in vectors.shards if shard.flat and shard.flat.is_rigid}


def _placeholders(containers: dict[str, Container], device: torch.device) -> Entry:
    """Return zeros for the keys of an idle method. Those of one shape share one byte per entry."""
    zeros = cache(lambda shape: torch.zeros(shape, dtype=PLACEHOLDER, device=device))
    outlines = ((PREFIX + name, container.outline) for name, container in containers.items())
    return {key: shaped_like(like, zeros(local_tensor(like).shape)) for key, like in outlines}


def _export(device: torch.device, view: Tensor) -> Tensor:
    return with_own_storage(view if view.is_meta else view.to(device))


def _raw(run: Run) -> Raw | None:
    """Return the raw weights if the model does not hold them, and otherwise None.

    That is so inside `averaged_weights`, and just after loading a checkpoint that was saved there.
    """
    if run.resumption is None or run.resumption.holds_raw(run.layout):
        return run.raw
    return run.resumption.raw


def _checksums(run: Run, parameter: Tensor, has_raw: bool) -> Tensor:
    """Return the checksums of the values that the model's file will hold for this parameter."""
    resumption = run.resumption
    unverified = resumption is not None and (resumption.raw is None or has_raw)
    if resumption is not None and unverified and id(parameter) in resumption.checksums:
        return resumption.checksums[id(parameter)].clone()
    return element_checksums(real_view(parameter))
