"""Local SGD on four real ranks, each of which sees mostly its own classes."""

from functools import partial
from pathlib import Path
from statistics import median

import torch

from aadl_dist import accelerate, averaged_weights
from benchmarks.noisy import held_out_loss, make_optimizer
from benchmarks.noisy_tasks import TASKS, loss_on
from benchmarks.ranks import run_on_ranks
from benchmarks.reporting import Row

RANKS = 4
STEPS = 1000
OWN_SHARE = 0.9
KINDS = ("identity", "outer_nesterov")
# The inner optimizer, and the steps between syncs.
SETTINGS = (("SGD", 10), ("SGD", 50), ("AdamW", 10), ("AdamW", 50))


def train(root: Path, inner: str, stride: int, kind: str, seed: int, rank: int) -> list[float]:
    """The held-out loss of the raw weights and of the averaged ones."""
    task = TASKS["fashion"]
    (inputs, targets), held_out = task.load(root)
    torch.manual_seed(seed)
    model = task.build()
    owners = torch.where(
        torch.rand(len(targets)) < OWN_SHARE, targets % RANKS, torch.randint(RANKS, targets.shape)
    )
    mine = (owners == rank).nonzero().flatten()
    optimizer = make_optimizer(task, model, "constant")
    if inner == "AdamW":
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    accelerate(optimizer, kind, store_each_nth=stride, local_sgd=True)
    for _ in range(STEPS):
        batch = mine[torch.randint(len(mine), (task.batch,))]
        optimizer.zero_grad()
        loss_on(model, inputs[batch], targets[batch]).backward()
        optimizer.step()
    raw = held_out_loss(model, held_out)
    with averaged_weights(optimizer):
        return [raw, held_out_loss(model, held_out)]


def run(seeds: range, root: Path) -> dict[str, list[Row]]:
    TASKS["fashion"].load(root)
    rows = []
    for inner, stride in SETTINGS:
        row: Row = {"inner optimizer": inner, "stride": stride}
        for kind in KINDS:
            jobs = (partial(train, root, inner, stride, kind, seed) for seed in seeds)
            raw, averaged = zip(*(run_on_ranks(RANKS, job, 600)[0] for job in jobs), strict=True)
            row[kind] = median(raw)
        rows.append(row | {"its averaged_weights": median(averaged)})
    return {"Held-out loss under local SGD on skewed Fashion-MNIST": rows}
