"""Small scientific problems, in the units in which they come."""

import math
from collections.abc import Iterable

import torch
from sklearn.datasets import load_wine
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from benchmarks.smooth_tasks import Problem


def _near(truth: list[float], spread: float) -> tuple[Tensor, nn.ParameterList]:
    exact = torch.tensor(truth, dtype=torch.float64)
    return exact, nn.ParameterList([exact * torch.exp(spread * torch.randn_like(exact))])


def spectrum() -> Problem:
    """Two overlapping emission lines on a background: counts against nanometres."""
    waves = torch.linspace(560, 620, 200, dtype=torch.float64)

    def counts(p: Tensor) -> Tensor:
        lines = p[0:2, None] / (1 + ((waves - 585 - p[2:4, None]) / p[4:6, None]) ** 2)
        return lines.sum(0) + p[6] * torch.exp(-p[7] * (waves - 560))

    truth, fit = _near([4000, 2500, 3, 11, 2.5, 4, 800, 0.02], 0.3)
    data = counts(truth) + 30 * torch.randn_like(waves)
    return fit, lambda: (counts(fit[0]) - data).square().mean()


def charges() -> Problem:
    """The energy of 24 charges in a harmonic trap, which is flattened so that they order."""
    places = nn.ParameterList([torch.randn(24, 3, dtype=torch.float64)])
    stiffness = torch.tensor([1.0, 1.7, 30.0], dtype=torch.float64)
    return (
        places,
        lambda: (stiffness * places[0] ** 2).sum() / 2 + (1 / torch.pdist(places[0])).sum(),
    )


def impedance() -> Problem:
    """A cell's resistances and capacitances, in ohms and farads, from its impedance spectrum."""
    omega = 2j * math.pi * torch.logspace(0, 6, 60, dtype=torch.float64)

    def logarithm(p: Tensor) -> Tensor:
        return torch.view_as_real(
            (p[0] + (p[1:3, None] / (1 + omega * (p[1:3] * p[3:5])[:, None])).sum(0)).log()
        )

    truth, fit = _near([50, 1200, 8000, 2e-8, 1e-6], 0.5)
    data = logarithm(truth) + 0.01 * torch.randn(60, 2, dtype=torch.float64)
    return fit, lambda: (logarithm(fit[0]) - data).square().mean()


def survival() -> Problem:
    """A Weibull regression of censored lifetimes on age, weight and dose, none of them centred."""
    centres, spreads = torch.tensor([[1, 60, 75, 2.0], [0, 10, 12, 1.0]], dtype=torch.float64)
    features = centres + spreads * torch.randn(300, 4, dtype=torch.float64)
    scales = (features @ torch.tensor([8, -0.04, -0.01, 0.3], dtype=torch.float64)).exp()
    lifetimes = scales * torch.empty_like(scales).exponential_() ** (1 / 1.5)
    has_died, logs = lifetimes < 365, lifetimes.clamp(max=365).log()
    fit = nn.ParameterList([torch.tensor([5.0, 0, 0, 0]), torch.zeros(())]).double()

    def loss() -> Tensor:
        z = fit[1].exp() * (logs - features @ fit[0])
        return (z.exp() - has_died * (fit[1] + z)).mean()

    return fit, loss


def relaxation_spectrum() -> Problem:
    """A positive density, behind a softplus, from noisy samples of its Laplace transform."""
    times, rates = (torch.logspace(-2, 2, size, dtype=torch.float64) for size in (80, 100))
    kernel = torch.exp(-times[:, None] * rates) / 10
    truth = sum(torch.exp(-(((rates.log() - centre) / 0.5) ** 2)) for centre in (-1.5, 2))
    data = kernel @ truth + 0.003 * torch.randn_like(times)
    raw = nn.ParameterList([torch.zeros_like(rates)])

    def loss() -> Tensor:
        density = softplus(raw[0])
        return (kernel @ density - data).square().sum() + 1e-3 * density.diff().square().sum()

    return raw, loss


def unmixing() -> Problem:
    """The amounts, between 0 and 1, of 30 substances with similar spectra. Most are absent."""
    axis = torch.linspace(0, 1, 120, dtype=torch.float64)
    spectra = torch.exp(-(((axis[:, None] - torch.rand(30)) / 0.08) ** 2)) + 0.05 * torch.rand(
        120, 30
    )
    truth = (1.3 * torch.rand(30) * (torch.rand(30) < 0.4)).double()
    data = spectra @ truth + 0.02 * torch.randn_like(axis)
    amounts = nn.ParameterList([torch.full_like(truth, 0.5)])
    return amounts, lambda: (spectra @ amounts[0] - data).square().mean()


def scaling() -> Problem:
    """Sammon's mapping of 89 wines into three dimensions."""
    wines = torch.tensor(load_wine().data).float()
    distances = torch.pdist(((wines - wines.mean(0)) / wines.std(0))[::2])
    points = nn.ParameterList([torch.randn(89, 3)])
    return points, lambda: ((torch.pdist(points[0]) - distances).square() / distances).mean()


def tensor_decomposition() -> Problem:
    """A CP decomposition of rank 5, of a noisy 20x18x16 tensor whose factors are correlated."""
    sides = (20, 18, 16)

    def compose(factors: Iterable[Tensor]) -> Tensor:
        return torch.einsum("ir,jr,kr->ijk", *factors)

    data = compose(torch.randn(side, 5) + 0.7 * torch.randn(side, 1) for side in sides)
    data += 0.1 * torch.randn_like(data)
    factors = nn.ParameterList([0.3 * torch.randn(side, 5) for side in sides])
    return factors, lambda: (compose(factors) - data).square().mean()


def mixture() -> Problem:
    """The likelihood of 4 overlapping Gaussians with diagonal covariances, in 5 dimensions."""
    centres, spreads = 1.5 * torch.randn(4, 5), torch.exp(0.5 * torch.randn(4, 5))
    labels = torch.randint(4, (500,))
    samples = (centres[labels] + spreads[labels] * torch.randn(500, 5)).double()
    fit = nn.ParameterList([centres + torch.randn(4, 5), torch.zeros(4, 5), torch.zeros(4)])

    def loss() -> Tensor:
        means, log_spreads, logits = fit
        energies = ((samples[:, None] - means) / log_spreads.exp()).square() / 2 + log_spreads
        return -(logits.log_softmax(0) - energies.sum(2)).logsumexp(1).mean()

    return fit.double(), loss


def steering() -> Problem:
    """Optimal control: 80 accelerations and turning rates that lead a car through 4 waypoints."""
    waypoints = (1 + torch.randn(4, 2, dtype=torch.float64)).cumsum(0)
    controls = nn.ParameterList([torch.zeros(80), torch.zeros(80)]).double()

    def loss() -> Tensor:
        speed, heading = 1 + 0.1 * controls[0].cumsum(0), 0.1 * controls[1].cumsum(0)
        path = 0.1 * (speed * torch.stack([heading.cos(), heading.sin()])).cumsum(1).T
        effort = sum(control.square().mean() for control in controls)
        return (path[19::20] - waypoints).square().mean() + 0.1 * effort

    return controls, loss


def item_response() -> Problem:
    """The abilities of 150 people, and the difficulty and discrimination of 25 questions."""
    chances = torch.sigmoid((0.5 + torch.rand(25)) * (torch.randn(150, 1) - torch.randn(25)))
    answers = torch.bernoulli(chances).double()
    fit = nn.ParameterList([torch.zeros(150, 1), torch.zeros(25), torch.zeros(25)]).double()

    def loss() -> Tensor:
        logits = fit[2].exp() * (fit[0] - fit[1])
        prior = sum(part.square().sum() for part in fit) / 2
        return binary_cross_entropy_with_logits(logits, answers, reduction="sum") + prior

    return fit, loss


def burgers() -> Problem:
    """u_t + u u_x = 0.1 u_xx from u = -sin(πx), by a net of 921 weights."""
    hidden = [layer for _ in range(2) for layer in (nn.Linear(20, 20), nn.Tanh())]
    model = nn.Sequential(nn.Linear(2, 20), nn.Tanh(), *hidden, nn.Linear(20, 1)).double()
    t, x = (
        torch.rand(2, 300, dtype=torch.float64) * torch.tensor([[1], [2]])
        - torch.tensor([[0], [1]])
    ).unbind()
    t, x = t.requires_grad_(), x.requires_grad_()

    def loss() -> Tensor:
        # It meets the initial and the boundary conditions by construction.
        u = -torch.sin(math.pi * x) + t * (1 - x * x) * model(torch.stack([t, x], 1))[:, 0]
        u_t, u_x = torch.autograd.grad(u.sum(), (t, x), create_graph=True)
        (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
        return (u_t + u * u_x - 0.1 * u_xx).square().mean()

    return model, loss
