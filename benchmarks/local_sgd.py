"""Local SGD on four real ranks, each of which sees mostly its own classes."""

from functools import partial
from pathlib import Path
from statistics import median

import torch

from aadl_dist import accelerate
from benchmarks.noisy_tasks import TASKS, loss_on
from benchmarks.noisy_training import held_out_loss
from benchmarks.ranks import run_on_ranks
from benchmarks.reporting import Row

OWN_SHARE = 0.9
VARIANTS: dict[str, Row] = {
    "averaging alone": {"acceleration_type": "identity"},
    "outer_nesterov": {"acceleration_type": "outer_nesterov"},
    "DiLoCo's settings": {"acceleration_type": "outer_nesterov", "outer_momentum": 0.9},
}
# The inner optimizer, the steps between syncs, and the syncs.
SETTINGS = (
    ("SGD", 10, 20),
    ("SGD", 50, 20),
    ("SGD", 10, 100),
    ("AdamW", 50, 20),
    ("AdamW", 10, 100),
)
RANKS = 4


def train(root: Path, setting: tuple[str, int, int], options: Row, seed: int, rank: int) -> float:
    """Returns the held-out loss."""
    (inner, stride, syncs), task = setting, TASKS["perceptron"]
    (inputs, targets), held_out = task.load(root)
    torch.manual_seed(seed)
    model = task.build()
    owners = torch.where(
        torch.rand(len(targets)) < OWN_SHARE, targets % RANKS, torch.randint(RANKS, targets.shape)
    )
    mine = (owners == rank).nonzero().flatten()
    optimizer: torch.optim.Optimizer = torch.optim.SGD(model.parameters(), 0.03, 0.9, 0, 5e-4)
    if inner == "AdamW":
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    accelerate(optimizer, store_each_nth=stride, local_sgd=True, **options)
    for _ in range(stride * syncs):
        batch = mine[torch.randint(len(mine), (task.batch,))]
        optimizer.zero_grad()
        loss_on(model, inputs[batch], targets[batch]).backward()
        optimizer.step()
    return held_out_loss(model, held_out)


def run(seeds: range, root: Path) -> dict[str, list[Row]]:
    TASKS["perceptron"].load(root)
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports much, so do that before forking
    rows = []
    for setting in SETTINGS:
        row: Row = dict(zip(("inner optimizer", "stride", "syncs"), setting, strict=True))
        for name, options in VARIANTS.items():
            jobs = (partial(train, root, setting, options, seed) for seed in seeds)
            row[name] = median(run_on_ranks(RANKS, job, 600)[0] for job in jobs)
        rows.append(row)
    return {"Held-out loss under local SGD on skewed Fashion-MNIST": rows}
