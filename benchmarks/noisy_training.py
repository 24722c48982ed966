"""One finished mini-batch run, with its own warm-up and decay."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from aadl_dist import accelerate, stats
from benchmarks.noisy_tasks import TASKS, Data, loss_on

WARM_UP_SHARE = 0.1
WEIGHT_DECAY = 0.01  # AdamW's default, which the peers get too


class Recipe(NamedTuple):
    task: str
    method: str  # "plain", "Muon", "SOAP" or a type of acceleration
    rate: float
    seed: int = 0
    length: float = 1  # in multiples of the task's steps
    decays: bool = True
    momentum: float = 0.9
    batches: int = 1  # in multiples of the task's batch


class Result(NamedTuple):
    loss: float
    seconds: float
    jumps: int


def _muon(weights: list[nn.Parameter], rate: float) -> Optimizer:
    """torch's takes only matrices, so it steps flat aliases of a convolution's weights."""
    aliases = {weight.detach().flatten(1): weight for weight in weights}

    def share_gradients(*_: Any) -> None:
        for alias, weight in aliases.items():
            alias.grad = None if weight.grad is None else weight.grad.flatten(1)

    muon = torch.optim.Muon(list(aliases), rate, WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw")
    muon.register_step_pre_hook(share_gradients)
    return muon


def make_optimizers(recipe: Recipe, model: nn.Module) -> list[Optimizer]:
    parameters, rate = list(model.parameters()), recipe.rate
    if recipe.method == "SOAP":
        from pytorch_optimizer import SOAP  # slow to import

        return [SOAP(parameters, rate, weight_decay=WEIGHT_DECAY)]
    if recipe.method == "Muon":
        # As its authors advise: not for embeddings, nor for the last layer.
        named = ((n, p) for n, p in model.named_parameters() if p.ndim > 1 and len(p) > 1)
        hidden = [p for n, p in named if "embedding" not in n and n != "position"][:-1]
        rest = [p for p in parameters if all(p is not matrix for matrix in hidden)]
        return [_muon(hidden, rate), AdamW(rest, rate)]
    optimizer: Optimizer
    if TASKS[recipe.task].adamw:
        optimizer = AdamW(parameters, rate, betas=(recipe.momentum, 0.999))
    else:
        rate *= (1 - recipe.momentum) / 0.1  # the same effective rate at any momentum
        optimizer = SGD(parameters, rate, recipe.momentum, weight_decay=5e-4)
    if recipe.method != "plain":
        accelerate(optimizer, recipe.method, model=model)
    return [optimizer]


@torch.no_grad()
def held_out_loss(model: nn.Module, data: Data) -> float:
    model.eval()
    batches = zip(data[0].split(500), data[1].split(500), strict=True)
    loss = sum(loss_on(model, x, y).item() * len(x) for x, y in batches) / len(data[0])
    model.train()
    return loss if math.isfinite(loss) else math.inf


def train(
    recipe: Recipe, root: Path, watch: Callable[[int, nn.Module, Optimizer], Any] | None = None
) -> Result:
    """`watch` is called after each step, with its number."""
    task = TASKS[recipe.task]
    (inputs, targets), held_out = task.load(root)
    torch.manual_seed(recipe.seed)
    model, steps = task.build(), round(task.steps * recipe.length)
    optimizers = make_optimizers(recipe, model)

    def factor(step: int) -> float:
        return min(1, (step + 1) / (WARM_UP_SHARE * steps)) * (1 - recipe.decays * step / steps)

    schedules = [torch.optim.lr_scheduler.LambdaLR(each, factor) for each in optimizers]
    start = time.process_time()
    for step in range(1, steps + 1):
        batch = torch.randint(len(inputs), (task.batch * recipe.batches,))
        model.zero_grad()
        loss_on(model, inputs[batch], targets[batch]).backward()
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        if watch:
            watch(step, model, optimizers[0])
    seconds = time.process_time() - start
    jumps = 0 if recipe.method in ("plain", "Muon", "SOAP") else stats(optimizers[0]).jumps
    return Result(held_out_loss(model, held_out), seconds, jumps)
