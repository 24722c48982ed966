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
from benchmarks.baselines import DenseAnderson
from benchmarks.quasi_newton_tasks import SCORES, UNSEEN_TASKS
from benchmarks.reporting import Row, in_parallel
from benchmarks.smooth_tasks import HELD_OUT, SUITE_RATES, TASKS, make_optimizer

STEPS = 1500
METHODS = ("auto", "textbook", "dense", "L-BFGS")
HALF_DECADES = [factor * 10.0**power for power in range(-4, 2) for factor in (1, 3)]
GRIDS = {"sgd": HALF_DECADES[4:], "momentum": HALF_DECADES[4:], "adam": HALF_DECADES[2:9]}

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
    elif method == "dense":
        DenseAnderson(optimizer)
    elif method == "nudged":
        # The plain run from a start that differs by rounding: how much of a figure is chance.
        for parameter in model.parameters():
            parameter.detach().mul_(1 + 1e-6 * torch.randn_like(parameter))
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


def tune(tasks: list[str], workers: int) -> list[Case]:
    """Each optimizer's rate with the lowest loss, on a seed of its own."""
    grid = [(task, name, rate) for task in tasks for name in GRIDS for rate in GRIDS[name]]
    curves = in_parallel(train, [(case, "plain", 100) for case in grid], workers)
    return [
        min((c for c in grid if c[:2] == (task, name)), key=lambda c: curves[c, "plain", 100].best)
        for task in tasks
        for name in GRIDS
    ]


def run(folder: Path, seeds: range, workers: int) -> dict[str, list[Row]]:
    suite = [(task, name, rate) for task, rates in SUITE_RATES.items() for name, rate in rates]
    tuned = [(task, name, round(rate, 6)) for task, name, rate in tune(list(TASKS), workers)]
    cases = list(dict.fromkeys(suite + tuned))

    def job(case: Case, method: str, seed: int) -> tuple[Case, str, int]:
        # L-BFGS has no rate, so one run serves all of a task's cases.
        return ((case[0], "sgd", 1.0) if method == "L-BFGS" else case), method, seed

    jobs = [job(c, m, s) for c in cases for m in ("plain", "nudged", *METHODS) for s in seeds]
    curves = in_parallel(train, list(dict.fromkeys(jobs)), workers)

    def gains(case: Case, method: str, in_seconds: bool = False) -> list[float]:
        pairs = [(curves[case, "plain", s], curves[job(case, method, s)]) for s in seeds]
        return [speed_up(plain, other, in_seconds) for plain, other in pairs]

    def rows(chosen: list[Case]) -> list[Row]:
        numbers = [
            {"auto": median(gains(case, "auto")), "auto, worst seed": min(gains(case, "auto"))}
            | {"auto, seconds": median(gains(case, "auto", True))}
            | {method: median(gains(case, method)) for method in ("nudged", *METHODS[1:])}
            | {"L-BFGS, seconds": median(gains(case, "L-BFGS", True))}
            for case in chosen
        ]
        mean = {column: geometric_mean(row[column] for row in numbers) for column in numbers[0]}
        names = [*(_name(case) for case in chosen), "geometric mean"]
        return [{"case": name, **row} for name, row in zip(names, [*numbers, mean], strict=True)]

    def plot(chosen: list[Case], columns: int, name: str) -> None:
        lines = -(-len(chosen) // columns)
        figure, axes = plt.subplots(
            lines, columns, figsize=(3.7 * columns, 3.1 * lines), layout="constrained"
        )
        for axis, case in zip(axes.flat, chosen, strict=False):
            draw(
                axis, {m: curves[job(case, m, seeds[0])] for m in ("plain", *METHODS)}, _name(case)
            )
        figure.legend(
            *axes.flat[0].get_legend_handles_labels(), loc="outside upper center", ncols=5
        )
        figure.savefig(folder / name, dpi=90)

    held_out = [case for case in tuned if case[0] in HELD_OUT]
    plot(suite + held_out, 3, "smooth.png")
    return {
        "Smooth suite: speed-up over the plain optimizer": rows(suite),
        "The same tasks at the plain optimizer's best rate": rows(
            [c for c in tuned if c not in held_out]
        ),
        "Held-out tasks at the plain optimizer's best rate": rows(held_out),
    }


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
