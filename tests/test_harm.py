"""Runs that converge without jumps converge with them."""

import warnings
from functools import partial
from itertools import count

import geoopt
import pytest
import torch
from problems import Run, assert_near, assert_same, network
from torch.optim import SGD, Adam

from aadl_dist import accelerate, stats
from benchmarks import harm_tasks as tasks
from benchmarks.harm import is_unharmed, train


def bowl(size=20, decades=3):
    """The weights, their goal, and each one's curvature. All lie clear of 0 and ±1."""
    torch.manual_seed(0)
    goal = 10 + torch.randn(size, dtype=torch.float64)
    return torch.full_like(goal, 5).requires_grad_(), goal, torch.logspace(0, -decades, size)


def descend(optimizer, weights, goal, curvature, steps):
    for _ in range(steps):
        weights.grad = curvature * (weights.detach() - goal)
        optimizer.step()
    return (curvature * (weights.detach() - goal) ** 2).sum().item()


@pytest.mark.parametrize(
    "task",
    [
        partial(tasks.bilinear_game, tasks.sgd(0.02), False),
        partial(tasks.constrained_least_norm, tasks.adam(0.01, 0.5), True),
        partial(tasks.policy_evaluation, tasks.sgd(0.05)),
    ],
    ids=["two players", "multipliers", "temporal differences"],
)
def test_dynamics_that_turn_are_not_harmed(task):
    ours = train(task, 0, 600, acceleration_type="auto")
    assert is_unharmed(train(task, 0, 600), ours)
    assert ours.jumps


@pytest.mark.parametrize("noise", [0.0, 0.05])
def test_a_small_group_is_not_dragged_along_by_a_large_one(noise):
    task = partial(tasks.two_scales, tasks.sgd(1.0), noise)
    assert train(task, 0, 600, acceleration_type="auto").at_end < train(task, 0, 600).at_end


@pytest.mark.parametrize(("start", "goal", "fence"), [(3, -3, 0), (0.1, 3, 1), (-0.1, -3, -1)])
def test_only_the_optimizer_crosses_zero_or_one(start, goal, fence):
    weights = torch.tensor([float(start)], requires_grad=True)
    optimizer, stepped = SGD([weights], 1e-3), []
    optimizer.register_step_post_hook(lambda *_: stepped.append(weights.item()))
    accelerate(optimizer)
    for _ in range(300):
        descend(optimizer, weights, goal, 1, 1)
        assert (weights.item() - fence) * (stepped[-1] - fence) > 0
    assert abs(weights.item() - goal) < 0.5 * abs(start - goal)


def test_points_on_a_manifold_follow_the_optimizer_alone():
    def fit(wrap):
        torch.manual_seed(0)
        sphere = geoopt.Sphere()
        point = geoopt.ManifoldParameter(sphere.random(6, dtype=torch.float64), manifold=sphere)
        free, goal, curvature = bowl()
        optimizer = wrap(geoopt.optim.RiemannianSGD([point, free], 0.01))
        for _ in range(100):
            point.grad = torch.arange(6.0).double() / 10
            loss = descend(optimizer, free, goal, curvature, 1)
        return point.detach(), loss

    with pytest.warns(RuntimeWarning, match="manifold") as caught:
        point, loss = fit(accelerate)
    plain_point, plain_loss = fit(lambda optimizer: optimizer)
    assert_same(point, plain_point)
    assert (len(caught), loss < 0.7 * plain_loss) == (1, True)


@pytest.mark.parametrize("kind", ["auto", "anderson"])
@pytest.mark.parametrize("sign", ["gradient", "loss"])
def test_a_condemned_jump_costs_one_step_and_leaves_no_other_trace(kind, sign):
    def make(parameters):
        return Adam(parameters, 1e-3)

    options = {"store_each_nth": 10, "frequency": 40, "safeguard": count(0, -1).__next__}
    run = Run(optimizer=make, acceleration_type=kind, **options).train(40, with_closure=True)
    calls = []

    def spoilt():
        calls.append(loss := run.closure())
        if sign == "gradient":
            run.model[0].bias.grad[0] = torch.inf
        return loss if sign == "gradient" else loss * torch.nan

    run.optimizer.step(spoilt)
    assert (run.stats.jumps, run.stats.skipped["taken_back"], len(calls)) == (1, 1, 1)
    assert all(parameter.grad is not None for parameter in run.model.parameters())
    assert_same(run.train(5).weights, Run(optimizer=make, plain=True).train(45).weights)


def test_a_resumed_run_still_takes_the_jump_back():
    run = Run(store_each_nth=10).train(40)
    resumed = Run(store_each_nth=10).load(run.save())
    for each in (run, resumed):
        each.optimizer.step(lambda each=each: [each.closure(), each.model[0].bias.grad.add_(1e4)])
    assert resumed.stats.skipped["taken_back"] == 1
    assert_same(resumed.train(40).weights, run.train(40).weights)


@pytest.mark.parametrize("kind", ["anderson", "anderson_normal_equation"])
def test_a_runaway_on_sorted_samples_backs_off_with_one_warning(kind):
    line = torch.zeros(2, requires_grad=True)
    inputs = torch.stack([torch.linspace(-10, 10, 100), torch.ones(100)], dim=1)
    optimizer = accelerate(Adam([line], 0.01), kind, history_depth=5, store_each_nth=2)
    with pytest.warns(RuntimeWarning, match="runaway") as caught:
        for sample in inputs.repeat(6, 1):
            line.grad = 2 * (sample @ (line.detach() - 1)) * sample
            optimizer.step()
    assert len(caught) == 1
    assert (inputs @ (line - 1)).square().mean() < 0.1 * inputs.sum(1).square().mean()


@pytest.mark.parametrize("steps", [300, 305])
def test_loaded_weights_are_kept_and_start_a_new_history(steps):
    weights, goal, curvature = bowl(decades=5)
    optimizer = accelerate(SGD([weights], 0.5))
    descend(optimizer, weights, goal, curvature, steps)
    weights.data.copy_(goal + 0.01 * torch.randn(20))
    twin = weights.detach().clone().requires_grad_()
    plain = partial(descend, SGD([twin], 0.5), twin, goal, curvature)
    assert descend(optimizer, weights, goal, curvature, 25) == plain(25)
    assert descend(optimizer, weights, goal, curvature, 200) < plain(200)


def test_a_proximal_step_is_accelerated_without_a_warning():
    def distance(wrap):
        weights, goal, curvature = bowl(decades=2)
        weights.data.mul_(4)
        optimizer, penalty = wrap(SGD([weights], 0.1)), 0.05
        for _ in range(600):
            descend(optimizer, weights, goal, curvature, 1)
            weights.data.copy_(torch.nn.functional.softshrink(weights.data, 0.1 * penalty))
        return (weights - (goal - penalty / curvature)).norm()

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert distance(accelerate) < 0.3 * distance(lambda optimizer: optimizer)


@pytest.mark.parametrize("kind", ["auto", "anderson"])
def test_master_weights_that_erase_jumps_get_one_warning(kind):
    class KeepsMasters(SGD):
        def step(self):
            super().step()
            weights.data.copy_(master.sub_(weights.grad, alpha=0.02))

    weights, goal, curvature = bowl()
    master = weights.detach().clone()
    optimizer = accelerate(KeepsMasters([weights], 0.02), kind)
    with pytest.warns(RuntimeWarning, match="master weights") as caught:
        descend(optimizer, weights, goal, curvature, 400)
    assert len(caught) == 1
    assert stats(optimizer).skipped["erased"] > stats(optimizer).jumps


def test_an_optimizer_that_overwrites_its_gradients_jumps_alike():
    def run(foreach):
        make = partial(SGD, lr=0.01, momentum=0.95, nesterov=True, foreach=foreach)
        return Run(network(), make, store_each_nth=5).train(200)

    overwriting = run(True)
    assert_near(overwriting.weights, run(False).weights)
    assert overwriting.stats.jumps
