"""A physics-informed net for Poisson's equation, -Δu = f on [-1, 1]² with u = 0 on the edge.

python main.py
torchrun --standalone --nproc-per-node=2 main.py
"""

import argparse
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import trange

from aadl_dist import accelerate, remove_acceleration, stats


def truth(points: Tensor) -> Tensor:
    x, y = points.T
    return torch.sin(math.pi * x) * torch.sin(2 * math.pi * y)


def source(points: Tensor) -> Tensor:
    return 5 * math.pi**2 * truth(points)


class Poisson(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
        )

    def solution(self, points: Tensor) -> Tensor:
        across, along = (1 - points * points).unbind(1)
        return across * along * self.net(points).squeeze(1)  # zero on the edge

    def forward(self, points: Tensor) -> Tensor:
        """The equation's residual at each point."""
        points = points.detach().requires_grad_()

        def gradient(values: Tensor) -> Tensor:
            return torch.autograd.grad(values.sum(), points, create_graph=True)[0]

        u_x, u_y = gradient(self.solution(points)).unbind(1)
        return gradient(u_x)[:, 0] + gradient(u_y)[:, 1] + source(points.detach())


def collocation_points(count: int) -> Tensor:
    return 2 * torch.quasirandom.SobolEngine(2, scramble=True, seed=0).draw(count) - 1


@torch.no_grad()
def on_grid(model: Poisson, side: int) -> tuple[Tensor, Tensor, float]:
    """The solution, its error, and the error's relative L2 norm, where it was not trained."""
    points = torch.cartesian_prod(*[torch.linspace(-1, 1, side)] * 2)
    found, exact = model.solution(points).view(side, side), truth(points).view(side, side)
    return found, found - exact, float((found - exact).norm() / exact.norm())


@contextmanager
def joined() -> Iterator[tuple[int, int]]:
    """This process's rank, and the number of ranks."""
    if "RANK" not in os.environ:
        yield 0, 1
        return
    dist.init_process_group("gloo")
    yield dist.get_rank(), dist.get_world_size()
    # It must outlive its group, which on torch 2.6 would deadlock with gloo's threads on the GIL.
    backend = dist.distributed_c10d._get_default_group()._get_backend(torch.device("cpu"))
    dist.destroy_process_group()
    del backend


def train(model: Poisson, points: Tensor, steps: int, rank: int, ranks: int) -> None:
    residuals = DistributedDataParallel(model) if ranks > 1 else model
    optimizer = torch.optim.Adam(model.parameters())  # its learning rate is only a unit of length
    accelerate(optimizer, "quasi_newton")
    bar = trange(steps, unit="step", disable=rank != 0)
    for _ in bar:
        optimizer.zero_grad()
        # DDP averages over ranks, so this gives the mean over all points however they divide.
        loss = residuals(points[rank::ranks]).square().sum() * ranks / len(points)
        loss.backward()
        optimizer.step(lambda loss=loss: loss)
        bar.set_postfix(loss=loss.item(), refresh=False)
    if rank == 0:
        print(stats(optimizer))
    remove_acceleration(optimizer)  # leaves the last accepted point in the weights


def draw(model: Poisson, path: Path) -> None:
    found, error, relative = on_grid(model, 101)
    figure, axes = plt.subplots(1, 2, figsize=(9.5, 4), layout="constrained")
    fields = {"solution": found, f"error (relative L2 norm {relative:.1e})": error}
    for axis, (title, field) in zip(axes, fields.items(), strict=True):
        limit = float(field.abs().max())
        image = axis.imshow(
            field.T, "RdBu_r", vmin=-limit, vmax=limit, origin="lower", extent=(-1, 1, -1, 1)
        )
        figure.colorbar(image)
        axis.set(title=title, xlabel="x", ylabel="y")
    figure.savefig(path, dpi=100)
    print(f"Relative error {relative:.2e}. The picture is in {path}")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


class HelpFormatter(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
    """Shows defaults, and keeps the line breaks of the description."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=HelpFormatter)
    parser.add_argument("--steps", type=positive, default=1000, help="optimizer steps")
    parser.add_argument("--points", type=positive, default=1024, help="collocation points in all")
    parser.add_argument("--output", type=Path, default="runs/pinn", help="folder for the picture")
    flags = parser.parse_args()
    try:
        flags.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--output must be a folder: {error}")

    with joined() as (rank, ranks):
        torch.manual_seed(0)
        model = Poisson()
        train(model, collocation_points(flags.points), flags.steps, rank, ranks)
    if rank == 0:
        draw(model, flags.output / "solution.png")


if __name__ == "__main__":
    main()
