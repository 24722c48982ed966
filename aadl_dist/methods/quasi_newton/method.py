"""The step of "quasi_newton": capture the gradient, gather what it shows, move, and report."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from aadl_dist import objective
from aadl_dist.distributed.collectives import Array
from aadl_dist.methods.interface import Context, Method
from aadl_dist.methods.quasi_newton import space
from aadl_dist.methods.quasi_newton.closures import ClosureWatch
from aadl_dist.methods.quasi_newton.hessian import InverseHessian
from aadl_dist.methods.quasi_newton.solver import Progress, Solver
from aadl_dist.methods.quasi_newton.space import MEASURED, WEIGHTS, Seen
from aadl_dist.optimizers import parameters_of
from aadl_dist.options import Options
from aadl_dist.storage.shards import local_tensor
from aadl_dist.storage.vectors import Vectors

LASTING = 3  # steps without a finite gradient at the accepted point
# The columns of a rank's summary. The products of `Seen` come last.
IS_READY, EVALUATED, HAS_LOSS, LOSS, PENALTY, HELD, ROUNDING, PRODUCTS = range(8)

FALL_BACK_ADVICE = "The optimizer now runs alone. acceleration_type='auto' would follow its path."
WARNINGS = {
    "noisy": "aadl_dist: 'quasi_newton' needs a deterministic loss, but the gradient keeps "
    "changing while the weights are held, as on mini-batches or under dropout. The optimizer now "
    "runs alone. For a noisy loss use acceleration_type='preconditioned'. Otherwise use all the "
    "data at each step, or resample only every 20 steps or more.",
    "no_gradient": "aadl_dist: 'quasi_newton' needs the gradient of one loss, but this is none, as "
    "with a detached target, a game or clipping. The weights went back to their best point, and "
    "the optimizer now runs alone. acceleration_type='auto' suits such a run.",
    "projected": "aadl_dist: 'quasi_newton' knows only bounds on single entries, but the loop "
    "projects the weights otherwise, as onto a ball or a simplex. The optimizer now runs alone. "
    "Put the constraint into the model, as by a normalisation or a softmax.",
    "non_finite": "aadl_dist: the loss or its gradient is not finite at the last accepted point, "
    "so 'quasi_newton' holds the weights there. Look for NaN in the data or the initial weights.",
    "stalled": "aadl_dist: 'quasi_newton' has stalled: the loss falls towards points at which it "
    "is undefined, so this is no minimum. Clamp the weights after each step to its domain.",
    "decoupled": "aadl_dist: 'quasi_newton' ignores this optimizer's weight_decay, because "
    "decoupled decay is the gradient of no loss. Put the penalty into the loss, or use Adam or "
    "SGD, whose weight_decay is such a penalty.",
}


class QuasiNewton(Method):
    name, State = "quasi_newton", Progress
    state: Progress

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.needs = space.needs(options.history_depth - 1)
        self._closure = ClosureWatch()
        self._has_evaluated: bool | None = False
        self._has_written_trial = False  # in this step, before the closure

    def make_workspace(self, vectors: Vectors, optimizer: Optimizer) -> InverseHessian:
        return InverseHessian(vectors, self.options)

    def resume(self, vectors: Vectors) -> None:
        self.state.pairs.check(self.options.history_depth - 1)
        vectors.workspaces[self.name].guess.derive()

    @property
    def holds_trial(self) -> bool:
        return self.state != Progress() and not self.state.is_parked

    def survives(self, error: Exception) -> bool:
        """Cholesky and `torch.distributions` raise outside their domains, at a trial point."""
        is_numerical = isinstance(error, ArithmeticError | ValueError | RuntimeError)
        is_trial = self._has_written_trial if self.state.is_parked else self.state.length > 0
        return is_trial and is_numerical and type(error) is not torch.OutOfMemoryError

    def before_closure(self, step: Context) -> None:
        if step.ranks.is_one_replica and not step.sync_ranks.alone:
            raise ValueError(
                "acceleration_type='quasi_newton' cannot be used with local_sgd, but these "
                "replicas train apart: it needs one gradient of one loss at every step"
            )
        if step.number <= self.options.wait_iterations:
            return
        work, state = self._work(step), self.state
        is_edited = state.is_parked and any(part.differs_from_accepted() for part in work.parts)
        are_parked, are_edited = step.ranks.all_gather([state.is_parked, is_edited]).T
        if are_parked.all() and are_edited.any():
            state.phase, state.line = "edited", None
        elif are_parked.all() and state.length and step.closure:
            self._has_written_trial, solver = True, self._solver(step)
            for part in work.parts:
                part.write(solver.point(part), spares_held=False)
            step.publish()
        if step.closure:
            self._closure.before_closure(list(parameters_of(step.optimizer)))

    def on_gradients(self, step: Context) -> None:
        if step.number <= self.options.wait_iterations or self.state.phase == "handed over":
            return
        self._has_evaluated = step.closure is not None and self._closure.has_evaluated(
            list(parameters_of(step.optimizer)), step.returned
        )
        is_held, buckets = step.held_still(), step.buckets
        for part in self._work(step).parts:
            if part.bucket in buckets:
                group = step.groups[part.bucket.group]
                decay = objective.weight_decay(group)
                if decay and not objective.decay_is_coupled(step.optimizer, group):
                    step.warn_once(WARNINGS["decoupled"])
                    decay = 0.0
                factor = objective.gradient_factor(step.optimizer, group)
                part.capture(list(map(is_held, part.bucket.shards)), factor, decay)

    def at_iterate(self, step: Context) -> None:
        if step.number <= self.options.wait_iterations:
            step.sync([])
            step.count("waiting", "warming up")
            return
        solver, was_over = self._solver(step), self.state.phase == "handed over"
        with step.phase("quasi-Newton"):
            summary = np.zeros(PRODUCTS + MEASURED**2) if was_over else _summary(solver, step)
            summary[EVALUATED] = {True: 1, None: 0, False: -1}[self._has_evaluated]
            rows = step.sync(summary)
            if rows is not None and was_over:
                step.count(self.state.cause, "handed over")
            elif rows is not None:
                self._advance(step, solver, rows)
            if not was_over:
                self._write_weights(solver)
            for part in (
                solver.work.parts if self.state.phase in ("starting", "handed over") else ()
            ):
                part.bucket.store_weights("accepted")
            step.publish()

    def clean_up(self, step: Context) -> None:
        if self._has_written_trial:  # the step has raised, or has overflowed
            for part in self._work(step).parts:
                part.write(part.accepted, spares_held=False)
        self._has_written_trial = False
        if step.closure:
            self._closure.after_step(list(parameters_of(step.optimizer)))

    def report(self, vectors: Vectors) -> dict[str, Any]:
        state, found = self.state, {"host_bytes": self.state.dense.triangle.nbytes}
        if state.phase == "handed over":
            return found | {"advice": FALL_BACK_ADVICE}
        if state.phase == "starting":
            return found
        return found | {"loss": state.loss, "gradient_norm": state.gradient}

    def _work(self, step: Context) -> InverseHessian:
        return step.vectors.workspaces[self.name]

    def _solver(self, step: Context) -> Solver:
        work = self._work(step)  # which may restart the state
        return Solver(self.state, work, step, self.options.tolerance)

    def _advance(self, step: Context, solver: Solver, rows: Array) -> None:
        state, seen, votes = self.state, _gathered(rows), rows[:, EVALUATED]
        if not rows[:, IS_READY].all():
            solver.work.meet(step)
        # A closure that has raised leaves no gradient to tell by.
        evaluates = bool(votes.min() >= 0 and (votes.any() or state.is_parked))
        if state.is_parked and state.length and not (evaluates and self._has_written_trial):
            outcome = "waiting"  # the gradient is not that of the trial point
        else:
            outcome = solver.advance(seen)
        if evaluates and state.last_move and state.phase in ("converged", "stalled", "pushing"):
            state.phase, state.line = "repeating", None  # the loop may yet clamp this point
        # Only the loop can answer a push against its bounds.
        state.is_parked = evaluates and state.phase not in ("starting", "pushing", "handed over")
        if not seen.is_finite:
            _forget_non_finite(step.optimizer)
        state.failures = state.failures + 1 if outcome == "non_finite" else 0
        if state.phase in ("handed over", "stalled") or state.failures >= LASTING:
            step.warn_once(WARNINGS[outcome])
        regime = (
            state.phase if state.phase in ("converged", "stalled", "handed over") else "descending"
        )
        step.count(outcome, "diverged" if state.failures else regime, state.length * state.norm)

    def _write_weights(self, solver: Solver) -> None:
        state, has_written, self._has_written_trial = self.state, self._has_written_trial, False
        for part in solver.work.parts:
            if state.is_parked or (has_written and state.phase in ("starting", "handed over")):
                part.write(part.accepted, spares_held=not has_written)
            else:
                # After a restart, the next step begins at the weights as they were before this one.
                part.write(part.first if state.phase == "starting" else solver.point(part))


def _summary(solver: Solver, step: Context) -> Array:
    numbers, work = np.zeros(PRODUCTS + MEASURED**2), solver.work
    numbers[IS_READY] = work.has_met == (step.ranks.topology,)
    numbers[HAS_LOSS:PENALTY] = step.loss is not None, step.loss or 0
    for part in work.parts:
        share = step.ranks.share(part.sharding)
        gram = share * solver.measure(part)
        numbers[PRODUCTS:] += gram.ravel()
        numbers[PENALTY] += part.penalty and part.penalty / 2 * gram[WEIGHTS, WEIGHTS]
        held = (s.shape.numel() for s, h in zip(part.bucket.shards, part.held, strict=True) if h)
        numbers[HELD] += share * sum(held)
        numbers[ROUNDING] = max(numbers[ROUNDING], torch.finfo(part.bucket.dtype).eps)
    return numbers


@np.errstate(all="ignore")
def _gathered(rows: Array) -> Seen:
    sums = rows.sum(0)
    losses, loss, penalty, held = sums[HAS_LOSS:ROUNDING].tolist()
    products, rounding = sums[PRODUCTS:].reshape(MEASURED, -1).tolist(), rows[:, ROUNDING].max()
    return Seen(products, loss / losses + penalty if losses else None, round(held), float(rounding))


def _forget_non_finite(optimizer: torch.optim.Optimizer) -> None:
    """The optimizer has stepped on a refused gradient, and may yet have to carry the run."""
    for state in optimizer.state.values():
        for value in state.values() if isinstance(state, dict) else ():
            if isinstance(value, Tensor) and value.layout == torch.strided:
                local = local_tensor(value)
                local.masked_fill_(~local.isfinite(), 0)
