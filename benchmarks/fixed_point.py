"""`fixed_point` with its defaults against `scipy.optimize.anderson` at its best on each task."""

import math
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from aadl_dist import fixed_point
from benchmarks.fixed_point_tasks import HELD_OUT, TUNED_ON, Problem
from benchmarks.reporting import Row

TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-4}
BUDGET, REPEATS = 1000, 3
# Each M with SciPy's defaults, and with the plain iteration as its first step and no line search.
SCIPY_SETTINGS: list[dict[str, Any]] = [
    {"M": depth, **more} for more in ({}, {"alpha": 1, "line_search": None}) for depth in (3, 5, 10)
]


class Cost(NamedTuple):
    """What it took to reach the tolerance. Both are infinite if that was not reached."""

    evaluations: float
    seconds: float


class _Finished(BaseException):
    """Ends SciPy's loop."""


def by_scipy(problem: Problem, tolerance: float, **settings: Any) -> list[float]:
    """Return the residual norm at each evaluation, up to the first that meets the tolerance."""
    (g, start), norms = problem, list[float]()

    def residual(values: np.ndarray) -> np.ndarray:
        x = torch.from_numpy(values).to(start.dtype)
        found = (g(x) - x).numpy()
        norms.append(float(np.linalg.norm(found)))
        if norms[-1] <= tolerance * norms[0] or len(norms) == BUDGET:
            raise _Finished
        return found

    failures = (_Finished, optimize.NoConvergence, ArithmeticError, ValueError, RuntimeError)
    with suppress(*failures), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        optimize.anderson(residual, start.numpy().copy(), f_tol=0, maxiter=BUDGET, **settings)
    return norms


def by_plain_iteration(problem: Problem, tolerance: float) -> list[float]:
    """Return the same for x ← g(x)."""
    (g, x), norms = problem, list[float]()
    while not norms or (tolerance * norms[0] < norms[-1] < math.inf and len(norms) < BUDGET):
        x, earlier = g(x), x
        norms.append((x - earlier).norm().item())
    return norms


def by_fixed_point(problem: Problem, tolerance: float, **options: Any) -> list[float]:
    """Return the same for `fixed_point`."""
    result = fixed_point(*problem, tolerance=tolerance, max_evaluations=BUDGET, **options)
    return result.residual_norms


def measure(solver: Callable[..., list[float]], problem: Problem, tolerance: float) -> Cost:
    """Return the evaluations, and the least CPU time of a few runs."""
    seconds = math.inf
    for _ in range(REPEATS):
        began = time.process_time()
        norms = solver(problem, tolerance)
        seconds = min(seconds, time.process_time() - began)
        if not norms[-1] <= tolerance * norms[0]:
            return Cost(math.inf, math.inf)
    return Cost(len(norms), seconds)


def compare(build: Callable[[torch.dtype], tuple[Any, Tensor]], dtype: torch.dtype) -> Row:
    torch.manual_seed(0)
    problem, tolerance = build(dtype), TOLERANCES[dtype]
    ours = measure(by_fixed_point, problem, tolerance)
    rivals = [measure(partial(by_scipy, **each), problem, tolerance) for each in SCIPY_SETTINGS]
    row: Row = {"problem": build.__name__, "dtype": str(dtype).removeprefix("torch.")}
    row["plain"] = measure(by_plain_iteration, problem, tolerance).evaluations
    for name, cost in {"ours": ours, "SciPy": min(rivals[:3]), "tuned SciPy": min(rivals)}.items():
        row |= {name: cost.evaluations, f"{name}, ms": 1000 * cost.seconds}
    return row


def summarise(name: str, rows: list[Row], rival: str) -> Row:
    """Return the counts of solved problems, and geometric means over those that both solve."""
    both = [row for row in rows if max(row["ours"], row[rival]) < math.inf]
    return {
        "problems": name,
        "rival": rival,
        "runs": len(rows),
        "solved by ours": sum(row["ours"] < math.inf for row in rows),
        "by the rival": sum(row[rival] < math.inf for row in rows),
        "by the rival alone": sum(row[rival] < row["ours"] == math.inf for row in rows),
        "fewer evaluations": geometric_mean(row[rival] / row["ours"] for row in both),
        "fewer seconds": geometric_mean(row[f"{rival}, ms"] / row["ours, ms"] for row in both),
    }


def run() -> dict[str, list[Row]]:
    tables = {
        name: [compare(build, dtype) for build in builders for dtype in TOLERANCES]
        for name, builders in {"Tuned on": TUNED_ON, "Held out": HELD_OUT}.items()
    }
    rivals = ("SciPy", "tuned SciPy")
    summary = [summarise(name, rows, rival) for name, rows in tables.items() for rival in rivals]
    return tables | {"Summary": summary}
