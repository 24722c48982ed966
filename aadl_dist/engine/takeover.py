"""Taking over an optimizer's `step`, so that the engine runs between the user's step hooks.

A stand-in for `step` encloses the whole call. Inside it, a pre-hook that is kept last begins the
engine's step, and a post-hook that is kept first ends it.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from aadl_dist.distributed.layouts.base import Update

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Listener(Protocol):
    def begin_step(self, closure: Callable[[], Any] | None) -> Update | None: ...

    def end_step(self, update: Update | None) -> None: ...

    def survives(self, error: Exception) -> bool: ...


class ScalerHook:
    """Steps the optimizer where `GradScaler` would skip it, if a method has to see the overflow.

    A move to where the gradient is NaN would otherwise stand for ever. The scaler has no hooks, but
    its `step` tests the truth of this attribute of the optimizer. Setting it to True would stop
    Lightning from unscaling and clipping, so this object is false, and acts when it is tested.
    """

    ATTRIBUTE = "_step_supports_amp_scaling"

    def __init__(self, optimizer: Optimizer, is_needed: Callable[[], bool]) -> None:
        self._optimizer, self._is_needed = weakref.ref(optimizer), weakref.WeakMethod(is_needed)

    def __bool__(self) -> bool:
        optimizer, is_needed = self._optimizer(), self._is_needed()
        scaler = sys._getframe(1).f_locals.get("self")
        if optimizer and is_needed and isinstance(scaler, torch.amp.GradScaler) and is_needed():
            record = scaler._per_optimizer_states[id(optimizer)]
            if record["stage"] is OptState.READY:
                scaler.unscale_(optimizer)
            if any(record["found_inf_per_device"].values()):
                optimizer.step()
        return False


@dataclass
class Call:
    had_gradients: bool  # whether autograd was on
    depth: int = 0  # hooks fire again where a subclass's `step` calls its parent's
    update: Update | None = None


class Takeover:
    """The hooks go on `stepper`, which under ZeRO is the optimizer of this rank's parameters."""

    def __init__(self, optimizer: Optimizer, stepper: Optimizer, listener: Listener) -> None:
        self._listener: Listener = weakref.proxy(listener)
        self._calls: list[Call] = []
        self._stepper, self._handles = weakref.ref(stepper), []
        if getattr(type(stepper).step, "hooked", False):
            begin, end = weakref.WeakMethod(self._begin), weakref.WeakMethod(self._end)
            self._handles = [
                stepper.register_step_pre_hook(_as_hook(begin)),
                stepper.register_step_post_hook(_as_hook(end)),
            ]
        self._earlier_step = vars(optimizer).get("step")
        self._step = vars(optimizer)["step"] = _stand_in(optimizer, self, self._earlier_step)
        self.is_removed = False

    def remove(self, optimizer: Optimizer) -> None:
        """If a scheduler has wrapped our step since, it stays in that chain and only passes on."""
        self.is_removed = True
        for handle in self._handles:
            handle.remove()
        if vars(optimizer).get("step") is self._step:
            del vars(optimizer)["step"]
            if self._earlier_step is not None:
                vars(optimizer)["step"] = self._earlier_step

    def call(self, plain: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        depth = len(self._calls)
        try:
            self._enter()
            if self._handles:
                return plain(*args, **kwargs)
            (_, *rest), kwargs = self._begin((None, *args), kwargs) or ((None, *args), kwargs)
            result = plain(*rest, **kwargs)
            self._end()
            return result
        finally:
            self._leave(depth)

    @torch.compiler.disable
    def _enter(self) -> None:
        self._calls.append(Call(torch.is_grad_enabled()))
        if self._handles:
            stepper: Any = self._stepper()
            stepper._optimizer_step_pre_hooks.move_to_end(self._handles[0].id)
            stepper._optimizer_step_post_hooks.move_to_end(self._handles[1].id, last=False)

    @torch.compiler.disable
    def _leave(self, depth: int) -> None:
        while len(self._calls) > depth:
            call = self._calls.pop()
            torch.set_grad_enabled(call.had_gradients)  # wherever an interrupt may have come
            if call.update is not None:
                call.update.clean_up()

    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        """`args` begins with the optimizer."""
        if not self._calls:  # the class's own `step` was called
            return None
        call = self._calls[-1]
        call.depth += 1
        if call.depth > 1:
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        call.update = self._listener.begin_step(closure if callable(closure) else None)
        if call.update is None:
            return None
        if not callable(closure):
            call.update.before(None)
            return None
        watched = self._watch(closure, call.update)
        if "closure" in kwargs:
            return args, kwargs | {"closure": watched}
        return (args[0], watched, *args[2:]), kwargs

    def _end(self, *_: Any) -> None:
        if self._calls:
            call = self._calls[-1]
            call.depth -= 1
            if not call.depth:
                self._listener.end_step(call.update)
                call.update = None

    def _watch(self, closure: Callable[..., Any], update: Update) -> Callable[..., Any]:
        """The gradients are ready once the optimizer has called the closure for the first time."""
        pending = [update]

        def watched(*args: Any, **kwargs: Any) -> Any:
            try:
                loss = closure(*args, **kwargs)
            except Exception as error:
                if not (pending and self._listener.survives(error)):
                    raise
                loss = torch.tensor(torch.nan)
            if pending:
                _show_gradients(pending.pop(), loss)
            return loss

        return watched


@torch.compiler.disable
def _show_gradients(update: Update, loss: Any) -> None:
    update.before(loss)


def _as_hook(method: Callable[[], Any]) -> Callable[..., Any]:
    return torch.compiler.disable(lambda _, *arguments: (bound := method()) and bound(*arguments))


def _stand_in(optimizer: Optimizer, takeover: Takeover, earlier: Any) -> Callable[..., Any]:
    """Imitate a bound method. A real one would tie the history into a reference cycle."""
    reference = weakref.ref(optimizer)

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        plain = earlier or functools.partial(type(self).step, self)
        if takeover.is_removed or self is not reference():
            return plain(*args, **kwargs)
        return takeover.call(plain, args, kwargs)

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
