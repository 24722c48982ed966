"""DeepSpeed's ZeRO 1 and 2, which give their client optimizer one flat master shard per group."""

import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aadl_dist.distributed.layouts.base import Layout, Sharding, Update
from aadl_dist.optimizers import parameters_of
from aadl_dist.workarounds import search_heap

# Where the classes live that hold a client optimizer.
HOLDER_MODULES = tuple(
    f"deepspeed.runtime.{name}" for name in ("engine", "zero", "fp16", "bf16_optimizer")
)
MODEL_PARALLELISM = "tensor, pipeline or expert parallelism"


class DeepSpeedLayout(Layout):
    """DeepSpeed calls `step` once per group, with the others hidden. Here that is one step."""

    can_be_copied = False
    publishes_together = has_master_weights = True
    loads_past_hooks = True  # a universal checkpoint is written straight into the groups

    def __init__(self, plain: Layout, wrapper: Any) -> None:
        if obstacle := _obstacle(wrapper):
            raise _refusal(obstacle)
        super().__init__(plain.optimizer, None)
        self._wrapper = weakref.proxy(wrapper)
        self.groups = plain.groups
        self._update: Update | None = None
        self._index = 0
        self._gradients: list[Tensor | None] = []

    @property
    def group(self) -> Any:
        return self._wrapper.dp_process_group

    def devices(self) -> set[torch.device]:
        """With offloading, the master shards are not where the model is."""
        return {flat.device for flat in self._wrapper.bit16_groups_flat}

    def shardings(self, tensors: list[Tensor]) -> dict[int, Sharding]:
        masters = set(map(id, self._wrapper.single_partition_of_fp32_groups))
        across = replace(Sharding.across(self.group), is_flat=True)
        found = super().shardings(tensors)
        return {key: across if key in masters else other for key, other in found.items()}

    def publish(self) -> None:
        self._wrapper.update_lp_params()

    def begin_step(self, begin: Callable[[], Update | None]) -> Update | None:
        shown = self.optimizer.param_groups
        places = [index for index, group in enumerate(self.groups) if group is shown[0]]
        if shown is self.groups or not places:
            raise RuntimeError(
                "DeepSpeed has taken this optimizer over, so call engine.step() and not its own "
                "step(). If you did, do not replace its param_groups after accelerate()."
            )
        (self._index,) = places
        if self._index == 0:
            # DeepSpeed does not put the groups back after an exception, so then they stay whole.
            self.optimizer.param_groups = self.groups
            self._update, self._gradients = begin(), []
            self.optimizer.param_groups = shown
        if self._update is None:
            return None
        # DeepSpeed drops each group's gradient before it steps the next.
        self._gradients += [master.grad for master in parameters_of(self.optimizer)]
        return self

    def before(self, loss: Any, group: int | None = None) -> None:
        assert self._update is not None
        shown, self.optimizer.param_groups = self.optimizer.param_groups, self.groups
        self._update.before(loss, self._index)
        self.optimizer.param_groups = shown

    def after(self) -> None:
        if self._update is None or self._index < len(self.groups) - 1:
            return
        self.optimizer.param_groups = self.groups
        update, gradients = self._update, self._gradients
        self._update, self._gradients = None, []
        with ExitStack() as restore:
            for master, gradient in zip(parameters_of(self.optimizer), gradients, strict=True):
                restore.callback(setattr, master, "grad", master.grad)
                master.grad = gradient
            update.after()

    def clean_up(self) -> None:
        if self._update is not None:
            self._update.clean_up()


def under_deepspeed(layout: Layout, leads: list[Any]) -> Layout:
    """DeepSpeed's layout if it has taken the optimizer over, and otherwise the given one.

    `leads` are the wrappers that `accelerate` was given, and the model, which may be the engine.
    """
    # Every engine sets DeepSpeed's communication up first.
    backend = getattr(sys.modules.get("deepspeed.comm.comm"), "cdb", None)
    if backend is None or isinstance(layout, DeepSpeedLayout):
        return layout

    def holders(candidates: Iterable[Any]) -> list[Any]:
        found = (item for item in candidates if _holds_clients(type(item)))
        return [item for item in found if vars(item).get("optimizer") is layout.optimizer]

    leads = [*leads, *(getattr(lead, "optimizer", None) for lead in leads)]
    for holder in holders(leads) or holders(search_heap(_holds_clients)):
        if not isinstance(holder, torch.nn.Module):
            return DeepSpeedLayout(layout, holder)
        # The engine itself, at stage 0. Experts that begin equal would be taken for replicas.
        engine: Any = holder
        has_experts = any(getattr(module, "ep_size", 1) > 1 for module in engine.modules())
        if has_experts or engine.seq_dp_world_size != dist.get_world_size():
            raise _refusal(MODEL_PARALLELISM)
    return layout


def _holds_clients(kind: type) -> bool:
    modules = (str(getattr(base, "__module__", "")) for base in kind.__mro__)
    return any(name.startswith(HOLDER_MODULES) for name in modules) and hasattr(kind, "step")


def _obstacle(wrapper: Any) -> str | None:
    name = type(wrapper).__name__
    if name == "BF16_Optimizer":
        return "bfloat16 and a grad_accum_dtype of fp32 below stage 2"
    if name != "DeepSpeedZeroOptimizer":
        return f"its {name}"
    if any(dist.get_world_size(g) != dist.get_world_size() for g in wrapper.real_dp_process_group):
        return MODEL_PARALLELISM
    if getattr(wrapper, "torch_autocast_gradscaler", None):
        return "float16 torch_autocast, whose scaler may skip a group on one rank"
    return None


def _refusal(obstacle: str) -> ValueError:
    return ValueError(
        f"DeepSpeed cannot be accelerated with {obstacle}. Use ZeRO stage 2 with data "
        "parallelism alone, or FSDP2, or do not call accelerate()."
    )
