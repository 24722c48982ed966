"""Finding out whether DeepSpeed has taken an optimizer over, and whether its mode is supported."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from aadl_dist.distributed.layouts.base import Layout
from aadl_dist.distributed.layouts.deepspeed_zero2 import Zero2Layout
from aadl_dist.distributed.layouts.deepspeed_zero3 import Zero3Layout
from aadl_dist.workarounds import search_heap

# Where the classes live that hold a client optimizer.
HOLDER_MODULES = tuple(
    f"deepspeed.runtime.{name}" for name in ("engine", "zero", "fp16", "bf16_optimizer")
)
LAYOUTS = {"DeepSpeedZeroOptimizer": Zero2Layout, "DeepSpeedZeroOptimizer_Stage3": Zero3Layout}
MODEL_PARALLELISM = "tensor, pipeline or expert parallelism"


def under_deepspeed(layout: Layout, leads: list[Any]) -> Layout:
    """Return DeepSpeed's layout if it has taken the optimizer over, and otherwise the given one.

    `leads` are the wrappers that `accelerate` was given, and the model, which may be the engine.
    """
    # Every engine sets DeepSpeed's communication up first.
    backend = getattr(sys.modules.get("deepspeed.comm.comm"), "cdb", None)
    if backend is None or layout.has_master_weights:
        return layout

    def holders(candidates: Iterable[Any]) -> list[Any]:
        found = (item for item in candidates if _holds_clients(type(item)))
        return [item for item in found if vars(item).get("optimizer") is layout.optimizer]

    leads = [*leads, *(getattr(lead, "optimizer", None) for lead in leads)]
    for holder in holders(leads) or holders(search_heap(_holds_clients)):
        if not isinstance(holder, torch.nn.Module):
            if obstacle := _obstacle(holder):
                raise _refusal(obstacle)
            return LAYOUTS[type(holder).__name__](layout, holder)
        # The engine itself, at stage 0. Experts that begin equal would be taken for replicas.
        engine: Any = holder
        has_experts = any(getattr(module, "ep_size", 1) > 1 for module in engine.modules())
        if has_experts or engine.seq_dp_world_size != dist.get_world_size():
            raise _refusal(MODEL_PARALLELISM)
    return layout


def _holds_clients(kind: type) -> bool:
    """Return whether this is one of DeepSpeed's classes that wrap the user's optimizer."""
    modules = (str(getattr(base, "__module__", "")) for base in kind.__mro__)
    return any(name.startswith(HOLDER_MODULES) for name in modules) and hasattr(kind, "step")


def _obstacle(wrapper: Any) -> str | None:
    """Return the name of an unsupported mode that DeepSpeed's wrapper is in, or None."""
    name = type(wrapper).__name__
    if name == "BF16_Optimizer":
        return "bfloat16 and a grad_accum_dtype of fp32 below stage 2"
    if name not in LAYOUTS:
        return f"its {name}"
    layout = LAYOUTS[name]
    if any(dist.get_world_size(g) != dist.get_world_size() for g in layout.groups_of(wrapper)):
        return MODEL_PARALLELISM
    if getattr(wrapper, "torch_autocast_gradscaler", None):
        return "float16 torch_autocast, whose scaler may skip a group on one rank"
    return layout.obstacle(wrapper)


def _refusal(obstacle: str) -> ValueError:
    return ValueError(
        f"DeepSpeed cannot be accelerated with {obstacle}. Use ZeRO stage 2 with data "
        "parallelism alone, or FSDP2, or do not call accelerate()."
    )
