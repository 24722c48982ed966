"""Full-batch problems: how much sooner than the plain optimizer each method reaches its loss."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from aadl_dist import accelerate
from benchmarks.quasi_newton_tasks import ALL_TASKS, BOUNDS, SCORES
from benchmarks.reporting import Row, in_parallel
from benchmarks.smooth_tasks import SUITE_RATES, make_optimizer

STEPS = 1500
METHODS = ("plain", "auto")

Case = tuple[str, str, float]


@dataclass(frozen=True)
class Curve:
    """The loss, and the CPU time spent, at each gradient evaluation."""

    losses: NDArray[np.float64]
    seconds: NDArray[np.float64]

    @property
    def best(self) -> float:
        return float(np.nanmin(self.losses))

    @property
    def target(self) -> float:
        """What counts as having caught up with this run."""
        return self.best + 0.001 * abs(self.best)

    def cost(self, loss: float, in_seconds: bool) -> float:
        """To reach `loss`, or the whole budget if it never does."""
        reached = np.flatnonzero(self.losses <= loss)
        index = reached[0] if len(reached) else len(self.losses) - 1
        return float(self.seconds[index] if in_seconds else index + 1)


def speed_up(plain: Curve, other: Curve, in_seconds: bool = False) -> float:
    """To within 0.1% of the plain run's best loss; failing that, to `other`'s best."""
    target = plain.target
    if other.best <= target:
        return plain.cost(target, in_seconds) / other.cost(target, in_seconds)
    return plain.cost(other.best, in_seconds) / other.cost(target, in_seconds)


class _Finished(BaseException):
    """Ends a solver that has a loop of its own."""


def train(
    case: Case, method: str, seed: int, steps: int = STEPS, until: float = -math.inf
) -> Curve:
    task, name, rate = case
    torch.manual_seed(seed)
    model, loss_function = ALL_TASKS[task]()
    score = partial(SCORES[task], model) if task in SCORES else None
    optimizer = make_optimizer(name, model.parameters(), rate)
    return solve(optimizer, loss_function, method, steps, until, BOUNDS.get(task), score)


def solve(
    optimizer: torch.optim.Optimizer,
    loss_function: Callable[[], Tensor],
    method: str,
    steps: int,
    until: float,
    bounds: tuple[float, float] | None = None,
    score: Callable[[], float] | None = None,
) -> Curve:
    """Run for `steps` gradient evaluations, or until the loss is as low as `until`."""
    parameters = optimizer.param_groups[0]["params"]
    if method.startswith(("auto", "quasi_newton")):
        accelerate(optimizer, method.partition(",")[0])
    elif method == "L-BFGS":
        settings: Any = {
            "tolerance_grad": 0,
            "tolerance_change": 0,
            "line_search_fn": "strong_wolfe",
        }
        optimizer = torch.optim.LBFGS(parameters, **settings)
    records: list[tuple[float, float]] = []
    start = time.process_time()

    def closure() -> Any:
        nonlocal start
        for parameter in parameters:
            parameter.grad = None
            if bounds:  # which is all that a method without bounds can do
                parameter.detach().clamp_(*bounds)
        loss = loss_function()
        loss.backward()
        spent = time.process_time() - start
        records.append((score() if score else loss.item(), spent))
        start = time.process_time() - spent  # scoring is not part of training
        if len(records) == steps or records[-1][0] <= until:
            raise _Finished
        return loss

    # A rival may raise outside the loss's domain, or give up. It has then spent its budget.
    with suppress(_Finished, *([RuntimeError, IndexError] if "BFGS" in method else [])):
        if method.startswith("SciPy"):
            _minimise(method.split()[1], parameters, closure, bounds)
        while not method.startswith("SciPy"):
            if method in ("L-BFGS", "quasi_newton"):
                optimizer.step(closure)
            else:
                closure()
                optimizer.step()
    (last, spent), count = records[-1], len(records)
    records += (
        [] if last <= until else [(last, spent * n / count) for n in range(count + 1, steps + 1)]
    )
    losses, seconds = np.array(records).T
    return Curve(losses, seconds)


def _minimise(
    solver: str,
    parameters: list[Any],
    closure: Callable[[], Tensor],
    bounds: tuple[float, float] | None,
) -> None:
    start = parameters_to_vector(parameters).detach()

    def evaluate(values: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        vector_to_parameters(torch.tensor(values).to(start), parameters)
        loss = closure().item()
        return loss, parameters_to_vector(p.grad for p in parameters).double().numpy()

    limited = solver == "L-BFGS-B"
    box = [bounds] * len(start) if bounds and limited else None
    options = {"gtol": 0, "maxiter": 10**6} | ({"ftol": 0} if limited else {})
    minimize(evaluate, start.double().numpy(), jac=True, method=solver, bounds=box, options=options)


def run(folder: Path, seeds: range, workers: int) -> dict[str, list[Row]]:
    """The default against the optimizer that it wraps. `quasi_newton.py` has the tuned rivals."""
    cases = [(task, name, rate) for task, rates in SUITE_RATES.items() for name, rate in rates]
    curves = in_parallel(train, [(c, m, s) for c in cases for m in METHODS for s in seeds], workers)
    gains = {c: [speed_up(*(curves[c, m, s] for m in METHODS)) for s in seeds] for c in cases}
    rows: list[Row] = [
        {"case": _name(case), "auto": median(found), "worst seed": min(found)}
        for case, found in gains.items()
    ]
    means = {key: geometric_mean(row[key] for row in rows) for key in ("auto", "worst seed")}

    figure, axes = plt.subplots(5, 3, figsize=(11, 15), layout="constrained")
    for axis, case in zip(axes.flat, cases, strict=True):
        draw(axis, {method: curves[case, method, seeds[0]] for method in METHODS}, _name(case))
    axes[0, 0].legend()
    figure.savefig(folder / "smooth.png", dpi=90)
    return {"Fewer steps than the plain optimizer": [*rows, {"case": "geometric mean", **means}]}


def draw(
    axis: Any,
    curves: dict[str, Curve],
    title: str,
    in_seconds: bool = False,
    is_error: bool = False,
) -> None:
    """The best loss so far, above the best of any method, which the log scale needs."""
    lowest = min(curve.best for curve in curves.values())
    floor = 0.0 if is_error else lowest - 0.001 * abs(lowest)
    leader = "quasi_newton" if "quasi_newton" in curves else "auto"
    for label, curve in curves.items():
        excess = np.fmin.accumulate(curve.losses) - floor
        x = curve.seconds if in_seconds else np.arange(1, len(excess) + 1)
        axis.semilogy(x, excess, label=label, linewidth=2.4 if label == leader else 1.2)
    xlabel = "seconds" if in_seconds else "gradient evaluations"
    ylabel = "relative error" if is_error else "loss above the lowest"
    axis.set(title=title, xlabel=xlabel, ylabel=ylabel)


def _name(case: Case) -> str:
    return f"{case[0]}, {case[1]} {case[2]:g}"
