"""The outer step is torch's Nesterov SGD, on the change since the last sync."""

import pytest
import torch
import torch.distributed as dist
from layouts import my_data
from problems import Run, assert_near, assert_same, network, rising_loss

from aadl_dist import reset_history
from benchmarks.ranks import run_on_ranks


def outer(**options):
    return Run(acceleration_type="outer_nesterov", **options)


def by_hand(run, period, rate, momentum, mean=lambda weights: weights):
    anchor = run.weights
    optimizer = torch.optim.SGD([anchor], rate, momentum, nesterov=momentum > 0)
    for _ in range(30 // period):
        anchor.grad = anchor - mean(run.train(period).weights)
        optimizer.step()
        torch.nn.utils.vector_to_parameters(anchor.clone(), run.model.parameters())
    return anchor


@pytest.mark.parametrize(("rate", "momentum", "every"), [(0.7, 0.9, 1), (1.3, 0.0, 3)])
def test_equals_torchs_sgd_from_the_initial_weights_on(rate, momentum, every):
    run = outer(outer_lr=rate, outer_momentum=momentum, sync_frequency=every).train(30)
    assert_near(run.weights, by_hand(Run(plain=True), 2 * every, rate, momentum))
    assert run.stats.history_bytes == 3 * run.weights.nbytes


def test_the_reported_length_is_the_jumps():
    run = outer().train(2)
    jump = run.weights - Run(plain=True).train(2).weights
    assert run.stats.as_metrics()["last_jump_length"] == pytest.approx(jump.norm().item())


def test_rejected_steps_leave_the_plain_run():
    run = outer(safeguard=rising_loss()).train(20)
    assert_same(run.weights, Run(plain=True).train(20).weights)
    assert run.stats.skipped["rejected"] == 10


def test_a_load_is_not_taken_for_a_gradient():
    run = outer().train(41)
    run.model.load_state_dict(network(seed=3).state_dict())
    assert (run.train(9).weights - Run(network(seed=3)).weights).norm() < 0.5


def test_under_local_sgd_it_is_diloco():
    def mean(weights):
        dist.all_reduce(weights)
        return weights / 2

    def job(rank):
        run = outer(data=my_data(), local_sgd=True, sync_frequency=3, outer_lr=0.7).train(30)
        assert_near(run.weights, by_hand(Run(data=my_data(), plain=True), 6, 0.7, 0.9, mean))
        if rank:
            reset_history(run.train(1).optimizer)
        return run.train(18 - rank).weights

    assert_same(*run_on_ranks(2, job))


def test_under_local_sgd_the_default_warms_up_from_plain_averaging_to_diloco():
    def job(_):
        run, replica = outer(data=my_data(), local_sgd=True), Run(data=my_data(), plain=True)
        anchor, velocity = replica.weights, 0
        for sync in range(12):
            dist.all_reduce(total := replica.train(2).weights)
            momentum, change = sync / (sync + 20), anchor - total / 2
            velocity = momentum * velocity + change
            anchor = anchor - (1 - momentum / 3) * (change + momentum * velocity)
            torch.nn.utils.vector_to_parameters(anchor.clone(), replica.model.parameters())
        assert_near(run.train(24).weights, anchor)

    run_on_ranks(2, job)


@pytest.mark.parametrize(
    "options",
    [{"outer_lr": 0}, {"outer_momentum": 1.0}, {"relaxation": 0.5}, {"average": True}],
    ids=str,
)
def test_options_are_refused_by_name(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        outer(**options)
