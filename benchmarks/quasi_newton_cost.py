"""The memory and the time that a step of "quasi_newton" takes, beside L-BFGS's at 100 pairs."""

import ctypes
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor

from aadl_dist import accelerate, stats
from aadl_dist.methods.quasi_newton.initial import REFRESH
from benchmarks.cost import MMAP_THRESHOLD, Shapes, memory, reset_peak
from benchmarks.ranks import run_on_ranks
from benchmarks.reporting import Row

PAIRS = 100
# By then the initial inverse Hessian is refreshed once in each period.
SETTLED = 5 * REFRESH


class Quadratic:
    """Too ill-conditioned to converge here. It keeps the time that its own evaluations take."""

    def __init__(self, shapes: Shapes) -> None:
        torch.manual_seed(0)
        self.weights = [torch.randn(shape, requires_grad=True) for shape in shapes]
        self.curvatures = [torch.rand(shape).pow_(4) for shape in shapes]
        for weight in self.weights:
            weight.grad = torch.ones_like(weight)
        self.seconds, self.evaluations = 0.0, 0

    @torch.no_grad()
    def __call__(self) -> Tensor:
        start, loss = time.process_time(), torch.zeros((), dtype=torch.float64)
        for weight, curvature in zip(self.weights, self.curvatures, strict=True):
            gradient = torch.mul(weight, curvature, out=weight.grad)
            loss += torch.dot(gradient.view(-1), weight.view(-1)) / 2
        self.seconds += time.process_time() - start
        self.evaluations += 1
        return loss

    def milliseconds(self, step: Callable[[Any], Any], count: int) -> float:
        """Per evaluation, and without it."""
        self.seconds, self.evaluations, start = 0.0, 0, time.process_time()
        for _ in range(count):
            step(self)
        return 1000 * (time.process_time() - start - self.seconds) / self.evaluations


def quasi_newton(problem: Quadratic, steps: int, **options: Any) -> float:
    """The time of the last steps, with the wrapped SGD's, over one period of the refresh."""
    optimizer = accelerate(torch.optim.SGD(problem.weights, 0.1), "quasi_newton", **options)
    problem.milliseconds(optimizer.step, steps)
    before = stats(optimizer)
    cost = problem.milliseconds(optimizer.step, REFRESH)
    if stats(optimizer).jumps - before.jumps < REFRESH // 2:
        raise RuntimeError(f"the timed steps did not move:\n{stats(optimizer)}")
    return cost


def lbfgs(problem: Quadratic, steps: int) -> float:
    """Copies of its first pairs fill the history, which real steps would take minutes to do."""
    settings: Any = {"tolerance_grad": 0, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
    optimizer = torch.optim.LBFGS(problem.weights, max_iter=steps, max_eval=99, **settings)
    optimizer.step(problem)
    state = optimizer.state[problem.weights[0]]
    for name in ("old_dirs", "old_stps", "ro"):
        found = state[name]
        found[:0] = [found[index % len(found)].clone() for index in range(PAIRS - len(found))]
    # A call evaluates once more than it iterates, and a long one would spread that thin.
    return problem.milliseconds(optimizer.step, 1) * problem.evaluations / (problem.evaluations - 1)


def peak_copies(shapes: Shapes, method: Callable[..., float], steps: int, _rank: int) -> float:
    """Of the process's resident memory, with freed tensors going back to the system at once."""
    ctypes.CDLL(None).mallopt(MMAP_THRESHOLD, 1 << 16)
    method(Quadratic([(300, 300), (300,)]), steps)  # loads the libraries' code and buffers
    problem = Quadratic(shapes)
    before = reset_peak("cpu")
    method(problem, steps)
    return (memory("VmHWM", "cpu") - before) / sum(weight.nbytes for weight in problem.weights)


def step_time(shapes: Shapes, method: Callable[..., float], steps: int, _rank: int) -> float:
    return method(Quadratic(shapes), steps)


def run() -> dict[str, list[Row]]:
    def both(measure: Callable[..., float], shapes: Shapes, steps: int) -> Row:
        jobs = {"quasi_newton": (quasi_newton, steps), "L-BFGS": (lbfgs, 3)}
        return {
            name: run_on_ranks(1, partial(measure, shapes, *job), 900)[0]
            for name, job in jobs.items()
        }

    with torch.device("meta"):
        resnet = [tuple(p.shape) for p in torchvision.models.resnet18().parameters()]
    shapes: Shapes = [(316, 316)] * 10
    return {
        "quasi_newton beside L-BFGS": [
            {"what": "peak extra copies of ResNet-18"} | both(peak_copies, resnet, 4),
            {"what": "ms per step, 1 M weights in 10 matrices"} | both(step_time, shapes, SETTLED),
        ],
        "Milliseconds per step of a small network": [
            {"weights": 4 * side * (side + 1)}
            | {
                name: quasi_newton(
                    Quadratic([(side, side), (side,)] * 4), SETTLED + 20, dense_limit=limit
                )
                for name, limit in {"limited": 0, "dense": 5000}.items()
            }
            for side in (11, 19, 27)
        ],
    }
