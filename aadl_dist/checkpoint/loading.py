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
    UnusableHistory,
    counters_in,
    history_in,
)
from aadl_dist.checkpoint.ledger import Ledger
from aadl_dist.checkpoint.migrate import migrate
from aadl_dist.engine.buffers import from_text
from aadl_dist.engine.memory import NoRoomForHistory
from aadl_dist.engine.resuming import Resumption
from aadl_dist.engine.run import Run
from aadl_dist.engine.swapping import Raw
from aadl_dist.optimizers import parameters_of
from aadl_dist.schema import conform
from aadl_dist.storage.shards import local_tensor
from aadl_dist.storage.vectors import Vectors

DAMAGE = (ValueError, TypeError, LookupError, ArithmeticError)


@torch.no_grad()
def load(run: Run, ledger: Ledger, header: str | None, entries: list[Entry]) -> None:
    run.load(None, is_lost=header is not None)
    if header is None:
        return
    history = None
    try:
        migrated = migrate(json.loads(header), entries)
        run.load(counters := counters_in(migrated))
        history = history_in(migrated)
        if "lost" in migrated:
            raise UnusableHistory(migrated["lost"])
        if history is not None:
            _expect("stride", counters["schedule"]["stride"], run.schedule.stride)
            _load_history(run, ledger, history, entries)
    except (UnusableHistory, NoRoomForHistory, *DAMAGE) as error:
        run.restart()
        damaged = isinstance(error, DAMAGE)
        reason = f"the checkpoint's header is damaged ({error!r})" if damaged else error
        raw = " It held the raw weights, so training goes on from the model's averaged ones."
        warnings.warn(
            f"aadl_dist: the history restarts, because {reason}."
            f"{raw if history and history['raw'] is not None else ''} "
            "The optimizer's own state was loaded.",
            RuntimeWarning,
            stacklevel=2,
        )


def _load_history(run: Run, ledger: Ledger, history: Entry, entries: list[Entry]) -> None:
    method = run.method
    # A type that is only the average can take that from any other.
    if method.needs:
        _expect("a history of the kind", history["saved_as"], method.saved_as)
    if any(vector.rows for vector in method.needs.values()):
        _expect("history_depth", history["history_depth"], run.options.history_depth)
    if not history["complete"]:
        raise UnusableHistory(
            "a parameter had moved without optimizer state, so its part was not saved"
        )
    state = conform(history["method"], method.schema, method.save())
    run.average.load(history["average"])
    optimizer = run.layout.local_optimizer
    saved = {id(p): e for p, e in zip(parameters_of(optimizer), entries, strict=True) if e}
    run.memory.adopt(None)  # free the old ones first
    vectors, checksums = _load_vectors(run, ledger, saved)
    raw, lacks_shown = None, False
    if history["raw"] is not None:
        slots = {
            key: views[method.shown] for key, views in vectors.slots().items() if key in checksums
        }
        statistics = from_text(history["raw"], run.options.model)
        raw = Raw({key: slot.clone() for key, slot in slots.items()}, statistics)
        lacks_shown = any(SHOWN not in saved[key] for key in slots)
        for key, slot in () if lacks_shown else slots.items():
            slot.copy_(local_tensor(saved[key][SHOWN]))
    run.memory.adopt(vectors, history["trainable"])
    method.load(state)
    ledger.note_stepped(optimizer, set(saved))
    run.resume(Resumption(checksums, raw, lacks_shown, run.layout))


def _load_vectors(
    run: Run, ledger: Ledger, saved: dict[int, Entry]
) -> tuple[Vectors, dict[int, Tensor]]:
    """With the checksums of the weights that they belong to."""
    shards, optimizer = run.layout.expose_shards(also=saved), run.layout.local_optimizer
    # torch.distributed.checkpoint fills our own tensors in place, which spares a second history.
    aliased = (ledger.aliased_by(entry.get(CHECKSUMS)) for entry in saved.values())
    vectors = next(filter(None, aliased), None)
    # What was displaced by raw weights may alias the very slot that they are about to fill.
    if vectors is None or not vectors.covers(shards) or any(SHOWN in e for e in saved.values()):
        vectors = run.memory.allocate(shards)
    slots, extras, checksums = vectors.slots(), vectors.extra_slots(), {}
    for index, parameter in enumerate(parameters_of(optimizer)):
        views, entry = slots.get(id(parameter)), saved.get(id(parameter), {})
        if not views or not (entry or optimizer.state.get(parameter)):
            continue
        shape = views[run.method.shown].shape
        for name, view in (views | extras.get(id(parameter), {})).items():
            if (view := local_tensor(view)).numel():
                view.copy_(_slot(entry, PREFIX + name, view.shape, index))
        if shape.numel():
            found = _slot(entry, CHECKSUMS, shape, index)
            checksums[id(parameter)] = found.to("cpu", torch.uint8, copy=True)
    if not checksums and vectors.filled and optimizer is run.layout.global_optimizer:
        raise UnusableHistory("its tensors are missing from the checkpoint")
    vectors.fill_missing(checksums)
    return vectors, checksums


def _expect(name: str, saved: object, current: object) -> None:
    if saved != current:
        raise UnusableHistory(f"it was saved with {name} {saved}, and this run has {current}")


def _slot(entry: Entry, name: str, shape: torch.Size, index: int) -> Tensor:
    if not isinstance(entry.get(name), Tensor):
        raise UnusableHistory(f"the checkpoint lacks {name} for parameter {index}")
    saved = local_tensor(entry[name])
    if saved.shape != shape:
        raise UnusableHistory(
            f"{name} of parameter {index} has shape {tuple(saved.shape)} in the checkpoint, but "
            f"the model needs {tuple(shape)}"
        )
    return saved
