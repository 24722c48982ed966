"""The deterministic suite, in two halves, and the larger problems of its unseen half."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad, softplus

from benchmarks import classical_tasks as classical
from benchmarks.smooth_tasks import TASKS, Problem, digits


def _wave(points: Tensor) -> Tensor:
    return torch.sin(math.pi * points[:, 0]) * torch.sin(2 * math.pi * points[:, 1])


def poisson() -> Problem:
    """-Δu = 5π² sin(πx) sin(2πy) on the unit square, with u = 0 on its edge."""
    model = nn.Sequential(
        nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    )
    inside = torch.rand(256, 2).requires_grad_()
    source = _wave(inside.detach())
    along, ends = torch.rand(64), torch.arange(64.0) % 2
    edge = torch.cat([torch.stack([along, ends], 1), torch.stack([ends, along], 1)])

    def derivative(values: Tensor) -> Tensor:
        return torch.autograd.grad(values.sum(), inside, create_graph=True)[0]

    def loss() -> Tensor:
        slopes = derivative(model(2 * inside - 1))
        laplacian = derivative(slopes[:, 0])[:, 0] + derivative(slopes[:, 1])[:, 1]
        residual = laplacian / (5 * math.pi**2) + source
        return residual.square().mean() + model(2 * edge - 1).square().mean()

    return model, loss


@torch.no_grad()
def poisson_error(model: nn.Module) -> float:
    """Relative to the true solution, on a grid that training never sees."""
    points = torch.cartesian_prod(*[torch.linspace(0, 1, 24)] * 2)
    truth = _wave(points)
    return float((model(2 * points - 1)[:, 0] - truth).norm() / truth.norm())


def gaussian_process() -> Problem:
    """The marginal likelihood of a Gaussian kernel with a length for each of 8 inputs."""
    inputs = torch.randn(100, 8, dtype=torch.float64)
    targets = torch.sin(2 * inputs[:, 0]) + inputs[:, 1] * inputs[:, 2] + 0.3 * inputs[:, 3]
    targets += 0.2 * torch.randn_like(targets)
    distances = (inputs[:, None] - inputs).square()
    raw = nn.ParameterList([torch.zeros(shape) for shape in (8, (), (), ())]).double()

    def loss() -> Tensor:
        lengths, signal, noise, mean = raw
        kernel = softplus(signal) * torch.exp(-0.5 * distances @ softplus(lengths) ** -2)
        factor = torch.linalg.cholesky(kernel + (softplus(noise) + 1e-4) * torch.eye(len(inputs)))
        white = torch.linalg.solve_triangular(factor, (targets - mean)[:, None], upper=False)
        return (white.square().mean() + math.log(2 * math.pi)) / 2 + factor.diag().log().mean()

    return raw, loss


def convolutional() -> Problem:
    images, labels = (tensor[:200] for tensor in digits())
    model = nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        nn.Conv2d(1, 8, 3),
        nn.SiLU(),
        nn.Conv2d(8, 16, 3, stride=2, padding=1),
        nn.SiLU(),
        nn.Flatten(),
        nn.Linear(144, 10),
    )

    def loss() -> Tensor:
        penalty = sum(parameter.square().sum() for parameter in model.parameters())
        return cross_entropy(model(images), labels) + 5e-4 * penalty

    return model, loss


def membrane() -> Problem:
    """A loaded soap film of uneven tension on a 64x64 grid: its energy above the minimum."""
    side = torch.linspace(0, 1, 66, dtype=torch.float64)
    waves = torch.sin(math.pi * torch.arange(1, 5) * side[1:-1, None])
    rest = (waves @ (0.03 * torch.randn(4, 4, dtype=torch.float64)) @ waves.T).requires_grad_()
    tension = torch.exp(0.5 * torch.randn(65, 65, dtype=torch.float64))

    def area(height: Tensor) -> Tensor:
        film = 65 * pad(height, (1, 1, 1, 1))
        steepness = film.diff(dim=0)[:, 1:].square() + film.diff(dim=1)[1:].square()
        return (tension * (1 + steepness).sqrt()).mean()

    lowest = area(rest)
    (load,) = torch.autograd.grad(lowest, rest)
    offset = (lowest - (load * rest).sum()).item()
    height = nn.ParameterList([torch.zeros_like(load)])
    return height, lambda: area(height[0]) - (load * height[0]).sum() - offset


SEEN_TASKS = TASKS | {
    "spectrum": classical.spectrum,
    "charges": classical.charges,
    "scaling": classical.scaling,
}
# No default may be chosen on these.
UNSEEN_TASKS = {
    "poisson": poisson,
    "gaussian process": gaussian_process,
    "convolutional": convolutional,
    "membrane": membrane,
    "impedance": classical.impedance,
    "survival": classical.survival,
    "relaxation": classical.relaxation_spectrum,
    "unmixing": classical.unmixing,
    "cp decomposition": classical.tensor_decomposition,
    "mixture": classical.mixture,
    "steering": classical.steering,
    "item response": classical.item_response,
}
ALL_TASKS = SEEN_TASKS | UNSEEN_TASKS | {"burgers": classical.burgers}
BOUNDS = {"unmixing": (0.0, 1.0)}
# Where something other than the loss says how good a model is.
SCORES: dict[str, Callable[[nn.Module], float]] = {"poisson": poisson_error}
