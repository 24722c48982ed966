"""What `stats` reports and advises."""

import math

import pytest
import torch
from problems import Run

from aadl_dist import accelerate, stats


def on_a_bowl(noise, steps=300):
    torch.manual_seed(0)
    weight, goal = torch.zeros(50, requires_grad=True), torch.randn(50)
    optimizer = accelerate(torch.optim.SGD([weight], 0.05))
    for _ in range(steps):
        weight.grad = torch.linspace(0.3, 1, 50) * (
            weight.detach() - goal + noise * torch.randn(50)
        )
        optimizer.step()
    return stats(optimizer)


@pytest.mark.parametrize("noise", [0, 1])
def test_it_gives_no_advice_that_it_cannot_know(noise):
    found = on_a_bowl(noise)
    assert not found.advice and found.regime in ("noisy", "stalled")


def test_a_long_wait_for_a_sync_is_blamed_on_its_option():
    assert "sync_frequency=500 allow one in 1000 steps" in str(
        Run(sync_frequency=500).train(50).stats
    )


def test_metrics_are_flat_numbers_and_one_process_has_no_syncs():
    run = Run().train(7)
    keys, before = run.stats.as_metrics().keys(), Run(plain=True).train(8).weights
    metrics = run.train(1).stats.as_metrics()
    assert metrics.keys() == keys and {type(value) for value in metrics.values()} == {int, float}
    assert (metrics["jumps"], metrics["last_jump_step"], metrics["syncs"]) == (1, 8, 0)
    assert abs(metrics["last_jump_length"] - (run.weights - before).norm()) < 1e-9
    assert "sync" not in str(run.stats)


@pytest.mark.parametrize("kind", ["auto", "anderson", "anderson_normal_equation"])
def test_the_newest_solve_is_shown_and_survives_a_resume(kind):
    run = Run(acceleration_type=kind)
    before = run.stats
    found = run.train(15).stats
    assert (before.coefficients, before.residual_norm, before.condition_number) == ((), 0, 0)
    assert found.coefficients and found.residual_norm > 0 and found.condition_number >= 1
    assert found.as_metrics().keys() == before.as_metrics().keys() >= {"residual_norm"}
    assert "condition number" in str(found)
    assert Run(acceleration_type=kind).load(run.save()).stats == found


@pytest.mark.parametrize("kind", ["anderson", "anderson_normal_equation"])
def test_metrics_stay_finite_when_the_residuals_do_not_differ(kind):
    weight = torch.zeros(3, requires_grad=True)
    optimizer = accelerate(torch.optim.SGD([weight], 1.0), kind, store_each_nth=1)
    for _ in range(8):
        weight.grad = torch.ones(3)
        optimizer.step()
        assert all(map(math.isfinite, stats(optimizer).as_metrics().values()))
    assert stats(optimizer).condition_number > 1e6
