"""From a live cycle to a header and one entry per parameter."""

import json

import torch
from torch import Tensor

from aadl_dist.checkpoint.format import CHECKSUMS, PREFIX, VERSION, Entry
from aadl_dist.checkpoint.ledger import Ledger
from aadl_dist.distributed.layouts.fsdp import is_flattened
from aadl_dist.engine.cycle import Cycle
from aadl_dist.optimizers import parameters_of
from aadl_dist.storage.checksums import element_checksums
from aadl_dist.storage.shards import real_view, shaped_like, with_own_storage


def save_header(cycle: Cycle, ledger: Ledger, with_history: bool) -> str:
    history = None
    vectors = cycle.memory.vectors_to_save(cycle.layout) if with_history else None
    if vectors and cycle.has_history:
        left_out = ledger.left_out(cycle.layout.local_optimizer, cycle.tally.steps > 0)
        just_loaded = cycle.memory.expected_checksums is not None
        history = {
            "history_depth": cycle.options.history_depth,
            "complete": just_loaded or not vectors.have_moved(left_out),
            "average": cycle.average.save(),
            "saved_as": cycle.method.saved_as,
            "method": cycle.method.save(),
        }
    return json.dumps({"version": VERSION, **cycle.save(), "history": history})


@torch.inference_mode(False)
@torch.no_grad()
def save_entries(cycle: Cycle, ledger: Ledger, with_history: bool) -> list[Entry]:
    """For each parameter that this rank steps, in order: views of its vectors."""
    parameters = list(parameters_of(cycle.layout.local_optimizer))
    left_out = ledger.left_out(cycle.layout.local_optimizer, cycle.tally.steps > 0)
    if not with_history or left_out.issuperset(map(id, parameters)):
        return [{} for _ in parameters]
    vectors = cycle.memory.vectors_to_save(cycle.layout)
    if vectors is None:
        # torch.distributed.checkpoint loads only the keys that a fresh optimizer shows.
        vectors = cycle.memory.allocate(cycle.layout.expose_shards())
        # A partial load leaves these values to parameters that never moved, and so were not saved.
        vectors.fill_missing()
    slots, extras = vectors.slots(), vectors.extra_slots()

    def entry(parameter: Tensor) -> Entry:
        tensors = {PREFIX + name: view for name, view in slots[id(parameter)].items()}
        tensors[CHECKSUMS] = _checksums(cycle, parameter)
        if is_flattened(parameter):
            # FSDP1 gathers a parameter's state in one buffer, of one dtype.
            tensors = {name: tensor.to(parameter.dtype) for name, tensor in tensors.items()}
        tensors = {name: shaped_like(parameter, with_own_storage(t)) for name, t in tensors.items()}
        ledger.note_export(tensors[CHECKSUMS], vectors)
        own = extras.get(id(parameter), {})
        return tensors | {PREFIX + name: with_own_storage(t) for name, t in own.items()}

    return [entry(p) if id(p) in slots and id(p) not in left_out else {} for p in parameters]


def save_everything(cycle: Cycle, ledger: Ledger) -> tuple[str, list[Entry]]:
    """Whatever `save_history` says: for copies and for replicas."""
    exists = cycle.memory.vectors_to_save(cycle.layout) is not None
    return save_header(cycle, ledger, exists), save_entries(cycle, ledger, exists)


def _checksums(cycle: Cycle, parameter: Tensor) -> Tensor:
    loaded = (cycle.memory.expected_checksums or {}).get(id(parameter))
    if loaded is not None:
        return loaded.to(parameter.device, copy=True)
    return element_checksums(cycle.average.raw_weights.get(id(parameter), real_view(parameter)))
