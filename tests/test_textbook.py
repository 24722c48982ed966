"""The fast path against the mathematics, written densely."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import Run, assert_near, flat
from scipy.sparse.linalg import gmres

from aadl_dist import accelerate, averaged_weights, stats
from aadl_dist.storage import vectors
from aadl_dist.storage.chunks import plan_chunks

SOLVERS = ["anderson", "anderson_normal_equation"]


def dense_step(starts, ends, relaxation, ridge):
    x, r = np.array(starts), np.array(ends) - np.array(starts)
    count = len(r) - 1
    matrix = np.vstack([np.diff(r, axis=0).T, np.sqrt(ridge) * np.eye(count)])
    gamma = np.linalg.lstsq(matrix, np.concatenate([r[-1], np.zeros(count)]), rcond=None)[0]
    return np.diff([0, *gamma, 1]) @ (x + relaxation * r)


def descend(optimizer, gradient):
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    parts = torch.tensor(gradient(flat(parameters).numpy())).split([p.numel() for p in parameters])
    for parameter, part in zip(parameters, parts, strict=True):
        parameter.grad = part.view(parameter.shape)
    optimizer.step()
    return flat(parameters).numpy()


@pytest.mark.parametrize("solver", SOLVERS)
@given(
    seed=st.integers(0, 1000),
    depth=st.integers(3, 6),
    stride=st.integers(1, 3),
    period=st.integers(1, 5),
    relaxation=st.sampled_from([1.0, 0.4, 1.3]),
    ridge=st.sampled_from([0.0, 1e-3, 1.0]),
    chunk=st.sampled_from([5, 16, 1000]),
)
def test_equals_the_dense_step(solver, seed, depth, stride, period, relaxation, ridge, chunk):
    random = np.random.default_rng(seed)
    curvature = np.logspace(-2.5, 0, 40)
    x = random.normal(size=40)

    def gradient(w):
        return curvature * (w + 0.2 * np.sin(np.roll(w, 1)))

    first, second = torch.tensor(x[:28]).view(4, 7), torch.tensor(x[28:])
    groups = [{"params": [p.requires_grad_()]} for p in (first, second)]
    optimizer = torch.optim.SGD(groups, 0.9)
    accelerate(optimizer, solver, relaxation, 0, depth, stride, period, ridge, safeguard=False)

    starts, ends, start = [], [], x if stride == 1 else None
    with mock.patch.object(vectors, "CPU_CHUNK", chunk):
        for step in range(1, stride * (depth + 7) + 1):
            x = x - 0.9 * gradient(x)
            if step % stride == 0:
                if start is not None:
                    starts, ends = [*starts, start][1 - depth :], [*ends, x][1 - depth :]
                if len(starts) >= 2 and step // period > (step - stride) // period:
                    x = dense_step(starts, ends, relaxation, ridge)
                start = x
            np.testing.assert_allclose(descend(optimizer, gradient), x, atol=1e-6)
    assert stats(optimizer).jumps >= 2


@pytest.mark.parametrize("solver", SOLVERS)
def test_is_one_plain_step_from_gmres_on_a_linear_problem(solver):
    random = np.random.default_rng(0)
    matrix = np.diag(np.linspace(0.05, 1, 30)) + 0.01 * random.normal(size=(30, 30))
    target = random.normal(size=30)
    optimizer = torch.optim.SGD([torch.zeros(30, dtype=torch.float64, requires_grad=True)], 1.0)
    accelerate(optimizer, solver, history_depth=12, store_each_nth=1, safeguard=False)
    iterates = [descend(optimizer, lambda w: matrix @ w - target) for _ in range(10)]
    for k, iterate in enumerate(iterates[1:], start=1):
        best, _ = gmres(matrix, target, restart=k, maxiter=1, rtol=0)
        np.testing.assert_allclose(iterate, best - (matrix @ best - target), atol=1e-8)


def walker_and_ni(g, x, steps, m):
    """Yield the next iterate of their algorithm, with γ, the residual and ΔR that led to it."""
    points, images = [x], [x := g(x)]
    for _ in range(steps):
        points.append(x)
        images.append(g(x))
        ends = np.array(images[-m - 1 :]).T
        residuals = ends - np.array(points[-m - 1 :]).T
        gamma = np.linalg.lstsq(np.diff(residuals), residuals[:, -1], rcond=None)[0]
        x = images[-1] - np.diff(ends) @ gamma
        yield x, gamma, residuals[:, -1], np.diff(residuals)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("m", [1, 2])
def test_its_iterates_and_stats_are_walker_and_nis_on_the_h_equation(solver, m):
    mu = (np.arange(100) + 0.5) / 100
    kernel = 0.9999 / 200 * mu[:, None] / (mu[:, None] + mu)

    def g(h):
        return 1 / (1 - kernel @ h)

    optimizer = torch.optim.SGD([torch.ones(100, dtype=torch.float64, requires_grad=True)], 1.0)
    accelerate(optimizer, solver, history_depth=m + 2, store_each_nth=1, safeguard=False)
    descend(optimizer, lambda h: h - g(h))
    for x, gamma, residual, differences in walker_and_ni(g, np.ones(100), 7, m):
        np.testing.assert_allclose(descend(optimizer, lambda h: h - g(h)), x, atol=1e-6)
        found = stats(optimizer)
        assert found.coefficients == pytest.approx(gamma, rel=1e-4)
        assert found.residual_norm == pytest.approx(np.linalg.norm(residual), rel=1e-4)
        assert found.condition_number == pytest.approx(np.linalg.cond(differences), rel=1e-4)


@given(
    shapes=st.lists(st.lists(st.integers(0, 5), max_size=3), min_size=1, max_size=5),
    limit=st.integers(1, 30),
)
def test_chunks_visit_each_element_once_and_in_order(shapes, limit):
    tensors = [torch.rand(shape[::-1]).permute([*range(len(shape))][::-1]) for shape in shapes]
    expected = flat(tensors)
    chunks = plan_chunks([tensor.shape for tensor in tensors], limit)
    for chunk in chunks:
        values = chunk.read(tensors)
        assert len(values) <= limit
        assert torch.equal(values, expected[chunk.span])
        chunk.write(tensors, values + 1)
    assert torch.equal(flat(tensors), expected + 1)


@pytest.mark.parametrize("kind", ["identity", "auto"])
def test_averaged_weights_follow_the_formula_and_restart_at_a_jump(kind):
    run = Run(acceleration_type=kind, frequency=12)
    average, count = run.weights, 0
    for step in range(1, 40):
        jumps = run.stats.jumps
        weights = run.train(1).weights
        if step % 2 == 0:
            count = 1 if run.stats.jumps > jumps else count + 1
            average = average + 8 / (count + 7) * (weights - average)
        newest = 4 / (count + 7.5) * (step % 2)  # half a stride has passed
        with averaged_weights(run.optimizer):
            assert_near(run.weights, average.lerp(weights, newest) if count else weights)
        assert torch.equal(run.weights, weights)
    assert run.stats.jumps == (3 if kind == "auto" else 0)
