"""How many more steps the preconditioner needs when ranks cut the weights' rows.

Eight ranks are real ones, under FSDP2. For 64, one process cuts each weight as FSDP2 would, whitens
each part on its own, and adds up the parts' column covariances where the ranks would all-reduce.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any, cast
from unittest.mock import patch

from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from aadl_dist.methods.preconditioner import method
from aadl_dist.storage.matrices import Matrix, matrices_of
from aadl_dist.storage.shards import Flat, Shard
from benchmarks import noisy_training
from benchmarks.comparison import BEST, Comparison, compare
from benchmarks.noisy import PLAN
from benchmarks.noisy_tasks import TASKS
from benchmarks.noisy_training import Recipe, Result, train
from benchmarks.ranks import run_on_ranks
from benchmarks.reporting import Row

REAL_RANKS, IMITATED_RANKS = 8, 64
TIMEOUT = 1800  # seconds, for a run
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
        patch.object(method, "matrices_of", partial(_cut, ranks)),
        patch.object(method.Batches, "shared_covariances", _add_up),
    ):
        yield


def _train_sharded(recipe: Recipe, root: Path, _rank: int) -> Result:
    """Give every rank the whole batch, so that only the cut differs from one process."""
    task, mesh = TASKS[recipe.task], init_device_mesh("cpu", (REAL_RANKS,))
    sharded = replace(task, build=lambda: cast(nn.Module, fully_shard(task.build(), mesh=mesh)))
    with patch.dict(noisy_training.TASKS, {recipe.task: sharded}):
        return train(recipe, root)


def _on_real_ranks(recipe: Recipe, root: Path) -> Result:
    return run_on_ranks(REAL_RANKS, partial(_train_sharded, recipe, root), TIMEOUT)[0]


def _on_imitated_ranks(recipe: Recipe, root: Path) -> Result:
    with rows_cut(IMITATED_RANKS):
        return train(recipe, root)


def _speed_ups(comparison: Comparison, seeds: range, root: Path) -> Row:
    row: Row = {"on one process": comparison.speed_up(KIND)}
    recipes = [comparison.recipes[KIND, BEST]._replace(seed=seed) for seed in seeds]
    for column, trained in (
        (f"on {REAL_RANKS} ranks", _on_real_ranks),
        (f"cut for {IMITATED_RANKS}", _on_imitated_ranks),
    ):
        runs = comparison.runs | {(KIND, BEST): [trained(recipe, root) for recipe in recipes]}
        row[column] = replace(comparison, runs=runs).speed_up(KIND)
    return row


def run(
    folder: Path, seeds: range, workers: int, roots: dict[str, Path], tasks: Collection[str]
) -> dict[str, list[Row]]:
    plan = replace(PLAN, peers={}, settings={}, methods=(KIND,))
    found = compare({name: plan for name in TASKS if name in tasks}, folder, seeds, workers, roots)
    gains = {task: _speed_ups(each, seeds, roots[TASKS[task].data]) for task, each in found.items()}
    if rows := list(gains.values()):
        gains["geometric mean"] = {c: geometric_mean(row[c] for row in rows) for c in rows[0]}
    return {"Speed-up in steps, by shards": [{"task": task, **row} for task, row in gains.items()]}
