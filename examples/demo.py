"""Four ways to train the physics-informed net of pinn/main.py, from the same initial weights.

Run it with `make demo`. Under torchrun the points are split over the ranks, and ZeRO shards every
optimizer but L-BFGS, which cannot be.
"""

import argparse
import time
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.distributed as dist
from pinn.main import Poisson, collocation_points, joined, on_grid, positive
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from aadl_dist import accelerate, stats

POINTS = 256
LEARNING_RATES = (0.01, 0.03, 0.1)
PLOT = Path("runs/demo.png")


class Curve(NamedTuple):
    """After each gradient evaluation: the lowest error so far, and the CPU time of training."""

    errors: np.ndarray
    seconds: np.ndarray
    report: str


def make_optimizer(method: str, lr: float, model: Poisson, ranks: int) -> torch.optim.Optimizer:
    if method == "L-BFGS":
        # With 100 pairs, a line search, and no tolerance that would stop it early.
        return torch.optim.LBFGS(
            model.parameters(), tolerance_grad=0, tolerance_change=0, line_search_fn="strong_wolfe"
        )
    optimizer = (
        ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=lr)
        if ranks > 1
        else torch.optim.Adam(model.parameters(), lr)
    )
    return optimizer if method == "Adam" else accelerate(optimizer, method)


def train(method: str, steps: int, rank: int, ranks: int, lr: float = 1e-3) -> Curve:
    torch.manual_seed(0)
    model, points = Poisson(), collocation_points(POINTS)[rank::ranks]
    residuals = DistributedDataParallel(model) if ranks > 1 else model
    optimizer = make_optimizer(method, lr, model, ranks)
    records: list[tuple[float, float]] = []
    start = time.process_time()

    def closure() -> Any:
        nonlocal start
        optimizer.zero_grad()
        loss = residuals(points).square().sum() * ranks / POINTS
        loss.backward()
        if ranks > 1 and method == "L-BFGS":  # its line search must go alike on all ranks
            dist.all_reduce(loss := loss.detach() / ranks)
        spent = time.process_time() - start
        records.append((on_grid(model, 20)[2], spent))
        start = time.process_time() - spent  # scoring is no part of training
        return loss

    while len(records) < steps:
        optimizer.step(closure)
    errors, seconds = np.array(records[:steps]).T
    report = str(stats(optimizer)) if method == "quasi_newton" else ""
    return Curve(np.fmin.accumulate(errors), seconds, report)


def compare(steps: int, rank: int, ranks: int) -> dict[str, Curve]:
    def run(label: str, method: str, **options: float) -> Curve:
        curve = train(method, steps, rank, ranks, **options)
        if rank == 0:
            print(f"  {label:26} {curve.errors[-1]:.1e} in {curve.seconds[-1]:4.1f} s", flush=True)
        return curve

    if rank == 0:
        print(f"Poisson's equation in 2-D. Lowest relative error in {steps} gradient evaluations:")
    curves = {"quasi_newton": run("quasi_newton, untuned", "quasi_newton")}
    curves["L-BFGS"] = run("L-BFGS", "L-BFGS")
    adams = {lr: run(f"Adam at lr={lr}", "Adam", lr=lr) for lr in LEARNING_RATES}
    best = min(LEARNING_RATES, key=lambda lr: adams[lr].errors[-1])
    curves["auto"] = run(f"auto, on Adam at lr={best}", "auto", lr=best)
    return curves | {"tuned Adam": adams[best]}


def print_costs(curves: dict[str, Curve], rival: str) -> None:
    target = curves[rival].errors[-1]
    print(f"\nTo reach the lowest error of {rival}, {target:.1e}:")
    for name, curve in curves.items():
        if len(reached := np.flatnonzero(curve.errors <= target)):
            print(f"  {name:13} {reached[0] + 1:5} evaluations {curve.seconds[reached[0]]:6.2f} s")
        else:
            print(f"  {name:13} not reached")


def draw(curves: dict[str, Curve]) -> None:
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained", sharey=True)
    for name, (errors, seconds, _) in curves.items():
        style = {"label": name, "linewidth": 2.5 if name == "quasi_newton" else 1.3}
        left.semilogy(np.arange(1, len(errors) + 1), errors, **style)
        right.semilogy(seconds, errors, **style)
    left.set(xlabel="gradient evaluations", ylabel="lowest error against the true solution")
    right.set(xlabel="CPU seconds")
    right.legend()
    figure.suptitle("A physics-informed net for Poisson's equation in 2-D")
    PLOT.parent.mkdir(exist_ok=True)
    figure.savefig(PLOT, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=positive, default=400, help="gradient evaluations per run")
    steps = parser.parse_args().steps
    with joined() as (rank, ranks):
        curves = compare(steps, rank, ranks)
    if rank == 0:
        print_costs(curves, "tuned Adam")
        print_costs(curves, "L-BFGS")
        draw(curves)
        print(f"\n{curves['quasi_newton'].report}\n\nThe curves are in {PLOT}")


if __name__ == "__main__":
    main()
