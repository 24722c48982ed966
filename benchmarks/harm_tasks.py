"""Problems on which extrapolation is dangerous: they circle, or their weights have bounds."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Normal
from torch.nn.functional import softplus
from torch.optim import SGD, Adam, Optimizer

Make = Callable[..., Optimizer]


class Task(NamedTuple):
    """The players take turns. `error` is 0 at the solution."""

    players: list[tuple[Optimizer, Callable[[], Tensor]]]
    error: Callable[[], Tensor]


def _opponents(
    make: Make, ours: Tensor, theirs: Tensor, value: Callable[[], Tensor], together: bool
) -> list[tuple[Optimizer, Callable[[], Tensor]]]:
    groups = [{"params": [ours]}, {"params": [theirs], "maximize": True}]
    return [(make(part), value) for part in ([groups] if together else [groups[:1], groups[1:]])]


def _squares(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors]).square().sum()


def bilinear_game(make: Make, together: bool, size: int = 12, damping: float = 0.2) -> Task:
    payoff = torch.randn(size, size) / size**0.5 if size > 1 else torch.ones(1, 1)
    ours, theirs = (torch.randn(size, requires_grad=True) for _ in range(2))
    centre = torch.randn(2, size)

    def value() -> Tensor:
        x, y = ours - centre[0], theirs - centre[1]
        return x @ payoff @ y + damping / 2 * (x.square().sum() - y.square().sum())

    players = _opponents(make, ours, theirs, value, together)
    return Task(players, lambda: _squares([ours - centre[0], theirs - centre[1]]))


def constrained_least_norm(make: Make, together: bool, size: int = 15) -> Task:
    """Descent on the point, and ascent on the multipliers of its linear constraints."""
    rows, wanted = torch.randn(size // 3, size) / size**0.5, torch.randn(size // 3)
    point = torch.randn(size, requires_grad=True)
    multipliers = torch.zeros(size // 3, requires_grad=True)
    solution = torch.linalg.pinv(rows) @ wanted

    def lagrangian() -> Tensor:
        return point.square().sum() / 8 + multipliers @ (rows @ point - wanted)

    players = _opponents(make, point, multipliers, lagrangian, together)
    return Task(players, lambda: _squares([point - solution]))


def policy_evaluation(make: Make, states: int = 16, discount: float = 0.98) -> Task:
    """Temporal differences on a cycle of states."""
    rewards, values = torch.randn(states), torch.zeros(states, requires_grad=True)
    successor = torch.eye(states).roll(-1, 0)
    truth = torch.linalg.solve(torch.eye(states) - discount * successor, rewards)

    def loss() -> Tensor:
        return _squares([rewards + discount * successor @ values.detach() - values]) / 2

    return Task([(make([values]), loss)], lambda: _squares([values - truth]))


def gan_players(
    make: Make,
    critic: nn.Module,
    generator: Iterable[Tensor],
    draw_real: Callable[[], Tensor],
    draw_fake: Callable[[], Tensor],
) -> list[tuple[Optimizer, Callable[[], Tensor]]]:
    """Pair a critic, whose gradient at the real points is penalized, with a generator's weights."""

    def critics_loss() -> Tensor:
        real = draw_real().requires_grad_()
        scores, fake = critic(real), draw_fake().detach()
        (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
        return (softplus(-scores) + softplus(critic(fake)) + 0.2 * slope.square()).mean()

    def generators_loss() -> Tensor:
        return softplus(-critic(draw_fake())).mean()

    return [(make(critic.parameters()), critics_loss), (make(generator), generators_loss)]


def gan(make: Make, batch: int | None = None) -> Task:
    """An affine generator, and a small critic with a penalty on its gradient at the real points."""
    noise = torch.randn(128, 2)
    scale, shift = torch.tensor([0.5, 1.5]), torch.tensor([2.0, -1.5])
    spread, centre = torch.ones(2, requires_grad=True), torch.zeros(2, requires_grad=True)
    critic = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))

    def draw() -> Tensor:
        return noise if batch is None else torch.randn(batch, 2)

    players = gan_players(
        make,
        critic,
        [spread, centre],
        lambda: draw() * scale + shift,
        lambda: draw() * spread + centre,
    )
    return Task(players, lambda: _squares([spread.abs() - scale, centre - shift]))


def noise_levels(make: Make, outputs: int = 5) -> Task:
    """A regression that also learns each output's standard deviation, unconstrained."""
    inputs = torch.randn(80, 4)
    targets = inputs @ torch.randn(4, outputs)
    targets += torch.logspace(-0.8, 0, outputs) * torch.randn(80, outputs)
    weights = torch.zeros(4, outputs, requires_grad=True)
    deviations = torch.full((outputs,), 2.0, requires_grad=True)

    def loss(weights: Tensor = weights, deviations: Tensor = deviations) -> Tensor:
        return -Normal(inputs @ weights, deviations, validate_args=False).log_prob(targets).mean()

    best = torch.linalg.pinv(inputs) @ targets
    least = loss(best, (inputs @ best - targets).square().mean(0).sqrt())
    return Task([(make([weights, deviations]), loss)], lambda: loss() - least)


def coin_biases(make: Make, coins: int = 6) -> Task:
    """Probabilities as they are, some close to 0 and some close to 1."""
    tosses = Bernoulli(torch.linspace(0.07, 0.93, coins)).sample((400,))
    heads, biases = tosses.mean(0), torch.full((coins,), 0.5, requires_grad=True)

    def loss(biases: Tensor = biases) -> Tensor:
        return -(heads * biases.log() + (1 - heads) * (1 - biases).log()).mean()

    return Task([(make([biases]), loss)], lambda: loss() - loss(heads))


def near_a_bound(make: Make, is_probability: bool) -> Task:
    """Variances that end near 0, or probabilities near 1. Beyond, only the loss is NaN."""
    goal = 0.99 + 0.009 * torch.rand(4) if is_probability else 0.02 + 0.1 * torch.rand(4)
    x = torch.full((4,), 0.5 if is_probability else 1.0, requires_grad=True)

    def loss(x: Tensor = x) -> Tensor:
        return (
            -(goal * x.log() + (1 - goal) * (1 - x).log()).sum()
            if is_probability
            else (goal / x + x.log()).sum()
        )

    return Task([(make([x]), loss)], lambda: loss() - loss(goal))


def counts(make: Make) -> Task:
    """Poisson regression from far below, so that a long, even slope ends at an exponential wall."""
    features = torch.cat([torch.ones(60, 1), 0.3 * torch.randn(60, 3)], dim=1)
    truth = torch.randn(4)
    rates = (features @ truth).exp()
    weights = torch.tensor([-20.0, 0, 0, 0], requires_grad=True)

    def loss(weights: Tensor = weights) -> Tensor:
        return ((features @ weights).exp() - rates * (features @ weights)).mean() / rates.mean()

    return Task([(make([weights]), loss)], lambda: loss() - loss(truth))


def two_scales(make: Make, noise: float = 0.05, size: int = 20) -> Task:
    """A slow group of size 1000 beside a quick one of size 0.001, whose gradient may be noisy."""
    goals = torch.randn(2, size) * torch.tensor([[1e3], [1e-3]])
    curvatures = torch.logspace(-1, -4, size), torch.logspace(0, -1.5, size)
    large, small = (torch.zeros(size, requires_grad=True) for _ in range(2))

    def loss() -> Tensor:
        blurred = goals[1] + 1e-3 * noise * torch.randn(size)
        return (
            curvatures[0] @ (large - goals[0]) ** 2 + curvatures[1] @ (small - blurred) ** 2
        ) / 2

    def error() -> Tensor:
        parts = curvatures[0] @ (large - goals[0]) ** 2, curvatures[1] @ (small - goals[1]) ** 2
        return parts[0] / 1e6 + parts[1] * 1e6

    return Task([(make([{"params": [large]}, {"params": [small]}]), loss)], error)


def rock_paper_scissors(make: Make, moves: int = 5) -> Task:
    """Two softmax players of a cyclic game, each rewarded for its entropy."""
    beats = torch.eye(moves).roll(1, 0)
    ours, theirs = (torch.randn(moves, requires_grad=True) for _ in range(2))

    def value() -> Tensor:
        p, q = ours.softmax(0), theirs.softmax(0)
        return p @ (beats - beats.T) @ q + 0.05 * (p @ p.log() - q @ q.log())

    def error() -> Tensor:
        return _squares(logits.softmax(0) - 1 / moves for logits in (ours, theirs))

    return Task(_opponents(make, ours, theirs, value, together=False), error)


def barrier(make: Make, size: int = 6) -> Task:
    """A linear cost inside a polytope, whose walls follow no axis and stand at no round number."""
    normals = torch.randn(2 * size, size) / size**0.5
    normals, room = torch.cat([normals, -normals]), 2 + 2 * torch.rand(4 * size)
    cost, point = torch.randn(size), torch.zeros(size, requires_grad=True)

    def loss(point: Tensor = point) -> Tensor:
        return cost @ point - 0.3 * (room - normals @ point).log().sum()

    # Damped Newton steps, which never leave the polytope.
    best = torch.zeros(size)
    for _ in range(60):
        scaled = normals / (room - normals @ best)[:, None]
        gradient = cost / 0.3 + scaled.sum(0)
        newton = torch.linalg.solve(scaled.T @ scaled, gradient)
        best -= newton / (1 + (gradient @ newton).abs().sqrt())
    return Task([(make([point]), loss)], lambda: loss() - loss(best))


def sgd(learning_rate: float, momentum: float = 0.0) -> Make:
    return partial(SGD, lr=learning_rate, momentum=momentum)


def adam(learning_rate: float, momentum: float = 0.9) -> Make:
    return partial(Adam, lr=learning_rate, betas=(momentum, 0.999))


TURNING: dict[str, Callable[[], Task]] = {
    "game, one SGD": partial(bilinear_game, sgd(0.03), True),
    "game, two SGDs": partial(bilinear_game, sgd(0.03), False),
    "game, two Adams": partial(bilinear_game, adam(0.005, 0.5), False),
    "scalar game, two SGDs": partial(bilinear_game, sgd(0.02), False, 1, 0.1),
    "constraints, one Adam": partial(constrained_least_norm, adam(0.005, 0.5), True),
    "constraints, two SGDs": partial(constrained_least_norm, sgd(0.03), False),
    "temporal differences, SGD": partial(policy_evaluation, sgd(0.05)),
    "GAN, two SGDs": partial(gan, sgd(0.05)),
    "GAN on mini-batches, two Adams": partial(gan, adam(0.003, 0.5), 64),
}
BOUNDED: dict[str, Callable[[], Task]] = {
    "standard deviations, Adam": partial(noise_levels, adam(0.005)),
    "probabilities, Adam": partial(coin_biases, adam(0.001)),
    "small variances, Adam": partial(near_a_bound, adam(0.001), False),
    "probabilities near 1, Adam": partial(near_a_bound, adam(0.001), True),
    "exponential wall, momentum": partial(counts, sgd(0.003, momentum=0.9)),
    "noisy small group, SGD": partial(two_scales, sgd(1.0)),
    "smooth small group, SGD": partial(two_scales, sgd(1.0), 0.0),
}
# No safeguard was chosen or changed on these.
HELD_OUT: dict[str, Callable[[], Task]] = {
    "cyclic game, two Adams": partial(rock_paper_scissors, adam(0.01, 0.5)),
    "log barrier, Adam": partial(barrier, adam(0.005)),
}
