"""The inverse Hessians against the textbook's formulas, and the line search on made-up numbers."""

import numpy as np
import pytest
import torch
from scipy.optimize import BFGS

from aadl_dist import accelerate, averaged_weights
from aadl_dist.methods.quasi_newton.dense import Dense
from aadl_dist.methods.quasi_newton.search import Line, Trial
from aadl_dist.methods.quasi_newton.space import MEASURED, S_LAST, Y_LAST, S, Seen, Y
from aadl_dist.methods.quasi_newton.watch import LINEAR, LOPSIDED


def pairs(size, count):
    random = np.random.default_rng(0)
    root = random.normal(size=(size, size))
    return [(s, (root @ root.T + np.eye(size)) @ s) for s in random.normal(size=(count, size))]


def as_matrix(dense, size):
    return np.array([dense.times(column) for column in np.eye(size)])


def test_without_scaling_the_dense_rule_is_scipys_bfgs():
    dense, theirs = Dense(), BFGS(init_scale=0.5)
    dense.begin(np.eye(7), 0.5)
    theirs.initialize(7, "inv_hess")
    for s, y in pairs(7, 5):
        dense.learn(s, y, None)
        theirs.update(s, y)
    np.testing.assert_allclose(as_matrix(dense, 7), theirs.get_matrix(), atol=1e-12)


@pytest.mark.parametrize("size", [7, 120])
def test_the_self_scaled_rule_meets_the_secant_equation_and_grows_a_small_start(size):
    dense = Dense()
    dense.begin(np.eye(size), 1e-9)
    for s, y in pairs(size, 5):
        dense.learn(s, y, s @ np.linalg.solve(as_matrix(dense, size), s))
        np.testing.assert_allclose(dense.times(y), s, atol=1e-8)
    assert np.linalg.eigvalsh(as_matrix(dense, size))[0] > 1e-4


def test_a_limited_direction_meets_the_newest_secant_equation():
    """So on a quadratic it is conjugate to the last move, but for the slope that was left."""
    curvature, weights = torch.logspace(-2, 0, 100).double(), torch.ones(100).double()
    optimizer = accelerate(
        torch.optim.SGD([weights.requires_grad_()], 0.1), "quasi_newton", dense_limit=0
    )
    points, checked = [], 0
    for _ in range(25):
        weights.grad = curvature * weights.detach()
        optimizer.step()
        with averaged_weights(optimizer):
            points.append(weights.detach().clone())
        if len(points) > 10 and not torch.equal(points[-1], points[-2]):
            s, direction = points[-1] - points[-2], weights.detach() - points[-1]
            ratio = (curvature * s) @ direction / -(s @ (curvature * points[-1]))
            checked += bool(abs(ratio - 1) < 1e-6)
    assert checked > 7


@pytest.mark.parametrize(
    ("trial", "verdict", "length"),
    [
        (Trial(1, -0.2), "accept", 1),
        (Trial(1, 0.7), "accept", 1),
        (Trial(1, -0.95), "accept", 1),
        (Trial(1, -1.05), "extend", 4),
        (Trial(1, 3.0), "retreat", 0.25),  # where the slope of a parabola is 0
        (Trial(1, 3.0, 1.0), "retreat", 0.25),
        (Trial(1, 3.0, -0.1), "accept", 1),  # the loss knows better than the slopes
        (Trial(1, 0.0, 5.0), "retreat", 0.15),
        (Trial(1), "retreat", 0.2),
    ],
)
def test_the_line_search(trial, verdict, length):
    line = Line(1.0, longest=10.0, shortest=1e-9)
    assert (line.judge(-1.0, trial, may_extend=True), line.length) == (
        verdict,
        pytest.approx(length),
    )


def test_a_slight_nonlinearity_along_a_flat_direction_is_no_asymmetry():
    def seen(hessian, error):
        vectors = np.zeros((MEASURED, 2))
        vectors[[S_LAST, S]] = np.eye(2)
        vectors[[Y_LAST, Y]] = np.add(hessian, [[0, error], [0, 0]])
        return Seen((vectors @ vectors.T).tolist(), None, 0, 0.0, [0.0, 0.0], 0, False)

    flat, lopsided = seen([[1e-4, 0.009], [0.009, 1]], 0.003), seen(np.eye(2), 0.5)
    assert flat.asymmetry() > LOPSIDED and flat.asymmetry(2 * LINEAR) == 0
    assert lopsided.asymmetry(2 * LINEAR) > LOPSIDED
