"""The options of `accelerate`, and their validation."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

HISTORY_DTYPES = (torch.bfloat16, torch.float32, torch.float64)
LIMITS = {
    "history_depth": 500,
    "relaxation": 100,
    "outer_lr": 100,
    "tolerance": 1,
    "dense_limit": 16_000,
}


class Rule(NamedTuple):
    """The values that an argument may take, and a description of them for errors."""

    kind: Any
    allowed: str
    fits: Callable[[Any], bool] = lambda _: True

    @classmethod
    def integers(cls, least: int) -> "Rule":
        return cls(Integral, f"an integer >= {least}", lambda value: value >= least)

    def check(self, name: str, value: Any, is_optional: bool = False) -> Any:
        """Return the value, with a number as a plain int or float, or raise an error naming it."""
        if value is None and is_optional:
            return None
        number = {Integral: int, Real: float}.get(self.kind)
        has_type = isinstance(value, self.kind) and not (number and isinstance(value, bool))
        if not (has_type and self.fits(value)):
            allowed = f"{self.allowed}, or None" if is_optional else self.allowed
            raise (ValueError if has_type else TypeError)(complaint(name, allowed, value))
        return number(value) if number else value


FLAG = Rule(bool, "True or False")
POSITIVE = Rule(Real, "a finite number > 0", lambda value: 0 < value < math.inf)
RULES = {
    **dict.fromkeys(("average", "save_history", "distributed", "local_sgd", "precondition"), FLAG),
    **dict.fromkeys(("relaxation", "outer_lr", "tolerance"), POSITIVE),
    **dict.fromkeys(("wait_iterations", "dense_limit"), Rule.integers(0)),
    **dict.fromkeys(("store_each_nth", "frequency", "sync_frequency"), Rule.integers(1)),
    "history_depth": Rule.integers(3),
    "reg_acc": Rule(Real, "a finite number >= 0", lambda value: 0 <= value < math.inf),
    "outer_momentum": Rule(Real, "a number >= 0 and less than 1", lambda value: 0 <= value < 1),
    "safeguard": Rule((bool, Callable), "True, False or a callable that returns the loss"),
    "model": Rule(torch.nn.Module, "a torch.nn.Module"),
    "process_group": Rule(dist.ProcessGroup, "a process group that this rank belongs to"),
    # float16 is left out because small differences underflow in it.
    "history_dtype": Rule(torch.dtype, f"one of {HISTORY_DTYPES}", HISTORY_DTYPES.__contains__),
}


@dataclass(frozen=True)
class Options:
    """The validated options of one run. `accelerate` documents each of them.

    Old pickles lack the newer options, so a new one needs a default.
    """

    acceleration_type: str
    relaxation: float = 1.0
    wait_iterations: int = 0
    history_depth: int = 6
    store_each_nth: int | None = None
    frequency: int | None = None
    reg_acc: float = 0.0
    average: bool = False
    history_device: Any = None
    compute_device: Any = None
    distributed: bool | None = None
    sync_frequency: int = 1
    precondition: bool | None = None
    safeguard: bool | Callable[[], Any] | None = None
    model: torch.nn.Module | None = None
    process_group: Any = None
    local_sgd: bool | None = None
    history_dtype: torch.dtype | None = None
    save_history: bool = True
    outer_lr: float | None = None
    outer_momentum: float | None = None
    tolerance: float | None = None
    dense_limit: int | None = None

    def __post_init__(self) -> None:
        normalise = partial(object.__setattr__, self)
        if isinstance(self.acceleration_type, str):
            normalise("acceleration_type", self.acceleration_type.lower())
        for name, rule in RULES.items():
            normalise(name, rule.check(name, getattr(self, name), getattr(Options, name) is None))
        for name in ("history_device", "compute_device"):
            normalise(name, _device(name, getattr(self, name)))
        for name in ("local_sgd", "process_group"):
            if self.distributed is False and getattr(self, name) not in (None, False):
                allowed = "None with distributed=False, which never communicates"
                raise ValueError(self.complaint(name, allowed))

    def as_dict(self) -> dict[str, Any]:
        """Return the options by name, without the deep copies that `dataclasses.asdict` makes."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def shared(self) -> dict[str, str]:
        """Return the options that all ranks must agree on, as text."""
        shared = self.as_dict()
        del shared["process_group"]
        for name in ("history_device", "compute_device"):
            shared[name] = shared[name] and shared[name].type
        shared["model"] = None if self.model is None else "a module"
        if callable(self.safeguard):
            shared["safeguard"] = "a callable"
        return {name: str(value) for name, value in shared.items()}

    def complaint(self, name: str, allowed: str) -> str:
        """Return the error message for an option whose value is not what `allowed` describes."""
        return complaint(name, allowed, getattr(self, name))


def complaint(name: str, allowed: str, value: Any) -> str:
    return f"{name} must be {allowed}, got {value!r}"


def check_limits(values: dict[str, Any]) -> None:
    """Raise ValueError for a value above its limit. `Options` does not, to spare old pickles."""
    for name, limit in LIMITS.items():
        if (values.get(name) or 0) > limit:
            raise ValueError(complaint(name, f"at most {limit}", values[name]))


def _device(name: str, value: Any) -> torch.device | None:
    """Return the usable device that an option names, or None if it is not set."""
    if value is None:
        return None
    message = complaint(name, "None or an available device, such as 'cpu'", value)
    if name == "history_device" and (isinstance(value, bool) or callable(value)):
        raise TypeError(
            f"{message}. Some AADL scripts pass safeguard as the tenth argument, where "
            "history_device stands: pass it by keyword, as safeguard=..."
        )
    if isinstance(value, bool) or not isinstance(value, str | int | torch.device):
        raise TypeError(message)
    try:
        device = torch.empty(0, device=value).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"{message} ({str(error).splitlines()[0]})") from error
    if device.type == "meta":
        raise ValueError(message)
    return device


DEFAULTS = Options("auto").as_dict()
