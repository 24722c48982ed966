"""Deterministic losses: "quasi_newton" beside tuned Adam, torch's L-BFGS and SciPy."""

import math
from functools import cache
from pathlib import Path
from statistics import geometric_mean, median

import matplotlib.pyplot as plt

from benchmarks.quasi_newton_tasks import ALL_TASKS, BOUNDS, SCORES, SEEN_TASKS, UNSEEN_TASKS
from benchmarks.reporting import HALF_DECADES, Row, in_parallel, walk
from benchmarks.smooth import Curve, draw, speed_up, train

STEPS = 1000
# Where the search for a learning rate begins. It only saves time.
FIRST_RATES = {
    "logistic": 1.0,
    "deblurring": 1.0,
    "gaussian process": 1.0,
    "spectrum": 0.01,
    "impedance": 1e-8,
    "membrane": 0.001,
    "scaling": 0.3,
    "cp decomposition": 0.3,
    "mixture": 0.1,
    "steering": 0.1,
    "item response": 0.1,
}
FIRST_RATE = 0.03
RATES = [1e-9, 1e-8, 1e-7, 1e-6, 1e-5, *HALF_DECADES]
# "quasi_newton" is not tuned. It always wraps Adam at this learning rate, and at the default one.
WRAPPED_RATE, DEFAULT_RATE = 0.01, 0.001
AT_DEFAULT = f"quasi_newton at {DEFAULT_RATE}"
NO_CLOSURE = "quasi_newton, no closure"
METHODS = ("quasi_newton", "L-BFGS", NO_CLOSURE, "SciPy L-BFGS-B", "SciPy BFGS", "auto")
SCIPY_BFGS_LIMIT = 300  # weights. Its step takes a time of their cube
PLOTTED = {
    "poisson": "Poisson's equation",
    "relaxation": "A positive density",
    "membrane": "A membrane's energy",
}
BURGERS_STEPS = (300, 3000)

Curves = dict[str, Curve]


def compare(task: str, seeds: range) -> tuple[float, list[Curves]]:
    """Return Adam's best learning rate on the first seed, and all curves of each seed."""
    adam = cache(lambda rate, seed: train((task, "adam", rate), "plain", seed, STEPS))
    rate = walk(RATES, FIRST_RATES.get(task, FIRST_RATE), lambda r: adam(r, seeds[0]).best)
    is_small = sum(p.numel() for p in ALL_TASKS[task]()[0].parameters()) <= SCIPY_BFGS_LIMIT
    runs = []
    for seed in seeds:
        curves = {"Adam": adam(rate, seed)}
        for method in (m for m in METHODS if is_small or m != "SciPy BFGS"):
            is_plotted = (
                seed == seeds[0]
                and task in PLOTTED
                and method in ("quasi_newton", "L-BFGS", "auto")
            )
            case = task, "adam", rate if method == "auto" else WRAPPED_RATE
            curves[method] = train(
                case, method, seed, STEPS, -math.inf if is_plotted else curves["Adam"].target
            )
        curves[AT_DEFAULT] = train(
            (task, "adam", DEFAULT_RATE), "quasi_newton", seed, STEPS, curves["Adam"].target
        )
        runs.append(curves)
    return rate, runs


def run(folder: Path, seeds: range, workers: int) -> dict[str, list[Row]]:
    found = in_parallel(compare, [(task, seeds) for task in UNSEEN_TASKS | SEEN_TASKS], workers)
    runs = {task: curves for (task, _), (_, curves) in found.items()}
    _plot({task: runs[task][0] for task in PLOTTED}, folder / "convergence.png")
    rows = {
        task: {
            "Adam's learning rate": f"{rate:g}",
            "Adam's steps": _adam_steps(curves),
            **_speed_ups(curves, "SciPy L-BFGS-B" if task in BOUNDS else "L-BFGS"),
        }
        for (task, _), (rate, curves) in found.items()
    }
    jobs = [
        (("burgers", "adam", WRAPPED_RATE), m, s, BURGERS_STEPS[-1])
        for m in METHODS[:2]
        for s in seeds
    ]
    burgers = in_parallel(train, jobs, workers)
    return {
        "The unseen half: speed-up over tuned Adam": _with_mean({t: rows[t] for t in UNSEEN_TASKS}),
        "The seen half": _with_mean({task: rows[task] for task in SEEN_TASKS}),
        "The whole suite": _with_mean(rows)[-1:],
        "Burgers' equation: lowest loss": [
            {"method": method}
            | {
                f"after {steps}": median(
                    c.losses[:steps].min() for j, c in burgers.items() if j[1] == method
                )
                for steps in BURGERS_STEPS
            }
            for method in METHODS[:2]
        ],
    }


def _speed_ups(runs: list[Curves], rival: str) -> Row:
    """Return one task's row. The rival is torch's L-BFGS or, under bounds, SciPy's L-BFGS-B."""

    def gain(method: str, in_seconds: bool = False) -> float:
        return median(speed_up(run["Adam"], run[method], in_seconds) for run in runs)

    return {m: gain(m) if m in runs[0] else "" for m in (*METHODS, AT_DEFAULT)} | {
        f"{label}over L-BFGS, {unit}": gain(method, unit == "seconds")
        / gain(rival, unit == "seconds")
        for label, method in (("", "quasi_newton"), ("no closure ", NO_CLOSURE))
        for unit in ("steps", "seconds")
    }


def _adam_steps(runs: list[Curves]) -> int:
    return round(median(run["Adam"].cost(run["Adam"].target, False) for run in runs))


def _with_mean(rows: dict[str, Row]) -> list[Row]:
    columns = {name: [row[name] for row in rows.values()] for name in next(iter(rows.values()))}
    mean = {
        name: geometric_mean(cells) if all(isinstance(cell, float) for cell in cells) else ""
        for name, cells in columns.items()
    }
    return [{"task": task, **row} for task, row in (rows | {"geometric mean": mean}).items()]


def _plot(runs: dict[str, Curves], path: Path) -> None:
    figure, axes = plt.subplots(1, len(runs), figsize=(11, 3.3), layout="constrained")
    labels = {"quasi_newton": "quasi_newton", "auto": "auto", "Adam": "tuned Adam"}
    for axis, (task, curves) in zip(axes, runs.items(), strict=True):
        shown = {label: curves[method] for method, label in labels.items()}
        draw(axis, shown | {"L-BFGS": curves["L-BFGS"]}, PLOTTED[task], is_error=task in SCORES)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=90)
