"""Checks over many seeds that acceleration neither harms nor diverges at any learning rate."""

import math
from collections.abc import Collection, Sequence
from pathlib import Path

from benchmarks.comparison import BEST, MULTIPLES, Comparison, Plan, compare, loss_changes
from benchmarks.reporting import Row
from benchmarks.steadiness_tasks import CLASSES, TASKS

SEEDS = 8
METHODS = ("preconditioned", "auto")
# A run has diverged if it ends hardly better than guessing, as a net of dead units does.
DIVERGED = 0.95 * math.log(CLASSES)


def _divergences(comparison: Comparison, method: str) -> Row:
    def count(setting: str) -> str:
        pairs = comparison.pairs(method, setting)
        only_ours = sum(plain.loss < DIVERGED <= ours.loss for ours, plain in pairs)
        return f"{only_ours} ({sum(plain.loss >= DIVERGED for _, plain in pairs)})"

    return {setting: count(setting) for setting in (BEST, *MULTIPLES)}


def _plain_losses(comparison: Comparison) -> Row:
    row: Row = {"best learning rate": comparison.recipes["plain", BEST].learning_rate}
    for setting in (BEST, *MULTIPLES):
        losses = [result.loss for result in comparison.runs["plain", setting]]
        row[setting] = f"{min(losses):.3f} to {max(losses):.3f}"
    return row


def run(
    folder: Path,
    seeds: range,
    workers: int,
    roots: dict[str, Path],
    tasks: Collection[str],
    methods: Sequence[str],
) -> dict[str, list[Row]]:
    plan = Plan(settings=MULTIPLES, methods=methods, tuning_seeds=len(seeds))
    found = compare({name: plan for name in TASKS if name in tasks}, folder, seeds, workers, roots)
    measures = {
        "Held-out loss against the plain run at the same learning rate (range)": loss_changes,
        f"Runs of {len(seeds)} that diverge where the plain run does not (plain runs that do)": (
            _divergences
        ),
    }
    return {
        title: [
            {"task": task, "method": method, **measure(comparison, method)}
            for task, comparison in found.items()
            for method in methods
        ]
        for title, measure in measures.items()
    } | {
        "Held-out loss of the plain runs": [
            {"task": task, **_plain_losses(comparison)} for task, comparison in found.items()
        ]
    }
