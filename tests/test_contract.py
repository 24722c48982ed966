"""What every acceleration type promises on one process."""

import copy

import pytest
import torch
from problems import Run, adam, assert_same, flat, network, sgd, with_idle_parts
from torch import nn

from aadl_dist import averaged_weights, reset_history
from aadl_dist.methods.presets import PRESETS

pytestmark = pytest.mark.parametrize("kind", PRESETS)


def shown(run):
    with averaged_weights(run.optimizer):
        return copy.deepcopy(run.model.state_dict())


def assert_goes_on_alike(one, other, steps=20):
    for count in (0, steps):
        assert_same(one.train(count).weights, other.train(count).weights)
        assert_same(shown(one), shown(other))


def test_it_needs_fewer_steps_or_keeps_to_the_plain_path(kind):
    """The outer step's default only aims at a fifth more progress on one process."""
    run = Run(acceleration_type=kind).train(60)
    if kind == "identity":
        assert_same(run.weights, Run(plain=True).train(60).weights)
        assert not torch.equal(flat(shown(run).values()), run.weights)
    else:
        # The preconditioner is for noise. On this slow, smooth path only its relaxation gains.
        run.train(60 * (kind == "preconditioned"))
        longer = {"outer_nesterov": 68, "preconditioned": 200}.get(kind, 100)
        assert run.loss() < Run(plain=True).train(longer).loss()
        assert run.stats.last_jump_step > 40


def test_what_is_shown_includes_the_newest_step_and_reading_it_changes_nothing(kind):
    options = {"acceleration_type": kind} | (
        {} if kind == "quasi_newton" else {"store_each_nth": 10}
    )
    watched, unwatched = (Run(**options).train(12) for _ in range(2))
    seen = [flat(shown(watched.train(1)).values()) for _ in range(6)]
    assert len({tuple(weights.tolist()) for weights in seen}) >= (
        2 if kind == "quasi_newton" else 6
    )
    assert_goes_on_alike(watched, unwatched.train(6))


def test_a_step_inside_autocast_keeps_full_precision(kind):
    inside, outside = (Run(network(torch.float32), acceleration_type=kind) for _ in range(2))
    for _ in range(20):
        inside.closure()
        with torch.autocast("cpu" if inside.weights.is_cpu else "cuda"):
            inside.optimizer.step()
        outside.train(1)
    assert_same(inside.weights, outside.weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("stop", [0, 1, 4, 23])
def test_resume_is_bitwise(kind, dtype, stop):
    def build():
        return Run(with_idle_parts(dtype), adam, with_model=True, acceleration_type=kind)

    unbroken = build().train(stop)
    resumed = build().load(build().load(unbroken.save()).save())
    assert_goes_on_alike(resumed, unbroken)
    assert resumed.stats == unbroken.stats


@pytest.mark.parametrize("first", ["model", "optimizer"])
def test_a_checkpoint_from_inside_averaged_weights_shows_them_and_resumes_the_raw(kind, first):
    def build():
        return Run(with_idle_parts(), adam, with_model=True, acceleration_type=kind)

    unbroken, resumed = build().train(17), build()
    with averaged_weights(unbroken.optimizer):
        saved = unbroken.save()
    assert_same(saved["model"], shown(unbroken))
    for part in sorted(saved, key=lambda part: part != first):
        getattr(resumed, part).load_state_dict(saved[part])
    if first == "model":
        assert_same(resumed.model.state_dict(), unbroken.model.state_dict())
    assert_goes_on_alike(resumed.train(1), unbroken.train(1))


def test_frozen_parameters_never_move(kind):
    model = network()
    groups = [{"params": layer.parameters()} for layer in model[::2]]
    run = Run(model, sgd(groups), acceleration_type=kind).train(11)
    run.optimizer.param_groups[0]["lr"] = 0.0
    model[2].requires_grad_(False)
    frozen, head = flat(model[:3].parameters()), model[4].weight.clone()
    run.train(20)
    assert_same(flat(model[:3].parameters()), frozen)
    assert not torch.equal(model[4].weight, head)


def test_a_scheduler_keeps_its_rates(kind):
    def rates(**options):
        run = Run(**options)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(run.optimizer, 50)
        return [(run.train(1), scheduler.step(), scheduler.get_last_lr())[2] for _ in range(20)]

    assert rates(acceleration_type=kind) == rates(plain=True)


def test_a_nan_is_counted_does_not_spread_and_a_reload_trains_on(kind):
    run = Run(acceleration_type=kind).train(11)
    checkpoint, refused = run.save(), run.stats.skipped.get("refused", 0)
    run.closure()
    run.model[0].bias.grad[0] = torch.nan
    run.optimizer.step()
    assert run.weights.isnan().sum() <= 1
    assert run.stats.skipped["non_finite"] + run.stats.skipped.get("refused", 0) > refused
    assert_goes_on_alike(run.load(checkpoint), Run(acceleration_type=kind).train(11))


@pytest.mark.parametrize("stop", [12, 13])
def test_after_reset_history_the_run_is_a_fresh_one(kind, stop):
    run = Run(acceleration_type=kind).train(stop)
    run.model.load_state_dict(network(seed=5).state_dict())
    run.optimizer.state.clear()
    reset_history(run.optimizer)
    assert_goes_on_alike(run, Run(network(seed=5), acceleration_type=kind))


def test_a_reset_leaves_no_untried_point(kind):
    run = Run(acceleration_type=kind).train(12)
    expected = flat(shown(run).values()) if kind == "quasi_newton" else run.weights
    reset_history(run.optimizer)
    assert_same(run.weights, expected)


def test_memory_does_not_grow_after_the_first_step(kind):
    run = Run(acceleration_type=kind).train(1)
    assert run.stats.history_bytes >= run.train(30).stats.history_bytes >= run.weights.nbytes


def test_parameters_that_share_memory_move_as_tied_ones_do(kind):
    def train(tie):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), nn.Linear(5, 1)).double()
        model[2].weight = model[0].weight
        run = Run(model, plain=True)  # which may move the model to a device
        model[2].weight = tie(model[0].weight)
        # With foreach, two parameters that share memory would race on a GPU.
        optimizer = torch.optim.SGD(model.parameters(), 0.02, foreach=False)
        run = Run(model, optimizer, acceleration_type=kind)
        return run.train(20).model[0].weight

    shared = train(lambda weight: nn.Parameter(weight.data))
    torch.testing.assert_close(shared, train(lambda weight: weight), rtol=0, atol=1e-7)
