"""The advice fits the whole run."""

import torch
from problems import Run

from aadl_dist import accelerate, stats


def on_a_bowl(noise, steps=1500, decay=1.0, **options):
    torch.manual_seed(0)
    weight, goal = torch.zeros(50, requires_grad=True), torch.randn(50)
    optimizer = accelerate(torch.optim.SGD([weight], 0.05), **options)
    for _ in range(steps):
        weight.grad = torch.linspace(0.3, 1, 50) * (
            weight.detach() - goal + noise * torch.randn(50)
        )
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= decay
    return stats(optimizer)


def test_a_run_that_converged_after_a_few_jumps_is_still_a_smooth_one():
    found = on_a_bowl(noise=0)
    assert found.regime != "smooth" and found.jumps
    assert "quasi_newton" in found.advice and "preconditioned" not in str(found)
    assert "would not help" not in str(found)


def test_a_noisy_run_is_pointed_to_preconditioned():
    assert "'preconditioned'" in on_a_bowl(noise=1).advice
    assert "'preconditioned'" in on_a_bowl(noise=1, decay=0.993).advice
    assert on_a_bowl(noise=1, acceleration_type="identity").advice == ""


def test_local_sgd_is_pointed_to_outer_nesterov():
    assert "outer_nesterov" in Run(local_sgd=True).train(9).stats.advice
    assert not Run(local_sgd=True, acceleration_type="outer_nesterov").train(9).stats.advice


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
