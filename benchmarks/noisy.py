"""Mini-batch training: that the defaults do no harm, and what the averaged weights give."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import geometric_mean, median

import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from aadl_dist import accelerate, averaged_weights, stats
from benchmarks.noisy_tasks import TASKS, Data, NoisyTask, loss_on
from benchmarks.reporting import Row, in_parallel

WARM_UP = 100
EVALUATIONS = 20
EMA_DECAYS = (0.99, 0.997, 0.999)
# The batch and steps of the large-batch runs. The transformer's 128 windows are 4096 characters.
LARGE_BATCH = {"fashion": (4096, 1000), "cifar": (4096, 150), "characters": (128, 500)}
SETTINGS = ("constant", "decay", "momentum 0.99", "batch 4096")
OPTIONS: dict[str, Row] = {
    "auto": {},
    "textbook": {"acceleration_type": "anderson"},
    "outer Nesterov": {"acceleration_type": "outer_nesterov"},
}
# Where the rate is constant or decays. The other two settings try only the default.
OUTER_SETTINGS = SETTINGS[:2]


@dataclass
class Result:
    final: float = math.nan
    jumps: int = 0
    curves: dict[str, list[float]] = field(default_factory=dict)


@torch.no_grad()
def held_out_loss(model: nn.Module, data: Data) -> float:
    model.eval()
    batches = zip(data[0].split(500), data[1].split(500), strict=True)
    loss = sum(loss_on(model, x, y).item() * len(x) for x, y in batches) / len(data[0])
    model.train()
    return loss if math.isfinite(loss) else math.inf


def make_optimizer(task: NoisyTask, model: nn.Module, setting: str) -> torch.optim.Optimizer:
    rate = task.constant_rate if setting == "constant" else task.decaying_rate
    momentum = 0.99 if setting == "momentum 0.99" else 0.9
    if task.adamw:
        return torch.optim.AdamW(model.parameters(), rate, betas=(momentum, 0.999))
    # The same effective rate at any momentum.
    rate *= (1 - momentum) / 0.1
    return torch.optim.SGD(model.parameters(), rate, momentum, weight_decay=5e-4)


def train(task: NoisyTask, root: Path, setting: str, method: str, seed: int) -> Result:
    (inputs, targets), held_out = task.load(root)
    torch.manual_seed(seed)
    model = task.build()
    optimizer = make_optimizer(task, model, setting)
    with_curves = setting == "constant" and method == "plain"
    # "identity" leaves the raw weights to the plain optimizer, bit for bit.
    if method != "plain" or with_curves:
        accelerate(optimizer, model=model, **OPTIONS.get(method, {"acceleration_type": "identity"}))

    def factor(step: int) -> float:
        return min(1, (step + 1) / WARM_UP) * (
            1 if setting == "constant" else 1 - step / task.steps
        )

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    averages = {
        f"EMA {decay}": AveragedModel(
            model, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=True
        )
        for decay in (EMA_DECAYS if with_curves else ())
    }
    result = Result()

    def note(name: str, evaluated: nn.Module) -> None:
        result.curves.setdefault(name, []).append(held_out_loss(evaluated, held_out))

    for step in range(1, task.steps + 1):
        batch = torch.randint(len(inputs), (task.batch,))
        optimizer.zero_grad()
        loss_on(model, inputs[batch], targets[batch]).backward()
        optimizer.step()
        schedule.step()
        for average in averages.values():
            average.update_parameters(model)
        if with_curves and step % (task.steps // EVALUATIONS) == 0:
            for name, evaluated in {"plain": model, **averages}.items():
                note(name, evaluated)
            with averaged_weights(optimizer):
                note("averaged_weights", model)
    result.final = held_out_loss(model, held_out)
    result.jumps = stats(optimizer).jumps if method in OPTIONS else 0
    return result


def _job(name: str, root: Path, setting: str, method: str, seed: int) -> Result:
    task = TASKS[name]
    if setting == "batch 4096":
        task = replace(task, batch=LARGE_BATCH[name][0], steps=LARGE_BATCH[name][1])
    return train(task, root, setting, method, seed)


def run(folder: Path, seeds: range, workers: int, roots: dict[str, Path]) -> dict[str, list[Row]]:
    for name, root in roots.items():
        TASKS[name].load(root)  # once, before the workers fork
    variants = [(setting, method) for setting in SETTINGS for method in ("plain", "auto")]
    variants += [(setting, "outer Nesterov") for setting in OUTER_SETTINGS]
    jobs = [(n, roots[n], *variant, s) for n in roots for variant in variants for s in seeds]
    results = in_parallel(_job, jobs, workers)

    def runs(name: str, setting: str, method: str) -> list[Result]:
        return [results[name, roots[name], setting, method, seed] for seed in seeds]

    def change(name: str, setting: str, method: str) -> str:
        pairs = zip(runs(name, setting, method), runs(name, setting, "plain"), strict=True)
        return _percent([ours.final / plain.final for ours, plain in pairs])

    def harm(name: str, setting: str, method: str) -> Row:
        return {
            "task": name,
            "setting": setting,
            "plain loss": median(r.final for r in runs(name, setting, "plain")),
            "change (range)": change(name, setting, method),
            "jumps": median(r.jumps for r in runs(name, setting, method)),
        }

    curves = {name: [r.curves for r in runs(name, "constant", "plain")] for name in roots}
    _plot(curves, folder / "noisy.png")
    averaging = [{"task": name, **_averaging(by_seed)} for name, by_seed in curves.items()]
    overall = geometric_mean(row["speed-up"] for row in averaging)
    averaging.append(
        dict.fromkeys(averaging[0], "") | {"task": "geometric mean", "speed-up": overall}
    )
    return {
        '"auto": final held-out loss against plain': [
            harm(n, s, "auto") for n in roots for s in SETTINGS
        ],
        "averaged_weights at a constant rate": averaging,
        '"outer_nesterov" on one process': [
            harm(name, setting, "outer Nesterov") for name in roots for setting in OUTER_SETTINGS
        ],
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
        "loss against it (range)": _percent(
            [c["averaged_weights"][-1] / c[best][-1] for c in by_seed]
        ),
    }


def _percent(ratios: list[float]) -> str:
    middle, low, high = (100 * (pick(ratios) - 1) for pick in (median, min, max))
    return f"{middle:+.1f}% ({low:+.1f} to {high:+.1f})" if high < 1000 else "diverges"


def _plot(curves: dict[str, list[dict[str, list[float]]]], path: Path) -> None:
    figure, axes = plt.subplots(
        1, len(curves), figsize=(4 * len(curves), 3.4), squeeze=False, layout="constrained"
    )
    for axis, (name, (first, *_)) in zip(axes[0], curves.items(), strict=True):
        steps = [TASKS[name].steps * (i + 1) // EVALUATIONS for i in range(EVALUATIONS)]
        for label, losses in first.items():
            axis.plot(
                steps, losses, label=label, linewidth=2.4 if label == "averaged_weights" else 1
            )
        lowest = min(min(losses) for losses in first.values())
        axis.set(
            title=name, xlabel="steps", ylabel="held-out loss", ylim=(0.98 * lowest, 1.5 * lowest)
        )
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    figure.savefig(path, dpi=90)
