"""How many more steps the preconditioner needs when ranks cut the weights' rows.

One process stands in for the ranks. It cuts each weight as FSDP2 would, whitens each part on its
own, and adds up the parts' column covariances where the ranks would all-reduce them.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any
from unittest.mock import patch

from aadl_dist.methods.preconditioner import method
from aadl_dist.storage.matrices import Matrix, matrices_of
from aadl_dist.storage.shards import Flat, Shard
from benchmarks.comparison import compare
from benchmarks.noisy import PLAN
from benchmarks.noisy_tasks import TASKS
from benchmarks.reporting import Row

RANKS = (1, 8, 64)
KIND = "preconditioned"


def _cut(ranks: int, shard: Shard) -> list[Matrix]:
    parts = []
    for whole in matrices_of(shard):
        stack, rows, columns = whole.shape
        height, flat = math.ceil(rows / ranks), shard._replace(flat=Flat([], ranks))
        if stack > 1:
            return [whole]
        for first in range(0, rows, height):
            shape = 1, min(height, rows - first), columns
            parts.append(Matrix(flat, shape, whole.whole, {}, first * columns))
    return parts


def _add_up(batches: Any) -> list[Any]:
    covariances: dict[int, list[Any]] = defaultdict(list)
    for plan in batches._plans:
        if container := plan.containers.get("column_covariance"):
            covariances[plan.matrix.shard.number] += container.contents
    for parts in covariances.values():
        total = sum(parts[1:], parts[0])
        for part in parts:
            part.copy_(total)
    return []


@contextmanager
def rows_cut(ranks: int) -> Iterator[None]:
    """Make the preconditioner act as it would on this many ranks of FSDP2."""
    with (
        patch.object(method, "matrices_of", partial(_cut, ranks) if ranks > 1 else matrices_of),
        patch.object(method.Batches, "shared_covariances", _add_up),
    ):
        yield


def run(
    folder: Path, seeds: range, workers: int, roots: dict[str, Path], tasks: Collection[str]
) -> dict[str, list[Row]]:
    plan = replace(PLAN, peers={}, settings={}, methods=(KIND,))
    plans = {name: plan for name in TASKS if name in tasks}
    gains: dict[str, Row] = defaultdict(dict)
    for ranks in RANKS:
        with rows_cut(ranks):
            found = compare(plans, folder, seeds, workers, roots)
        speed_ups = {task: comparison.speed_up(KIND) for task, comparison in found.items()}
        for task, gain in (
            speed_ups | {"geometric mean": geometric_mean(speed_ups.values())}
        ).items():
            gains[task][f"in {ranks}"] = gain
    return {"Speed-up in steps, by shards": [{"task": task, **row} for task, row in gains.items()]}
