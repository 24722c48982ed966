"""Taking over an optimizer's `step`, checkpoints and copies, and giving them back."""

import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from aadl_dist.checkpoint.hooks import Hooks
from aadl_dist.checkpoint.ledger import Ledger
from aadl_dist.checkpoint.loading import load
from aadl_dist.checkpoint.saving import save_everything
from aadl_dist.distributed.layouts import layout_of, taken_over
from aadl_dist.distributed.layouts.base import Update
from aadl_dist.engine.run import Phase, Run
from aadl_dist.engine.step import Closure, begin_step
from aadl_dist.engine.takeover import ScalerHook, Takeover
from aadl_dist.methods.presets import slots_for
from aadl_dist.optimizers import parameters_of
from aadl_dist.options import Options

ATTRIBUTE = "_aadl_dist"
LEDGER_PERIOD = 10  # steps between looks at which parameters the optimizer keeps no state for
FRAMEWORKS = ("accelerate", "deepspeed", "lightning", "lightning_fabric", "pytorch_lightning")
PYRO_ADVICE = (
    ". Pyro's wrapper makes one optimizer per parameter. Turn the ELBO into a module with "
    "Trace_ELBO()(model, guide), and accelerate a torch optimizer of its parameters: see Pyro in "
    "docs/frameworks.md"
)


class Attachment:
    """All that `accelerate` adds to an optimizer. It refers to the optimizer only weakly."""

    def __init__(self, optimizer: Optimizer, options: Options, wrappers: list[Any]) -> None:
        layout = taken_over(layout_of(optimizer, options.model), [*wrappers, options.model])
        self.ledger, self._calls = Ledger(), itertools.count()
        self.run = Run(layout, slots_for(options), options)
        self._hooks = Hooks(self.run, self.ledger)
        self._first_parameters: object = None  # the first group's list, which DeepSpeed replaces
        self.takeover = Takeover(optimizer, layout.stepper, self)
        if not (self.run.slots.has_average or hasattr(optimizer, ScalerHook.ATTRIBUTE)):
            vars(optimizer)[ScalerHook.ATTRIBUTE] = ScalerHook(optimizer, self.judges_overflow)
        reduce = functools.partial(_reduce, weakref.ref(optimizer))
        vars(optimizer).update({ATTRIBUTE: self, "__reduce_ex__": reduce})

    def remove(self, optimizer: Optimizer) -> None:
        self._hooks.remove()
        self.takeover.remove(optimizer)
        if isinstance(vars(optimizer).get(ScalerHook.ATTRIBUTE), ScalerHook):
            del vars(optimizer)[ScalerHook.ATTRIBUTE]
        del vars(optimizer)[ATTRIBUTE], vars(optimizer)["__reduce_ex__"]

    def begin_step(self, closure: Closure) -> Update | None:
        run = self.run
        parameters = run.layout.groups[0]["params"] if run.layout.groups else None
        if run.phase is Phase.STARTING or parameters is not self._first_parameters:
            self._first_parameters = parameters
            run.notice_takeover()
        if run.layout.loads_past_hooks:
            self._hooks.take_over()
        return run.layout.begin_step(lambda: begin_step(run, closure))

    def end_step(self, update: Update | None) -> None:
        if next(self._calls) % LEDGER_PERIOD == 0 or update is None:
            self.ledger.note_stepped(self.run.layout.local_optimizer)
        if update is not None:
            update.after()

    def judges_overflow(self) -> bool:
        return any(method.judges_overflow for method in self.run.acting)

    def survives(self, error: Exception) -> bool:
        """Return whether this error of the closure's counts as a loss of NaN, with no gradient."""
        if not any(method.survives(error) for method in self.run.acting):
            return False
        for parameter in parameters_of(self.run.layout.global_optimizer):
            parameter.grad = None
        return True


def unwrap(optimizer: Any) -> tuple[Optimizer, list[Any]]:
    """Return the torch optimizer, and Accelerate's, DeepSpeed's or Lightning's wrappers of it."""
    wrappers = []
    while True:
        packages = {cls.__module__.partition(".")[0] for cls in type(optimizer).__mro__}
        inner = getattr(optimizer, "optimizer", None)
        if inner is None or packages.isdisjoint(FRAMEWORKS):
            break
        wrappers.append(optimizer)
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        advice = PYRO_ADVICE if "pyro" in packages else ""
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}{advice}"
        )
    return optimizer, wrappers


def attachment_of(optimizer: Optimizer) -> Attachment | None:
    return vars(optimizer).get(ATTRIBUTE)


def refresh_cached_step(wrapper: Any) -> None:
    """Renew the `step` that Accelerate's wrapper caches with a scaler, and would put back."""
    if "_optimizer_original_step_method" in vars(wrapper):
        step = wrapper._optimizer_original_step_method = wrapper.optimizer.step
        patch = sys.modules["accelerate.optimizer"].patch_optimizer_step
        wrapper._optimizer_patched_step_method = patch(wrapper, step)


def _reduce(reference: Callable[[], Any], _protocol: int) -> tuple[Any, ...]:
    """Pickle the optimizer with its acceleration, which `Optimizer.__getstate__` would drop."""
    optimizer = reference()
    attached = vars(optimizer)[ATTRIBUTE]
    options = attached.run.options
    obstacles = {
        "a safeguard callable, which would still evaluate the original": callable(
            options.safeguard
        ),
        "a process group": options.process_group is not None
        or not attached.run.layout.can_be_copied,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise TypeError(
                f"an accelerated optimizer with {obstacle} cannot be copied or pickled: "
                "save its state_dict(), or call remove_acceleration() first"
            )
    ours = (ATTRIBUTE, "step", "__reduce_ex__", "state_dict", "load_state_dict")
    state = {
        key: value
        for key, value in optimizer.__getstate__().items()
        if key not in ours and not isinstance(value, ScalerHook)
    }
    saved = save_everything(attached.run, attached.ledger)
    return revive, (type(optimizer),), (state, options.as_dict(), saved)


def revive(cls: Any) -> Any:
    """Return an empty optimizer that accelerates itself once its state arrives.

    Pickles name this function, so it must keep its name and module. The state comes in a second
    stage because it may refer back to the optimizer, through `model`.
    """
    optimizer = cls.__new__(cls)

    def set_state(saved: tuple[Any, ...]) -> None:
        state, options, exported = saved
        del vars(optimizer)["__setstate__"]
        optimizer.__setstate__(state)
        attached = Attachment(optimizer, Options(**options), [])
        load(attached.run, attached.ledger, *exported)

    vars(optimizer)["__setstate__"] = set_state
    return optimizer
