"""Adding our keys to an optimizer's state dict on a save, and removing them on a load."""

import weakref
from typing import Any

from torch.optim import Optimizer

from aadl_dist.checkpoint.format import HEADER, PREFIX, Entry, ours, theirs
from aadl_dist.checkpoint.ledger import Ledger
from aadl_dist.checkpoint.loading import load
from aadl_dist.checkpoint.saving import save_entries, save_header
from aadl_dist.engine.run import Run
from aadl_dist.optimizers import parameters_of
from aadl_dist.workarounds import state_dict_being_set


class Hooks:
    """Registers and implements the state-dict hooks of one accelerated optimizer."""

    def __init__(self, run: Run, ledger: Ledger) -> None:
        self._run, self._ledger = run, ledger
        self._taken: tuple[str | None, list[Entry]] = (None, [])
        self.take_over()
        whole, owner = run.layout.global_optimizer, run.layout.local_optimizer
        self._handles = [
            owner.register_state_dict_post_hook(self._add_entries),
            whole.register_state_dict_post_hook(self._add_header),
            whole.register_load_state_dict_pre_hook(self._take),
            whole.register_load_state_dict_post_hook(self._finish_load),
        ]
        # An optimizer's own versions of these may run no hooks, as in bitsandbytes.
        self._overrides = {}
        for name, stand_in in (
            ("state_dict", self._state_dict),
            ("load_state_dict", self._load_state_dict),
        ):
            if whole is owner and getattr(type(whole), name) is not getattr(Optimizer, name):
                self._overrides[name] = vars(whole)[name] = _weakly(stand_in)
        self._is_loading = False

    def _state_dict(self, *args: Any, **kwargs: Any) -> Entry:
        """Call the optimizer's own `state_dict`, and add our keys if it ran no hooks."""
        whole = self._run.layout.global_optimizer
        saved = type(whole).state_dict(whole, *args, **kwargs)
        if _is_usual(saved) and not any(HEADER in group for group in saved["param_groups"]):
            saved = saved | {
                "state": dict(saved["state"]),
                "param_groups": [*saved["param_groups"]],
            }
            self._add_entries(whole, saved)
            self._add_header(whole, saved)
        return saved

    def _load_state_dict(self, state_dict: Entry, *args: Any, **kwargs: Any) -> Any:
        """Call the optimizer's own `load_state_dict` without our keys, and then load those."""
        whole = self._run.layout.global_optimizer
        self._is_loading = _is_usual(state_dict)
        try:
            plain = self._strip(whole, state_dict) if self._is_loading else state_dict
            result = type(whole).load_state_dict(whole, plain, *args, **kwargs)
        finally:
            was_loading, self._is_loading = self._is_loading, False
        if was_loading:
            self._finish_load(whole)
        return result

    def take_over(self) -> None:
        """Load a checkpoint that bypassed us, as one loaded before `accelerate` does."""
        groups = self._run.layout.global_optimizer.param_groups
        owner = self._run.layout.local_optimizer
        if groups and HEADER in groups[0]:
            taken = groups[0][HEADER], [ours(owner.state.get(p)) for p in parameters_of(owner)]
            self._purge()
            self._load(*taken)

    def remove(self) -> None:
        """Remove the hooks, and any of our keys in the optimizer's live state."""
        while self._handles:
            self._handles.pop().remove()
        for name in self._overrides:
            vars(self._run.layout.global_optimizer).pop(name, None)
        self._purge()

    def _add_entries(self, _: Optimizer, state_dict: Entry) -> None:
        state = state_dict["state"]
        entries = save_entries(self._run, self._ledger, self._run.options.save_history)
        for key, entry in zip(_keys(state_dict), entries, strict=True):
            if entry:
                # A new dict, because the one in `state` is the optimizer's live one.
                state[key] = {**state.get(key, {}), **entry}

    def _add_header(self, _: Optimizer, state_dict: Entry) -> None:
        if groups := state_dict["param_groups"]:
            header = save_header(self._run, self._ledger, self._run.options.save_history)
            groups[0] = {**groups[0], HEADER: header}

    def _take(self, whole: Optimizer, state_dict: Entry) -> Entry:
        return state_dict if self._is_loading else self._strip(whole, state_dict)

    def _strip(self, whole: Optimizer, state_dict: Entry) -> Entry:
        """Return the state dict without our keys, which are kept for `_finish_load`.

        If they stayed in, torch would cast our tensors to the parameter's dtype.
        """
        state, groups = _with_dropped_keys(state_dict["state"], state_dict["param_groups"])
        keys = dict(zip(map(id, parameters_of(whole)), _keys(state_dict), strict=False))
        local = parameters_of(self._run.layout.local_optimizer)
        entries = [ours(state.get(keys[id(p)])) if id(p) in keys else {} for p in local]
        # Otherwise torch refuses the checkpoint, and `_finish_load` never comes to release it.
        if [len(g["params"]) for g in groups] == [len(g["params"]) for g in whole.param_groups]:
            self._taken = (groups[0].get(HEADER) if groups else None, entries)
        stripped = {key: theirs(entry) if ours(entry) else entry for key, entry in state.items()}
        return {**state_dict, "state": stripped, "param_groups": [theirs(g) for g in groups]}

    def _finish_load(self, _: Optimizer) -> None:
        """Load what `_strip` has kept, now that the optimizer has loaded its own state."""
        if self._is_loading:
            return
        taken, self._taken = self._taken, (None, [])
        self._purge()
        self._run.layout.note_load()
        self._run.notice_takeover()
        self._load(*taken)

    def _load(self, header: str | None, entries: list[Entry]) -> None:
        load(self._run, self._ledger, header, entries)
        # DeepSpeed fills its master weights only after the optimizer's state.
        if not self._run.layout.has_master_weights:
            self._run.put_raw_back()

    def _purge(self) -> None:
        """Remove our keys from the live state, where a plain or ZeRO load has copied them."""
        for optimizer in (self._run.layout.global_optimizer, self._run.layout.local_optimizer):
            for entry in (*optimizer.param_groups, *optimizer.state.values()):
                for key in ours(entry):
                    del entry[key]
            for parameter in [p for p, entry in optimizer.state.items() if entry == {}]:
                del optimizer.state[parameter]


def _with_dropped_keys(state: Entry, groups: list[Entry]) -> tuple[Entry, list[Entry]]:
    """Return the state and groups with any of our keys that torch has dropped.

    From a flattened state dict, torch passes on only the keys that the live optimizer has.
    """
    names = groups[0]["params"] if groups and HEADER not in groups[0] else []
    flattened = state_dict_being_set() if names and isinstance(names[0], str) else None
    if not flattened or (header := flattened.get(f"param_groups.{names[0]}.{HEADER}")) is None:
        return state, groups
    state = dict(state)
    for key, value in flattened.items():
        owner, _, name = key.removeprefix("state.").rpartition(".")
        if name.startswith(PREFIX) and owner in state:
            state[owner] = state[owner] | {name: value}
    return state, [groups[0] | {HEADER: header}, *groups[1:]]


def _weakly(method: Any) -> Any:
    reference = weakref.WeakMethod(method)
    return lambda *args, **kwargs: reference()(*args, **kwargs)  # type: ignore[misc]


def _is_usual(state_dict: Any) -> bool:
    """Return whether a state dict has torch's own form.

    A wrapper that nests it leaves the inner one to torch's method, which runs the hooks.
    """
    return isinstance(state_dict, dict) and {"state", "param_groups"} <= state_dict.keys()


def _keys(state_dict: Entry) -> list[Any]:
    return [key for group in state_dict["param_groups"] for key in group["params"]]
