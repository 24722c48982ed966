"""Full-batch problems: how much sooner than the plain optimizer each method reaches its loss."""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from numpy.typing import NDArray

from aadl_dist import accelerate
from benchmarks.quasi_newton_tasks import SCORES, UNSEEN_TASKS
from benchmarks.reporting import Row, in_parallel
from benchmarks.smooth_tasks import SUITE_RATES, TASKS, make_optimizer

STEPS = 1500
METHODS = ("plain", "auto")
HALF_DECADES = [factor * 10.0**power for power in range(-4, 2) for factor in (1, 3)]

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


def train(
    case: Case, method: str, seed: int, steps: int = STEPS, until: float = -math.inf, **options: Any
) -> Curve:
    """For `steps` gradient evaluations, or until the loss is as low as `until`."""
    task, name, rate = case
    torch.manual_seed(seed)
    model, loss_function = (TASKS | UNSEEN_TASKS)[task]()
    optimizer = make_optimizer(name, model.parameters(), round(rate, 6))
    if method in ("auto", "quasi_newton", "textbook"):
        accelerate(optimizer, "anderson" if method == "textbook" else method, **options)
    elif method == "L-BFGS":
        optimizer = torch.optim.LBFGS(
            model.parameters(), tolerance_grad=0, tolerance_change=0, line_search_fn="strong_wolfe"
        )
    records: list[tuple[float, float]] = []
    start = time.process_time()

    def closure() -> Any:
        nonlocal start
        optimizer.zero_grad()
        loss = loss_function()
        loss.backward()
        spent = time.process_time() - start
        records.append((SCORES[task](model) if task in SCORES else loss.item(), spent))
        start = time.process_time() - spent  # scoring is not part of training
        return loss

    while len(records) < steps and not (records and records[-1][0] <= until):
        if method == "L-BFGS":
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
    losses, seconds = np.array(records[:steps]).T
    return Curve(losses, seconds)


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
