"""Compares "auto" on small mini-batch tasks with longer plain runs, Muon and SOAP."""

from collections.abc import Collection
from pathlib import Path

from benchmarks.comparison import MULTIPLES, Plan, Setting, compare, tables
from benchmarks.noisy_tasks import TASKS
from benchmarks.reporting import Row

PLAN = Plan(
    lengths=(1, 2, 4),
    peers={"Muon": 0.01, "SOAP": 0.01},
    settings=MULTIPLES | {"constant": Setting(1 / 3, {"decays": False})},
    tunes_each_length=True,
)


def run(
    folder: Path, seeds: range, workers: int, roots: dict[str, Path], tasks: Collection[str]
) -> dict[str, list[Row]]:
    found = compare({name: PLAN for name in TASKS if name in tasks}, folder, seeds, workers, roots)
    return tables(found, {"geometric mean": TASKS})
