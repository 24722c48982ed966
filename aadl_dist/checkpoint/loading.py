"""From a header and entries to a live cycle. Whatever is wrong costs only the history."""

import json
import warnings
from zipfile import BadZipFile

import torch
from torch import Tensor

from aadl_dist.checkpoint.format import CHECKSUMS, PREFIX, Entry, UnusableHistory, validate
from aadl_dist.checkpoint.ledger import Ledger
from aadl_dist.checkpoint.migrate import migrate
from aadl_dist.engine.cycle import Cycle
from aadl_dist.optimizers import parameters_of
from aadl_dist.schema import conform
from aadl_dist.storage.shards import local_tensor

DAMAGE = (ValueError, TypeError, LookupError, ArithmeticError, BadZipFile, EOFError)


@torch.no_grad()
def load(cycle: Cycle, ledger: Ledger, header: str | None, entries: list[Entry]) -> None:
    cycle.load(None)
    if header is None:
        return
    try:
        counters, history = validate(migrate(json.loads(header), entries))
        cycle.load(counters)
        if history is not None:
            _expect("stride", counters["schedule"]["stride"], cycle.schedule.stride)
            _load_history(cycle, ledger, history, entries)
    except (UnusableHistory, *DAMAGE) as error:
        cycle.restart()
        damaged = not isinstance(error, UnusableHistory)
        reason = f"the checkpoint's header is damaged ({error!r})" if damaged else error
        warnings.warn(
            f"aadl_dist: the history restarts, because {reason}. The optimizer's own state was "
            "loaded.",
            RuntimeWarning,
            stacklevel=2,
        )


def _load_history(cycle: Cycle, ledger: Ledger, history: Entry, entries: list[Entry]) -> None:
    method = cycle.method
    _expect("a history of the kind", history["saved_as"], method.saved_as)
    _expect("history_depth", history["history_depth"], cycle.options.history_depth)
    if not history["complete"]:
        raise UnusableHistory(
            "a parameter had moved without optimizer state, so its part was not saved"
        )
    state = conform(history["method"], method.schema, method.save())
    cycle.average.load(history["average"])
    _load_vectors(cycle, ledger, entries)
    method.load(state)


def _load_vectors(cycle: Cycle, ledger: Ledger, entries: list[Entry]) -> None:
    layout, owner = cycle.layout, cycle.layout.local_optimizer
    saved = {id(p): entry for p, entry in zip(parameters_of(owner), entries, strict=True) if entry}
    shards = layout.expose_shards(also=saved)
    cycle.memory.adopt(None)  # free the old ones first
    # torch.distributed.checkpoint fills our own tensors in place, which spares a second history.
    aliased = (ledger.aliased_by(entry.get(CHECKSUMS)) for entry in saved.values())
    vectors = next(filter(None, aliased), None)
    if vectors is None or not vectors.covers(shards):
        vectors = cycle.memory.allocate(shards)
    slots, extras, checksums = vectors.slots(), vectors.extra_slots(), {}
    for index, (parameter, entry) in enumerate(zip(parameters_of(owner), entries, strict=True)):
        views = slots.get(id(parameter))
        if not views or not (entry or owner.state.get(parameter)):
            continue
        shape = views[cycle.method.shown].shape
        for name, view in (views | extras.get(id(parameter), {})).items():
            if (view := local_tensor(view)).numel():
                view.copy_(_slot(entry, PREFIX + name, view.shape, index))
        if shape.numel():
            found = _slot(entry, CHECKSUMS, shape, index)
            checksums[id(parameter)] = found.to("cpu", torch.uint8, copy=True)
    if not checksums and vectors.filled and owner is layout.global_optimizer:
        raise UnusableHistory("its tensors are missing from the checkpoint")
    vectors.fill_missing(checksums)
    cycle.memory.adopt(vectors, checksums)
    ledger.note_stepped(owner, set(saved))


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
