"""What acceleration costs in time and memory, on one thread or on a GPU."""

import ctypes
import re
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
import torchvision
from gpt.model import GPT
from torch import Tensor, nn

from aadl_dist import accelerate, stats
from aadl_dist.methods.preconditioner.method import REFRESH_PERIOD
from benchmarks.noisy_tasks import loss_on
from benchmarks.ranks import run_on_ranks
from benchmarks.reporting import Row
from trainer.models import build

Shapes = list[tuple[int, ...]]
MMAP_THRESHOLD = -3  # glibc's M_MMAP_THRESHOLD


class Timed(torch.optim.Optimizer):
    """Its step calls `move` and times it, so that the rest of a step is the accelerator's."""

    def __init__(self, parameters: list[Tensor], move: Callable[[], Any]) -> None:
        super().__init__(parameters, {"lr": 1.0})
        self.move, self.device, self.seconds = move, parameters[0].device.type, 0.0

    def step(self, closure: Any = None) -> Any:
        self.seconds = seconds(self.move, self.device)


def seconds(action: Callable[[], Any], device: str = "cpu") -> float:
    wait = torch.get_device_module(device).synchronize
    clock = time.process_time if device == "cpu" else time.perf_counter
    wait()
    start = clock()
    action()
    wait()
    return clock() - start


def memory(field: str, device: str) -> int:
    if device != "cpu":
        return (
            torch.cuda.max_memory_allocated() if field == "VmHWM" else torch.cuda.memory_allocated()
        )
    found = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[0])


def reset_peak(device: str) -> int:
    """Returns what is in use. Freed memory that the heap still held would hide new tensors."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return memory("VmRSS", device)


def cycle(shapes: Shapes, variant: str, device: str, _rank: int) -> Row:
    """Gradient descent on a quadratic, with an attempt at every step. It runs in a new process."""
    weights = [torch.randn(shape, device=device) for shape in shapes]
    model_bytes = sum(weight.nbytes for weight in weights)
    curvatures = [torch.rand_like(weight).mul_(0.05) for weight in weights]
    for weight in weights:
        weight.requires_grad_().grad = torch.ones_like(weight)

    def prepare(parameters: list[Tensor], move: Callable[[], Any]) -> Timed:
        optimizer = Timed(parameters, move)
        dtype = torch.bfloat16 if variant == "bfloat16" else None
        kind = variant if variant in ("anderson", "identity", "outer_nesterov") else "auto"
        accelerate(optimizer, kind, store_each_nth=1, history_dtype=dtype, precondition=False)
        return optimizer

    @torch.no_grad()
    def descend() -> None:
        for weight, curvature in zip(weights, curvatures, strict=True):
            weight.sub_(torch.mul(weight, curvature, out=weight.grad))

    # Load the libraries' code before memory is measured.
    tiny = torch.ones(99, device=device, requires_grad=True)
    warm_up = prepare([tiny], lambda: tiny.detach().mul_(torch.linspace(0.9, 1, 99, device=device)))
    for _ in range(6):
        warm_up.step()
    descend()

    before = reset_peak(device)
    optimizer = prepare(weights, descend)
    times = [seconds(optimizer.step, device) - optimizer.seconds for _ in range(14)]
    extra = memory("VmHWM", device) - before
    if variant != "identity" and stats(optimizer).jumps < 9:
        raise RuntimeError(f"the timed steps did not all jump:\n{stats(optimizer)}")

    @torch.no_grad()
    def copy() -> None:
        for weight, curvature in zip(weights, curvatures, strict=True):
            curvature.copy_(weight)

    cost = median(times[7:])
    return {
        "ms": 1000 * cost,
        "in copy_ calls": cost / median(seconds(copy, device) for _ in range(9)),
        "peak extra copies": extra / model_bytes,
    }


def tiny_step(kind: str | None) -> float:
    """The mean time of a training step of the net in the quick start."""
    torch.manual_seed(0)
    inputs = torch.linspace(-1, 1, 100)[:, None]
    model = nn.Sequential(nn.Linear(1, 20), nn.Tanh(), nn.Linear(20, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    if kind:
        accelerate(optimizer, kind)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), torch.sin(4 * inputs)).backward()
        optimizer.step()

    return mean([seconds(step) for _ in range(300)][1:])


def _model_and_batch(name: str) -> tuple[nn.Module, Tensor, Tensor]:
    """The cost does not depend on the data, so random pixels and bytes stand in for real ones."""
    if name == "GPT":
        tokens = torch.randint(256, (32, 129))
        return GPT(6, 256, 4, 128), tokens[:, :-1], tokens[:, 1:]
    model = build(Namespace(model=name, image_size=32, weights=None), classes=10)
    return model, torch.randn(128, 3, 32, 32), torch.randint(10, (128,))


def preconditioning_overhead(name: str, device: str, _rank: int) -> float:
    """Return the preconditioner's time over the rest of a training step, as a mean of 20."""
    model, inputs, targets = _model_and_batch(name)
    model, inputs, targets = model.to(device), inputs.to(device), targets.to(device)
    optimizer: torch.optim.Optimizer = (
        torch.optim.AdamW(model.parameters(), 1e-3)
        if name == "GPT"
        else torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=5e-4)
    )

    def backward(count: int) -> None:
        optimizer.zero_grad()
        batch, labels = (
            tensor[torch.randperm(len(inputs))[:count]] for tensor in (inputs, targets)
        )
        loss_on(model, batch, labels).backward()

    def timed_step() -> float:
        backward(2)
        return seconds(optimizer.step, device)

    forward = median(seconds(partial(backward, len(inputs)), device) for _ in range(3))
    plain = median(timed_step() for _ in range(5))
    accelerate(optimizer, "preconditioned")
    ours = [timed_step() for _ in range(2 * REFRESH_PERIOD)]
    return (mean(ours[REFRESH_PERIOD:]) - plain) / (forward + plain)


def preconditioning_memory(shapes: Shapes, device: str, _rank: int) -> Row:
    """In copies of the parameters, with freed tensors going back to the system at once."""
    ctypes.CDLL(None).mallopt(MMAP_THRESHOLD, 1 << 16)
    for each in ([(300, 300)], shapes):  # the first loads the libraries' code and buffers
        weights = [torch.randn(shape, device=device, requires_grad=True) for shape in each]
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        before, size = reset_peak(device), sum(weight.nbytes for weight in weights)
        optimizer = accelerate(torch.optim.SGD(weights, 0.01), "preconditioned", store_each_nth=1)
        for _ in range(3):
            optimizer.step()
    return {
        "kept": stats(optimizer).history_bytes / size,
        "peak": (memory("VmHWM", device) - before) / size,
    }


def run(device: str) -> dict[str, list[Row]]:
    resnet = [tuple(p.shape) for p in torchvision.models.resnet18().parameters()]
    block: Shapes = [
        (768, 2304),
        (2304,),
        (768, 768),
        (768, 3072),
        (3072,),
        (3072, 768),
        *[(768,)] * 6,
    ]
    gpt2 = [(50257, 768), (1024, 768), *block * 12]

    def measure(job: Callable[..., Any], *arguments: Any) -> Any:
        """In a new process, since the holes that one job leaves in the heap inflate the next."""
        backend = "gloo" if device == "cpu" else "nccl"
        return run_on_ranks(1, partial(job, *arguments, device), 900, backend)[0]

    kinds = ("auto", "quasi_newton")
    tiny = [{kind: tiny_step(kind) for kind in (None, *kinds)} for _ in range(5)]
    return {
        "A stride's end on ResNet-18's parameters": [
            {"type": kind} | measure(cycle, resnet, kind)
            for kind in ("identity", "outer_nesterov", "auto", "bfloat16", "anderson")
        ],
        "A tiny net's mean step, in Adam's": [
            {kind: median(times[kind] / times[None] for times in tiny) for kind in kinds}
        ],
        '"preconditioned": % added to a training step': [
            {
                name: 100 * measure(preconditioning_overhead, name)
                for name in ("small", "resnet18", "GPT")
            }
        ],
        '"preconditioned": extra copies of the parameters': [
            {"model": name} | measure(preconditioning_memory, shapes)
            for name, shapes in {"ResNet-18": resnet, "GPT-2": gpt2}.items()
        ],
    }
