"""Each `acceleration_type`, as one row of a table."""

from typing import NamedTuple

from aadl_dist.methods.anderson.auto import Auto
from aadl_dist.methods.anderson.classical import Anderson, NormalEquation
from aadl_dist.methods.anderson.moving_average import MovingAverage
from aadl_dist.methods.interface import Method, Slots
from aadl_dist.methods.noise import NoiseTest
from aadl_dist.methods.outer_nesterov import OuterNesterov
from aadl_dist.methods.preconditioner.method import Preconditioner
from aadl_dist.methods.quasi_newton.method import QuasiNewton
from aadl_dist.options import DEFAULTS, Options

# Options that not every method has a use for.
SAMPLING = {"store_each_nth", "frequency", "sync_frequency", "local_sgd", "precondition"}
HISTORY = {"wait_iterations", "history_depth", "history_dtype"}
AUTO = SAMPLING | HISTORY | {"relaxation", "average", "compute_device", "safeguard"}
CLASSICAL = AUTO | {"reg_acc"}
OUTER = SAMPLING | {"wait_iterations", "history_dtype", "safeguard", "outer_lr", "outer_momentum"}
# AADL's scripts name "identity" for their baseline, and leave its other arguments as they are.
AADL = {"relaxation", "wait_iterations", "history_depth", "reg_acc", "compute_device", "safeguard"}
SOLVER = HISTORY | {"tolerance", "dense_limit"}
PRECONDITIONER = {"wait_iterations", "history_dtype"}


class Preset(NamedTuple):
    """What fills the engine's three slots."""

    preconditions: bool  # unless `precondition` says otherwise
    extrapolation: type[Method] | None
    options: set[str]
    has_average: bool = True
    takes_turns: bool = False  # it preconditions under noise, and otherwise extrapolates
    tries_closure: bool = False


PRESETS = {
    "auto": Preset(True, Auto, AUTO, takes_turns=True),
    "preconditioned": Preset(True, None, SAMPLING),
    "quasi_newton": Preset(False, QuasiNewton, SOLVER, has_average=False),
    "outer_nesterov": Preset(False, OuterNesterov, OUTER),
    "identity": Preset(False, None, SAMPLING | AADL),
    "anderson": Preset(False, Anderson, CLASSICAL, tries_closure=True),
    "anderson_normal_equation": Preset(False, NormalEquation, CLASSICAL, tries_closure=True),
}
IDENTITY_WITH_AVERAGE = Preset(False, MovingAverage, CLASSICAL)


def slots_for(options: Options) -> Slots:
    """Return new methods for these options."""
    preset = _preset(options)
    preconditions = _preconditions(preset, options)
    return Slots(
        Preconditioner(options, preset.takes_turns) if preconditions else None,
        preset.extrapolation(options) if preset.extrapolation else None,
        preset.has_average,
        preset.tries_closure,
        NoiseTest(options) if preconditions and preset.takes_turns else None,
    )


def refuse_unused(options: Options) -> None:
    """Raise ValueError for an option that is set, but has no effect with the chosen method."""
    preset = _preset(options)
    used = preset.options | (PRECONDITIONER if _preconditions(preset, options) else set())
    for name in sorted({name for each in PRESETS.values() for name in each.options} - used):
        value = getattr(options, name)
        # Switching off what is absent does no harm, and nor does an interval of one step.
        is_vacuous = value is False or (name in ("store_each_nth", "frequency") and value == 1)
        if value != DEFAULTS[name] and not is_vacuous:
            allowed = (
                f"{DEFAULTS[name]!r} with acceleration_type={options.acceleration_type!r}, where "
                "it has no effect"
            )
            raise ValueError(options.complaint(name, allowed))


def _preset(options: Options) -> Preset:
    kind = options.acceleration_type
    if not (isinstance(kind, str) and kind in PRESETS):
        error = ValueError if isinstance(kind, str) else TypeError
        raise error(options.complaint("acceleration_type", f"one of {tuple(PRESETS)}"))
    return IDENTITY_WITH_AVERAGE if kind == "identity" and options.average else PRESETS[kind]


def _preconditions(preset: Preset, options: Options) -> bool:
    return preset.preconditions if options.precondition is None else options.precondition
