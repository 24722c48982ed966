"""No jumps: only the running average, and local SGD if asked for."""

from aadl_dist.engine.step import Step
from aadl_dist.methods.periodic import Periodic


class Identity(Periodic):
    saved_as = "identity"

    def after(self, step: Step) -> None:
        if self.stores(step) and self.average_in(step):
            step.count("nothing", "off")

    def average_in(self, step: Step) -> bool:
        """Store the iterate. Whether that was an attempt, and found all well."""
        iterate, rows = self.store_iterate(step), None
        if iterate.is_attempt:
            rows = self.exchange(step, iterate, [step.vectors.weights_are_finite()])
        if rows is not None and not rows.all():
            self.give_up(step, iterate)
            return False
        self.update_average(step, iterate)
        return rows is not None
