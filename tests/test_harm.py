"""Runs that converge without jumps converge with them."""

import math
import warnings
from functools import partial
from itertools import count

import geoopt
import pytest
import torch
from problems import Run, assert_near, assert_same, network
from sklearn.datasets import load_breast_cancer
from torch import nn
from torch.optim import SGD, Adam, AdamW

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
def test_a_rejected_jump_costs_one_step_and_leaves_no_other_trace(kind, sign):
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
        for sample in inputs.repeat(20, 1):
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


@pytest.mark.parametrize("momentum", [0, 0.5])
def test_a_proximal_step_is_accelerated_without_a_warning(momentum):
    def distance(wrap):
        weights, goal, curvature = bowl(decades=2)
        weights.data.mul_(4)
        optimizer, penalty = wrap(SGD([weights], 0.1 * (1 - momentum), momentum)), 0.05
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


def losses_of(optimizer, loss, steps, after_step=lambda: None):
    """Return the loss after each step, of a loop that has no closure."""
    values = []
    for _ in range(steps):
        optimizer.zero_grad()
        values.append(value := loss())
        value.backward()
        optimizer.step()
        after_step()
    return torch.stack([*values[1:], loss()]).detach()


def teacher_and_student(seed):
    torch.manual_seed(seed)
    x = torch.randn(120, 7, dtype=torch.float64) * torch.logspace(0, -1, 7)
    y = (x @ torch.randn(7, 3, dtype=torch.float64)).tanh()
    net = nn.Sequential(nn.Linear(7, 11), nn.Tanh(), nn.Linear(11, 3)).double()
    return net.parameters(), lambda: (net(x) - y).square().mean()


@pytest.mark.parametrize(("kind", "period"), [("anderson", 20), ("anderson_normal_equation", 35)])
def test_short_warm_restarts_are_not_harmed(kind, period):
    def final_loss(wrap):
        parameters, loss = teacher_and_student(0)
        optimizer = wrap(Adam(parameters, 0.01))
        schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, period)
        return losses_of(optimizer, loss, 400, schedule.step)[-1]

    assert final_loss(partial(accelerate, acceleration_type=kind)) < 1.1 * final_loss(lambda o: o)


def test_a_stale_history_does_not_lead_back_uphill():
    features, labels = map(torch.from_numpy, load_breast_cancer(return_X_y=True))
    features = nn.functional.pad((features - features.mean(0)) / features.std(0), (0, 1), value=1)
    samples = features * (2 * labels[:, None] - 1)

    def losses(**options):
        weights = torch.zeros(31, dtype=torch.float64, requires_grad=True)
        optimizer = SGD([weights], 0.3)
        if options:
            accelerate(optimizer, "anderson", history_depth=10, store_each_nth=5, **options)

        def loss():
            return nn.functional.softplus(-samples @ weights).mean() + 5e-4 * weights @ weights

        return losses_of(optimizer, loss, 200)

    plain, guarded = losses(), losses(safeguard=None)
    assert (guarded < 1.02 * guarded.cummin(0).values).all() and guarded[100] < plain[-1]


def test_classical_anderson_still_solves_a_game_on_which_the_plain_steps_diverge():
    players = torch.tensor([1.0, 2.0, -1.0, 0.5], dtype=torch.float64, requires_grad=True)
    optimizer = accelerate(SGD([players], 0.05), "anderson")
    for _ in range(300):
        first, second = players.detach().chunk(2)
        players.grad = torch.cat([second, -first]) * torch.tensor([1, 0.6, 1, 0.6])
        optimizer.step()
    assert players.norm() < 1e-4


def shifted_gamma():
    """Beyond the least sample the loss is NaN, but the gradient is finite."""
    x = 5 + torch.distributions.Gamma(3.0, 1.5).sample((50,))
    w = nn.Parameter(torch.tensor([1.0, -0.5]))
    return Adam([w], 0.02), lambda: (
        w[1].exp() * (x - w[0]) - 3 * w[1] - 2 * (x - w[0]).log()
    ).mean()


def log_barrier():
    normals, offsets, cost = torch.randn(30, 4), 6 + torch.rand(30), torch.randn(4)
    w = nn.Parameter(torch.zeros(4))
    return Adam([w], 0.01), lambda: cost @ w - 3 * (offsets - normals @ w).log().mean()


@pytest.mark.parametrize(
    ("problem", "seed"),
    [(shifted_gamma, 2), (shifted_gamma, 3), (log_barrier, 2), (log_barrier, 4)],
)
def test_a_jump_across_a_barrier_is_taken_back_without_a_closure(problem, seed):
    torch.manual_seed(seed)
    plain = losses_of(*problem(), 300)
    torch.manual_seed(seed)
    optimizer, loss = problem()
    ours = losses_of(accelerate(optimizer), loss, 300)
    assert ours.isnan().any() and stats(optimizer).skipped["taken_back"]
    assert math.isfinite(ours[-1]) and ours[-1] < plain[-1] + 0.01


@pytest.mark.parametrize(("decay", "jumps"), [(0.1, False), (0.01, True)])
def test_it_jumps_under_a_slow_decoupled_decay_but_not_under_a_fast_one(decay, jumps):
    def run(wrap):
        parameters, loss = teacher_and_student(0)
        optimizer = wrap(AdamW(parameters, 0.01, weight_decay=decay))
        return losses_of(optimizer, loss, 300)[-1], optimizer

    (plain, _), (ours, optimizer) = run(lambda o: o), run(accelerate)
    assert ours < 0.8 * plain if jumps else ours == plain
    assert (stats(optimizer).regime == "decay") != jumps


def test_the_loss_does_not_leap_at_the_round_steps_at_which_users_evaluate():
    parameters, loss = teacher_and_student(3)
    losses = losses_of(optimizer := accelerate(Adam(parameters, 0.01)), loss, 600)
    assert (losses[99::10] / losses[98::10]).max() < 1.2
    assert stats(optimizer).jumps > 20
