"""A dense twin of "quasi_newton" on a smooth loss, with the textbook's two-loop recursion."""

import numpy as np
import pytest
import torch
from problems import Run, assert_near, flat, network
from test_quasi_newton import OPTIONS
from torch import nn

from aadl_dist.methods.bfgs import bounds, first_guess, search, whitening

norm = np.linalg.norm


def power(matrix, exponent):
    values, vectors = np.linalg.eigh(matrix)
    return vectors * values**exponent @ vectors.T


class Guess:
    """Of one tensor. A vector is a matrix with one column."""

    def __init__(self, shape):
        shape = [length for length in shape if length > 1] or [1]
        self.shape = shape[0], int(np.prod(shape[1:]))
        self.blocks = [whitening.block_size(*self.shape), whitening.block_size(*self.shape[::-1])]
        self.moments = self.frozen = [np.zeros((length, length)) for length in self.shape]

    def learn(self, change, weight):
        matrix, self.moments = change.reshape(self.shape), list(self.moments)
        for side, samples in enumerate([matrix, matrix.T]):
            other, block = self.frozen[1 - side], self.blocks[1 - side]
            mean = max(other.trace(), 1e-300) / (-(-len(other) // block) * block)
            white = samples @ power(
                other / mean + whitening.SAMPLE_FLOOR * np.eye(len(other)), -0.5
            )
            owner = np.arange(len(samples)) // self.blocks[side]
            new = white @ white.T * (owner[:, None] == owner) * (norm(samples) / norm(white)) ** 2
            self.moments[side] = (1 - weight) * self.moments[side] + weight * new

    def __call__(self, vector, strength):
        is_elementwise = self.shape[1] == self.blocks[0] == 1
        (a, u), (b, v) = map(np.linalg.eigh, self.moments if is_elementwise else self.frozen)
        scales = (np.outer(a, b) / a.sum() + strength.floor) ** -strength.exponent
        return (u @ (u.T @ vector.reshape(self.shape) @ v * scales) @ v.T).ravel()


class Twin:
    def __init__(self, run):
        self.run, self.parameters = run, list(run.model.parameters())
        self.cuts = np.cumsum([p.numel() for p in self.parameters])[:-1]
        self.guesses = [Guess(p.shape) for p in self.parameters]
        self.lessons, self.pairs, self.gain, self.stretch = first_guess.Lessons(), [], 1, 1
        self.x, self.g = self.evaluate()
        self.pace = 0
        for _ in range(search.WARM_UP):
            run.optimizer.step()
            x, g = self.evaluate()
            self.remember(x - self.x, g - self.g)
            self.reach = norm(x - self.x)
            self.pace, self.x, self.g = max(self.pace, self.reach / np.sqrt(x.size)), x, g
        self.lead, self.refusals = np.zeros((2, self.x.size)), 0
        self.propose()

    def evaluate(self):
        self.run.closure()
        return self.run.weights.numpy(), flat(p.grad for p in self.parameters).numpy()

    def remember(self, s, y):
        if s @ y > 0:
            self.pairs, weight = [*self.pairs[-4:], (s, y)], self.lessons.add()
            for guess, part in zip(self.guesses, np.split(y / norm(y), self.cuts), strict=True):
                guess.learn(part, weight)

    def whiten(self, vector):
        parts = zip(self.guesses, np.split(vector, self.cuts), strict=True)
        return np.concatenate([guess(p, self.lessons.strength(vector.size)) for guess, p in parts])

    def propose(self):
        if self.lessons.take_refresh(self.x.size):
            for guess in self.guesses:
                guess.frozen = guess.moments
        move, alphas = -self.stretch * self.g, []
        for s, y in reversed(self.pairs):
            alphas.append(s @ move / (s @ y))
            move = move - alphas[-1] * y
        s, y = self.pairs[-1]
        move = self.whiten(move) * self.gain * (s @ y) / (y @ self.whiten(y))
        for s, y in self.pairs:
            move = move + (alphas.pop() - y @ move / (s @ y)) * s
        typical = bounds.GROWTH * max(self.pace, self.reach / np.sqrt(move.size))
        shares = [
            max(norm(weights) / 2, typical * np.sqrt(part.size)) / norm(part)
            for weights, part in zip(
                np.split(self.x, self.cuts), np.split(move, self.cuts), strict=True
            )
        ]
        self.go(min(1, bounds.GROWTH * self.reach / norm(move), *shares), move)

    def go(self, share, move):
        self.is_whole = share == 1
        self.lead = self.lead * self.is_whole
        nn.utils.vector_to_parameters(torch.from_numpy(self.x + share * move), self.parameters)

    def step(self):
        x, g = self.evaluate()
        move, pair = x - self.x, np.array([x - self.x, g - self.g]) - self.lead
        before, after, (s, y) = self.g @ move, g @ move, pair
        lowest = 1 - g @ s / (s @ y) if s @ y > 0 else np.inf
        if not self.refusals and (self.is_whole or lowest < 0.5):
            self.gain = np.clip(self.gain * np.clip(lowest, 0.3, 3) ** 0.25, *search.GAINS)
        if after < -search.OVERSHOOT * before:
            self.lead = (lowest - 1 if search.NEAREST < lowest < search.FARTHEST else 0) * pair
            self.x, self.g, self.reach = x, g, max(norm(move), 0.8 * self.reach)
            self.refusals, self.stretch = 0, 1 if s @ y > 0 else 2 * self.stretch
        elif not self.refusals and search.NEAREST < lowest < 1:
            self.lead, self.refusals, self.stretch = self.lead + lowest * pair, 1, 1
        else:
            self.refusals += 1
            return self.go(np.clip(before / (before - after), 0.1, 0.5), move)
        self.remember(s, y)
        return self.propose()


def wide():
    """Blocks with padding, diagonal sides, and a vector that is whitened element by element."""
    torch.manual_seed(0)
    layers = [nn.Linear(5, 131), nn.Tanh(), nn.Linear(131, 17), nn.Tanh(), nn.Linear(17, 1)]
    return nn.Sequential(*layers).double()


@pytest.mark.parametrize(("make", "steps"), [(network, 45), (wide, 15)])
def test_the_fast_path_equals_the_dense_twin(make, steps):
    def model():
        made = make()
        made[4].bias.detach().fill_(-0.1)  # the twin knows no positive tensors
        return made

    run, twin = Run(model(), **OPTIONS).train(search.WARM_UP + 2), Twin(Run(model(), plain=True))
    for _ in range(steps):
        assert_near(run.weights, twin.run.weights)
        run.train(1)
        twin.step()
    assert run.stats.skipped["refused"] and run.loss() < 0.3
