"""No jumps: only the running average, local SGD, and AADL's moving average if asked for."""

from typing import Any

from aadl_dist.methods.base import Step
from aadl_dist.methods.safeguards import Guard
from aadl_dist.methods.secant import Decision, SecantMethod, Totals


class Identity(SecantMethod):
    name = "identity"

    def decide(self, totals: Totals, guard: Guard, step: Step) -> Decision:
        return super().decide(totals, guard, step) if self.options.average else self.extrapolate()

    def extrapolate(self, *_: Any, **__: Any) -> Decision:
        return Decision("nothing", "off")
