"""Small fits as scientists bring them: any units, any start, bounds, domains, and odd loops."""

import warnings

import numpy as np
import pytest
import torch
from problems import Run, assert_same, network
from scipy.optimize import lsq_linear
from torch.nn.functional import mse_loss

from aadl_dist import accelerate, averaged_weights, remove_acceleration, stats
from benchmarks.classical_tasks import relaxation_spectrum


def solve(start, loss, steps=300, closure=True, rate=1e-3, edit=None, mask=None, **options):
    """The manual's loop. Returns the solution, the final stats and every point that was tried."""
    x, tried = torch.as_tensor(start).clone().requires_grad_(), []
    optimizer = accelerate(torch.optim.Adam([x], rate), "quasi_newton", **options)

    def evaluate():
        optimizer.zero_grad()
        tried.append(x.detach().clone())
        (value := loss(x)).backward()
        if mask:
            mask(x.grad)
        return value

    for _ in range(steps):
        optimizer.step(evaluate) if closure else (evaluate(), optimizer.step())
        if edit:
            edit(x.detach())
        if (found := stats(optimizer)).regime == "converged":
            break
    remove_acceleration(optimizer)
    return x.detach(), found, torch.stack(tried)


def doubles(*values):
    return torch.tensor(values, dtype=torch.float64)


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


@pytest.mark.parametrize("closure", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("units", [(1, 1, 1), (1e6, 1, 1e-3), (1e-7, 1e5, 1)])
def test_converged_is_true_in_every_entrys_own_units(units, dtype, closure):
    t, units = torch.linspace(0, 3, 50, dtype=dtype), torch.tensor(units, dtype=dtype)

    def loss(x):
        height, rate, floor = x / units
        return mse_loss(height * torch.exp(-rate * t) + floor, 2 * torch.exp(-1.5 * t) + 0.3)

    x, found, _ = solve(units * torch.tensor([0.7, 0.4, 1]), loss, closure=closure)
    assert found.regime == "converged"
    torch.testing.assert_close(
        x / units, doubles(2, 1.5, 0.3).to(dtype), rtol=0, atol=torch.finfo(dtype).eps ** 0.6
    )


def test_a_tolerance_ends_it_sooner_and_stats_describe_the_accepted_point():
    def loss(x):
        return (x - doubles(3, 400)).pow(4).sum() + 1

    (x, loose, _), (_, tight, _) = (solve(doubles(1, 300), loss, tolerance=t) for t in (1e-3, None))
    assert loose.regime == tight.regime == "converged" and loose.steps < tight.steps / 1.5
    assert (x / doubles(3, 400) - 1).abs().max() < 0.05
    assert loose.loss == loss(x).item()
    assert loose.gradient_norm == pytest.approx((4 * (x - doubles(3, 400)) ** 3).norm().item())
    assert "accepted point: loss 1" in str(loose)


@pytest.mark.parametrize("closure", [True, False])
@pytest.mark.parametrize(
    ("start", "loss", "rate", "goal"),
    [
        ([0.0], lambda x: (x - 1e4).square().sum(), 1e-6, 1e4),
        ([45.0], lambda x: (x.exp() - x).sum(), 1e-3, 0),
        ([0.0, 0.0], lambda x: x.square().sum(), 1.0, 0),
    ],
    ids=["far at a tiny rate", "steep", "at the minimum"],
)
def test_it_starts_from_anywhere(start, loss, rate, goal, closure):
    x, found, _ = solve(torch.tensor(start), loss, rate=rate, closure=closure)
    assert found.regime == "converged" and (x - goal).abs().max() < 1e-3


@pytest.mark.parametrize("steps", range(1, 16, 2))
def test_removal_leaves_the_best_accepted_point_and_a_good_start_is_never_lost(steps):
    x, _, tried = solve(torch.zeros(10).double(), rosenbrock, steps)
    assert any(torch.equal(x, point) for point in tried) and rosenbrock(x) <= rosenbrock(tried[0])
    near = 1 + 1e-7 * torch.arange(10).double()
    assert rosenbrock(solve(near, rosenbrock, steps, False, rate=0.1)[0]) <= rosenbrock(near)


@pytest.mark.parametrize("dense_limit", [None, 0])
@pytest.mark.parametrize("seed", range(3))
def test_clamping_reaches_the_constrained_minimum(seed, dense_limit):
    torch.manual_seed(seed)
    matrix = torch.randn(40, 15).double() + 0.7
    target = matrix @ torch.randn(15).double()
    x, found, _ = solve(
        torch.zeros(15).double(),
        lambda x: mse_loss(matrix @ x, target),
        closure=bool(seed),
        edit=lambda x: x.clamp_(0, 0.8),
        dense_limit=dense_limit,
    )
    assert found.regime == "converged"
    np.testing.assert_allclose(x, lsq_linear(matrix, target, (0, 0.8), "bvls").x, atol=1e-6)


@pytest.mark.parametrize("dense_limit", [None, 0])
@pytest.mark.parametrize("in_a_hook", [False, True])
def test_hundreds_of_bounds_take_few_evaluations(in_a_hook, dense_limit):
    torch.manual_seed(0)
    matrix = torch.randn(330, 300).double() * torch.logspace(-1, 0, 300) + 0.1
    target, x = matrix @ torch.randn(300).double(), torch.full((300,), 0.4).double()
    optimizer = torch.optim.Adam([x.requires_grad_()], 0.01)
    accelerate(optimizer, "quasi_newton", dense_limit=dense_limit)

    def closure():
        optimizer.zero_grad()
        (loss := mse_loss(matrix @ x, target)).backward()
        return loss

    def clamp(*_):
        x.detach().clamp_(0, 0.8)

    if in_a_hook:
        optimizer.register_step_post_hook(clamp)
    for _ in range(200):
        optimizer.step(closure)
        if not in_a_hook:
            clamp()
    best = torch.tensor(lsq_linear(matrix, target, (0, 0.8), "bvls").x)
    assert ((best == 0) | (best == 0.8)).sum() > 100
    assert closure() < (1 + 1e-6) * mse_loss(matrix @ best, target)


@pytest.mark.parametrize("dense_limit", [None, 0])
def test_entries_with_zeroed_gradients_never_move_and_the_others_reach_their_minimum(dense_limit):
    edge = torch.ones(6, 6, dtype=torch.bool)
    edge[1:-1, 1:-1] = False
    ramp = torch.arange(6.0).double().expand(6, 6)
    x, _, tried = solve(
        ramp * edge,
        lambda x: x.diff(dim=0).square().sum() + x.diff(dim=1).square().sum(),
        mask=lambda gradient: gradient.masked_fill_(edge, 0),
        dense_limit=dense_limit,
    )
    assert (tried[:, edge] == ramp[edge]).all() and (x - ramp).abs().max() < 1e-6


@pytest.mark.parametrize(
    "logarithm",
    [
        torch.log,
        lambda room: -torch.distributions.Normal(0, room).log_prob(torch.zeros(())),
        lambda room: 2 * torch.linalg.cholesky(room.diag()).diag().log(),
    ],
    ids=["NaN", "distributions", "Cholesky"],
)
def test_a_trial_point_outside_the_domain_is_refused(logarithm):
    def loss(x):
        return (x - 0.01 * logarithm(x - 4)).sum()

    x, found, tried = solve(doubles(9), loss)
    assert tried.min() < 4 and found.regime == "converged" and x.item() == pytest.approx(4.01)


def test_a_loss_that_falls_to_the_edge_of_its_domain_has_not_converged():
    with pytest.warns(RuntimeWarning, match="has stalled"):
        x, found, _ = solve(doubles(9), lambda x: x.sum() + 0 * (x.detach() - 4).sqrt().sum())
    assert found.regime == "stalled" and x.item() == pytest.approx(4)


@pytest.mark.parametrize("broken_from", [0, 9])
def test_an_error_at_the_accepted_point_is_the_users(broken_from):
    def loss(x):
        calls.append(x)
        return rosenbrock(x) if len(calls) <= broken_from else x @ torch.ones(7)

    calls = []
    with pytest.raises(RuntimeError, match="size"):
        solve(torch.zeros(3), loss)
    assert len(calls) <= broken_from + 3


def test_lasting_nan_shows_as_such_and_may_pass():
    run = Run(acceleration_type="quasi_newton").train(20)
    with averaged_weights(run.optimizer):
        accepted = run.weights
    value, run.data[1][7] = run.data[1][7].clone(), torch.nan
    with pytest.warns(RuntimeWarning, match="not finite at the last accepted point"):
        assert run.train(8).stats.regime == "diverged"
    assert_same(run.weights, accepted)
    run.data[1][7] = value
    assert run.loss() / 2 > run.train(30).loss()


@pytest.mark.parametrize("closure", [True, False])
def test_a_detached_target_goes_back_to_its_best_point_and_is_handed_over(closure):
    torch.manual_seed(1)
    rewards = torch.randn(10)

    def loss(values):
        return 4000 * mse_loss(values, (rewards + 0.9 * values.roll(1)).detach())

    with pytest.warns(RuntimeWarning, match="a single loss") as caught:
        _, found, tried = solve(torch.zeros(10), loss, 200, closure)
    handed_over = found.steps - found.skipped["noisy"]
    losses = torch.stack([loss(point) for point in tried[: handed_over + 1]])
    assert (len(caught), found.regime) == (1, "handed over")
    assert losses[-1] <= min(losses[0], 2 * losses.min())


@pytest.mark.parametrize("loop", ["batches that stay", "a lazy penalty"])
def test_other_loops_that_give_no_gradient_of_one_loss_are_handed_over(loop):
    run = Run(network(torch.float32), acceleration_type="quasi_newton")
    inputs, targets = run.data
    with pytest.warns(RuntimeWarning, match="fallen back"):
        for step in range(200):
            if loop == "batches that stay":
                run.data = inputs[step // 4 % 6 :: 6], targets[step // 4 % 6 :: 6]
            run.closure()
            if loop == "a lazy penalty" and step % 8 == 0:
                (0.1 * sum(p.square().sum() for p in run.model.parameters())).backward()
            run.optimizer.step()


@pytest.mark.parametrize("closure", [True, False])
def test_kinks_and_a_closure_that_returns_part_of_the_loss_are_no_cause_for_alarm(closure):
    def with_a_penalty():
        loss = run.closure()
        (1e-3 * sum(p.square().sum() for p in run.model.parameters())).backward()
        return loss

    model = network(torch.float32, width=30)
    model[1] = model[3] = torch.nn.ReLU()
    run = Run(model, acceleration_type="quasi_newton")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(200):
            run.optimizer.step(with_a_penalty) if closure else (
                with_a_penalty(),
                run.optimizer.step(),
            )
    assert run.loss() < 0.02 and run.stats.regime == "descending"


def test_the_dense_matrix_takes_its_stated_memory_and_solves_more_closely():
    dense, limited = (Run(acceleration_type="quasi_newton", dense_limit=n) for n in (None, 0))
    size = len(dense.weights)
    taken = dense.train(1).stats.history_bytes - limited.train(1).stats.history_bytes
    assert taken == 4 * size * (size + 1)
    assert dense.train(300, True).loss() < limited.train(300, True).loss()


def test_a_gradient_that_is_down_to_rounding_is_not_taken_for_a_false_one():
    """Saturated entries keep it moving long after the loss has stopped falling."""
    torch.manual_seed(0)
    model, loss = relaxation_spectrum()
    optimizer = accelerate(torch.optim.Adam(model.parameters(), 0.01), "quasi_newton")
    for _ in range(1000):
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step(value.item)
    assert stats(optimizer).gradient_norm < 1e-10


@pytest.mark.parametrize("closure", [True, False])
@pytest.mark.parametrize(
    "project",
    [lambda x: x.div_(x.norm().clamp(min=1)), lambda x: x.clamp_(min=0).div_(x.sum())],
    ids=["ball", "simplex"],
)
def test_a_projection_that_is_no_bound_is_handed_over_and_not_called_converged(project, closure):
    def loss(x):
        return (x - 2).square() @ doubles(1, 10, 4)

    with pytest.warns(RuntimeWarning, match="projects the weights"):
        _, found, _ = solve(doubles(0.1, 0.3, 0.6), loss, 100, closure, edit=project)
    assert found.regime == "handed over" and "'auto'" in found.advice


def test_a_bound_that_is_lifted_no_longer_holds():
    calls = iter(range(1000))

    def clamp_once(x):
        if x[0] > 1 and not next(calls):
            x[0] = 1

    x, found, _ = solve(doubles(0, 0), lambda x: (x - 2).square().sum(), edit=clamp_once)
    assert found.regime == "converged"
    torch.testing.assert_close(x, doubles(2, 2))


def test_a_wall_beyond_the_minimum_is_no_stall():
    times = torch.linspace(0, 5e-12, 60)
    counts = 3 * torch.exp(-times / 1.2e-12) + 0.2

    def loss(x):
        return mse_loss(x[0] * torch.exp(-times / x[1]) + x[2], counts)

    x, found, _ = solve([1, 2e-12, 0.1], loss, rate=0.01, tolerance=1e-4)
    assert found.regime == "converged" and loss(x) < 1e-9
