"""Things that torch and the frameworks offer no public way to do. Each says why it is needed."""

import gc
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _composable_state
from torch.utils.hooks import RemovableHandle


def search_heap(is_wanted: Callable[[type], bool]) -> list[Any]:
    """Return all live objects whose class satisfies `is_wanted`.

    No parameter refers to its FSDP1 module, and no optimizer to its DeepSpeed engine. The search
    takes a good part of a second, so it is the last resort where `model` does not lead to them.
    """
    everything = gc.get_objects()
    kinds = set(filter(is_wanted, set(map(type, everything))))
    return [item for item in everything if type(item) in kinds]


def fully_sharded_modules() -> list[nn.Module]:
    """Return all FSDP2 modules from torch's table, since no parameter refers to its module."""
    return list(_composable_state._module_state_mapping)


def callers() -> Iterator[FrameType]:
    """Return the frames of the call stack, from the innermost outwards.

    Only the caller tells `set_optimizer_state_dict`'s template from a save, and nothing that
    Hugging Face's Trainer gives a callback refers to the Trainer.
    """
    return (frame for frame, _ in traceback.walk_stack(None))


def state_dict_being_set() -> dict[str, Any] | None:
    """Return the state dict of a running `set_optimizer_state_dict` call, or else None."""
    frames = (frame for frame in callers() if frame.f_code.co_name == "_load_optim_state_dict")
    return next((frame.f_locals["state_dict"] for frame in frames), None)


def before_any_forward(action: Callable[[nn.Module], object]) -> RemovableHandle:
    """Call `action` with every module that is about to run, until the handle is removed.

    An optimizer does not know its modules, so a loss trial and a resume have to watch them all.
    """
    hook = torch.compiler.disable(lambda module, _: action(module) and None)
    return nn.modules.module.register_module_forward_pre_hook(hook)


def is_profiling() -> bool:
    """Return whether a profiler is recording.

    `record_function` costs a tenth of a small model's step even if none is.
    """
    return torch.autograd._profiler_enabled()


def autograd_clock() -> int:
    """Return a count that rises with each operation that autograd records in this thread."""
    return torch.autograd._get_sequence_nr()


def register_twin(private: Any, group: Any) -> None:
    """Tell torch that the process group `private` has the same ranks as `group`.

    `new_group` needs every rank of the world, so ours is made by hand. torch looks a group's ranks
    up even when it is given the rank within the group.
    """
    known_ranks = dist.distributed_c10d._world.pg_group_ranks
    known_ranks[private] = known_ranks[group]
    weakref.finalize(group, known_ranks.pop, private, None)
