"""Mini-batch training: that "auto" does no harm, and what the averaged weights give."""

from collections.abc import Collection
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from aadl_dist import averaged_weights
from benchmarks.noisy_tasks import TASKS
from benchmarks.noisy_training import Recipe, held_out_loss, train
from benchmarks.reporting import Row, in_parallel, percent

AVERAGED_TASKS = ("perceptron", "conv net", "transformer", "vision transformer", "LSTM")
LENGTH, EVALUATIONS = 2, 10
EMA_DECAYS = (0.97, 0.99, 0.997)


def recipes_of(task: str) -> dict[str, Recipe]:
    usual = Recipe(task, "plain", TASKS[task].learning_rate, length=LENGTH)
    return {
        "decay": usual,
        "constant": usual._replace(learning_rate=usual.learning_rate / 3, decays=False),
        "momentum 0.99": usual._replace(momentum=0.99),
        "16 times the batch": usual._replace(length=0.25, batches=16),
    }


def curves_of(recipe: Recipe, root: Path) -> dict[str, list[float]]:
    """Held-out losses of the raw weights and their averages, which "identity" leaves plain."""
    task, emas = TASKS[recipe.task], {}
    curves: dict[str, list[float]] = {}

    def note(name: str, model: nn.Module) -> None:
        curves.setdefault(name, []).append(held_out_loss(model, task.load(root)[1]))

    def watch(step: int, model: nn.Module, optimizer: Any) -> None:
        for decay in EMA_DECAYS:
            if (name := f"EMA {decay}") not in emas:
                rule = get_ema_multi_avg_fn(decay)
                emas[name] = AveragedModel(model, multi_avg_fn=rule, use_buffers=True)
            emas[name].update_parameters(model)
        if step % (LENGTH * task.steps // EVALUATIONS) == 0:
            for name, evaluated in {"plain": model, **emas}.items():
                note(name, evaluated)
            with averaged_weights(optimizer):
                note("averaged_weights", model)

    train(recipe._replace(method="identity"), root, watch)
    return curves


def run(
    seeds: range, workers: int, roots: dict[str, Path], tasks: Collection[str]
) -> dict[str, list[Row]]:
    found = {
        name: roots[task.data]
        for name, task in TASKS.items()
        if name in AVERAGED_TASKS and task.data in roots and name in tasks
    }
    if not found:
        return {}
    for name, root in found.items():
        TASKS[name].load(root)  # once, before the workers fork

    def jobs(name: str, setting: str, method: str) -> list[tuple[Recipe, Path]]:
        recipe = recipes_of(name)[setting]
        return [(recipe._replace(method=method, seed=seed), found[name]) for seed in seeds]

    cases = [(name, setting) for name in found for setting in recipes_of(name)]
    results = in_parallel(
        train, [j for c in cases for m in ("plain", "auto") for j in jobs(*c, m)], workers
    )
    curves = in_parallel(
        curves_of, [j for n in found for j in jobs(n, "constant", "plain")], workers
    )

    def change(name: str, setting: str) -> str:
        pairs = zip(jobs(name, setting, "auto"), jobs(name, setting, "plain"), strict=True)
        return percent([results[ours].loss / results[plain].loss for ours, plain in pairs])

    gains = [
        {"task": n, **_averaging([curves[j] for j in jobs(n, "constant", "plain")])} for n in found
    ]
    mean = {"task": "geometric mean", "speed-up": geometric_mean(row["speed-up"] for row in gains)}
    return {
        '"auto": final held-out loss against plain (range)': [
            {"task": name} | {setting: change(name, setting) for setting in recipes_of(name)}
            for name in found
        ],
        "averaged_weights at a constant learning rate": [*gains, mean],
    }


def _averaging(by_seed: list[dict[str, list[float]]]) -> Row:
    def gain(name: str) -> float:
        """Steps of the plain run, over steps until the curve reaches its final loss."""
        reached = [[loss <= c["plain"][-1] for loss in c[name]] for c in by_seed]
        return median(EVALUATIONS / (r.index(True) + 1) if True in r else 1.0 for r in reached)

    emas = [f"EMA {decay}" for decay in EMA_DECAYS]
    best = min(emas, key=lambda name: median(c[name][-1] for c in by_seed))
    return {
        "speed-up": gain("averaged_weights"),
        "final loss": median(c["averaged_weights"][-1] for c in by_seed),
        "best EMA": best,
        "its speed-up": gain(best),
        "loss against it (range)": percent(
            [c["averaged_weights"][-1] / c[best][-1] for c in by_seed]
        ),
    }
