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
from aadl_dist.methods.quasi_newton.decay import DecoupledDecay
from aadl_dist.methods.quasi_newton.hessian import InverseHessian
from aadl_dist.methods.quasi_newton.solver import Progress, Solver
from aadl_dist.methods.quasi_newton.space import MEASURED, WEIGHTS, Part, Seen
from aadl_dist.optimizers import parameters_of
from aadl_dist.options import Options
from aadl_dist.storage.shards import local_tensor
from aadl_dist.storage.vectors import Vectors

# The base optimizer's update is overwritten. These optimizers are spared it, except once in so many
# steps, which keeps their state fit to fall back on.
SKIPPABLE, UPDATE_PERIOD = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW), 8
BASE_PHASES = ("handed over", "clipped")  # in which the base optimizer's update stands
LASTING = 3  # steps without a finite gradient at the accepted point
# The columns of a rank's summary. The products of `Seen` come last.
IS_READY, EVALUATED, HAS_LOSS, LOSS, PENALTY, HELD, SQUARES, NONZERO = range(8)
ROUNDING, PEAK, DECAY, PRODUCTS = range(8, 12)
NO_DECAY, SUPPORTED, UNSUPPORTED = range(3)  # the values of DECAY

REGIMES = {"converged": "converged", "stalled": "stalled"} | dict.fromkeys(
    BASE_PHASES, "handed over"
)

FALL_BACK_ADVICE = "The base optimizer now runs alone. Try the default, acceleration_type='auto'."
WARNINGS = {
    "noisy": "aadl_dist: 'quasi_newton' has fallen back to the base optimizer. It needs a "
    "deterministic loss, but the gradient kept changing at fixed weights, as it does on "
    "mini-batches or under dropout. For such a loss use the default, acceleration_type='auto'. "
    "Otherwise use all the data at each step, or resample at most once in 20 steps.",
    "no_gradient": "aadl_dist: 'quasi_newton' has restored its best weights and fallen back to the "
    "base optimizer, because the gradients are not consistent with a single loss. Common causes "
    "are detached targets and games, which suit the default, acceleration_type='auto'. If a step "
    "may have left the domain of the loss instead, pass step() a closure that returns the loss.",
    "clipped": "aadl_dist: 'quasi_newton' has fallen back to the base optimizer for as long as the "
    "gradient is clipped, because such a gradient cannot show whether a step lowers the loss. To "
    "keep the acceleration, remove the clipping or pass step() a closure that returns the loss.",
    "projected": "aadl_dist: 'quasi_newton' has fallen back to the base optimizer, because the "
    "loop projects the weights onto a set such as a ball or a simplex, and it supports only bounds "
    "on single entries. Put the constraint into the model, as by a normalisation or a softmax.",
    "decoupled": "aadl_dist: 'quasi_newton' has fallen back to the base optimizer, because it can "
    "reproduce decoupled weight decay only for optimizers that keep a second moment as AdamW does. "
    "To keep the acceleration, use AdamW, or set weight_decay=0 and add a penalty to the loss.",
    "non_finite": "aadl_dist: the loss or its gradient is not finite at the last accepted point, "
    "so 'quasi_newton' holds the weights there. Look for NaN in the data or the initial weights.",
    "stalled": "aadl_dist: 'quasi_newton' has stalled short of a minimum, because the loss falls "
    "towards points at which it is undefined. Clamp the weights to its domain after each step.",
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
        if len(self.state.clipping.accepted) != 2:
            raise ValueError(f"the record of clipping is {self.state.clipping}")
        vectors.workspaces[self.name].initial.derive()

    @property
    def holds_trial(self) -> bool:
        return self.state != Progress() and not self.state.is_parked

    @property
    def judges_overflow(self) -> bool:
        return self.state.length > 0 and not self.state.is_parked

    def survives(self, error: Exception) -> bool:
        """Return whether the trial point is at fault, as when it makes Cholesky raise."""
        is_numerical = isinstance(error, ArithmeticError | ValueError | RuntimeError)
        is_trial = self._has_written_trial if self.state.is_parked else self.state.length > 0
        return is_trial and is_numerical and type(error) is not torch.OutOfMemoryError

    def before_closure(self, step: Context) -> None:
        if step.ranks.is_one_replica and not step.sync_ranks.alone:
            raise ValueError(
                "acceleration_type='quasi_newton' cannot be used with local_sgd, because it needs "
                "the gradient of one loss at every step. Average the gradients, as DDP does, or "
                "use acceleration_type='outer_nesterov'."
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
        is_held, buckets, parts = step.held_still(), step.buckets, self._work(step).parts
        for part in parts:
            if part.bucket in buckets:
                group = step.groups[part.bucket.group]
                part.held = list(map(is_held, part.bucket.shards))
                part.penalty, part.decay = objective.weight_decay(group), None
                if part.penalty and not objective.decay_is_coupled(step.optimizer, group):
                    part.decay = DecoupledDecay(step.optimizer, group, part.bucket, part.held)
                    part.penalty = part.decay.penalty(part.first)
                part.capture(objective.gradient_factor(step.optimizer, group), step.loss is None)
        if self._may_skip_update(step, parts):
            step.hide_gradients()

    def at_iterate(self, step: Context) -> None:
        if step.number <= self.options.wait_iterations:
            step.sync([])
            step.count("waiting", "warming up")
            return
        solver, earlier, is_finite = self._solver(step), self.state.phase, True
        was_over = earlier == "handed over"
        with step.phase("quasi-Newton"):
            summary = np.zeros(PRODUCTS + MEASURED**2) if was_over else _summary(solver, step)
            summary[EVALUATED] = {True: 1, None: 0, False: -1}[self._has_evaluated]
            rows = step.sync(summary)
            if rows is not None and was_over:
                step.count(self.state.cause, "handed over")
            elif rows is not None:
                is_finite = self._advance(step, solver, rows)
            update_stands = earlier in BASE_PHASES and self.state.phase in BASE_PHASES
            if not (was_over or update_stands):
                self._write_weights(solver, is_finite)
            for part in solver.work.parts:
                if self.state.phase in ("starting", *BASE_PHASES):
                    part.bucket.store_weights("accepted")
                elif part.decay:
                    part.decay.undo_update()
                part.decay, part.penalty = None, 0.0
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
        if state.phase in ("starting", "clipped"):
            return found
        return found | {"loss": state.loss, "gradient_norm": state.gradient}

    def _may_skip_update(self, step: Context, parts: list[Part]) -> bool:
        is_needed = self.state.phase != "searching" or step.number % UPDATE_PERIOD == 0
        if is_needed or type(step.optimizer) not in SKIPPABLE:
            return False
        return not any(part.decay or part.bucket.shards[0].flat for part in parts)

    def _work(self, step: Context) -> InverseHessian:
        return step.vectors.workspaces[self.name]

    def _solver(self, step: Context) -> Solver:
        work = self._work(step)  # which may restart the state
        return Solver(self.state, work, step, self.options.tolerance)

    def _advance(self, step: Context, solver: Solver, rows: Array) -> bool:
        """Judge this step's gradient and count the outcome. Return whether it was finite."""
        state, seen, votes = self.state, _gathered(rows), rows[:, EVALUATED]
        if not rows[:, IS_READY].all():
            solver.work.meet(step)
        # A closure that has raised leaves no gradient to tell by.
        evaluates = bool(votes.min() >= 0 and (votes.any() or state.is_parked))
        if is_unsupported := seen.is_finite and rows[:, DECAY].max() == UNSUPPORTED:
            outcome = solver.fall_back_from_weights()
        elif state.is_parked and state.length and not (evaluates and self._has_written_trial):
            outcome = "waiting"  # the gradient is not that of the trial point
        else:
            outcome = solver.advance(seen)
        if evaluates and state.last_move and state.phase in ("converged", "stalled", "pushing"):
            state.phase, state.line = "repeating", None  # the loop may yet clamp this point
        # Only the loop can answer a push against its bounds.
        state.is_parked = evaluates and state.phase not in ("starting", "pushing", *BASE_PHASES)
        if not seen.is_finite:
            _forget_non_finite(step.optimizer)
        state.failures = state.failures + 1 if outcome == "non_finite" else 0
        if is_unsupported or state.phase == "clipped":
            step.warn_once(WARNINGS["decoupled" if is_unsupported else "clipped"])
        elif state.phase in ("handed over", "stalled") or state.failures >= LASTING:
            step.warn_once(WARNINGS[outcome])
        regime = "diverged" if state.failures else REGIMES.get(state.phase, "descending")
        step.count(outcome, regime, state.length * state.norm)
        return seen.is_finite

    def _write_weights(self, solver: Solver, is_finite: bool) -> None:
        """A gradient of NaN moves even frozen weights, so then those are written back too."""
        state, has_written, self._has_written_trial = self.state, self._has_written_trial, False
        for part in solver.work.parts:
            if state.is_parked or (has_written and state.phase in ("starting", *BASE_PHASES)):
                part.write(part.accepted, spares_held=is_finite and not has_written)
            else:
                # After a restart, the next step begins at the weights as they were before this one.
                point = part.first if state.phase == "starting" else solver.point(part)
                part.write(point, spares_held=is_finite)


def _summary(solver: Solver, step: Context) -> Array:
    numbers, work = np.zeros(PRODUCTS + MEASURED**2), solver.work
    numbers[IS_READY] = work.has_met == (step.ranks.topology,)
    numbers[HAS_LOSS:PENALTY] = step.loss is not None, step.loss or 0
    for part in work.parts:
        share = step.ranks.share(part.sharding)
        gram = solver.measure(part)
        numbers[PRODUCTS:] += share * gram.ravel()
        numbers[PENALTY] += share * part.penalty_at_weights(gram[WEIGHTS, WEIGHTS])
        held = (s.shape.numel() for s, h in zip(part.bucket.shards, part.held, strict=True) if h)
        numbers[HELD] += share * sum(held)
        numbers[ROUNDING] = max(numbers[ROUNDING], torch.finfo(part.bucket.dtype).eps)
        numbers[PEAK] = max(numbers[PEAK], part.peak)
        numbers[SQUARES] += share * part.norm * part.norm
        numbers[NONZERO] += share * part.nonzero
        if part.decay:
            kind = SUPPORTED if part.decay.is_supported() else UNSUPPORTED
            numbers[DECAY] = max(numbers[DECAY], kind)
    return numbers


@np.errstate(all="ignore")
def _gathered(rows: Array) -> Seen:
    sums = rows.sum(0)
    losses, loss, penalty, held, squares, nonzero = sums[HAS_LOSS:ROUNDING].tolist()
    rounding, peak, decay = rows[:, ROUNDING:PRODUCTS].max(0).tolist()
    products = sums[PRODUCTS:].reshape(MEASURED, -1).tolist()
    loss = loss / losses + penalty if losses else None
    nonzero *= not losses
    sizes = [0.0, 0.0] if losses or not squares < np.inf else [peak, squares**0.5]
    return Seen(products, loss, round(held), rounding, sizes, round(nonzero), decay != NO_DECAY)


def _forget_non_finite(optimizer: torch.optim.Optimizer) -> None:
    """Zero what a rejected gradient has left in the state, so that a fall-back can use it."""
    for state in optimizer.state.values():
        for value in state.values() if isinstance(state, dict) else ():
            if isinstance(value, Tensor) and value.layout == torch.strided:
                local = local_tensor(value)
                local.masked_fill_(~local.isfinite(), 0)
