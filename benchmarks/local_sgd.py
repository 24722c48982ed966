"""Local SGD on four real ranks, each of which sees mostly its own classes."""

from functools import partial
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from aadl_dist import accelerate, averaged_weights, stats
from benchmarks.baselines import OuterNesterov
from benchmarks.noisy import held_out_loss, make_optimizer
from benchmarks.noisy_tasks import TASKS, loss_on
from benchmarks.ranks import run_on_ranks
from benchmarks.reporting import Row

RANKS = 4
STEPS = 1000
OWN_SHARE = 0.9
METHODS = ("averaging alone", "auto", "textbook", "outer Nesterov 0.5", "outer Nesterov 0.9")


class SharedOuterNesterov(OuterNesterov):
    def update(self, weights: Tensor) -> Tensor:
        dist.all_reduce(weights)
        return super().update(weights / RANKS)


def train(root: Path, method: str, seed: int, rank: int) -> Row:
    task = TASKS["fashion"]
    (inputs, targets), held_out = task.load(root)
    torch.manual_seed(seed)
    model = task.build()
    owners = torch.where(
        torch.rand(len(targets)) < OWN_SHARE, targets % RANKS, torch.randint(RANKS, targets.shape)
    )
    mine = (owners == rank).nonzero().flatten()
    optimizer = make_optimizer(task, model, "constant")
    kind = {"averaging alone": "identity", "auto": "auto", "textbook": "anderson"}.get(method)
    if kind:
        accelerate(optimizer, kind, local_sgd=True)
    else:
        SharedOuterNesterov(optimizer, momentum=float(method.split()[-1]))
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    for step in range(1, STEPS + 1):
        batch = mine[torch.randint(len(mine), (task.batch,))]
        optimizer.zero_grad()
        loss_on(model, inputs[batch], targets[batch]).backward()
        optimizer.step()
        if step % 10 == 0:
            ema.update_parameters(model)
    row = {"held-out loss": held_out_loss(model, held_out), "its EMA": held_out_loss(ema, held_out)}
    if kind:
        with averaged_weights(optimizer):
            row["averaged_weights"] = held_out_loss(model, held_out)
        row["jumps"] = stats(optimizer).jumps
    return row


def run(seeds: range, root: Path) -> dict[str, list[Row]]:
    TASKS["fashion"].load(root)
    rows = []
    for method in METHODS:
        results = [run_on_ranks(RANKS, partial(train, root, method, s), 600)[0] for s in seeds]
        row: Row = {"method": method}
        for column in ("held-out loss", "its EMA", "averaged_weights", "jumps"):
            row[column] = median(r[column] for r in results) if column in results[0] else ""
        rows.append(row)
    return {"Local SGD on skewed Fashion-MNIST": rows}
