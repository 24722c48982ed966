"""Fixed-point problems. Each builder takes a dtype, and returns a map and a starting point."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

Problem = tuple[Callable[[Tensor], Tensor], Tensor]


def _normal(*shape: int, dtype: torch.dtype) -> Tensor:
    """Return the same draw in every dtype."""
    return torch.randn(shape, dtype=torch.float64).to(dtype)


def _neighbours(grid: Tensor) -> Tensor:
    padded = pad(grid, (1, 1, 1, 1))
    return padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2]


def h_equation(dtype: torch.dtype) -> Problem:
    """Chandrasekhar's H-equation, close to its singular albedo of 1."""
    mu = (torch.arange(100, dtype=dtype) + 0.5) / 100
    kernel = 0.9999 / 200 * mu[:, None] / (mu[:, None] + mu)
    return lambda h: 1 / (1 - kernel @ h), torch.ones_like(mu)


def jacobi(dtype: torch.dtype) -> Problem:
    """Jacobi's iteration for Poisson's equation on a 24x24 grid."""
    source = 1 + _normal(24, 24, dtype=dtype)
    return lambda u: (_neighbours(u) + source / 625) / 4, torch.zeros_like(source)


def expanding(dtype: torch.dtype) -> Problem:
    """A linear map on which the plain iteration diverges."""
    slopes = torch.linspace(-1.5, 0.9, 50, dtype=dtype)
    return lambda x: slopes * x + 1, torch.zeros_like(slopes)


def gaussian_mixture(dtype: torch.dtype) -> Problem:
    """EM for the weights, means and variances of three overlapping Gaussians."""
    data = (_normal(3, 400, dtype=dtype) + torch.tensor([[-2.0], [0.0], [2.5]])).flatten()

    def g(x: Tensor) -> Tensor:
        weights, means, variances = x[:, :, None]
        shares = (weights.log() - (variances.log() + (data - means) ** 2 / variances) / 2).softmax(
            0
        )
        counts = shares.sum(1)
        new_means = shares @ data / counts
        spread = (shares * (data - new_means[:, None]) ** 2).sum(1) / counts
        return torch.stack([counts / len(data), new_means, spread])

    return g, torch.tensor([[1 / 3] * 3, [-3, 0.5, 3], [2, 2, 2]], dtype=dtype)


def sinkhorn(dtype: torch.dtype) -> Problem:
    """Sinkhorn's iteration for entropic optimal transport, on the logarithm of one scaling."""
    cost = torch.cdist(_normal(80, 2, dtype=dtype), 1 + _normal(80, 2, dtype=dtype)) ** 2 / 0.1
    return lambda f: -((-(f[:, None] - cost).logsumexp(0)) - cost).logsumexp(1), 0 * cost[0]


def equilibrium_layer(dtype: torch.dtype) -> Problem:
    """The forward pass of a deep equilibrium layer, on a batch of 16."""
    weight, inputs = _normal(64, 64, dtype=dtype) / 8, 0.2 * _normal(16, 64, dtype=dtype)
    return lambda z: torch.tanh(z @ weight + inputs), torch.zeros_like(inputs)


def logistic_descent(dtype: torch.dtype) -> Problem:
    """Gradient descent on a logistic regression with a small ridge."""
    data = _normal(300, 30, dtype=dtype) * torch.logspace(0, -1, 30, dtype=dtype)
    data *= (data.sum(1, keepdim=True) + _normal(300, 1, dtype=dtype)).sign()
    return lambda w: 0.997 * w + 3 * torch.sigmoid(-data @ w) @ data / 300, 0 * data[0]


def value_iteration(dtype: torch.dtype) -> Problem:
    """Bellman's equation for 100 states and 4 actions, with a discount of 0.99."""
    moves, rewards = (
        (4 * _normal(4, 100, 100, dtype=dtype)).softmax(2),
        _normal(4, 100, dtype=dtype),
    )
    return lambda v: (rewards + 0.99 * moves @ v).amax(0), 0 * rewards[0]


def bratu(dtype: torch.dtype) -> Problem:
    """Nonlinear Jacobi for Bratu's equation on a 20x20 grid, near its turning point."""
    return lambda u: (_neighbours(u) + 6 / 441 * u.exp()) / 4, torch.zeros(20, 20, dtype=dtype)


def pagerank(dtype: torch.dtype) -> Problem:
    """PageRank with a damping of 0.99, on a ring of 400 pages with a few long links."""
    links = sum(torch.eye(400).roll(shift, 0) for shift in (-1, 1, 2)) + (
        torch.rand(400, 400) < 5e-4
    )
    links = links.to(dtype) / links.sum(0)
    return lambda p: 0.99 * links @ p + 0.01 / 400, torch.full((400,), 1 / 400, dtype=dtype)


def alternating_least_squares(dtype: torch.dtype) -> Problem:
    """A rank-4 CP decomposition of a noisy 15x15x15 tensor, with a ridge."""
    truth = _normal(3, 15, 4, dtype=dtype) + 0.7
    target = torch.einsum("ir,jr,kr->ijk", *truth) + 0.1 * _normal(15, 15, 15, dtype=dtype)
    ridge = torch.eye(4, dtype=dtype)

    def g(x: Tensor) -> Tensor:
        factors = list(x)
        for mode in range(3):
            left, right = factors[:mode] + factors[mode + 1 :]
            products = torch.einsum("ijk,jr,kr->ri", target.movedim(mode, 0), left, right)
            factors[mode] = torch.linalg.solve(
                left.T @ left * (right.T @ right) + ridge, products
            ).T
        return torch.stack(factors)

    return g, truth + 0.5 * _normal(3, 15, 4, dtype=dtype)


def lasso(dtype: torch.dtype) -> Problem:
    """Iterative soft thresholding, with 60 measurements of 120 unknowns."""
    matrix = _normal(60, 120, dtype=dtype) / 19
    target = matrix[:, :10].sum(1) + 0.01 * _normal(60, dtype=dtype)
    shrink = torch.nn.Softshrink(0.01)
    return lambda x: shrink(x + (target - matrix @ x) @ matrix), 0 * matrix[0]


def poisson_mixture(dtype: torch.dtype) -> Problem:
    """EM for the weight and the means of two overlapping Poisson distributions."""
    values = torch.arange(15, dtype=dtype)
    draws = torch.poisson(torch.tensor([1.2] * 400 + [2.8] * 700)).long()
    counts = torch.bincount(draws, minlength=15)[:15].to(dtype)

    def g(x: Tensor) -> Tensor:
        odds = (x[0] / (1 - x[0])).log() + values * (x[1].log() - x[2].log()) - x[1] + x[2]
        first, second = counts * odds.sigmoid(), counts * (-odds).sigmoid()
        means = [part @ values / part.sum() for part in (first, second)]
        return torch.stack([first.sum() / counts.sum(), *means])

    return g, torch.tensor([0.5, 1.0, 3.0], dtype=dtype)


def mean_field(dtype: torch.dtype) -> Problem:
    """The mean-field equations of a 32x32 Ising model in a random field."""
    field = 0.02 + 0.05 * _normal(32, 32, dtype=dtype)
    return lambda m: torch.tanh(0.25 * _neighbours(m) + field), torch.zeros_like(field)


def convection(dtype: torch.dtype) -> Problem:
    """Jacobi's iteration for upwind convection and diffusion, which is not symmetric."""
    source = _normal(32, 32, dtype=dtype).abs()
    return lambda u: (_neighbours(u) + 0.3 * pad(u, (1, -1)) + source) / 4.3, 0 * source


def robust_scatter(dtype: torch.dtype) -> Problem:
    """EM for the scatter matrix of a Student t distribution. Cholesky raises outside its domain."""
    data = (
        _normal(200, 10, dtype=dtype) @ _normal(10, 10, dtype=dtype) / _normal(200, 1, dtype=dtype)
    )

    def g(scatter: Tensor) -> Tensor:
        whitened = torch.linalg.solve_triangular(
            torch.linalg.cholesky(scatter), data.T, upper=False
        )
        return (data.T * (11 / (1 + whitened.square().sum(0)))) @ data / len(data)

    return g, torch.eye(10, dtype=dtype)


def denoising(dtype: torch.dtype) -> Problem:
    """Nonlinear diffusion of a 200x200 image: many unknowns, and a cheap map."""
    axis = torch.linspace(0, 4 * math.pi, 200, dtype=dtype).sin()
    noisy = axis.outer(axis).sign() + 0.5 * _normal(200, 200, dtype=dtype)
    return lambda u: u + 0.2 * torch.tanh(_neighbours(u) - 4 * u) + 0.02 * (noisy - u), noisy


# The defaults of `fixed_point` were chosen on the first list, so the second may not change them.
TUNED_ON = [
    h_equation,
    jacobi,
    expanding,
    gaussian_mixture,
    sinkhorn,
    equilibrium_layer,
    logistic_descent,
    value_iteration,
]
HELD_OUT = [
    bratu,
    pagerank,
    alternating_least_squares,
    lasso,
    poisson_mixture,
    mean_field,
    convection,
    robust_scatter,
    denoising,
]
