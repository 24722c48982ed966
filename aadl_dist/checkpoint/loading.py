"""From a header and entries to a live run. Whatever is wrong costs only the history."""

import json
import warnings

import torch
from torch import Tensor

from aadl_dist.checkpoint.format import (
    CHECKSUMS,
    PREFIX,
    SHOWN,
    Entry,
    SavedHistory,
    UnusableHistory,
)
from aadl_dist.checkpoint.ledger import Ledger
from aadl_dist.checkpoint.migrate import migrate
from aadl_dist.engine.buffers import from_text
from aadl_dist.engine.memory import NoRoomForHistory
from aadl_dist.engine.resuming import Resumption
from aadl_dist.engine.run import Counters, Run
from aadl_dist.engine.swapping import Raw
from aadl_dist.optimizers import parameters_of
from aadl_dist.schema import conform
from aadl_dist.storage.shards import box_of, index_of, local_tensor, shaped_like
from aadl_dist.storage.vectors import Vectors

DAMAGE = (ValueError, TypeError, LookupError, ArithmeticError)


@torch.no_grad()
def load(run: Run, ledger: Ledger, header: str | None, entries: list[Entry]) -> None:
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
    except (UnusableHistory, NoRoomForHistory, *DAMAGE) as error:
        run.restart()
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
    method, model = run.method, run.options.model
    # A type that is only the average can take that from any other.
    if list(method.needs) != ["average"]:
        _expect("a history of the kind", history.saved_as, method.saved_as)
    if any(vector.rows for vector in method.needs.values()):
        _expect("history_depth", history.history_depth, run.options.history_depth)
    _expect("stride", history.stride, method.stride)
    if not history.complete:
        raise UnusableHistory(
            "a parameter had moved without optimizer state, so its part was not saved"
        )
    method.state = conform(method.State, history.method)
    run.average.count, run.average.statistics = (
        history.averaged,
        from_text(history.statistics, model),
    )
    optimizer = run.layout.local_optimizer
    parameters = {id(p): p for p in parameters_of(optimizer)}
    saved = {key: entry for key, entry in zip(parameters, entries, strict=True) if entry}
    run.memory.adopt(None)  # free the old ones first
    vectors, checksums = _load_vectors(run, saved, history.trainable)
    raw, lacks_shown = None, False
    if history.raw is not None:
        slots = {k: views[method.shown] for k, views in vectors.slots().items() if k in checksums}
        weights = {key: slot.clone() for key, slot in slots.items()}
        raw = Raw(weights, from_text(history.raw, model), history.blend)
        lacks_shown = any(SHOWN not in saved[key] for key in slots)
        for key, slot in () if lacks_shown else slots.items():
            slot.copy_(_part(saved[key], SHOWN, shaped_like(parameters[key], slot), "a parameter"))
    run.memory.adopt(vectors, history.trainable)
    method.resume(vectors)
    ledger.note_stepped(optimizer, set(saved))
    run.resume(Resumption(checksums, raw, lacks_shown, run.layout))


def _load_vectors(
    run: Run, saved: dict[int, Entry], trainable: str
) -> tuple[Vectors, dict[int, Tensor]]:
    """With the checksums of the weights that they belong to."""
    shards, optimizer = run.layout.expose_shards(also=saved), run.layout.local_optimizer
    # What was frozen then has no history, even if the loop has yet to freeze it again.
    shards = [shard for shard in shards if trainable[shard.number : shard.number + 1] != "0"]
    # torch.distributed.checkpoint fills our own tensors in place, which spares a second history.
    aliased = (run.memory.aliased_by(entry.get(CHECKSUMS)) for entry in saved.values())
    vectors = next(filter(None, aliased), None)
    # What was displaced by raw weights may alias the very slot that they are about to fill.
    if vectors is None or not vectors.covers(shards) or any(SHOWN in e for e in saved.values()):
        vectors = run.memory.allocate(shards)
    slots, extras, checksums = vectors.slots(), vectors.extras.slots(), {}
    for index, parameter in enumerate(parameters_of(optimizer)):
        views, entry = slots.get(id(parameter)), saved.get(id(parameter), {})
        if not views or not (entry or optimizer.state.get(parameter)):
            continue
        targets = {name: shaped_like(parameter, view) for name, view in views.items()}
        if (own := extras.get(id(parameter))) and not all(PREFIX + name in entry for name in own):
            own.clear()  # not every rank saves them, and their type knows which should have
        for name, target in (targets | (own or {})).items():
            if (view := local_tensor(target)).numel():
                view.copy_(_part(entry, PREFIX + name, target, f"parameter {index}"))
        if views[run.method.shown].numel():
            found = _part(entry, CHECKSUMS, targets[run.method.shown], f"parameter {index}")
            checksums[id(parameter)] = found.to("cpu", torch.uint8, copy=True)
    if not checksums and vectors.filled and optimizer is run.layout.global_optimizer:
        raise UnusableHistory("its tensors are missing from the checkpoint")
    vectors.fill_missing(checksums)
    return vectors, checksums


def _expect(name: str, saved: object, current: object) -> None:
    if saved != current:
        raise UnusableHistory(f"it was saved with {name} {saved}, and this run has {current}")


def _part(entry: Entry, name: str, like: Tensor, whose: str) -> Tensor:
    """This rank's. torch shards only those tensors of a full state dict that it expected."""
    if not isinstance(saved := entry.get(name), Tensor):
        raise UnusableHistory(f"the checkpoint lacks {name} for {whose}")
    is_whole = type(saved) is Tensor and saved.shape == like.shape
    part = saved[index_of(box_of(like))] if is_whole else local_tensor(saved)
    if part.shape != (shape := local_tensor(like).shape):
        raise UnusableHistory(
            f"{name} of {whose} has shape {tuple(part.shape)} in the checkpoint, but the model "
            f"needs {tuple(shape)}"
        )
    return part
