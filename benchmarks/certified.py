"""The 27 nonlinear regressions of NIST's Statistical Reference Datasets, from both their starts.

Each file states its model, which is read from there. A fit is solved when its sum of squares is
within a millionth of the certified one.
"""

import io
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import sympy
import torch
from torch import Tensor, nn

from benchmarks.reporting import Row, in_parallel
from benchmarks.smooth import solve

BUDGET = 1000
METHODS = ("quasi_newton", "quasi_newton, no closure", "SciPy BFGS", "SciPy L-BFGS-B", "L-BFGS")
VARIANTS = ("as given", "starts 10% off", "in other units")


def read(path: Path) -> tuple[Callable[[Tensor], Tensor], np.ndarray, float]:
    """The sum of squares, the two starts, and the certified sum."""
    text = path.read_text()
    *_, heading, table = re.split(r"^Data:(.*)$", text, flags=re.MULTILINE)
    names = heading.split()
    data = dict(zip(names, torch.tensor(np.loadtxt(io.StringIO(table))).T, strict=True))
    starts = np.array(re.findall(r"b\d+ *= +(\S+) +(\S+)", text), float).T
    ((left, right),) = re.findall(
        r"^ *(y|log\[y\]) *= (.*?)\+ +e\s*$", text, re.MULTILINE | re.DOTALL
    )
    formula = " ".join(f"{right} - {left}".split()).translate(str.maketrans("[]", "()"))
    symbols = [f"b{index + 1}" for index in range(starts.shape[1])]
    residuals = sympy.lambdify([*symbols, *names], formula.replace("arctan", "atan"), [vars(torch)])
    certified = float(re.findall(r"Residual Sum of Squares: +(\S+)", text)[0])
    return lambda b: residuals(*b, *data.values()).square().sum(), starts, certified


def evaluations(path: Path, which: int, method: str, variant: str) -> int | None:
    """How many it took, if it was solved."""
    loss, starts, certified = read(path)
    start, random = torch.tensor(starts[which]), torch.Generator().manual_seed(which)
    draws = torch.randn(start.shape, dtype=start.dtype, generator=random)
    units = 10 ** (2 * draws).round() if variant == "in other units" else torch.ones_like(start)
    start *= (0.1 * draws).exp() if variant == "starts 10% off" else units
    fit, target = nn.ParameterList([start]), certified * (1 + 1e-6) + 1e-20
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        optimizer = torch.optim.Adam(fit.parameters())
        curve = solve(optimizer, lambda: loss(fit[0] / units), method, BUDGET, target)
    return len(curve.losses) if curve.losses[-1] <= target else None


def run(folder: Path, workers: int) -> dict[str, list[Row]]:
    fits = [(path, which) for path in sorted(folder.glob("*.dat")) for which in range(2)]
    if not fits:
        raise FileNotFoundError(f"--nist {folder} holds no .dat files")
    found = in_parallel(
        evaluations, [(*f, m, v) for f in fits for m in METHODS for v in VARIANTS], workers
    )

    def cell(method: str, variant: str) -> str:
        solved = [count for fit in fits if (count := found[(*fit, method, variant)])]
        return f"{len(solved)} in {geometric_mean(solved or [BUDGET]):.0f}"

    title = f"Fits solved of {len(fits)}, and their evaluations as a geometric mean"
    return {title: [{"method": m} | {v: cell(m, v) for v in VARIANTS} for m in METHODS]}
