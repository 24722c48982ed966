"""DeepSpeed's ZeRO 1 and 2, which give their client optimizer one flat master shard per group."""

import gc
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aadl_dist.distributed.layouts import Finish, Layout, Sharding, parameters_of
from aadl_dist.snapshots import keep_attribute

# Where the classes live that hold a client optimizer.
HOLDER_MODULES = tuple(
    f"deepspeed.runtime.{name}" for name in ("engine", "zero", "fp16", "bf16_optimizer")
)
MODEL_PARALLELISM = "tensor, pipeline or expert parallelism"


class DeepSpeedLayout(Layout):
    """DeepSpeed calls `step` once per group, with the others hidden. Here that is one step."""

    can_be_copied = False
    loads_past_hooks = True  # a universal checkpoint is written straight into the groups

    def __init__(self, plain: Layout, wrapper: Any) -> None:
        if obstacle := _obstacle(wrapper):
            raise _refusal(obstacle)
        super().__init__(plain.optimizer, None)
        self._wrapper = weakref.proxy(wrapper)
        self._finish: Finish = _do_nothing
        self._gradients: list[Tensor | None] = []

    @property
    def group(self) -> Any:
        return self._wrapper.dp_process_group

    def devices(self) -> set[torch.device]:
        """With offloading, the master shards are not where the model is."""
        return {flat.device for flat in self._wrapper.bit16_groups_flat}

    def shardings(self, tensors: list[Tensor]) -> dict[int, Sharding]:
        masters = set(map(id, self._wrapper.single_partition_of_fp32_groups))
        across = Sharding.across(self.group)
        found = super().shardings(tensors)
        return {key: across if key in masters else other for key, other in found.items()}

    def publish(self) -> None:
        self._wrapper.update_lp_params()

    def publish_step(self) -> None:
        self.publish()

    def around_step(self, begin: Callable[[], Finish]) -> Finish:
        shown, groups = self.optimizer.param_groups, _hidden_groups()
        if shown[0] is groups[0]:
            # DeepSpeed does not put the groups back after an exception, so then they stay whole.
            self.optimizer.param_groups = groups
            self._finish, self._gradients = begin(), []
            self.optimizer.param_groups = shown
        # DeepSpeed drops each group's gradient before it steps the next.
        self._gradients += [master.grad for master in parameters_of(self.optimizer)]
        return partial(self._finish_whole, groups) if shown[0] is groups[-1] else _do_nothing

    def _finish_whole(self, groups: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = groups
        finish, gradients = self._finish, self._gradients
        self._finish, self._gradients = _do_nothing, []
        with ExitStack() as restore:
            for master, gradient in zip(parameters_of(self.optimizer), gradients, strict=True):
                keep_attribute(restore, master, "grad")
                master.grad = gradient
            finish()


def under_deepspeed(layout: Layout, search_heap: bool = False) -> Layout:
    """DeepSpeed's layout if it has taken the optimizer over, and otherwise the given one.

    It leaves no mark on its client, so only the call stack or the collector's list shows it.
    """
    if "deepspeed" not in sys.modules or isinstance(layout, DeepSpeedLayout):
        return layout
    # The search is slow, and master shards are flat.
    if search_heap and all(parameter.ndim == 1 for parameter in parameters_of(layout.whole)):
        candidates = gc.get_objects()
    else:
        candidates = [frame.f_locals.get("self") for frame in _deepspeed_frames()]
    kinds = {kind for kind in set(map(type, candidates)) if _holds_clients(kind)}
    for holder in candidates:
        if type(holder) not in kinds or vars(holder).get("optimizer") is not layout.optimizer:
            continue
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


def _hidden_groups() -> list[dict[str, Any]]:
    """While DeepSpeed steps one group, only a local variable of its own lists them all."""
    for frame in _deepspeed_frames():
        if groups := frame.f_locals.get("original_param_groups"):
            return groups
    raise RuntimeError(
        "DeepSpeed has taken this optimizer over, so call engine.step() and not its own step(). "
        "If you did, this version of DeepSpeed is not supported: 0.20 is."
    )


def _deepspeed_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith("deepspeed.runtime."):
            yield frame
        frame = frame.f_back


def _do_nothing() -> None:
    pass
