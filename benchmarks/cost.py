"""What acceleration costs in time and memory, on one thread or on a GPU."""

import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from aadl_dist import accelerate, stats
from benchmarks.baselines import DenseAnderson
from benchmarks.ranks import run_on_ranks
from benchmarks.reporting import Row

Shapes = list[tuple[int, ...]]


class Idle(torch.optim.Optimizer):
    """Its step does nothing, so all the time that a step takes is the accelerator's."""

    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__(parameters, {"lr": 1.0})

    def step(self, closure: Any = None) -> Any:
        return None


def seconds(action: Callable[[], Any], device: str = "cpu") -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    action()
    wait()
    return time.perf_counter() - start


def memory(field: str, device: str) -> int:
    if device != "cpu":
        return (
            torch.cuda.max_memory_allocated() if field == "VmHWM" else torch.cuda.memory_allocated()
        )
    found = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[0])


def cycle(shapes: Shapes, variant: str, device: str, _rank: int) -> Row:
    """Gradient descent on a quadratic, with an attempt at every step. It runs in a new process."""
    weights = [torch.randn(shape, device=device) for shape in shapes]
    model_bytes = sum(weight.nbytes for weight in weights)
    curvatures = [torch.rand_like(weight).mul_(0.05) for weight in weights]
    if variant == "sharded":
        mesh = init_device_mesh(device, (torch.distributed.get_world_size(),))
        weights = [distribute_tensor(weight, mesh, [Shard(0)]) for weight in weights]
        curvatures = [distribute_tensor(curvature, mesh, [Shard(0)]) for curvature in curvatures]
    for weight in weights:
        weight.requires_grad_().grad = torch.ones_like(weight)

    def prepare(parameters: list[Tensor]) -> torch.optim.Optimizer:
        optimizer = Idle(parameters)
        if variant == "dense":
            DenseAnderson(optimizer)
            return optimizer
        dtype = torch.bfloat16 if variant == "bfloat16" else None
        kind = variant if variant in ("anderson", "identity", "outer_nesterov") else "auto"
        return accelerate(optimizer, kind, store_each_nth=1, history_dtype=dtype)

    @torch.no_grad()
    def descend() -> None:
        for weight, curvature in zip(weights, curvatures, strict=True):
            weight.sub_(torch.mul(weight, curvature, out=weight.grad))

    # Load the libraries' code before memory is measured.
    tiny = torch.ones(99, device=device, requires_grad=True)
    warm_up = prepare([tiny])
    for _ in range(6):
        tiny.detach().mul_(torch.linspace(0.9, 1, 99, device=device))
        warm_up.step()
    descend()

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = memory("VmRSS", device)
    optimizer = prepare(weights)
    times = []
    for _ in range(14):
        descend()
        times.append(seconds(optimizer.step, device))
    extra = memory("VmHWM", device) - before
    if variant not in ("dense", "identity") and stats(optimizer).jumps < 11:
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


def step_between_iterates() -> float:
    def per_step(optimizer: torch.optim.Optimizer) -> float:
        return (
            min(seconds(lambda: [optimizer.step() for _ in range(5000)]) for _ in range(7)) / 5000
        )

    weights = [torch.zeros(1, requires_grad=True) for _ in range(1000)]
    return per_step(accelerate(Idle(weights), store_each_nth=10**9)) - per_step(Idle(weights))


def training_overhead(device: str) -> float:
    """Time in the accelerator over all other time, in one run, so that drift cancels."""
    model = torchvision.models.resnet18(num_classes=10)
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    model.to(device)
    optimizer = accelerate(torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4))
    wait, plain_ends = torch.get_device_module(device).synchronize, []

    def note_end_of_plain_step(*_: Any) -> None:
        wait()
        plain_ends.append(time.perf_counter())

    optimizer.register_step_post_hook(note_end_of_plain_step)
    ours, start = 0.0, time.perf_counter()
    for _ in range(40):
        optimizer.zero_grad()
        # The cost does not depend on the pixels, so random ones stand in for CIFAR-10's.
        images, labels = torch.randn(128, 3, 32, 32), torch.randint(10, (128,))
        nn.functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
        optimizer.step()
        wait()
        ours += time.perf_counter() - plain_ends[-1]
    return ours / (time.perf_counter() - start - ours)


def run(device: str) -> dict[str, list[Row]]:
    resnet = [tuple(p.shape) for p in torchvision.models.resnet18().parameters()]

    def measure(label: str, shapes: Shapes, variant: str = "auto", ranks: int = 1) -> Row:
        job = partial(cycle, shapes, variant, device)
        return {"case": label} | run_on_ranks(
            ranks, job, 900, "gloo" if device == "cpu" else "nccl"
        )[0]

    variants = [
        measure("auto", resnet),
        measure("auto, bfloat16 history", resnet, "bfloat16"),
        measure("anderson (QR)", resnet, "anderson"),
        measure("identity", resnet, "identity"),
        measure("outer_nesterov", resnet, "outer_nesterov"),
        measure("dense stack and lstsq", resnet, "dense"),
    ]
    if device == "cpu":
        variants.append(measure("auto, each of 2 sharded ranks", resnet, "sharded", 2))
    scaling = [
        measure(f"{millions} M in {count} tensors", [(millions * 10**6 // count,)] * count)
        for millions, count in [(10, 100), (30, 100), (100, 100), (10, 1000), (10, 10000)]
    ]
    return {
        "Record and jump on ResNet-18's parameters": variants,
        "Scaling": scaling,
        "Overheads": [
            {"what": "a step between stored iterates, µs", "cost": 1e6 * step_between_iterates()},
            {
                "what": "training ResNet-18 on 32x32 images, %",
                "cost": 100 * training_overhead(device),
            },
        ],
    }
