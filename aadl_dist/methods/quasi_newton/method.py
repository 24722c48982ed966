"""The step of "quasi_newton": capture the gradient, gather what it shows, move, and report."""

import numpy as np
import torch
from torch import Tensor

from aadl_dist import objective
from aadl_dist.distributed.collectives import Array
from aadl_dist.engine.method import Method
from aadl_dist.engine.step import Step
from aadl_dist.methods.quasi_newton import space
from aadl_dist.methods.quasi_newton.hessian import Workspace
from aadl_dist.methods.quasi_newton.solver import Progress, Solver
from aadl_dist.methods.quasi_newton.space import MEASURED, WEIGHTS, Seen
from aadl_dist.options import Options
from aadl_dist.storage.shards import local_tensor
from aadl_dist.storage.vectors import Vectors

LASTING = 3  # steps without a finite gradient at the accepted point
STEPS_PER_DRIFT_CHECK = 10
# The columns of a rank's summary. The products of `Seen` come last.
IS_READY, HAS_LOSS, LOSS, PENALTY, HELD, ROUNDING, PRODUCTS = range(7)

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
    saved_as, State, shown = "quasi_newton", Progress, "accepted"
    own_options, leaves_trials = ("tolerance", "dense_limit"), True
    state: Progress

    def __init__(self, options: Options) -> None:
        _refuse_unsuitable(options)
        super().__init__(options)
        self.needs = space.needs(options.history_depth - 1)

    def allocate_extras(self, vectors: Vectors) -> Workspace:
        return Workspace(vectors, self.options)

    def resume(self, vectors: Vectors) -> None:
        self.state.pairs.check(self.options.history_depth - 1)
        vectors.extras.guess.owners.dismiss()

    def survives(self, error: Exception) -> bool:
        """What Cholesky and `torch.distributions` raise outside their domains, at a trial point."""
        is_numerical = isinstance(error, ArithmeticError | ValueError | RuntimeError)
        return self.state.length > 0 and is_numerical and type(error) is not torch.OutOfMemoryError

    def before(self, step: Step) -> None:
        if step.run.replicas.are_apart:
            raise ValueError(
                "acceleration_type='quasi_newton' cannot be used with local_sgd, but these "
                "replicas train apart: it needs one gradient of one loss at every step"
            )
        if step.number <= self.options.wait_iterations or step.void_if_overflowed():
            return
        step.note_identity()
        is_held, buckets = step.held_still(), step.buckets
        for part in step.vectors.extras.parts if self.state.phase != "handed over" else ():
            if part.bucket in buckets:
                group = step.groups[part.bucket.group]
                decay = objective.weight_decay(group)
                if decay and not objective.decay_is_coupled(step.optimizer, group):
                    step.warn_once(WARNINGS["decoupled"])
                    decay = 0.0
                factor = objective.gradient_factor(step.optimizer, group)
                part.capture(list(map(is_held, part.bucket.shards)), factor, decay)

    def after(self, step: Step) -> None:
        if step.number <= self.options.wait_iterations:
            step.count("waiting", "warming up")
            return
        work: Workspace = step.vectors.extras
        solver = Solver(self.state, work, step, self.options.tolerance)
        was_over = self.state.phase == "handed over"
        with step.phase("quasi-Newton"):
            summary = np.zeros(PRODUCTS + MEASURED**2) if was_over else _summary(solver, step)
            rows = step.sync(step.ranks, summary, step.number % STEPS_PER_DRIFT_CHECK == 0)
            if rows is not None and was_over:
                step.count("noisy", "handed over")
            elif rows is not None:
                if not rows[:, IS_READY].all():
                    work.meet(step, self.state.pairs)
                seen = _gathered(rows)
                self._report(step, solver.advance(seen), seen)
            # After a restart, the next step begins at the weights as they were before this one.
            for part in () if was_over else work.parts:
                part.write(part.first if self.state.phase == "starting" else solver.point(part))
            for part in work.parts if self.state.phase in ("starting", "handed over") else ():
                part.bucket.store_weights("accepted")
            step.publish()

    def _report(self, step: Step, outcome: str, seen: Seen) -> None:
        state, tally = self.state, step.run.tally
        if not seen.is_finite:
            _forget_non_finite(step.optimizer)
        state.failures = state.failures + 1 if outcome == "non_finite" else 0
        if state.phase in ("handed over", "stalled") or state.failures >= LASTING:
            step.warn_once(WARNINGS[outcome])
        regime = (
            state.phase if state.phase in ("converged", "stalled", "handed over") else "descending"
        )
        step.count(outcome, "diverged" if state.failures else regime, state.length * state.norm)
        is_known = state.phase not in ("starting", "handed over")
        tally.loss, tally.gradient_norm = (state.loss, state.gradient) if is_known else (None, None)


def _summary(solver: Solver, step: Step) -> Array:
    numbers, work = np.zeros(PRODUCTS + MEASURED**2), solver.work
    numbers[:PENALTY] = work.guess.owners.serve(step.ranks), step.loss is not None, step.loss or 0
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
    _, losses, loss, penalty, held = sums[:ROUNDING].tolist()
    products, rounding = sums[PRODUCTS:].reshape(MEASURED, -1).tolist(), rows[:, ROUNDING].max()
    return Seen(products, loss / losses + penalty if losses else None, round(held), float(rounding))


def _forget_non_finite(optimizer: torch.optim.Optimizer) -> None:
    """The optimizer has stepped on a refused gradient, and may yet have to carry the run."""
    for state in optimizer.state.values():
        for value in state.values() if isinstance(state, dict) else ():
            if isinstance(value, Tensor) and value.layout == torch.strided:
                local = local_tensor(value)
                local.masked_fill_(~local.isfinite(), 0)


def _refuse_unsuitable(options: Options) -> None:
    for name in ("store_each_nth", "frequency"):
        if getattr(options, name) != 1:
            options.refuse(name, None, "which learns from every step")
    options.refuse("sync_frequency", 1, "which learns from every step")
    if options.local_sgd:
        options.refuse("local_sgd", None, "which needs one gradient of one loss at every step")
    options.refuse("average", False, "whose loss has no noise to average away")
    options.refuse("relaxation", 1, "which finds its own step length")
    options.refuse("reg_acc", 0, "which solves no least squares")
    if options.safeguard:
        options.refuse("safeguard", None, "which judges each move by the next step")
    options.refuse("compute_device", None, "which computes where its history is kept")
