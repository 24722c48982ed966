"""Logistic regression on scikit-learn's digits, full batch, sharded with ZeRO.

Run it with `make demo`, or `torchrun --standalone --nproc-per-node=2 examples/demo.py`.
"""

import os
import sys
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from aadl_dist import accelerate, stats

STEPS = 1500
RATES = (4.0, 8.0, 16.0)
PLOT = Path("runs/demo.png")


def train(rate: float, accelerated: bool) -> tuple[np.ndarray, np.ndarray, str]:
    """The loss and the seconds elapsed at each step, and the accelerator's report."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    all_images, all_labels = load_digits(return_X_y=True)
    images = torch.tensor(all_images[rank::ranks] / 16, dtype=torch.float32)
    labels = torch.tensor(all_labels[rank::ranks])

    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 10)
    model = DistributedDataParallel(layer)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=rate)
    if accelerated:
        accelerate(optimizer)

    losses, seconds, start = [], [], time.perf_counter()
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = cross_entropy(model(images), labels, reduction="sum") * ranks / len(all_labels)
        loss = loss + 0.5e-4 * layer.weight.square().sum()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    total = torch.tensor(losses)
    dist.all_reduce(total)
    return total.numpy() / ranks, np.array(seconds), str(stats(optimizer)) if accelerated else ""


def main() -> None:
    if "RANK" not in os.environ:
        sys.exit(__doc__)
    dist.init_process_group("gloo")
    is_first = dist.get_rank() == 0
    plain_runs = {}
    for rate in RATES:
        plain_runs[rate] = train(rate, accelerated=False)
        if is_first:
            print(
                f"plain SGD at rate {rate:4g}: best loss {plain_runs[rate][0].min():.6f}",
                flush=True,
            )
    best = min(RATES, key=lambda rate: plain_runs[rate][0].min())
    runs = {"plain": plain_runs[best], "accelerated": train(best, accelerated=True)}
    dist.destroy_process_group()
    if not is_first:
        return

    target = 1.001 * runs["plain"][0].min()
    floor = 0.9999 * min(losses.min() for losses, _, _ in runs.values())
    print(f"\nAt the best rate, {best:g}, to a loss of {target:.6f} (within 0.1% of plain's best):")
    steps = {}
    for name, (losses, seconds, _) in runs.items():
        plt.semilogy(np.arange(1, STEPS + 1), losses - floor, label=name)
        if losses.min() > target:
            print(f"  {name:12} never")
            continue
        steps[name] = int(np.argmax(losses <= target)) + 1
        print(f"  {name:12} {steps[name]:5} steps {seconds[steps[name] - 1]:6.2f} s")
    if len(steps) == 2:
        print(f"  {steps['plain'] / steps['accelerated']:.1f}x fewer steps")
    print(f"\n{runs['accelerated'][2]}")

    plt.axhline(target - floor, color="grey", linestyle=":", label="target")
    plt.gca().set(
        xlabel="steps", ylabel="loss above the lowest", title=f"Digits, ZeRO, SGD at {best:g}"
    )
    plt.legend()
    PLOT.parent.mkdir(exist_ok=True)
    plt.savefig(PLOT, dpi=120)
    print(f"\nThe curves are in {PLOT}")


if __name__ == "__main__":
    main()
