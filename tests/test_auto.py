""" "auto" against a dense twin, and each of its safeguards on made-up residuals."""

import numpy as np
import pytest
import torch
from scipy import linalg
from test_textbook import descend

from aadl_dist import accelerate, stats
from aadl_dist.methods.anderson import guard, turning
from aadl_dist.methods.anderson.guard import Guard, Jump
from aadl_dist.methods.anderson.ring import EndOfJump
from aadl_dist.methods.anderson.window import Slopes, Window, is_uphill

norm = np.linalg.norm


def cosine(left, right):
    return left @ right / (norm(left) * norm(right))


def dense_jump(starts, ends, radius):
    """Before the radius and the fences. Rows are strides, oldest first."""
    residuals = ends - starts
    lengths = norm(np.diff(starts, axis=0), axis=1)[:, None]
    steps, change, moves = (np.diff(rows, axis=0) / lengths for rows in (starts, -residuals, ends))
    spread, directions = linalg.eigh(steps @ steps.T)
    kept = directions[:, spread > 1e-4 * spread[-1]].T
    steps, change, moves = kept @ steps, kept @ change, kept @ moves
    modes = linalg.eigh(steps @ change.T + change @ steps.T, steps @ steps.T)[1].T
    jump = sum(
        v @ steps @ residuals[-1] / (norm(v @ change) + 1 / radius) * v @ moves for v in modes
    )
    return np.sign(jump @ residuals[-1]) * jump + 0.3 * (ends[-1] - ends[-2])


def fenced(jump, weights):
    lowest = np.select([weights > 0, weights > -1], [0, -1], -np.inf)
    highest = np.where(abs(weights) < 1, 1, np.inf)
    return jump.clip(0.75 * (lowest - weights), 0.75 * (highest - weights))


def dense_auto(x, gradient, stride, strides):
    """In NumPy alone: gradient descent at rate 1, where nothing turns and no jump is taken back."""
    starts, ends, radius, last = [], [], 2.0, None
    for _ in range(strides):
        starts.append(x)
        for _ in range(stride):
            x = x - gradient(x)
        ends.append(x)
        window = np.array(starts[1:][-5:]), np.array(ends[1:][-5:])
        residuals = window[1] - window[0]
        if last:
            jump, length, before = last
            if cosine(jump, residuals[-1]) < -0.7 or norm(residuals[-1]) > 2 * before:
                radius = min(radius, length) / 2
            elif length > radius / 2:
                radius *= 1.5
        gate, last = 0.3 if last else 0.6, None
        if any(cosine(older, residuals[-1]) >= gate for older in residuals[:-2]):
            jump, size = dense_jump(*window, radius), norm(residuals[-1])
            length = min(norm(jump) / size, radius)
            jump = fenced(jump * length * size / norm(jump), x)
            x, last = x + jump, (jump, length, size)
        yield x


@pytest.mark.parametrize(("seed", "stride"), [(0, 3), (1, 5), (2, 10)])
def test_equals_its_dense_twin(seed, stride):
    start, goal = np.random.default_rng(seed).normal(size=(2, 40))
    curvature = np.logspace(-3, -0.3, 40)

    def gradient(w):
        return curvature * (w - goal + 0.1 * np.tanh(w))

    optimizer = torch.optim.SGD([torch.tensor(start, requires_grad=True)], 1.0)
    accelerate(optimizer, store_each_nth=stride)
    for expected in dense_auto(start, gradient, stride, 14):
        weights = [descend(optimizer, gradient) for _ in range(stride)][-1]
        np.testing.assert_allclose(weights, expected, atol=1e-7)
    assert stats(optimizer).jumps > 5


@pytest.mark.parametrize(("noisy_strides", "skips"), [(6, 2), (20, 3)])
def test_after_long_noise_a_jump_needs_a_second_coherent_stride(noisy_strides, skips):
    random = np.random.default_rng(0)
    optimizer = torch.optim.SGD([torch.full((400,), 1e3, dtype=float, requires_grad=True)], 1.0)
    accelerate(optimizer, store_each_nth=1)
    for _ in range(noisy_strides):
        descend(optimizer, lambda _: random.normal(size=400))
    for jumps in [0] * skips + [1]:
        descend(optimizer, lambda w: w / 1e3)
        assert stats(optimizer).jumps == jumps


def window_of(residuals, jumps=None):
    """`jumps` began each stride but the first."""
    residuals = np.array(residuals, dtype=float).reshape(len(residuals), -1)
    moves = residuals[1:] + (0 if jumps is None else np.reshape(jumps, residuals[1:].shape))
    basis = np.vstack([residuals, moves])
    return Window(basis @ basis.T, len(residuals))


def circle(angle):
    return [[np.cos(angle * k), np.sin(angle * k)] for k in range(4)]


def test_the_gate_ignores_neighbours():
    assert window_of([[1, 0], [0, 1], [0, 1]]).coherence == 0
    assert window_of([[1, 0], [0, 1], [3, 4]]).coherence == pytest.approx(0.6)


@pytest.mark.parametrize(
    ("after", "overshot", "length", "radius"),
    [
        ([1, 0], False, 4, 6),
        ([1, 0], False, 1, 4),
        ([1, 0], True, 4, 2),
        ([-1, 0], False, 3, 1.5),
        ([0, 3], False, 3, 1.5),
    ],
)
def test_the_radius_follows_the_stride_after_a_jump(after, overshot, length, radius):
    state = Guard(radius=4, jump=Jump(length, residual=1, number=7))
    slopes = Slopes(0, np.array([0, 0, overshot]), np.zeros(3))
    state.judge_last_jump(window_of([[1, 0], after], [[length, 0]]), slopes, None, 8)
    assert (state.radius, state.jump) == (radius, None)


def test_uphill_needs_the_loss_and_its_penalty_to_agree():
    assert is_uphill(1, -0.5)
    assert not is_uphill(1, -2)
    assert not is_uphill(-1, 2)


def test_curl_tells_circles_from_descent():
    decay = np.array([0.9, 0.6, 0.99]) ** np.arange(4)[:, None]
    assert turning.measure(window_of(decay), 1)[0] == pytest.approx(0, abs=1e-9)
    assert turning.measure(window_of(circle(0.05)), 1) == pytest.approx((2, 0.05), rel=0.01)
    for phase in np.linspace(0.1, 3, 7):
        assert turning.measure(window_of(np.cos(phase + 0.05 * np.arange(4))), 1)[0] > 0.9


def test_a_jump_on_a_circle_is_short_and_leads_inwards():
    residuals = np.array(circle(0.05))
    window, aligned = window_of(residuals), Slopes(1, -np.ones(7), np.zeros(7))
    length = turning.longest_jump(window, aligned, Guard())
    assert length == pytest.approx(4, rel=0.01)
    position = 20 * np.array([np.sin(0.175), -np.cos(0.175)])
    assert norm(position + turning.inward_jump(window, length)[:4] @ residuals) < 20
    assert norm(position + length * residuals[-1]) > 20


def test_each_strike_doubles_the_pause():
    state, pauses = Guard(), []
    for _ in range(5):
        state.strike("runaway", 100)
        pauses.append(state.paused_until - 100)
    assert pauses == [1, 2, 4, 8, 16]


def test_an_erased_jump_is_told_from_a_kept_one():
    assert guard.was_erased(window_of([1, 0.9, 0.81 - 2], [0, 2]))
    assert not guard.was_erased(window_of([1, 0.9, 0.6], [0, 2]))


@pytest.mark.parametrize(
    ("changes", "loss", "is_rejected"),
    [
        ({}, 1.5, False),
        ({}, 2.5, True),
        ({}, np.nan, True),
        ({}, -np.inf, True),
        ({"slope": 0.9}, None, False),
        ({"slope": 1.1}, None, True),
        ({"slope": 1.1, "penalty": -1}, None, False),
        ({"squared_gradient": 1e6, "slope": -1}, None, True),
        ({"slope": -1.4}, None, False),
        ({"slope": -1.6}, None, True),
        ({"slope": -1.6, "penalty": 1}, None, False),
        ({"squared_gradient": np.nan}, None, True),
    ],
)
def test_only_clear_evidence_rejects_a_jump(changes, loss, is_rejected):
    end = EndOfJump(squared_gradient=2, squared_jump=1)._replace(**changes)
    assert Guard(gradient=1, loss=1).rejects(end, loss) == is_rejected
