"""The options of `accelerate`, and their validation."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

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
        if isinstance(self.acceleration_type, str):
            self._normalise("acceleration_type", self.acceleration_type.lower())
        self._check_real("relaxation", allow_zero=False)
        self._check_real("reg_acc", allow_zero=True)
        for name in ("outer_lr", "tolerance"):
            if getattr(self, name) is not None:
                self._check_real(name, allow_zero=False)
        if self.outer_momentum is not None:
            self._check_real("outer_momentum", allow_zero=True)
            if self.outer_momentum >= 1:
                raise ValueError(self.complaint("outer_momentum", "less than 1"))
        self._check_integer("wait_iterations", 0)
        self._check_integer("history_depth", 3)
        self._check_integer("store_each_nth", 1, optional=True)
        self._check_integer("frequency", 1, optional=True)
        self._check_integer("sync_frequency", 1)
        self._check_integer("dense_limit", 0, optional=True)
        self._check_flag("average")
        self._check_flag("save_history")
        self._check_flag("distributed", optional=True)
        self._check_flag("local_sgd", optional=True)
        self._check_flag("precondition", optional=True)
        self._check_device("history_device")
        self._check_device("compute_device")
        self._check_objects()
        self._check_cooperation()

    def check_limits(self) -> None:
        """Raise ValueError for an option above its limit.

        Only `accelerate` calls this, because an old pickle may hold a larger value.
        """
        for name, limit in LIMITS.items():
            if (getattr(self, name) or 0) > limit:
                raise ValueError(self.complaint(name, f"at most {limit}"))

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
        return f"{name} must be {allowed}, got {getattr(self, name)!r}"

    def _normalise(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _check_real(self, name: str, allow_zero: bool) -> None:
        value = getattr(self, name)
        complaint = self.complaint(name, f"a finite number {'>=' if allow_zero else '>'} 0")
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(complaint)
        if not math.isfinite(value) or value < 0 or (value == 0 and not allow_zero):
            raise ValueError(complaint)
        self._normalise(name, float(value))

    def _check_integer(self, name: str, least: int, optional: bool = False) -> None:
        value = getattr(self, name)
        if value is None and optional:
            return
        complaint = self.complaint(name, f"an integer >= {least}{' or None' if optional else ''}")
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(complaint)
        if value < least:
            raise ValueError(complaint)
        self._normalise(name, int(value))

    def _check_flag(self, name: str, optional: bool = False) -> None:
        value = getattr(self, name)
        if not isinstance(value, bool) and not (optional and value is None):
            allowed = "True, False or None" if optional else "True or False"
            raise TypeError(self.complaint(name, allowed))

    def _check_device(self, name: str) -> None:
        """Check that the option names a usable device, and convert it to a `torch.device`."""
        value = getattr(self, name)
        if value is None:
            return
        complaint = self.complaint(name, "None or an available device, such as 'cpu'")
        if name == "history_device" and (isinstance(value, bool) or callable(value)):
            raise TypeError(
                f"{complaint}. Some AADL scripts pass safeguard as the tenth argument, where "
                "history_device stands: pass it by keyword, as safeguard=..."
            )
        if isinstance(value, bool) or not isinstance(value, str | int | torch.device):
            raise TypeError(complaint)
        try:
            device = torch.empty(0, device=value).device
        except (RuntimeError, AssertionError, ImportError) as error:
            raise ValueError(f"{complaint} ({str(error).splitlines()[0]})") from error
        if device.type == "meta":
            raise ValueError(complaint)
        self._normalise(name, device)

    def _check_objects(self) -> None:
        if not (isinstance(self.safeguard, bool | None) or callable(self.safeguard)):
            allowed = "None, True, False or a callable that returns the loss"
            raise TypeError(self.complaint("safeguard", allowed))
        if not isinstance(self.model, torch.nn.Module | None):
            raise TypeError(self.complaint("model", "a torch.nn.Module or None"))
        if self.process_group is not None and not isinstance(self.process_group, dist.ProcessGroup):
            allowed = "None or a process group that this rank belongs to"
            raise TypeError(self.complaint("process_group", allowed))
        if self.history_dtype is not None and self.history_dtype not in HISTORY_DTYPES:
            # float16 is left out because small differences underflow in it.
            kind = ValueError if isinstance(self.history_dtype, torch.dtype) else TypeError
            raise kind(self.complaint("history_dtype", f"None or one of {HISTORY_DTYPES}"))

    def _check_cooperation(self) -> None:
        """Refuse options that need communication if `distributed` is False."""
        for name in ("local_sgd", "process_group"):
            if self.distributed is False and getattr(self, name) not in (None, False):
                allowed = "None with distributed=False, which never communicates"
                raise ValueError(self.complaint(name, allowed))


DEFAULTS = Options("auto").as_dict()
