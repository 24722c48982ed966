"""Tunes the baselines of mini-batch tasks, runs our methods beside them, and makes the tables."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import geometric_mean, mean

import numpy as np

from benchmarks.noisy_training import TASKS, Recipe, Result, train_or_load
from benchmarks.reporting import HALF_DECADES, Row, in_parallel, percent, walk

OURS = "auto"
BEST = "the best"
LEARNING_RATES = [1e-5, 3e-5, *HALF_DECADES]


@dataclass(frozen=True)
class Setting:
    """Changes the tuned plain recipe: a multiple of its learning rate, then any other fields."""

    factor: float = 1
    fields: Row = field(default_factory=dict)

    def apply(self, recipe: Recipe) -> Recipe:
        scaled = recipe._replace(learning_rate=self.factor * recipe.learning_rate)
        return scaled._replace(**self.fields)


MULTIPLES = {"a tenth": Setting(0.1), "a third": Setting(1 / 3), "twice": Setting(2)}


@dataclass(frozen=True)
class Plan:
    """Says which runs to make of a task."""

    lengths: tuple[int, ...] = (1,)  # of the plain runs, in multiples of the task's steps
    peers: Mapping[str, float] = field(default_factory=dict)  # each with a first learning rate
    settings: Mapping[str, Setting] = field(default_factory=dict)  # besides the best
    methods: Sequence[str] = (OURS,)  # run in every setting
    tunes_each_length: bool = False
    tuning_seeds: int = 1


@dataclass(frozen=True)
class Comparison:
    """Holds a task's runs, one a seed, by method and by setting or multiple of the steps."""

    plan: Plan
    recipes: dict[tuple[str, str | int], Recipe]
    runs: dict[tuple[str, str | int], list[Result]]

    def loss(self, method: str, setting: str | int = BEST) -> float:
        return mean(result.loss for result in self.runs[method, setting])

    def pairs(self, method: str, setting: str) -> list[tuple[Result, Result]]:
        """Return each seed's run of `method`, with the plain run of the same recipe."""
        return list(zip(self.runs[method, setting], self.runs["plain", setting], strict=True))

    def speed_up(self, method: str) -> float:
        """Return the length of the plain run that ends at the loss of `method`.

        The loss is taken linear in the length's logarithm. Beyond the longest run the result is
        that run's length, so it may understate.
        """
        loss, lengths = self.loss(method), self.plan.lengths
        losses = np.minimum.accumulate([self.loss("plain", length) for length in lengths])
        if loss > losses[0] > losses[1]:
            return lengths[1] ** ((losses[0] - loss) / (losses[0] - losses[1]))
        if loss >= losses[0]:  # the longer runs are no better, so the shortest counts
            return 1.0
        return math.exp(np.interp(-loss, -losses, np.log(lengths)))

    def seconds(self, method: str) -> float:
        """Return the CPU seconds of a run, at the speed that the machine had in the plain run.

        Kept baselines may have run under another load. All methods make the same forward and
        backward passes, so the time of those gives the machine's speed.
        """
        pairs = self.pairs(method, BEST)
        return mean(
            run.seconds * plain.gradient_seconds / run.gradient_seconds for run, plain in pairs
        )

    @property
    def rivals(self) -> list[str]:
        """The methods that are compared with the plain run."""
        return [*self.plan.methods, *self.plan.peers]


def _recipes(
    task: str, plan: Plan, seeds: range, run: Callable[[Recipe], Result]
) -> dict[tuple[str, str | int], Recipe]:
    def tuned(recipe: Recipe) -> Recipe:
        def loss(learning_rate: float) -> float:
            trials = (
                recipe._replace(learning_rate=learning_rate, seed=seed)
                for seed in seeds[: plan.tuning_seeds]
            )
            return mean(run(trial).loss for trial in trials)

        return recipe._replace(learning_rate=walk(LEARNING_RATES, recipe.learning_rate, loss))

    plain = tuned(Recipe(task, "plain", TASKS[task].learning_rate))
    recipes: dict[tuple[str, str | int], Recipe] = {}
    for length in plan.lengths:
        longer = plain._replace(length=length)
        recipes["plain", length] = tuned(longer) if plan.tunes_each_length else longer
    for peer, learning_rate in plan.peers.items():
        recipes[peer, BEST] = tuned(Recipe(task, peer, learning_rate))
    for method in ("plain", *plan.methods):
        for name, setting in {BEST: Setting(), **plan.settings}.items():
            recipes[method, name] = setting.apply(plain)._replace(method=method)
    return recipes


def _compare(
    plans: dict[str, Plan], seeds: range, folder: Path, task: str, root: Path
) -> Comparison:
    run = partial(train_or_load, root=root, folder=folder)
    recipes = _recipes(task, plans[task], seeds, run)
    runs = {key: [run(r._replace(seed=seed)) for seed in seeds] for key, r in recipes.items()}
    return Comparison(plans[task], recipes, runs)


def compare(
    plans: dict[str, Plan], folder: Path, seeds: range, workers: int, roots: dict[str, Path]
) -> dict[str, Comparison]:
    """Follow the plan of each task whose data is in `roots`, keeping the baselines in `folder`."""
    jobs = [(name, roots[TASKS[name].data]) for name in plans if TASKS[name].data in roots]
    for name, root in jobs:
        TASKS[name].load(root)  # once, before the workers fork
    found = in_parallel(partial(_compare, plans, seeds, folder), jobs, workers)
    return {name: comparison for (name, _), comparison in found.items()}


def loss_changes(comparison: Comparison, method: str) -> Row:
    """Return, by setting, the loss of `method` against the plain run's."""
    return {
        setting: percent(
            [run.loss / plain.loss for run, plain in comparison.pairs(method, setting)]
        )
        for setting in (BEST, *comparison.plan.settings)
    }


def _gains(comparison: Comparison) -> Row:
    steps = {method: comparison.speed_up(method) for method in comparison.rivals}
    plain = comparison.seconds("plain")
    return steps | {
        f"{m}, seconds": gain * plain / comparison.seconds(m) for m, gain in steps.items()
    }


def _losses(comparison: Comparison) -> Row:
    row: Row = {f"plain, {n}x": comparison.loss("plain", n) for n in comparison.plan.lengths}
    row |= {method: comparison.loss(method) for method in comparison.rivals}
    tuned = ("plain", *comparison.plan.peers)
    best = (f"{comparison.recipes[method, BEST].learning_rate:g}" for method in tuned)
    return row | {"learning rates": " / ".join(best)}


def _seconds(comparison: Comparison) -> Row:
    def both(method: str) -> str:
        measured = mean(result.seconds for result in comparison.runs[method, BEST])
        return f"{comparison.seconds(method):.1f} ({measured:.1f})"

    return {method: both(method) for method in ("plain", *comparison.rivals)}


def tables(
    found: dict[str, Comparison], means: Mapping[str, Collection[str]]
) -> dict[str, list[Row]]:
    """Tabulate speed-ups, losses and seconds. `means` names groups of tasks to average over."""
    gains = {task: _gains(comparison) for task, comparison in found.items()}
    for title, tasks in means.items():
        if rows := [gains[task] for task in found if task in tasks]:
            shared = [column for column in rows[0] if all(column in row for row in rows)]
            gains[title] = {c: geometric_mean(row[c] for row in rows) for c in shared}
    return {
        "Speed-up over the plain run": [{"task": task, **row} for task, row in gains.items()],
        "Held-out loss": [{"task": task, **_losses(each)} for task, each in found.items()],
        "CPU seconds at the plain run's machine speed (as measured)": [
            {"task": task, **_seconds(each)} for task, each in found.items()
        ],
        "Held-out loss against the plain run at the same learning rate (range)": [
            {"task": task, "method": method, **loss_changes(each, method)}
            for task, each in found.items()
            for method in each.plan.methods
        ],
    }
