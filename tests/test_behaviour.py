"""It jumps where that pays, and leaves the run alone where it does not."""

from functools import partial

import pytest
import torch
from problems import Run, assert_near, assert_same, flat, network
from torch import nn

import aadl_dist
from aadl_dist import accelerate, averaged_weights, reset_history, stats
from benchmarks.smooth import speed_up, train
from benchmarks.smooth_tasks import digits


class HiddenMomentum(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "inertia": 0.99})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                velocity = self.state[p].setdefault("velocity", torch.zeros_like(p))
                p.sub_(velocity.mul_(group["inertia"]).add_(p.grad), alpha=group["lr"])


def on_mini_batches(make_optimizer, seed=0, steps=1000, **options):
    """Digits with a fifth of the labels wrong, so that the gradients stay noisy."""
    images, labels = digits()
    torch.manual_seed(seed)
    labels = torch.where(torch.rand(len(labels)) < 0.2, torch.randint(10, labels.shape), labels)
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = make_optimizer(model.parameters())
    if options:
        accelerate(optimizer, **options)
    for step in range(steps):
        batch = torch.randint(len(images), (32,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        if step == 0.9 * steps:
            optimizer.param_groups[0]["lr"] /= 10
    return nn.functional.cross_entropy(model(images), labels).item(), optimizer


def on_noise(offset=0.0, scale=1.0, **options):
    torch.manual_seed(0)
    weight = (offset + scale * torch.randn(300, dtype=torch.float64)).requires_grad_()
    optimizer = torch.optim.SGD([weight], 0.1, momentum=0.9)
    if options:
        accelerate(optimizer, **options)
    for _ in range(600):
        weight.grad = scale * torch.randn_like(weight)
        optimizer.step()
    return weight.detach(), optimizer


@pytest.mark.parametrize(
    ("case", "least"),
    [(("logistic", "sgd", 3), 3), (("relu", "momentum", 1), 1.5), (("relu", "adam", 0.003), 1.2)],
)
def test_defaults_need_fewer_steps_on_smooth_problems(case, least):
    assert speed_up(train(case, "plain", 0, 600), train(case, "auto", 0, 600)) > least


def test_pure_noise_leaves_the_plain_run():
    weight, optimizer = on_noise(acceleration_type="auto")
    assert_same(weight, on_noise()[0])
    assert stats(optimizer).skipped["noisy"] == 57


@pytest.mark.parametrize(("rate", "momentum"), [(0.02, 0.9), (0.002, 0.99)])
def test_mini_batches_end_lower(rate, momentum):
    def make(parameters):
        return torch.optim.SGD(parameters, rate, momentum)

    plain = [on_mini_batches(make, seed)[0] for seed in range(3)]
    ours = [on_mini_batches(make, seed, acceleration_type="auto") for seed in range(3)]
    assert sum(loss for loss, _ in ours) < 0.98 * sum(plain)
    assert stats(ours[0][1]).stride == round(1 / (1 - momentum))


@pytest.mark.filterwarnings("ignore:aadl_dist.*uphill")
def test_hidden_momentum_does_no_harm():
    make = partial(HiddenMomentum, lr=0.003)
    loss, optimizer = on_mini_batches(make, steps=2000, precondition=False)
    assert loss < 1.02 * on_mini_batches(make, steps=2000)[0]
    assert stats(optimizer).skipped["uphill"]
    assert stats(optimizer).jumps


@pytest.mark.parametrize("hidden", [True, False])
def test_momentum_that_outlasts_the_stride_gets_one_warning(hidden):
    make = (
        partial(HiddenMomentum, lr=0.01)
        if hidden
        else partial(torch.optim.SGD, lr=0.01, momentum=0.99)
    )
    with pytest.warns(RuntimeWarning, match="store_each_nth") as caught:
        on_mini_batches(make, precondition=False, store_each_nth=None if hidden else 10)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("make", "stride", "first"),
    [
        (partial(torch.optim.SGD, lr=1e-6, momentum=0.99), 10, 210),
        (partial(torch.optim.Adam, lr=1e-4), 2, 22),
        (partial(HiddenMomentum, lr=1e-6), None, 210),
        (partial(HiddenMomentum, lr=1e-6), 5, 20),
        (partial(torch.optim.Adam, lr=1e-4), None, 40),
        (partial(torch.optim.Adagrad, lr=1e-3), None, 40),
        (partial(torch.optim.Adafactor, lr=1e-3), None, 40),
    ],
)
def test_the_first_jump_waits_for_a_momentum_that_may_outlast_the_stride(make, stride, first):
    run = Run(optimizer=make, store_each_nth=stride).train(first - 1)
    assert (run.stats.jumps, run.train(1).stats.jumps) == (0, 1)


@pytest.mark.parametrize("settings", [{"weight_decay": 0.5}, {"maximize": True}])
def test_the_optimizers_own_objective_is_not_taken_for_uphill(settings):
    run = Run(optimizer=lambda p: torch.optim.SGD(p, 0.005, **settings))
    if "maximize" in settings:
        run.loss = lambda: -Run.loss(run)
    assert run.train(60).stats.jumps > 20
    assert run.stats.skipped["uphill"] == 0


@pytest.mark.parametrize("frozen_at", [55, 60])
def test_entries_frozen_by_zeroing_their_gradient_never_jump(frozen_at):
    run = Run(optimizer=lambda p: torch.optim.SGD(p, 0.003), store_each_nth=None).train(
        frozen_at - 1
    )
    kept, jumps = run.model[0].weight[:3].clone(), run.stats.jumps
    for _ in range(60):
        run.closure()
        run.model[0].weight.grad[:3] = 0
        run.optimizer.step()
    assert_same(run.model[0].weight[:3], kept)
    assert run.stats.jumps > jumps + 3


def test_the_stride_follows_growing_momentum_and_restarts_the_history():
    run = Run(store_each_nth=None).train(45)
    run.optimizer.param_groups[0]["momentum"] = 0.95
    assert run.train(4).stats.stride == 10
    assert (run.train(1).stats.stride, run.stats.jumps) == (20, 1)
    assert run.train(40).stats.skipped["short_history"] == 3 + 3


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [8, 10, 12, 14, 16, 18, 20]),
        ({"wait_iterations": 14}, [16, 18, 20]),
        ({"frequency": 5}, [10, 16, 20]),
        ({"sync_frequency": 3}, [12, 18]),
        ({"sync_frequency": 3, "local_sgd": True}, [8, 10, 12, 14, 16, 18, 20]),
        ({"acceleration_type": "ANDERSON", "frequency": 3}, [6, 10, 12, 16, 18]),
        ({"acceleration_type": "identity"}, []),
    ],
)
def test_jumps_fall_on_the_scheduled_steps(options, expected):
    run = Run(safeguard=False, **options)
    assert [step for step in range(1, 21) if run.stats.jumps < run.train(1).stats.jumps] == expected


@pytest.mark.parametrize("kind", ["auto", "anderson", "anderson_normal_equation"])
def test_the_first_jump_stays_within_two_residuals_unless_unguarded(kind):
    def first_jump(**options):
        slow = {"optimizer": lambda p: torch.optim.SGD(p, 1e-4)}
        plain = Run(plain=True, **slow)
        start, end = plain.train(6).weights, plain.train(2).weights
        run = Run(acceleration_type=kind, frequency=8, **slow, **options).train(8)
        return ((run.weights - end).norm() / (end - start).norm()).item()

    assert first_jump() == pytest.approx(2)
    assert first_jump(safeguard=False) > 2.1
    if kind == "auto":
        assert first_jump(relaxation=0.5) == pytest.approx(1)


@pytest.mark.parametrize("kind", ["identity", "auto", "anderson"])
def test_moving_average_acts_on_noise_whatever_its_scale_and_offset(kind):
    options = {"acceleration_type": kind, "average": True}
    weight, optimizer = on_noise(**options)
    moved, other = on_noise(offset=50.0, scale=1e-3, **options)
    assert stats(optimizer).averages == stats(other).averages > 20
    assert_near((moved - 50) * 1e3, weight)


@pytest.mark.parametrize("kind", ["identity", "auto"])
def test_moving_average_leaves_a_smooth_run_alone(kind):
    assert Run(acceleration_type=kind, average=True).train(20).stats.averages == 0


def test_moving_average_is_the_mean_of_the_recent_iterates():
    weight = torch.zeros(4, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 1.0)
    accelerate(optimizer, "identity", store_each_nth=1, average=True)
    for direction in torch.eye(4):
        weight.grad = -direction
        optimizer.step()
    assert_near(weight.detach(), torch.tensor([1, 1, 2 / 3, 1 / 3]))


def test_averaged_weights_cover_buffers_and_restore_after_an_exception():
    model = nn.Sequential(nn.BatchNorm1d(5), network(torch.float32))
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    run = Run(model, with_model=True, acceleration_type="identity").train(11)
    before = flat([*model.parameters(), *model.buffers()])
    variance = model[0].running_var.clone()
    with (
        pytest.raises(RuntimeError, match="inside averaged_weights"),
        averaged_weights(run.optimizer),
    ):
        assert not torch.equal(model[0].running_var, variance)
        assert model.mask.tolist() == [0, -torch.inf]
        run.train(1)
    assert_same(flat([*model.parameters(), *model.buffers()]), before)
    assert run.train(1).stats.steps == 12


def test_averaged_weights_restore_buffers_that_were_rebound():
    model = nn.Sequential(nn.BatchNorm1d(5), network(torch.float32))
    run = Run(model, with_model=True, acceleration_type="identity").train(11)
    before = flat(model.buffers())
    with averaged_weights(run.optimizer):
        model.double().float()
        model[0].running_mean = model[0].running_mean + 1
    assert_same(flat(model.buffers()), before)


def test_reset_history_forgets_the_old_weights():
    run = Run().train(20)
    run.model.load_state_dict(network(seed=5).state_dict())
    run.optimizer.state.clear()
    reset_history(run.optimizer)
    assert_near(run.train(20).weights, Run(network(seed=5)).train(20).weights)


def test_the_library_prints_nothing_and_reports_its_memory(capfd):
    run = Run(network(torch.float32), precondition=False).train(20)
    assert capfd.readouterr() == ("", "")
    assert run.stats.history_bytes == 11 * run.weights.nbytes
    assert isinstance(run.stats, aadl_dist.Stats)
    assert f"{run.stats.jumps} jumps in 20 steps" in str(run.stats)
    assert "replaced" not in str(run.stats)
    assert "a framework has replaced it" in str(Run().stats)
    halved = Run(network(torch.float32), history_dtype=torch.bfloat16, precondition=False).train(20)
    assert halved.stats.history_bytes == 6.5 * run.weights.nbytes
    assert halved.stats.jumps == run.stats.jumps > 0
