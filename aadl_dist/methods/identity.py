"""No jumps: only the running average, local SGD, and AADL's moving average if asked for."""

from typing import Any

from aadl_dist.methods.base import Method, Proposal, Step
from aadl_dist.methods.secant import Decision, SecantMethod
from aadl_dist.methods.window import Array
from aadl_dist.options import Options


class Identity(Method):
    name = saved_as = "identity"

    @classmethod
    def create(cls, options: Options) -> Method:
        return MovingAverage(options) if options.average else cls(options)

    def propose(self, summaries: Array, step: Step) -> Proposal:
        return Proposal("nothing", "off") if step.is_finite else Proposal("non_finite", "diverged")


class MovingAverage(SecantMethod):
    def extrapolate(self, *_: Any, **__: Any) -> Decision:
        return Decision("nothing", "off")
