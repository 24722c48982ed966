"""The accelerator's state inside the optimizer's `state_dict`. See docs/checkpoints.md.

Tensors go into each parameter's own entry and the rest into the first parameter group: these are
the only places that ZeRO's consolidation and torch.distributed.checkpoint carry and reshard.
"""

import json
import warnings
from dataclasses import asdict
from typing import Any
from zipfile import BadZipFile

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from aadl_dist.accelerator import Accelerator
from aadl_dist.averaging import BufferAverage
from aadl_dist.distributed.fsdp import is_flattened
from aadl_dist.distributed.layouts import parameters_of
from aadl_dist.fingerprints import element_marks
from aadl_dist.guards import Guard
from aadl_dist.history import Cursor, History
from aadl_dist.progress import Progress
from aadl_dist.shards import local_tensor, real_view, shaped_like, with_own_storage

FORMAT_VERSION = 1
HEADER = "aadl_dist"
PREFIX = "aadl_dist_"
MARKS = PREFIX + "marks"

Entry = dict[str, Any]


class UnusableHistory(Exception):
    """Says why, for the warning."""


def export_header(accelerator: Accelerator, with_history: bool) -> str:
    """One string is one leaf for torch.distributed.checkpoint, whatever a format puts in it."""
    history = accelerator.history_to_save() if with_history else None
    just_loaded = accelerator.unchecked_marks is not None
    progress = asdict(accelerator.progress)
    progress["bytes_exchanged"] = accelerator.stats().bytes_exchanged
    header = {
        "version": FORMAT_VERSION,
        "history_depth": accelerator.options.history_depth,
        "progress": progress,
        "guard": asdict(accelerator.guard),
        "cursor": asdict(history.cursor if history else Cursor()),
        "complete": history is None or just_loaded or not history.has_moved(_left_out(accelerator)),
        "buffers": accelerator.buffers.as_text() if history else "",
    }
    return json.dumps(header)


@torch.inference_mode(False)
@torch.no_grad()
def export_entries(accelerator: Accelerator, with_history: bool) -> list[Entry]:
    """For each parameter that this rank steps, in order: views of its history."""
    parameters, left_out = list(parameters_of(accelerator.layout.owner)), _left_out(accelerator)
    if not with_history or left_out.issuperset(map(id, parameters)):
        return [{} for _ in parameters]
    history = accelerator.history_to_save()
    if history is None:
        # torch.distributed.checkpoint loads only the keys that a fresh optimizer shows.
        history = History(accelerator.layout.shards(), accelerator.options)
        # A partial load leaves these values to parameters that never moved, and so were not saved.
        history.claim({})
    slots = history.slots()

    def entry(parameter: Tensor) -> Entry:
        tensors = {PREFIX + name: view for name, view in slots[id(parameter)].items()}
        tensors[MARKS] = _marks(accelerator, parameter)
        if is_flattened(parameter):
            # FSDP1 gathers a parameter's state in one buffer, of one dtype.
            tensors = {name: tensor.to(parameter.dtype) for name, tensor in tensors.items()}
        tensors = {name: shaped_like(parameter, with_own_storage(t)) for name, t in tensors.items()}
        accelerator.exports[tensors[MARKS]] = history
        return tensors

    return [entry(p) if id(p) in slots and id(p) not in left_out else {} for p in parameters]


def export(accelerator: Accelerator) -> tuple[str, list[Entry]]:
    """Everything, whatever `save_history` says: for copies and for replicas."""
    exists = accelerator.history_to_save() is not None
    return export_header(accelerator, exists), export_entries(accelerator, exists)


@torch.no_grad()
def restore(accelerator: Accelerator, header: str | None, entries: list[Entry]) -> None:
    """The inverse of `export`. Whatever is wrong with the checkpoint costs only the history."""
    accelerator.resume(Progress())
    if header is None:
        return
    try:
        saved = _parse(header)
        stride, regime = saved["progress"].stride, saved["progress"].regime
        accelerator.resume(saved["progress"])
        if saved["cursor"].averaged:
            _expect("history_depth", saved["history_depth"], accelerator.options.history_depth)
            _expect("stride", stride, accelerator.progress.stride)
            if not saved["complete"]:
                raise UnusableHistory(
                    "a parameter had moved without optimizer state, so its part was not saved"
                )
            _restore_history(accelerator, saved["cursor"], entries)
            accelerator.guard, accelerator.progress.regime = saved["guard"], regime
            accelerator.buffers.values = saved["buffers"]
    except UnusableHistory as reason:
        accelerator.restart()
        warnings.warn(
            f"aadl_dist: the history restarts, because {reason}. The optimizer's own state was "
            "loaded.",
            RuntimeWarning,
            stacklevel=2,
        )


def take_over(accelerator: Accelerator) -> None:
    """Restore a checkpoint that bypassed our hooks, as one loaded before `accelerate` does."""
    whole = accelerator.layout.whole
    if whole.param_groups and HEADER in whole.param_groups[0]:
        owner = accelerator.layout.owner
        entries = [_ours(owner.state.get(p)) for p in parameters_of(owner)]
        header = whole.param_groups[0][HEADER]
        purge(accelerator)
        restore(accelerator, header, entries)


def install_hooks(accelerator: Accelerator) -> list[RemovableHandle]:
    whole, owner = accelerator.layout.whole, accelerator.layout.owner
    hooks = _Hooks(accelerator)
    return [
        owner.register_state_dict_post_hook(hooks.add_entries),
        whole.register_state_dict_post_hook(hooks.add_header),
        whole.register_load_state_dict_pre_hook(hooks.take),
        whole.register_load_state_dict_post_hook(hooks.finish_load),
    ]


def purge(accelerator: Accelerator) -> None:
    """Remove our keys from the live state, where a plain or ZeRO load has copied them."""
    for optimizer in (accelerator.layout.whole, accelerator.layout.owner):
        for entry in (*optimizer.param_groups, *optimizer.state.values()):
            for key in _ours(entry):
                del entry[key]
        for parameter in [p for p, entry in optimizer.state.items() if entry == {}]:
            del optimizer.state[parameter]


class _Hooks:
    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._with_history = accelerator.options.save_history
        self._taken: tuple[str | None, list[Entry]] = (None, [])

    def add_entries(self, _: Optimizer, state_dict: Entry) -> None:
        state = state_dict["state"]
        for key, entry in zip(
            _keys(state_dict), export_entries(self._accelerator, self._with_history), strict=True
        ):
            if entry:
                # A new dict, because the one in `state` is the optimizer's live one.
                state[key] = {**state.get(key, {}), **entry}

    def add_header(self, _: Optimizer, state_dict: Entry) -> None:
        groups = state_dict["param_groups"]
        if groups:
            groups[0] = {**groups[0], HEADER: export_header(self._accelerator, self._with_history)}

    def take(self, whole: Optimizer, state_dict: Entry) -> Entry:
        """Lift our keys out, or torch would cast them to the parameter's dtype."""
        state, groups = state_dict["state"], state_dict["param_groups"]
        keys = dict(zip(map(id, parameters_of(whole)), _keys(state_dict), strict=False))
        owned = parameters_of(self._accelerator.layout.owner)
        entries = [_ours(state.get(keys.get(id(parameter)))) for parameter in owned]
        # Otherwise torch refuses the checkpoint, and `finish_load` never comes to release it.
        if [len(g["params"]) for g in groups] == [len(g["params"]) for g in whole.param_groups]:
            self._taken = (groups[0].get(HEADER) if groups else None, entries)
        stripped = {key: _theirs(entry) if _ours(entry) else entry for key, entry in state.items()}
        return {**state_dict, "state": stripped, "param_groups": [_theirs(g) for g in groups]}

    def finish_load(self, _: Optimizer) -> None:
        taken, self._taken = self._taken, (None, [])
        purge(self._accelerator)
        restore(self._accelerator, *taken)


def _left_out(accelerator: Accelerator) -> set[int]:
    """The ids of parameters that get no entry: Adam takes any for a finished initialisation."""
    owner, stateless = accelerator.layout.owner, accelerator.stateless
    if isinstance(owner, torch.optim.SGD):
        tolerant = bool(stateless or accelerator.progress.steps or owner.state)
    else:
        tolerant = bool(stateless) and not any(owner.state.values())
    if tolerant:
        return set()
    return {id(p) for p in parameters_of(owner) if not owner.state.get(p)} - stateless


def _marks(accelerator: Accelerator, parameter: Tensor) -> Tensor:
    marks = (accelerator.unchecked_marks or {}).get(id(parameter))
    if marks is not None:
        return marks.to(parameter.device, copy=True)
    return element_marks(accelerator.unaveraged_weights.get(id(parameter), real_view(parameter)))


def _parse(text: Any) -> Entry:
    try:
        saved = json.loads(text)
        if saved["version"] > FORMAT_VERSION:
            raise UnusableHistory(
                f"the checkpoint has format version {saved['version']}, and this release reads up "
                f"to {FORMAT_VERSION}: upgrade aadl_dist"
            )
        parts = {"progress": Progress, "guard": Guard, "cursor": Cursor}
        return {
            **{name: saved[name] for name in ("history_depth", "complete")},
            **{name: cls(**saved[name]) for name, cls in parts.items()},
            "buffers": BufferAverage.from_text(saved["buffers"]),
        }
    except (ValueError, TypeError, KeyError, BadZipFile) as error:
        raise UnusableHistory(f"the checkpoint's header is damaged ({error!r})") from error


def _expect(name: str, saved: int, current: int) -> None:
    if saved != current:
        raise UnusableHistory(f"it was saved with {name} {saved}, and this run has {current}")


def _restore_history(accelerator: Accelerator, cursor: Cursor, entries: list[Entry]) -> None:
    owner = accelerator.layout.owner
    accelerator.layout.expose_shards()
    saved = {id(p): entry for p, entry in zip(parameters_of(owner), entries, strict=True) if entry}
    shards = accelerator.layout.shards(also=saved)
    accelerator.history = None  # free the old one first
    # torch.distributed.checkpoint fills our own tensors in place, which spares a second history.
    aliased = (
        accelerator.exports.get(entry[MARKS])
        for entry in saved.values()
        if isinstance(entry.get(MARKS), Tensor)
    )
    history = next(filter(None, aliased), None)
    if history is None or not history.covers(shards):
        history = History(shards, accelerator.options)
    slots = history.slots()
    marks = {}
    for index, (parameter, entry) in enumerate(zip(parameters_of(owner), entries, strict=True)):
        views = slots.get(id(parameter))
        if not views or not views["anchor"].numel():
            continue
        if not (entry or owner.state.get(parameter)):
            for view in views.values():
                view.zero_()
            continue
        for name, view in views.items():
            view.copy_(_slot(entry, PREFIX + name, view.shape, index))
        saved_marks = _slot(entry, MARKS, views["anchor"].shape, index)
        marks[id(parameter)] = saved_marks.to("cpu", torch.uint8, copy=True)
    if not marks and history.nbytes and accelerator.layout.owner is accelerator.layout.whole:
        raise UnusableHistory("its tensors are missing from the checkpoint")
    history.cursor = cursor
    history.recompute_gram()
    accelerator.history = history
    accelerator.stateless.update(saved.keys() - {id(p) for p, e in owner.state.items() if e})
    accelerator.unchecked_marks = marks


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


def _keys(state_dict: Entry) -> list[Any]:
    return [key for group in state_dict["param_groups"] for key in group["params"]]


def _is_ours(key: Any) -> bool:
    return isinstance(key, str) and key.startswith(HEADER)


def _ours(entry: Any) -> Entry:
    return {k: v for k, v in entry.items() if _is_ours(k)} if isinstance(entry, dict) else {}


def _theirs(entry: Entry) -> Entry:
    return {key: value for key, value in entry.items() if not _is_ours(key)}
