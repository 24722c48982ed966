"""AADL's moving average without any extrapolation: "identity" with `average=True`."""

from aadl_dist.methods.anderson.classical import NormalEquation
from aadl_dist.methods.anderson.guard import Guard
from aadl_dist.methods.anderson.messages import Decision, Evidence
from aadl_dist.methods.anderson.safeguards import Safeguards, Solve
from aadl_dist.methods.interface import Context
from aadl_dist.options import Options


class NeverJump(Safeguards):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.is_on, self.least_residuals = False, min(3, options.history_depth - 1)

    def propose(
        self, step: Context, evidence: Evidence, guard: Guard, regime: str, solve: Solve
    ) -> Decision:
        return Decision("nothing", "off")


class MovingAverage(NormalEquation):
    safeguards_type, records_start = NeverJump, False
