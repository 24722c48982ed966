"""One training run: its steps, its validation and its state."""

import argparse
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from aadl_dist import accelerate, averaged_weights
from trainer import models
from trainer.data import UNREADABLE
from trainer.errors import InputError, explained, failing_together
from trainer.flags import plain_options
from trainer.launch import Place
from trainer.tasks import Batch, ImageTask

Accelerate = Callable[[torch.optim.Optimizer, nn.Module], object]


class Run:
    """Without `speed_up` it is the plain run, which keeps an EMA so that comparisons are fair."""

    PARTS: ClassVar[set[str]] = {"model", "optimizer", "scaler", "ema"}  # the keys of `state`

    def __init__(
        self, task: ImageTask, flags: argparse.Namespace, place: Place, speed_up: Accelerate | None
    ) -> None:
        self._task, self._flags, self._place = task, flags, place
        self.total_steps = flags.epochs * task.steps_per_epoch
        self.model = models.distribute(task.model(), flags, place)
        self._ema: list[Tensor] = []
        try:
            self.optimizer = models.make_optimizer(self.model.parameters(), flags)
            if speed_up is not None:
                speed_up(self.optimizer, self.model)
            else:
                self._ema = [tensor.clone() for tensor in self._floats()]
                if flags.layout == "local":
                    accelerate(self.optimizer, **plain_options(flags))
        except (TypeError, ValueError) as error:
            raise InputError(str(error)) from error
        self._scaler = torch.amp.GradScaler(place.device.type, enabled=flags.amp == "float16")
        if flags.amp == "float16" and flags.layout == "local":
            raise InputError(
                "--layout local needs --amp bfloat16 or off: with float16, "
                "ranks would skip different steps"
            )

    def step(self, number: int, batch: Batch) -> Tensor:
        """Returns this rank's term of the batch's mean loss, times the number of ranks."""
        flags, place = self._flags, self._place
        # Dropout then depends on the step alone, and a resume needs no random state.
        torch.manual_seed(hash((flags.seed, number, place.rank)) % 2**32)
        for group in self.optimizer.param_groups:
            group["lr"] = self.learning_rate(number)
        self.optimizer.zero_grad()
        parts = (
            tensor.to(place.device, non_blocking=True).tensor_split(flags.accumulate)
            for tensor in batch
        )
        total = torch.zeros((), device=place.device)
        for index, (images, labels) in enumerate(zip(*parts, strict=True), start=1):
            with self._accumulating() if index < flags.accumulate else nullcontext():
                loss = cross_entropy(self._logits(images), labels, reduction="sum")
                loss = loss * place.world_size / self._task.batch_size
                self._scaler.scale(loss).backward()
            total += loss.detach()
        self._scaler.step(self.optimizer)
        self._scaler.update()
        if self._ema:
            weight = max(1 - flags.ema_decay, 9 / (number + 10))  # forgets the random start
            for average, tensor in zip(self._ema, self._floats(), strict=True):
                average.lerp_(tensor, weight)
        return total

    def validate(self) -> dict[str, float]:
        raw = self._evaluate()
        with self._ema_weights() if self._ema else averaged_weights(self.optimizer):
            averaged = self._evaluate()
        del averaged["val_images"]
        return raw | {f"averaged_{name}": value for name, value in averaged.items()}

    def state(self) -> dict[str, Any]:
        optimizer = self.optimizer
        if isinstance(optimizer, ZeroRedundancyOptimizer):
            optimizer.consolidate_state_dict(0)
        has_optimizer = self._place.rank == 0 or not isinstance(optimizer, ZeroRedundancyOptimizer)
        return {
            "model": self.model.state_dict(),
            "optimizer": optimizer.state_dict() if has_optimizer else None,
            "scaler": self._scaler.state_dict(),
            "ema": self._ema,
        }

    def load(self, state: dict[str, Any], path: Path) -> None:
        optimizer_state = [state["optimizer"]]
        if isinstance(self.optimizer, ZeroRedundancyOptimizer):
            dist.broadcast_object_list(optimizer_state)
        misfit = f"{path} does not fit this run's --model, --image-size and --weights"
        with failing_together(), explained(misfit, RuntimeError, ValueError):
            self.model.load_state_dict(state["model"])
            _copy(self._ema, state["ema"])
        # torch would put the saved learning rate, momentum and decay in place of the flags'.
        for group in optimizer_state[0]["param_groups"]:
            group.update(models.hyperparameters(self._flags))
        self.optimizer.load_state_dict(optimizer_state[0])
        self._scaler.load_state_dict(state["scaler"])

    def _accumulating(self) -> Any:
        return (
            self.model.no_sync()
            if isinstance(self.model, DistributedDataParallel)
            else nullcontext()
        )

    def learning_rate(self, step: int) -> float:
        done = min(step / self.total_steps, 1)
        decay = {
            "cosine": (1 + math.cos(math.pi * done)) / 2,
            "step": 0.1 ** int(3 * done),
            "constant": 1,
        }
        warm_up = min(1, (step + 1) / (self._flags.warm_up + 1))
        return self._flags.lr * (warm_up * decay[self._flags.schedule])

    def _logits(self, images: Tensor) -> Tensor:
        amp = self._flags.amp
        with torch.autocast(images.device.type, getattr(torch, amp, None), enabled=amp != "off"):
            return self.model(images).float()

    @torch.no_grad()
    def _evaluate(self) -> dict[str, float]:
        device = self._place.device
        sums = torch.zeros(4, dtype=torch.float64, device=device)
        self.model.eval()
        for images, labels in self._task.validation_batches():
            logits, labels = self._logits(images.to(device)), labels.to(device)
            readable = labels != UNREADABLE
            logits, labels = logits[readable], labels[readable]
            top5 = logits.topk(min(5, logits.shape[1])).indices
            sums[0] += cross_entropy(logits, labels, reduction="sum")
            sums[1] += (logits.argmax(1) == labels).sum()
            sums[2] += (top5 == labels[:, None]).sum()
            sums[3] += len(labels)
        if isinstance(self.model, DistributedDataParallel):
            # Or its next forward would skip the broadcast of rank 0's buffers.
            self.model.require_forward_param_sync = True
        self.model.train()
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        dist.all_reduce(sums)
        means = (sums[:3] / sums[3]).tolist()  # NaN if no image could be read
        names = ("val_loss", "val_accuracy", "val_top5_accuracy")
        return {"val_images": int(sums[3]), **dict(zip(names, means, strict=True))}

    def _floats(self) -> list[Tensor]:
        tensors = (
            t.detach()
            for t in (*self.model.parameters(), *self.model.buffers())
            if t.is_floating_point()
        )
        return [t.to_local() if isinstance(t, DTensor) else t for t in tensors]

    @contextmanager
    def _ema_weights(self) -> Iterator[None]:
        saved = [tensor.clone() for tensor in self._floats()]
        _copy(self._floats(), self._ema)
        yield
        _copy(self._floats(), saved)


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
