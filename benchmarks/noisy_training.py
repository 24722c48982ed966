"""One finished mini-batch run, with its own warm-up and decay."""

import hashlib
import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import SGD, AdamW, Optimizer, RMSprop

from aadl_dist import accelerate
from benchmarks import noisy_tasks, realistic_tasks, steadiness_tasks
from benchmarks.noisy_tasks import Data, loss_on

TASKS = noisy_tasks.TASKS | realistic_tasks.TASKS | steadiness_tasks.TASKS
BASELINES = ("plain", "Muon", "SOAP")
WEIGHT_DECAY = 0.01  # AdamW's default, which the peers get too


class Recipe(NamedTuple):
    task: str
    method: str  # one of the baselines, or an `acceleration_type`
    learning_rate: float
    seed: int = 0
    length: float = 1  # in multiples of the task's steps
    decays: bool = True
    momentum: float = 0.9
    batches: int = 1  # in multiples of the task's batch
    warm_up: float = 0.1  # as a share of the steps


class Evaluation(NamedTuple):
    seconds: float  # of CPU time spent training so far
    loss: float
    forgetting: float  # the rise in the loss of the pretrained task, if there is one


class Result(NamedTuple):
    curve: list[Evaluation]
    gradient_seconds: float  # the part of `seconds` spent in forward and backward passes

    @property
    def loss(self) -> float:
        return self.curve[-1].loss

    @property
    def seconds(self) -> float:
        return self.curve[-1].seconds


def _muon(weights: list[nn.Parameter], learning_rate: float) -> Optimizer:
    """Build torch's Muon over flat aliases of the weights, since it takes only matrices."""
    aliases = {weight.detach().flatten(1): weight for weight in weights}

    def share_gradients(*_: Any) -> None:
        for alias, weight in aliases.items():
            alias.grad = None if weight.grad is None else weight.grad.flatten(1)

    muon = torch.optim.Muon(
        list(aliases), learning_rate, WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"
    )
    muon.register_step_pre_hook(share_gradients)
    return muon


def _base_optimizer(recipe: Recipe, parameters: list[nn.Parameter]) -> Optimizer:
    learning_rate, momentum = recipe.learning_rate, recipe.momentum
    match TASKS[recipe.task].optimizer:
        case "AdamW":
            return AdamW(parameters, learning_rate, betas=(momentum, 0.999))
        case "RMSprop":
            return RMSprop(parameters, learning_rate)
        case "SGD":
            return SGD(parameters, learning_rate)
        case "SGD with momentum":
            learning_rate *= (1 - momentum) / 0.1  # the same effective step at any momentum
            return SGD(parameters, learning_rate, momentum, weight_decay=5e-4)
        case unknown:
            raise ValueError(f"The task {recipe.task!r} names an unknown optimizer, {unknown!r}.")


def make_optimizers(recipe: Recipe, model: nn.Module) -> list[Optimizer]:
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    parameters, learning_rate = list(named.values()), recipe.learning_rate
    if recipe.method == "SOAP":
        from pytorch_optimizer import SOAP  # slow to import

        return [SOAP(parameters, learning_rate, weight_decay=WEIGHT_DECAY)]
    if recipe.method == "Muon":
        # As its authors advise: not for embeddings, nor for the last layer.
        matrices = ((n, p) for n, p in named.items() if p.ndim > 1 and len(p) > 1)
        hidden = [p for n, p in matrices if "embedding" not in n and n != "position"][:-1]
        rest = [p for p in parameters if all(p is not matrix for matrix in hidden)]
        return [_muon(hidden, learning_rate), AdamW(rest, learning_rate)]
    optimizer = _base_optimizer(recipe, parameters)
    if recipe.method != "plain":
        accelerate(optimizer, recipe.method, model=model)
    return [optimizer]


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    model.eval()
    with torch.no_grad():
        yield
    model.train()


def held_out_loss(model: nn.Module, data: Data) -> float:
    batches = zip(data[0].split(500), data[1].split(500), strict=True)
    with _evaluating(model):
        loss = sum(loss_on(model, x, y).item() * len(x) for x, y in batches) / len(data[0])
    return loss if math.isfinite(loss) else math.inf


def train(
    recipe: Recipe, root: Path, watch: Callable[[int, nn.Module, Optimizer], Any] | None = None
) -> Result:
    """Train and evaluate a new model. `watch` is called after each step, with its number."""
    task = TASKS[recipe.task]
    (inputs, targets), held_out = task.load(root)
    torch.manual_seed(recipe.seed)
    model, steps = task.build(), round(task.steps * recipe.length)
    optimizers = make_optimizers(recipe, model)

    def factor(step: int) -> float:
        rise = min(1, (step + 1) / max(1, recipe.warm_up * steps))
        return rise * (1 - recipe.decays * step / steps)

    def pretrained_loss() -> float:
        with _evaluating(model):
            return task.pretrained_loss(model, root) if task.pretrained_loss else 0.0

    schedules = [torch.optim.lr_scheduler.LambdaLR(each, factor) for each in optimizers]
    evaluated = {steps * (index + 1) // task.evaluations for index in range(task.evaluations)}
    curve, seconds, gradient_seconds, at_first = [], 0.0, 0.0, pretrained_loss()
    for step in range(1, steps + 1):
        start = time.process_time()
        batch = torch.randint(len(inputs), (task.batch * recipe.batches,))
        model.zero_grad()
        loss_on(model, inputs[batch], targets[batch]).backward()
        gradient_seconds += time.process_time() - start
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        seconds += time.process_time() - start
        if watch:
            watch(step, model, optimizers[0])
        if step in evaluated:
            loss = held_out_loss(model, held_out)
            curve.append(Evaluation(seconds, loss, pretrained_loss() - at_first))
    return Result(curve, gradient_seconds)


def train_or_load(recipe: Recipe, root: Path, folder: Path) -> Result:
    """Train, unless the run is a baseline that `folder` holds. Ours are never kept.

    A baseline is known by its recipe and by its task's batch, steps, optimizer and evaluations.
    After any other change to a task or its data, delete the task's folder under "baselines".
    """
    if recipe.method not in BASELINES:
        return train(recipe, root)
    task = TASKS[recipe.task]
    key = [*recipe, task.batch, task.steps, task.optimizer, task.evaluations]
    digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]
    file = folder / "baselines" / recipe.task / f"{digest}.json"
    if not file.exists():
        record = {"recipe": recipe._asdict(), **train(recipe, root)._asdict()}
        file.parent.mkdir(parents=True, exist_ok=True)
        unfinished = file.with_suffix(".partial")
        unfinished.write_text(json.dumps(record))
        unfinished.replace(file)
    record = json.loads(file.read_text())
    return Result([Evaluation(*point) for point in record["curve"]], record["gradient_seconds"])
