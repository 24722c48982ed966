"""A GAN and a policy, both with matrix weights, whose objectives move as they train."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributions import Normal
from torch.nn.functional import mse_loss

from benchmarks.harm_tasks import Make, Task, adam, gan_players

WIDTH = 32


def _network(inputs: int, outputs: int, activation: type[nn.Module]) -> nn.Module:
    hidden = nn.Linear(inputs, WIDTH), activation(), nn.Linear(WIDTH, WIDTH), activation()
    return nn.Sequential(*hidden, nn.Linear(WIDTH, outputs))


def _unit_vectors(count: int, arc: float) -> Tensor:
    angles = torch.arange(count) * arc / count
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def mixture_gan(make: Make, batch: int = 128, latent: int = 8, modes: int = 4) -> Task:
    """Learn a ring of Gaussians. The error is the sliced Wasserstein distance of fixed samples."""
    generator, critic = _network(latent, 2, nn.LeakyReLU), _network(2, 1, nn.LeakyReLU)
    centres, directions = 2 * _unit_vectors(modes, 2 * math.pi), _unit_vectors(8, math.pi)

    def real(count: int = batch) -> Tensor:
        return centres.repeat(count // modes, 1) + 0.3 * torch.randn(count, 2)

    def quantiles(points: Tensor) -> Tensor:
        return (directions @ points.T).sort().values

    codes, wanted = torch.randn(2048, latent), quantiles(real(2048))
    players = gan_players(
        make, critic, generator.parameters(), real, lambda: generator(torch.randn(batch, latent))
    )
    return Task(players, lambda: (quantiles(generator(codes).detach()) - wanted).abs().mean())


def ppo(make: Make, horizon: int = 10, episodes: int = 64, epochs: int = 3) -> Task:
    """Steer a circling point to the origin. The error is the cost beyond the optimal control's."""
    actor, critic = _network(2, 2, nn.Tanh), _network(3, 1, nn.Tanh)
    log_deviation = torch.full((2,), -0.5, requires_grad=True)
    rotation, gain, effort = torch.tensor([[0.8, 0.6], [-0.6, 0.8]]), 0.3, 0.1

    def policy(states: Tensor) -> Normal:
        return Normal(actor(states), log_deviation.exp(), validate_args=False)

    @torch.no_grad()
    def play(state: Tensor, act: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Return the states with the time, the actions and the costs to go, by step."""
        steps = []
        for step in range(horizon):
            action = act(state)
            cost = (state.square() + effort * action.square()).sum(1)
            steps.append((nn.functional.pad(state, (0, 1), value=step / horizon), action, cost))
            state = state @ rotation + gain * action
        observations, actions, costs = map(torch.stack, zip(*steps, strict=True))
        return [observations, actions, costs.flip(0).cumsum(0).flip(0)]

    def losses() -> Iterator[Tensor]:
        while True:
            rollout = play(torch.randn(episodes, 2), lambda state: policy(state).sample())
            observations, actions, costs = (part.flatten(0, 1) for part in rollout)
            states, returns = observations[:, :2], -costs / horizon
            with torch.no_grad():
                earlier = policy(states).log_prob(actions).sum(1)
                advantages = returns - critic(observations).flatten()
                advantages = (advantages - advantages.mean()) / advantages.std()
            for _ in range(epochs):
                for batch in torch.randperm(len(states)).chunk(4):
                    now = policy(states[batch]).log_prob(actions[batch]).sum(1)
                    ratio, advantage = (now - earlier[batch]).exp(), advantages[batch]
                    surrogate = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
                    values = critic(observations[batch]).flatten()
                    yield mse_loss(values, returns[batch]) / 2 - surrogate.mean()

    starts, riccati = torch.randn(256, 2), 0.0
    for _ in range(horizon):
        riccati = 1 + effort * riccati / (effort + gain**2 * riccati)
    least = riccati * starts.square().sum(1).mean()
    optimizer = make([*actor.parameters(), *critic.parameters(), log_deviation])
    return Task(
        [(optimizer, losses().__next__)], lambda: play(starts, actor)[2][0].mean() / least - 1
    )


STOCHASTIC: dict[str, Callable[[], Task]] = {
    "GAN of a mixture, two Adams": partial(mixture_gan, adam(1e-3, 0.5)),
    "PPO, Adam": partial(ppo, adam(3e-4)),
}
