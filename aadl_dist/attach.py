"""Taking over an optimizer's `step`, checkpoints and copies, and giving them back."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from aadl_dist import checkpoint
from aadl_dist.accelerator import Accelerator
from aadl_dist.options import Options

ATTRIBUTE = "_aadl_dist"
FRAMEWORKS = ("accelerate", "deepspeed", "lightning", "lightning_fabric", "pytorch_lightning")


class Attachment:
    """All that `accelerate` adds to an optimizer. It refers to the optimizer only weakly."""

    def __init__(self, optimizer: Optimizer, options: Options) -> None:
        self.accelerator: Accelerator | None = Accelerator(optimizer, options)
        self._earlier_step = vars(optimizer).get("step")
        checkpoint.take_over(self.accelerator)
        self._hooks = checkpoint.install_hooks(self.accelerator)
        self._step = _make_step(optimizer, weakref.ref(self), self._earlier_step)
        reduce = functools.partial(_reduce, weakref.ref(optimizer))
        vars(optimizer).update({ATTRIBUTE: self, "step": self._step, "__reduce_ex__": reduce})

    def remove(self, optimizer: Optimizer) -> None:
        for hook in self._hooks:
            hook.remove()
        # If a scheduler has wrapped our step since, it stays in that chain and only passes on.
        if self.accelerator is not None:
            checkpoint.purge(self.accelerator)
        self.accelerator = None
        attributes = vars(optimizer)
        del attributes[ATTRIBUTE], attributes["__reduce_ex__"]
        if attributes.get("step") is self._step:
            del attributes["step"]
            if self._earlier_step is not None:
                attributes["step"] = self._earlier_step


def unwrap(optimizer: Any) -> Optimizer:
    """The torch optimizer inside Accelerate's, DeepSpeed's or Lightning's wrapper."""
    while True:
        packages = {cls.__module__.partition(".")[0] for cls in type(optimizer).__mro__}
        inner = getattr(optimizer, "optimizer", None)
        if inner is None or packages.isdisjoint(FRAMEWORKS):
            break
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}"
        )
    return optimizer


def attachment_of(optimizer: Optimizer) -> Attachment | None:
    return vars(optimizer).get(ATTRIBUTE)


def refresh_cached_step(wrapper: Any) -> None:
    """With a scaler, Accelerate's wrapper caches `step` and would put the old one back."""
    if "_optimizer_original_step_method" in vars(wrapper):
        step = wrapper._optimizer_original_step_method = wrapper.optimizer.step
        patch = sys.modules["accelerate.optimizer"].patch_optimizer_step
        wrapper._optimizer_patched_step_method = patch(wrapper, step)


def _make_step(
    optimizer: Optimizer, attachment: Callable[[], Attachment | None], earlier: Any
) -> Callable[..., Any]:
    """A stand-in for the bound method. A real one would tie the history into a reference cycle."""
    reference = weakref.ref(optimizer)

    @torch.compiler.disable
    def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        attached = attachment()
        if attached is None or (accelerator := attached.accelerator) is None:
            return None
        accelerator.notice_deepspeed()
        if accelerator.layout.loads_past_hooks:
            checkpoint.take_over(accelerator)
        closure = kwargs.get("closure", args[0] if args else None)
        return accelerator.before_step(closure if callable(closure) else None)

    @torch.compiler.disable
    def end(finish: Any) -> None:
        if finish is not None:
            finish()

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        finish = begin(args, kwargs)
        if earlier is None:
            result = type(self).step(self, *args, **kwargs)
        else:
            result = earlier(*args, **kwargs)
        end(finish)
        return result

    def step(*args: Any, **kwargs: Any) -> Any:
        if (owner := reference()) is None:
            raise ReferenceError(
                "the optimizer is gone: keep a reference to it, not only to its step"
            )
        return method(owner, *args, **kwargs)

    # Schedulers rebind `__func__` and look for their own mark; GradScaler reads the signature.
    for function in (method, step):
        function.__doc__ = type(optimizer).step.__doc__
        vars(function)["__wrapped__"] = type(optimizer).step
        if hasattr(earlier, "_wrapped_by_lr_sched"):
            vars(function)["_wrapped_by_lr_sched"] = True
    vars(step)["__func__"] = method
    return step


def _reduce(reference: Callable[[], Any], _protocol: int) -> tuple[Any, ...]:
    """`Optimizer.__getstate__` drops attributes, so a copy would silently stop accelerating."""
    optimizer = reference()
    accelerator = vars(optimizer)[ATTRIBUTE].accelerator
    options = accelerator.options
    obstacles = {
        "a safeguard callable, which would still evaluate the original": callable(
            options.safeguard
        ),
        "a process group": options.process_group is not None
        or not accelerator.layout.can_be_copied,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise TypeError(
                f"an accelerated optimizer with {obstacle} cannot be copied or pickled: "
                "save its state_dict(), or call remove_acceleration() first"
            )
    ours = (ATTRIBUTE, "step", "__reduce_ex__")
    state = {key: value for key, value in optimizer.__getstate__().items() if key not in ours}
    return revive, (type(optimizer),), (state, options.as_dict(), checkpoint.export(accelerator))


def revive(cls: Any) -> Any:
    """An empty optimizer that accelerates itself once its state arrives.

    Pickles name this function, so it must keep its name and module. The state comes in a second
    stage because it may refer back to the optimizer, through `model`.
    """
    optimizer = cls.__new__(cls)

    def set_state(saved: tuple[Any, ...]) -> None:
        state, options, exported = saved
        del vars(optimizer)["__setstate__"]
        optimizer.__setstate__(state)
        accelerator = Attachment(optimizer, Options(**options)).accelerator
        assert accelerator is not None
        checkpoint.restore(accelerator, *exported)

    vars(optimizer)["__setstate__"] = set_state
    return optimizer
