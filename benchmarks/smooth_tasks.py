"""Full-batch problems. Each builder returns a model and a function that computes its loss."""

import math
from collections.abc import Callable, Iterable
from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

Problem = tuple[nn.Module, Callable[[], Tensor]]


@cache
def digits() -> tuple[Tensor, Tensor]:
    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)


def _classifier(model: nn.Module, samples: int | None, decay: float) -> Problem:
    images, labels = (tensor[:samples] for tensor in digits())
    matrices = [p for p in model.parameters() if p.ndim == 2]

    def loss() -> Tensor:
        penalty = sum(matrix.square().sum() for matrix in matrices)
        return cross_entropy(model(images), labels) + decay / 2 * penalty

    return model, loss


def logistic() -> Problem:
    return _classifier(nn.Linear(64, 10), None, 1e-4)


def relu_classifier() -> Problem:
    return _classifier(nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)), 900, 1e-3)


def autoencoder() -> Problem:
    images = digits()[0][:600]
    encoder = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 8))
    decoder = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 64))
    model = nn.Sequential(encoder, decoder)
    return model, lambda: mse_loss(model(images), images)


def physics_informed() -> Problem:
    """u''/k² = -sin(kx) on [-1, 1], with u = 0 at both ends."""
    model = nn.Sequential(
        nn.Linear(1, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 1)
    )
    x = torch.linspace(-1, 1, 96)[:, None].requires_grad_()
    k = 2 * math.pi

    def loss() -> Tensor:
        u = model(x)
        (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return (curvature / k**2 + torch.sin(k * x)).square().mean() + u[[0, -1]].square().mean()

    return model, loss


def matrix_completion() -> Problem:
    """Rank-6 factors from 30% of the entries of a 120x90 matrix with condition number 30."""
    truth = (torch.randn(120, 6) * torch.logspace(0, -math.log10(30), 6)) @ torch.randn(6, 90)
    truth += 0.01 * torch.randn_like(truth)
    seen = torch.rand_like(truth) < 0.3
    factors = nn.ParameterList([0.1 * torch.randn(120, 6), 0.1 * torch.randn(6, 90)])
    return factors, lambda: ((factors[0] @ factors[1] - truth) * seen).square().sum() / seen.sum()


def deblurring() -> Problem:
    """A 48x48 mosaic of digits from a blurred, noisy copy, with a smoothed total variation."""
    sharp = digits()[0][:36].view(6, 6, 8, 8).transpose(1, 2).reshape(48, 48)
    pixels = torch.arange(48.0)
    blur = torch.softmax(-((pixels[:, None] - pixels) ** 2) / (2 * 1.2**2), dim=1)
    observed = blur @ sharp @ blur.T + 0.003 * torch.randn(48, 48)
    image = nn.ParameterList([torch.zeros(48, 48)])

    def loss() -> Tensor:
        variation = sum((image[0].diff(dim=d).square() + 1e-2).sqrt().sum() for d in (0, 1))
        return (blur @ image[0] @ blur.T - observed).square().sum() + 1e-4 * variation

    return image, loss


def make_optimizer(name: str, parameters: Iterable[Tensor], rate: float) -> torch.optim.Optimizer:
    if name == "adam":
        return torch.optim.Adam(parameters, rate)
    return torch.optim.SGD(parameters, rate, momentum={"sgd": 0.0, "momentum": 0.9}[name])


TASKS = {
    "logistic": logistic,
    "autoencoder": autoencoder,
    "relu": relu_classifier,
    "pinn": physics_informed,
    "completion": matrix_completion,
    "deblurring": deblurring,
}

# The defaults were chosen on these cases, so no other task may be used to change them.
SUITE_RATES = {
    "logistic": [("sgd", 3.0), ("momentum", 3.0), ("adam", 0.1)],
    "autoencoder": [("sgd", 3.0), ("momentum", 1.0), ("adam", 0.03), ("adam", 0.003)],
    "relu": [("sgd", 1.0), ("momentum", 1.0), ("adam", 0.03), ("adam", 0.003)],
    "pinn": [("sgd", 0.1), ("momentum", 0.03), ("adam", 0.03), ("adam", 0.001)],
}
