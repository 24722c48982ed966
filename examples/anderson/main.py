"""Plain SGD against Anderson acceleration, on a full batch that is sharded over the ranks.

The problem is an ill-conditioned logistic regression on scikit-learn's breast cancer data.

python main.py
torchrun --standalone --nproc-per-node=3 main.py
"""

import argparse
import csv
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
from sklearn.datasets import load_breast_cancer
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.nn.parallel import DistributedDataParallel

from aadl_dist import accelerate, stats

RIDGE = 1e-3  # the weight of the L2 penalty: lower it for a harder problem
SYNC_FREQUENCIES = (1, 2, 5)
ROUNDING = 1e-16  # float64 cannot resolve a smaller gap in this loss

Row = dict[str, Any]


def load_samples() -> Tensor:
    """Return a row per sample: its standardised features and a 1, times its label of ±1."""
    features, labels = map(torch.from_numpy, load_breast_cancer(return_X_y=True))
    features = (features - features.mean(0)) / features.std(0)
    return nn.functional.pad(features, (0, 1), value=1) * (2 * labels[:, None] - 1)


def objective(samples: Tensor, weights: Tensor) -> Tensor:
    return softplus(-samples @ weights, threshold=50).mean() + RIDGE / 2 * weights.square().sum()


def hessian(samples: Tensor, weights: Tensor) -> Tensor:
    probabilities = torch.sigmoid(samples @ weights)
    curvatures = probabilities * (1 - probabilities) / len(samples)
    return (samples.T * curvatures) @ samples + RIDGE * torch.eye(len(weights), dtype=torch.float64)


def least_loss(samples: Tensor) -> float:
    """Return the minimum of the objective, by Newton's method."""
    weights = samples.new_zeros(samples.shape[1])
    for _ in range(30):
        gradient = RIDGE * weights - torch.sigmoid(-samples @ weights) @ samples / len(samples)
        weights -= torch.linalg.solve(hessian(samples, weights), gradient)
    return objective(samples, weights).item()


def train(
    samples: Tensor, sync_frequency: int | None, flags: argparse.Namespace, rank: int, ranks: int
) -> list[Row]:
    """Return a row of metrics for each step. Without a `sync_frequency` it is plain SGD."""
    linear = nn.Linear(samples.shape[1], 1, bias=False, dtype=torch.float64)
    weights = nn.init.zeros_(linear.weight).detach()[0]
    model = DistributedDataParallel(linear) if ranks > 1 else linear
    # The curvature L is greatest at zero, and 1 / L is gradient descent's usual learning rate.
    lr = 1 / torch.linalg.eigvalsh(hessian(samples, weights))[-1].item()
    optimizer = torch.optim.SGD(model.parameters(), lr, weight_decay=RIDGE)
    if sync_frequency:
        accelerate(
            optimizer,
            "anderson",
            history_depth=flags.history_depth,
            store_each_nth=flags.store_each_nth,
            sync_frequency=sync_frequency,
        )
    method = "anderson" if sync_frequency else "plain"
    shard, minimum, rows = samples[rank::ranks], least_loss(samples), []
    for step in range(1, flags.steps + 1):
        optimizer.zero_grad()
        # DDP averages over ranks, so this gives the mean over all samples however they divide.
        loss = softplus(-model(shard), threshold=50).sum() * ranks / len(samples)
        loss.backward()
        optimizer.step()
        gap = objective(samples, weights).item() - minimum
        row = {"method": method, "sync_frequency": sync_frequency, "step": step, "lr": lr}
        counters = stats(optimizer).as_metrics() if sync_frequency else {}
        rows.append(row | {"loss_gap": gap} | counters)
    return rows


def write_csv(rows: list[Row], path: Path) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)


def draw(runs: dict[str, list[Row]], ranks: int, path: Path) -> None:
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained", sharey=True)
    for index, (label, rows) in enumerate(runs.items()):
        gaps = [max(row["loss_gap"], ROUNDING) for row in rows]
        left.semilogy([row["step"] for row in rows], gaps, f"C{index}", label=label)
        if rows[-1].get("bytes_exchanged"):
            right.semilogy([row["bytes_exchanged"] / 1000 for row in rows], gaps, f"C{index}")
    if ranks == 1:
        right.text(0.5, 0.5, "One rank exchanges nothing.", ha="center", transform=right.transAxes)
    left.set(xlabel="steps", ylabel="loss minus its minimum")
    right.set(xlabel="kB exchanged by the acceleration, besides DDP's gradients")
    left.legend()
    figure.suptitle(f"Full-batch logistic regression on {ranks} rank{'s' * (ranks > 1)}")
    figure.savefig(path, dpi=100)


@contextmanager
def joined() -> Iterator[tuple[int, int]]:
    """Join torchrun's process group, if any, and yield this rank and the number of ranks."""
    if "RANK" not in os.environ:
        yield 0, 1
        return
    dist.init_process_group("gloo")
    yield dist.get_rank(), dist.get_world_size()
    # It must outlive its group, which on torch 2.6 would deadlock with gloo's threads on the GIL.
    backend = dist.distributed_c10d._get_default_group()._get_backend(torch.device("cpu"))
    dist.destroy_process_group()
    del backend


class HelpFormatter(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
    """Shows defaults, and keeps the line breaks of the description."""


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=HelpFormatter)
    add = parser.add_argument
    add("--steps", type=int, default=400, help="gradient evaluations per run")
    add("--history-depth", type=int, default=10, help="iterates that Anderson acceleration keeps")
    add("--store-each-nth", type=int, default=5, help="steps between stored iterates")
    add("--output", type=Path, default="runs/anderson", help="folder for the metrics and the plot")
    flags = parser.parse_args()
    for name, least in {"steps": 1, "history_depth": 3, "store_each_nth": 1}.items():
        if (value := getattr(flags, name)) < least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}, got {value}")
    try:
        flags.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--output must be a folder: {error}")
    return flags


def main() -> None:
    flags, samples = parse(), load_samples()
    with joined() as (rank, ranks):
        runs = {"plain SGD": train(samples, None, flags, rank, ranks)}
        for every in SYNC_FREQUENCIES:
            runs[f"anderson, sync_frequency={every}"] = train(samples, every, flags, rank, ranks)
    if rank != 0:
        return
    for label, (*_, last) in runs.items():
        exchanged = last.get("bytes_exchanged", 0)
        print(f"{label:27} loss gap {last['loss_gap']:8.1e}, {exchanged:7} bytes exchanged")
    recorded = json.dumps(vars(flags) | {"world_size": ranks}, indent=2, default=str)
    (flags.output / "flags.json").write_text(recorded + "\n")
    write_csv([row for rows in runs.values() for row in rows], flags.output / "metrics.csv")
    draw(runs, ranks, flags.output / "convergence.png")
    print(f"The metrics and the plot are in {flags.output}")


if __name__ == "__main__":
    main()
