"""Deterministic losses: "quasi_newton" beside tuned Adam, L-BFGS, tuned SOAP and "auto"."""

import math
from pathlib import Path
from statistics import geometric_mean, median

import matplotlib.pyplot as plt

from benchmarks import quasi_newton_cost
from benchmarks.quasi_newton_tasks import SCORES, UNSEEN_TASKS
from benchmarks.reporting import Row, in_parallel
from benchmarks.smooth import HALF_DECADES, Curve, draw, speed_up, train
from benchmarks.smooth_tasks import TASKS

STEPS = 1000
RATES = [round(rate, 6) for rate in HALF_DECADES]
# Where the search for a rate begins. It only saves time.
FIRST_RATE = 0.03
FIRST_RATES = {"logistic": 1.0, "relu": 0.1, "completion": 0.1, "deblurring": 1.0}
# "quasi_newton" is not tuned: it wraps Adam at this rate on every task.
WRAPPED_RATE = 0.01
METHODS = ("quasi_newton", "L-BFGS", "SOAP", "auto")
PLOTTED = {
    "poisson": "Poisson's equation",
    "autoencoder": "Autoencoder",
    "deblurring": "Deblurring",
}

Curves = dict[str, Curve]


def tune(task: str, optimizer: str, seed: int, adam: Curve | None = None) -> tuple[float, Curve]:
    """Walk the half-decade grid while a neighbour does better. Returns the rate and its run.

    Adam is rated by its lowest loss, and its rival by how soon it catches that run up.
    """
    runs: dict[int, Curve] = {}

    def attempt(index: int) -> Curve:
        if index not in runs:
            # A rival that needs longer than its best run so far need not go on.
            steps = min((len(curve.losses) for curve in runs.values()), default=STEPS)
            until = -math.inf if adam is None else adam.target
            runs[index] = train((task, optimizer, RATES[index]), "plain", seed, steps, until)
        return runs[index]

    def badness(index: int) -> tuple[float, int]:
        curve = attempt(index)
        return max(curve.best, -math.inf if adam is None else adam.target), len(curve.losses)

    index, earlier = RATES.index(FIRST_RATES.get(task, FIRST_RATE)), None
    while index != earlier:
        near = (i for i in (index, index - 1, index + 1) if 0 <= i < len(RATES))
        earlier, index = index, min(near, key=badness)
    return RATES[index], attempt(index)


def compare(task: str, seeds: range) -> tuple[Row, list[Curves]]:
    """The rivals' rates, from the first seed, and each seed's runs until they catch Adam up."""
    adam_rate, adam = tune(task, "adam", seeds[0])
    soap_rate, soap = tune(task, "soap", seeds[0], adam)
    tuned, wrapped = (task, "adam", adam_rate), (task, "adam", WRAPPED_RATE)
    runs = []
    for seed in seeds:
        if seed != seeds[0]:
            adam = train(tuned, "plain", seed, STEPS)
            soap = train((task, "soap", soap_rate), "plain", seed, STEPS, adam.target)
        until = -math.inf if seed == seeds[0] and task in PLOTTED else adam.target
        cases = {"quasi_newton": wrapped, "L-BFGS": wrapped, "auto": tuned}
        curves = {method: train(case, method, seed, STEPS, until) for method, case in cases.items()}
        runs.append(curves | {"SOAP": soap, "Adam": adam})
    return {"Adam's rate": adam_rate, "SOAP's rate": soap_rate}, runs


def run(folder: Path, seeds: range, workers: int) -> dict[str, list[Row]]:
    found = in_parallel(compare, [(task, seeds) for task in (*TASKS, *UNSEEN_TASKS)], workers)
    runs = {task: curves for (task, _), (_, curves) in found.items()}
    _plot({task: runs[task][0] for task in PLOTTED}, folder / "convergence.png")
    tables = {}
    for title, tasks in [("The six smooth tasks", TASKS), ("Four unseen tasks", UNSEEN_TASKS)]:
        for unit in ("steps", "seconds"):
            rows = {task: _speed_ups(runs[task], unit == "seconds") for task in tasks}
            tables[f"{title}: speed-up over tuned Adam, in {unit}"] = _with_mean(rows)
    tables["The tuned baselines"] = [
        {"task": task, **rates, "Adam's steps": _adam_steps(curves)}
        for (task, _), (rates, curves) in found.items()
    ]
    return tables | quasi_newton_cost.run()


def _speed_ups(runs: list[Curves], in_seconds: bool) -> Row:
    gains = {m: [speed_up(run["Adam"], run[m], in_seconds) for run in runs] for m in METHODS}
    row = {method: median(values) for method, values in gains.items()}
    return row | {
        "quasi_newton, worst seed": min(gains["quasi_newton"]),
        "quasi_newton over L-BFGS": row["quasi_newton"] / row["L-BFGS"],
    }


def _adam_steps(runs: list[Curves]) -> int:
    return round(median(run["Adam"].cost(run["Adam"].target, False) for run in runs))


def _with_mean(rows: dict[str, Row]) -> list[Row]:
    columns = next(iter(rows.values()))
    mean = {column: geometric_mean(row[column] for row in rows.values()) for column in columns}
    return [{"task": task, **row} for task, row in (rows | {"geometric mean": mean}).items()]


def _plot(runs: dict[str, Curves], path: Path) -> None:
    figure, axes = plt.subplots(1, len(runs), figsize=(11, 3.3), layout="constrained")
    labels = {"quasi_newton": "quasi_newton", "auto": "auto", "Adam": "tuned Adam"}
    for axis, (task, curves) in zip(axes, runs.items(), strict=True):
        shown = {label: curves[method] for method, label in labels.items()}
        draw(axis, shown | {"L-BFGS": curves["L-BFGS"]}, PLOTTED[task], is_error=task in SCORES)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=90)
