"""The acceleration types, by the names that `accelerate` takes."""

from aadl_dist.engine.method import Method
from aadl_dist.methods.anderson.auto import Auto
from aadl_dist.methods.anderson.textbook import ByGram, ByQr, MovingAverage
from aadl_dist.methods.identity import Identity
from aadl_dist.methods.outer_nesterov import OuterNesterov
from aadl_dist.methods.preconditioned import Preconditioned
from aadl_dist.methods.quasi_newton.method import QuasiNewton
from aadl_dist.options import Options

METHODS: dict[str, type[Method]] = {
    "auto": Auto,
    "preconditioned": Preconditioned,
    "quasi_newton": QuasiNewton,
    "outer_nesterov": OuterNesterov,
    "identity": Identity,
    "anderson": ByQr,
    "anderson_normal_equation": ByGram,
}


def method_for(options: Options) -> Method:
    kind = options.acceleration_type
    if not (isinstance(kind, str) and kind in METHODS):
        error = ValueError if isinstance(kind, str) else TypeError
        raise error(options.complaint("acceleration_type", f"one of {tuple(METHODS)}"))
    for owner, other in METHODS.items():
        for name in other.own_options if owner != kind else ():
            options.refuse(name, None, f"since it belongs to {owner!r}")
    return (MovingAverage if kind == "identity" and options.average else METHODS[kind])(options)
