"""Restoring a run from a header and entries."""

import json
import warnings
from typing import Any

import torch
from torch import Tensor

from aadl_dist.checkpoint.buffers import from_text
from aadl_dist.checkpoint.format import (
    CHECKSUMS,
    PLACEHOLDER,
    PREFIX,
    SHOWN,
    Entry,
    SavedHistory,
    UnusableHistory,
    cuts_of,
)
from aadl_dist.checkpoint.ledger import Ledger
from aadl_dist.checkpoint.migrate import migrate
from aadl_dist.engine.memory import NoRoomForHistory
from aadl_dist.engine.resuming import Resumption
from aadl_dist.engine.run import Counters, Run
from aadl_dist.engine.swapping import Raw
from aadl_dist.optimizers import parameters_of
from aadl_dist.schema import conform
from aadl_dist.storage.shards import local_tensor, part_of, real_view, shaped_like
from aadl_dist.storage.vectors import Vectors

DAMAGE = (ValueError, TypeError, LookupError, ArithmeticError)


@torch.no_grad()
def load(run: Run, ledger: Ledger, header: str | None, entries: list[Entry]) -> None:
    """Restore a run. If the history is damaged or unsuitable, warn and go on without it.

    `header` is None for the checkpoint of a plain optimizer.
    """
    run.load(Counters(), is_lost=header is not None)
    if header is None:
        return
    history = None
    try:
        migrated = migrate(json.loads(header), entries)
        run.load(conform(Counters, migrated))
        history = conform(SavedHistory | None, migrated["history"], "history")
        if "lost" in migrated:
            raise UnusableHistory(migrated["lost"])
        if history is not None:
            _load_history(run, ledger, history, entries)
        elif not run.slots.has_average and run.clock.steps:
            _load_accepted_point(run, entries)
    except (UnusableHistory, NoRoomForHistory, *DAMAGE) as error:
        run.lose_history(is_damaged=True)
        damaged = isinstance(error, DAMAGE)
        reason = f"the checkpoint's header is damaged ({error!r})" if damaged else error
        raw = " It held the raw weights, so training goes on from the model's averaged ones."
        warnings.warn(
            f"aadl_dist: the history restarts, because {reason}."
            f"{raw if history and history.raw is not None else ''} "
            "The optimizer's own state was loaded.",
            RuntimeWarning,
            stacklevel=2,
        )


def _load_history(run: Run, ledger: Ledger, history: SavedHistory, entries: list[Entry]) -> None:
    """Restore the methods' state, the average and the vectors, or raise `UnusableHistory`."""
    model, shown, extrapolation = run.options.model, run.slots.shown, run.slots.extrapolation
    # Only an extrapolation needs its own history. The average and the factors suit any type.
    if extrapolation in run.acting:
        _expect("a history of the kind", [*history.methods], extrapolation.name)
        if any(vector.rows for vector in extrapolation.needs.values()):
            _expect("history_depth", [history.history_depth], run.options.history_depth)
    _expect("the sampling interval", [history.stride], run.stride)
    if not history.complete:
        raise UnusableHistory(
            "a parameter had moved without optimizer state, so its part was not saved"
        )
    for method in run.acting:
        method.state = conform(method.State, history.methods.get(method.name, {}))
    run.average.statistics = from_text(history.statistics, model)
    run.average.count = history.averaged
    optimizer = run.layout.local_optimizer
    parameters = {id(p): p for p in parameters_of(optimizer)}
    saved = {key: entry for key, entry in zip(parameters, entries, strict=True) if entry}
    vectors, checksums = _load_vectors(run, saved, history)
    raw, lacks_shown = None, False
    if history.raw is not None:
        slots = {k: views[shown] for k, views in vectors.slots().items() if k in checksums}
        weights = {key: slot.clone() for key, slot in slots.items()}
        raw = Raw(weights, from_text(history.raw, model), history.blend)
        lacks_shown = any(SHOWN not in saved[key] for key in slots)
        for key, slot in () if lacks_shown else slots.items():
            slot.copy_(_part(saved[key], SHOWN, shaped_like(parameters[key], slot), "a parameter"))
    run.memory.adopt(vectors, history.trainable)
    with vectors.without_autocast():
        for method in run.acting:
            method.resume(vectors)
    ledger.note_stepped(optimizer, set(saved))
    run.resume(Resumption(checksums, raw, lacks_shown, run.layout))


def _load_accepted_point(run: Run, entries: list[Entry]) -> None:
    """Have it replace the trial point that the model's file holds, as raw weights would."""
    layout, name = run.layout, PREFIX + run.slots.shown
    weights, checksums = {}, {}
    for parameter, entry in zip(parameters_of(layout.local_optimizer), entries, strict=True):
        if name in entry:
            like = shaped_like(parameter, real_view(parameter))
            weights[id(parameter)] = _part(entry, name, like, "a parameter").clone()
            checksums[id(parameter)] = _part(entry, CHECKSUMS, like, "a parameter").clone()
    if weights:
        run.memory.follow_parameters(layout, run.acting, may_drop=True)
        run.resume(Resumption(checksums, Raw(weights, {}, 0.0), False, layout))


def _load_vectors(
    run: Run, saved: dict[int, Entry], history: SavedHistory
) -> tuple[Vectors, dict[int, Tensor]]:
    """Return the restored vectors, and the checksums of the weights that they belong to."""
    layout, optimizer = run.layout, run.layout.local_optimizer
    # What was frozen then has no history, even if the loop has yet to freeze it again.
    digits = history.trainable + layout.trainable()[len(history.trainable) :]
    shards = layout.expose_shards(digits)
    # torch.distributed.checkpoint fills our own tensors in place, which spares a second history.
    aliased = (run.memory.aliased_by(entry.get(CHECKSUMS)) for entry in saved.values())
    vectors = next(filter(None, aliased), None)
    # What was displaced by raw weights may alias the very slot that they are about to fill.
    if vectors is None or not vectors.covers(shards) or any(SHOWN in e for e in saved.values()):
        vectors = run.memory.allocate(shards, run.acting, layout)
    run.memory.provide(vectors, run.acting, layout)
    slots, containers, checksums = vectors.slots(), vectors.containers(), {}
    cuts = cuts_of(containers)
    for index, parameter in enumerate(parameters_of(optimizer)):
        entry, whose = saved.get(id(parameter), {}), f"parameter {index}"
        if id(parameter) not in slots or not (entry or optimizer.state.get(parameter)):
            continue
        for name, container in containers[id(parameter)].items():
            if not container.capacity:
                continue
            try:
                if cuts.get(name) != history.cuts.get(name):
                    raise UnusableHistory
                container.unpack(_part(entry, PREFIX + name, container.outline, whose))
            except UnusableHistory:
                if name in slots[id(parameter)]:
                    raise
                container.clear()  # a workspace is learnt again within some steps
        if (shown := containers[id(parameter)][run.slots.shown]).capacity:
            found = _part(entry, CHECKSUMS, shown.outline, whose)
            checksums[id(parameter)] = found.to("cpu", torch.uint8, copy=True)
    if not checksums and vectors.filled and optimizer is run.layout.global_optimizer:
        raise UnusableHistory("its tensors are missing from the checkpoint")
    vectors.fill_missing(checksums)
    return vectors, checksums


def _expect(name: str, saved: list[Any], current: object) -> None:
    """Raise `UnusableHistory` unless this run's value is among the saved ones."""
    if current not in saved:
        found = " and ".join(map(str, saved)) or "none"
        raise UnusableHistory(f"it was saved with {name} {found}, and this run has {current}")


def _part(entry: Entry, name: str, like: Tensor, whose: str) -> Tensor:
    """Return this rank's part of a saved tensor, or raise `UnusableHistory`.

    It may have to be cut here, since torch shards only those tensors of a full state dict that it
    expected.
    """
    if not isinstance(saved := entry.get(name), Tensor):
        raise UnusableHistory(f"the checkpoint lacks {name} for {whose}")
    if saved.dtype == PLACEHOLDER and name != CHECKSUMS:
        raise UnusableHistory(
            f"{name} of {whose} was loaded into a placeholder. Load a distributed checkpoint into "
            "an optimizer that has not stepped"
        )
    is_whole = type(saved) is Tensor and saved.shape == like.shape
    part = part_of(saved, like) if is_whole else local_tensor(saved)
    if part.shape != (shape := local_tensor(like).shape):
        raise UnusableHistory(
            f"{name} of {whose} has shape {tuple(part.shape)} in the checkpoint, but the model "
            f"needs {tuple(shape)}"
        )
    return part
