""" "auto" preconditions under noise, jumps on a smooth path, and changes over in mid-run."""

import io
from unittest import mock

import pytest
import torch
from problems import Run, adam, assert_same, flat, regression, sgd
from torch import nn

from aadl_dist import accelerate, averaged_weights, stats
from aadl_dist.methods.anderson.history import Rings


def train(run, steps, noisy):
    """`noisy(step)` says whether that step sees a mini-batch."""
    inputs, targets = regression()
    for step in steps:
        rows = torch.randperm(120, generator=torch.Generator().manual_seed(step))
        rows = rows[:8] if noisy(step) else slice(None)
        run.data = inputs[rows], targets[rows]
        run.train(1)
    run.data = inputs, targets
    return run


def build(**options):
    return Run(optimizer=adam, store_each_nth=None, **options)


def test_a_smooth_run_is_the_one_without_a_preconditioner():
    run = build().train(120)
    assert_same(run.weights, build(precondition=False).train(120).weights)
    assert run.stats.jumps > 3 and not run.stats.preconditioned


@pytest.mark.parametrize("noisy_first", [True, False])
def test_it_changes_over_gains_on_both_sides_and_resumes_exactly(noisy_first):
    def noisy(step):
        return (step < 250) == noisy_first

    run, plain, regimes = build(), build(plain=True), []
    for span in (range(5), range(5, 203), range(203, 245), range(245, 600)):
        resumed = train(build().load(run.save()), span, noisy)
        assert_same(train(run, span, noisy).weights, resumed.weights)
        assert run.loss() <= train(plain, span, noisy).loss()
        regimes.append(run.stats.regime == "preconditioning")
    assert regimes[2:] == [noisy_first, not noisy_first]


def test_under_noise_it_never_holds_or_saves_more_than_5_copies():
    torch.manual_seed(0)
    weight = torch.zeros(512, 768, requires_grad=True)
    optimizer = accelerate(torch.optim.SGD([weight], 0.1))
    for _ in range(23):
        weight.grad = torch.randn_like(weight)
        optimizer.step()
        assert stats(optimizer).history_bytes < 5 * weight.nbytes
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    assert file.tell() < 5 * weight.nbytes and stats(optimizer).preconditioned == 1


def test_without_room_for_the_history_it_says_so_and_goes_on_plainly():
    with (
        mock.patch.object(Rings, "__init__", side_effect=[MemoryError, None]),
        pytest.warns(RuntimeWarning, match="no memory for the method"),
    ):
        run = build().train(60)
    assert_same(run.weights, build(plain=True).train(60).weights)


@pytest.mark.parametrize("kind", ["auto", "identity"])
def test_the_average_helps_at_a_high_learning_rate_and_is_the_raw_weights_at_0(kind):
    run = Run(
        optimizer=lambda p: torch.optim.Adam(p, 0.03), acceleration_type=kind, store_each_nth=None
    )
    raw = train(run, range(600), lambda _: True).loss()  # by when only noise is left
    with averaged_weights(run.optimizer):
        assert run.loss() < raw
    run.optimizer.param_groups[0]["lr"], weights = 0.0, run.weights
    with averaged_weights(run.optimizer):
        assert_same(run.weights, weights)


def test_a_layer_that_is_frozen_on_and_off_keeps_its_history():
    run = build(acceleration_type="preconditioned")
    for step in range(60):
        run.model[0].requires_grad_(step % 2 == 0)
        train(run, [step], lambda _: True)
    raw = flat(run.model[0].parameters())
    with averaged_weights(run.optimizer):
        assert not torch.equal(flat(run.model[0].parameters()), raw)
    assert run.stats.preconditioned == 2 and not run.stats.skipped["short_history"]


@pytest.mark.parametrize("both", [True, False])
def test_weights_that_another_optimizer_steps_too_do_not_jump(both):
    torch.manual_seed(0)
    trunk = nn.Sequential(nn.Linear(5, 8), nn.Tanh()).double()
    heads = [nn.Sequential(trunk, nn.Linear(8, 1).double()) for _ in range(2)]
    runs = [
        Run(head, adam, plain=plain) for head, plain in zip(heads, (False, not both), strict=True)
    ]
    for run in runs * 40:
        run.train(1)
    assert (runs[0].stats.jumps, runs[0].stats.regime) == (0, "written")


@pytest.mark.parametrize("kind", ["auto", "preconditioned", "quasi_newton", "outer_nesterov"])
@pytest.mark.parametrize("hooks_first", [True, False])
def test_methods_run_between_the_users_hooks(kind, hooks_first):
    run = Run(plain=True)
    masked, clamped = run.model[0].weight, run.model[2].weight
    start, options = masked[0].clone(), {"acceleration_type": kind}
    if not hooks_first:
        accelerate(run.optimizer, **options)
    run.optimizer.register_step_pre_hook(lambda *_: (masked.grad[0].zero_(), None)[1])
    run.optimizer.register_step_post_hook(lambda *_: clamped.data.clamp_(min=0))
    if hooks_first:
        accelerate(run.optimizer, **options)
    for _ in range(60):
        assert run.train(1).model[2].weight.min() >= 0
    assert_same(masked[0], start)
    assert run.stats.jumps


@pytest.mark.parametrize(("reversal", "is_noisy"), [(0.1, True), (2.0, False)])
def test_only_a_marked_overshoot_delays_the_preconditioner(reversal, is_noisy):
    """The first gradients of a transformer share a large mean, which turns during the warm-up."""
    torch.manual_seed(0)
    weight, mean = torch.zeros(64, 64, requires_grad=True), torch.randn(64, 64)
    optimizer = accelerate(torch.optim.SGD([weight], 0.01))
    for step in range(1, 12):
        weight.grad = (-reversal if step <= 5 else 1) * mean + torch.randn(64, 64)
        optimizer.step()
    assert (stats(optimizer).regime == "preconditioning") == is_noisy


def test_tiny_steps_are_lengthened_from_the_start():
    """Fine-tuning may be over before the relaxation has its four iterates."""

    def relaxation(learning_rate):
        run = Run(optimizer=lambda p: torch.optim.Adam(p, learning_rate), plain=True)
        accelerate(run.optimizer, "preconditioned")
        return train(run, range(20), lambda _: True).stats.relaxation

    assert (relaxation(1e-5), relaxation(0.03)) == (4, 1)


def plain_steps(make, sizes):
    """Return the numbers of the steps after the second that are the optimizer's own."""
    torch.manual_seed(0)
    weights = [torch.zeros(16, 16, requires_grad=True) for _ in range(2)]
    optimizers, found = [accelerate(make(weights[:1]), "preconditioned"), make(weights[1:])], []
    for number, size in enumerate(sizes, 1):
        gradient = size * torch.randn(16, 16) * torch.linspace(0.1, 1, 16)
        weights[1].detach().copy_(weights[0])
        for weight, optimizer in zip(weights, optimizers, strict=True):
            weight.grad = gradient
            optimizer.step()
        found += [number] * (number > 2 and torch.equal(*weights))
        assert stats(optimizers[0]).preconditioned == 1
    return found


@pytest.mark.parametrize(("make", "expected"), [(sgd, [26, 27, 28, 29, 30]), (adam, [])])
def test_after_a_surge_only_sgd_takes_its_own_steps(make, expected):
    assert plain_steps(make, [1] * 25 + [2.5] + [1] * 9) == expected


@pytest.mark.parametrize(("make", "expected"), [(sgd, 4 * 0.8**3), (adam, 4 * 0.8)])
def test_surges_cut_the_relaxation_but_adam_may_meet_two_outliers(make, expected):
    torch.manual_seed(0)
    weight, drift = torch.zeros(16, 16, requires_grad=True), torch.randn(16, 16)
    optimizer = accelerate(make([weight]), "preconditioned")
    for step in range(1, 181):  # the last refresh samples no iterate
        weight.grad = (5 if step in (163, 166, 169) else 1) * (drift + torch.randn(16, 16))
        optimizer.step()
    assert stats(optimizer).relaxation == pytest.approx(expected)


def test_gradients_that_grow_from_nothing_are_no_surge():
    """They do so behind a layer that starts at 0, as the head of a vision transformer does."""
    assert plain_steps(sgd, [1e-3 * min(step, 10) ** 3 for step in range(1, 40)]) == []


def test_tiny_steps_are_not_lengthened_when_the_factors_start_again_in_mid_run():
    run = Run(optimizer=lambda p: torch.optim.Adam(p, 0.03), acceleration_type="preconditioned")
    train(run, range(300), lambda _: True)
    before, run.optimizer.param_groups[0]["lr"] = run.stats.relaxation, 1e-5
    run.optimizer.add_param_group({"params": [torch.ones(2, requires_grad=True)]})
    assert train(run, range(80), lambda _: True).stats.relaxation <= before < 4


def test_steps_that_shrink_by_converging_are_not_lengthened():
    torch.manual_seed(0)
    weight, goal = torch.randn(8, 8, requires_grad=True), torch.randn(8, 8)
    optimizer = accelerate(torch.optim.SGD([weight], 0.3), "preconditioned")
    for _ in range(40):
        weight.grad = weight.detach() - goal
        optimizer.step()
    assert stats(optimizer).relaxation == 1
