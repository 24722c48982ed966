"""Compares "auto" with the baselines on a GPT, in fine-tuning, and over 20,000 steps."""

from collections.abc import Collection
from pathlib import Path
from statistics import mean

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.comparison import BEST, OURS, Comparison, Plan, Setting, compare, tables
from benchmarks.noisy_training import TASKS, Result
from benchmarks.reporting import Row

LENGTHS = (1, 2, 3)
# The learning rate and schedule of Hugging Face's Trainer.
TRAINER = {"Trainer's default": Setting(fields={"learning_rate": 5e-5, "warm_up": 0})}
PLANS = {
    "GPT": Plan(LENGTHS, {"Muon": 3e-3, "SOAP": 1e-3}),
    # SOAP is left out: its factors of 1,536 rows would take longer than all the other runs.
    "whole fine-tuning": Plan(LENGTHS, {"Muon": 1e-3}, TRAINER),
    "LoRA": Plan(LENGTHS, {"Muon": 1e-2, "SOAP": 1e-2}, TRAINER),
    "long run": Plan(LENGTHS),
}
LABELS = {"plain": "AdamW", OURS: "accelerate(AdamW)"}


def forgetting_at(result: Result, loss: float) -> float:
    """Interpolate the forgetting at which a run's held-out loss first comes down to `loss`."""
    index = next(i for i, point in enumerate(result.curve) if point.loss <= loss)
    before, after = result.curve[max(index - 1, 0)], result.curve[index]
    return float(np.interp(loss, [after.loss, before.loss], [after.forgetting, before.forgetting]))


def _forgetting(comparison: Comparison, setting: str) -> Row:
    """Compare the runs at the lowest new loss that both reach."""
    rows = []
    for ours, plain in comparison.pairs(OURS, setting):
        loss = max(min(point.loss for point in each.curve) for each in (ours, plain))
        # A run that is already lower at its first evaluation is charged what it had forgotten then.
        rows.append(
            {
                "equal new loss": loss,
                "plain there": forgetting_at(plain, loss),
                f"{OURS} there": forgetting_at(ours, loss),
                "plain at the end": plain.curve[-1].forgetting,
                f"{OURS} at the end": ours.curve[-1].forgetting,
            }
        )
    return {column: mean(row[column] for row in rows) for column in rows[0]}


def plot(comparison: Comparison, file: Path) -> None:
    """Draw the held-out loss against CPU seconds, as means over the seeds."""
    figure, axes = plt.subplots(figsize=(6.4, 4), layout="constrained")

    def draw(method: str, length: int = 1) -> None:
        runs = comparison.runs[method, BEST if length == 1 else length]
        seconds, losses, _ = np.mean([result.curve for result in runs], axis=0).T
        seconds *= length * comparison.seconds(method) / seconds[-1]
        label, color = LABELS.get(method, method), f"C{methods.index(method)}"
        if length > 1:
            label += f", {length} times the steps"
        style = "-" if length == 1 else "--"
        axes.plot(seconds, losses, style, color=color, marker="o", markevery=[-1], label=label)

    methods = ["plain", *comparison.plan.peers, OURS]
    draw("plain", comparison.plan.lengths[-1])
    for method in methods:
        draw(method)
    axes.set(xlabel="CPU seconds", ylabel="held-out loss (nats per byte)", xlim=(0, None))
    axes.set_title("A 6-layer, 256-wide GPT on English text")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(file, dpi=150)
    plt.close(figure)


def run(
    folder: Path, seeds: range, workers: int, roots: dict[str, Path], tasks: Collection[str]
) -> dict[str, list[Row]]:
    plans = {name: plan for name, plan in PLANS.items() if name in tasks}
    found = compare(plans, folder, seeds, workers, roots)
    if "GPT" in found:
        plot(found["GPT"], folder / "gpt.png")
    large = {"geometric mean, without the long run": PLANS.keys() - {"long run"}}
    return tables(found, large) | {
        "Forgetting: the rise in the loss of the pretrained task": [
            {"task": task, "learning rate": setting, **_forgetting(comparison, setting)}
            for task, comparison in found.items()
            if TASKS[task].pretrained_loss
            for setting in (BEST, *comparison.plan.settings)
        ]
    }
