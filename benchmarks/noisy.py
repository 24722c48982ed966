"""Mini-batches: "preconditioned" beside longer plain runs, Muon and SOAP."""

import math
from functools import cache
from pathlib import Path
from statistics import geometric_mean, mean

import numpy as np

from benchmarks.noisy_tasks import SEEN_TASKS, TASKS
from benchmarks.noisy_training import Recipe, Result, train
from benchmarks.reporting import HALF_DECADES, Row, in_parallel, percent, walk

OURS = "preconditioned"
PEERS = ("Muon", "SOAP")
PEERS_FIRST_RATE = 0.01
LENGTHS = (1, 2, 4)
# A multiple of the plain run's best rate, and whether the rate decays.
SETTINGS = {"a third of it": (1 / 3, True), "twice it": (2, True), "constant": (1 / 3, False)}

Runs = dict[object, list[Result]]


def compare(task: str, root: Path, seeds: range) -> tuple[Row, Runs, Row]:
    """The best rates, which are chosen on the first seed, all seeds' runs, and a run's seconds."""
    run = cache(lambda recipe: train(recipe, root))

    def tuned(method: str, first_rate: float, length: int = 1) -> Recipe:
        recipe = Recipe(task, method, 0, seeds[0], length)
        rate = walk(HALF_DECADES, first_rate, lambda rate: run(recipe._replace(rate=rate)).loss)
        return recipe._replace(rate=rate)

    plain = tuned("plain", TASKS[task].rate)
    recipes: dict[object, Recipe] = {n: tuned("plain", plain.rate, n) for n in LENGTHS}
    recipes |= {peer: tuned(peer, PEERS_FIRST_RATE) for peer in PEERS}
    for name, (factor, decays) in SETTINGS.items():
        recipes[name] = plain._replace(rate=factor * plain.rate, decays=decays)
    recipes |= {(OURS, key): recipes[key]._replace(method=OURS) for key in (1, *SETTINGS)}
    rates = {"plain": plain.rate} | {peer: recipes[peer].rate for peer in PEERS}
    runs = {key: [run(r._replace(seed=seed)) for seed in seeds] for key, r in recipes.items()}
    timed = {"plain": plain, OURS: recipes[OURS, 1]} | {peer: recipes[peer] for peer in PEERS}
    return rates, runs, _seconds(timed, root)


def _seconds(recipes: dict[str, Recipe], root: Path) -> Row:
    """One after the other, so that the machine is in the same state."""
    return {method: train(recipe, root).seconds for method, recipe in recipes.items()}


def speed_up(runs: Runs, loss: float) -> float:
    """The length of the plain run that ends at `loss`, taken linear in the length's logarithm.

    Beyond the longest run it is that run's length, so it may understate.
    """
    losses = np.minimum.accumulate([_loss(runs[length]) for length in LENGTHS])
    if loss > losses[0] > losses[1]:
        return 2 ** ((losses[0] - loss) / (losses[0] - losses[1]))
    return math.exp(np.interp(-loss, -losses, np.log(LENGTHS)))


def run(seeds: range, workers: int, roots: dict[str, Path]) -> dict[str, list[Row]]:
    jobs = [(name, roots[task.data], seeds) for name, task in TASKS.items() if task.data in roots]
    for name, root, _ in jobs:
        TASKS[name].load(root)  # once, before the workers fork
    found = {job[0]: result for job, result in in_parallel(compare, jobs, workers).items()}
    gains = {task: _gains(runs, seconds) for task, (_, runs, seconds) in found.items()}
    means = {
        "geometric mean": list(gains.values()),
        "of the unseen tasks": [row for task, row in gains.items() if task not in SEEN_TASKS],
    }
    for title, rows in (pair for pair in means.items() if pair[1]):
        gains[title] = {column: geometric_mean(row[column] for row in rows) for column in rows[0]}
    return {
        "Speed-up over the plain run": [{"task": task, **row} for task, row in gains.items()],
        "Held-out loss": [
            {"task": task, **{f"plain, {n}x": _loss(runs[n]) for n in LENGTHS}}
            | {OURS: _loss(runs[OURS, 1]), **{peer: _loss(runs[peer]) for peer in PEERS}}
            | {"rates": " / ".join(f"{rate:g}" for rate in rates.values())}
            for task, (rates, runs, _) in found.items()
        ],
        "Held-out loss against the plain run at the same rate (range)": [
            {"task": task, "the best rate": _change(runs, 1)}
            | {name: _change(runs, name) for name in SETTINGS}
            for task, (_, runs, _) in found.items()
        ],
    }


def _gains(runs: Runs, seconds: Row) -> Row:
    results = {OURS: runs[OURS, 1]} | {peer: runs[peer] for peer in PEERS}
    steps = {method: speed_up(runs, _loss(found)) for method, found in results.items()}
    return steps | {
        f"{m}, seconds": gain * seconds["plain"] / seconds[m] for m, gain in steps.items()
    }


def _change(runs: Runs, setting: object) -> str:
    pairs = zip(runs[OURS, setting], runs[setting], strict=True)
    return percent([ours.loss / plain.loss for ours, plain in pairs])


def _loss(results: list[Result]) -> float:
    return mean(result.loss for result in results)
