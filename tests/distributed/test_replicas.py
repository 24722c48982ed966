"""Replicas that drift by accident, and those that train apart on purpose."""

import warnings
from collections import deque

import numpy as np
import pytest
import torch
import torch.distributed as dist
from layouts import build, my_data, whole_weights
from problems import Run, assert_near, assert_same, flat, network, regression, rising_loss, sgd
from torch import nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer

from aadl_dist import averaged_weights, check_replicas, sync_replicas
from aadl_dist.storage.shards import local_tensor
from benchmarks.ranks import run_on_ranks


@pytest.mark.parametrize(("layout", "size"), [("ddp", 3), ("hsdp", 4), ("fsdp1_hybrid_shard", 4)])
def test_drift_is_reported_once_and_repaired(layout, size):
    def job(rank):
        run = build(layout, with_model=True).train(9)
        check_replicas(run.optimizer)
        if rank == size - 1:
            run.optimizer.param_groups[0]["lr"] *= 2
        with pytest.warns(RuntimeWarning, match="replica.*learning rate.*sync_replicas") as caught:
            run.train(8)
        assert sum("replica" in str(warning.message) for warning in caught) == 1
        with pytest.raises(
            RuntimeError, match=r"parameter '.*(weight|flat_param)' is not the same"
        ):
            check_replicas(run.optimizer)
        run.optimizer.param_groups[0]["lr"] = 0.002
        before = flat(map(local_tensor, run.model.parameters()))
        sync_replicas(run.optimizer)
        after = flat(map(local_tensor, run.model.parameters()))
        restarts = run.stats.skipped["short_history"]
        assert run.train(2).stats.skipped["short_history"] == restarts  # the history came along
        assert run.stats.jumps
        check_replicas(run.optimizer)
        return before, after, whole_weights(run)

    results = run_on_ranks(size, job)
    for rank, (_, after, final) in enumerate(results):
        assert_same(after, results[0 if layout == "ddp" else rank % 2][0])
        assert_same(final, results[0][2])


@pytest.mark.parametrize("layout", ["ddp", "zero"])
def test_state_and_buffers_are_named_and_repaired(layout):
    def job(rank):
        model = network()
        model.register_buffer("scale", torch.ones(2))
        run = build(layout, model, with_model=True).train(5)
        if layout == "ddp":
            if rank == 0:
                del run.optimizer.state[model[2].bias]["exp_avg"]
            with pytest.raises(RuntimeError, match=r"'exp_avg' of parameter 'module.2.bias'"):
                check_replicas(run.optimizer)
            sync_replicas(run.optimizer)
        model.scale += rank
        with pytest.raises(RuntimeError, match=r"buffer 'module.scale'.* ranks 0 and 1"):
            check_replicas(run.optimizer)
        sync_replicas(run.optimizer)
        check_replicas(run.optimizer)
        return model.scale.tolist()

    assert run_on_ranks(2, job) == [[1, 1], [1, 1]]


ODD_BUFFERS = {
    "reordered": lambda rank: torch.arange(4.0).roll(rank),
    "two signs flipped": lambda rank: (-1) ** rank * torch.ones(2),
    "coo": lambda rank: torch.eye(3).roll(rank, 0).to_sparse(),
    "csr": lambda rank: torch.eye(3).roll(rank, 0).to_sparse_csr(),
}
ODD_STATE = {
    "list": lambda rank: [torch.eye(99).index_put_((torch.tensor(50),), torch.tensor(rank * 1.0))],
    "deque": lambda rank: deque([np.float64(rank)]),
}


@pytest.mark.parametrize("name", ODD_BUFFERS | ODD_STATE)
def test_any_kind_of_difference_is_found_and_repaired(name):
    def job(rank):
        run = Run(with_model=True).train(5)
        if name in ODD_BUFFERS:
            run.model.register_buffer("odd", ODD_BUFFERS[name](rank))
        else:
            run.optimizer.state[run.model[0].bias]["odd"] = ODD_STATE[name](rank)
        with pytest.raises(RuntimeError, match="'odd'"):
            check_replicas(run.optimizer)
        sync_replicas(run.optimizer)
        check_replicas(run.optimizer)

    run_on_ranks(2, job)


@pytest.mark.parametrize("layout", ["ddp", "zero", "fsdp2"])
def test_a_rank_that_receives_nothing_allocates_no_second_history(layout):
    def job(_):
        run = build(layout).train(9)
        history = run.optimizer._aadl_dist.run.memory.vectors
        sync_replicas(run.optimizer)
        return run.optimizer._aadl_dist.run.memory.vectors is history

    assert run_on_ranks(2, job) == [True, layout != "ddp"]


def test_a_refusal_before_the_first_step_can_be_put_right():
    def job(rank):
        run = Run(network(seed=rank), data=my_data())
        with pytest.raises(RuntimeError, match="cannot tell"):
            check_replicas(run.optimizer)
        run.model = nn.parallel.DistributedDataParallel(run.model)
        check_replicas(run.train(9).optimizer)
        return run.weights

    assert_near(run_on_ranks(2, job)[0], Run().train(9).weights)


def test_nothing_is_copied_between_ranks_that_began_unlike():
    def job(rank):
        run = Run(network(seed=rank), distributed=True).train(12)
        before = run.weights
        with pytest.raises(RuntimeError, match="cannot tell"):
            sync_replicas(run.optimizer)
        assert_same(run.weights, before)
        return before

    first, second = run_on_ranks(2, job)
    assert (first - second).norm() > 1


def skewed_data():
    inputs, targets = my_data()
    return inputs, targets + 0.1 * dist.get_rank()


def two_groups(parameters):
    first, *rest = parameters
    return sgd([{"params": [first], "lr": 0.01}, {"params": rest}])


def post_local(parameters):
    return PostLocalSGDOptimizer(sgd(parameters), PeriodicModelAverager(period=5))


LOCAL = {
    "asked for": {"local_sgd": True},
    "switched on": {"distributed": True},
    "moving average": {"local_sgd": True, "average": True, "acceleration_type": "anderson"},
    "rejected": {"local_sgd": True, "safeguard": "rising", "acceleration_type": "anderson"},
    "local trials": {"local_sgd": True, "safeguard": "loss"},
    "PostLocalSGDOptimizer": {"optimizer": post_local},
}


@pytest.mark.parametrize(
    ("name", "sync_frequency"),
    [("asked for", 1), ("moving average", 1), *((name, 3) for name in LOCAL)],
)
@pytest.mark.filterwarnings("ignore:aadl_dist. jumps keep raising")  # a rank's own, skewed loss
def test_local_sgd_leaves_replicas_equal_after_each_sync(name, sync_frequency):
    def job(rank):
        options = {"optimizer": two_groups, "sync_frequency": sync_frequency, **LOCAL[name]}
        if name == "rejected":
            options["safeguard"] = rising_loss()
        run = Run(data=skewed_data(), **options)
        trajectory = [run.train(1).weights for _ in range(37)]
        assert run.stats.skipped["rejected"] if name == "rejected" else run.stats.jumps
        with averaged_weights(run.optimizer):
            assert not torch.equal(run.weights, trajectory[-1])

        resumed = Run(data=skewed_data(), **options).load(run.save())
        assert_same(resumed.train(12).weights, run.train(12).weights)
        return torch.stack(trajectory)

    first, *others = run_on_ranks(3, job)
    period = 2 * sync_frequency
    for other in others:
        assert_same(other[period - 1 :: period], first[period - 1 :: period])
        assert not torch.equal(other[13 - 1], first[13 - 1])


def test_the_averaging_of_post_local_sgd_is_not_preconditioned():
    def job(_):
        options = {"acceleration_type": "preconditioned", "store_each_nth": 10}
        return Run(optimizer=post_local, data=skewed_data(), **options).train(16).weights

    assert_same(*run_on_ranks(2, job))


def test_local_sgd_averages_before_it_records():
    """With one plain step between syncs, the mean of the replicas is full-batch descent."""

    def train(data, **options):
        return Run(
            optimizer=lambda p: torch.optim.SGD(p, 0.02), data=data, store_each_nth=1, **options
        ).train(10)

    def job(_):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            return train(my_data(), local_sgd=True).weights

    expected = train(regression())
    assert expected.stats.jumps == 7
    assert_near(run_on_ranks(2, job)[0], expected.weights)


def test_local_sgd_can_end_in_mid_stride_on_the_replicas_mean():
    def job(_):
        model = nn.Sequential(nn.BatchNorm1d(5), network()).double()
        run = Run(model, data=skewed_data(), with_model=True, local_sgd=True, store_each_nth=10)
        run.train(17)
        dist.all_reduce(total := flat([run.weights, model[0].running_mean]))
        with averaged_weights(run.optimizer):
            earlier = run.weights
        sync_replicas(run.optimizer, mean=True)
        assert_near(flat([run.weights, model[0].running_mean]), total / 2)
        check_replicas(run.optimizer)
        with averaged_weights(run.optimizer):
            assert (run.weights - total[:-5] / 2).norm() < (earlier - total[:-5] / 2).norm() / 2
        with pytest.raises(ValueError, match="mean must be False"):
            sync_replicas(build("ddp").train(1).optimizer, mean=True)
        return run.train(3).weights

    assert_same(*run_on_ranks(2, job))


def test_local_sgd_under_ddp_gets_a_warning():
    def job(_):
        with pytest.warns(RuntimeWarning, match="DDP averages their gradients") as caught:
            build("ddp", local_sgd=True).train(6)
        return len(caught)

    assert run_on_ranks(2, job) == [1, 1]


def test_local_sgd_does_not_spread_a_nan():
    def job(rank):
        run = Run(data=my_data(), local_sgd=True).train(9)
        if rank:
            nn.init.constant_(run.model[0].bias, torch.nan)
        return run.train(1).weights.isfinite().all().item(), run.stats.skipped["non_finite"]

    assert run_on_ranks(2, job) == [(True, 1), (False, 1)]


def test_distributed_true_never_moves_ddps_weights():
    def job(_):
        runs = [build("ddp", distributed=flag).train(20) for flag in (True, None)]
        assert_same(runs[0].weights, runs[1].weights)
        return runs[0].stats == runs[1].stats

    assert all(run_on_ranks(2, job))


@pytest.mark.filterwarnings("ignore:aadl_dist. local_sgd=True")
def test_a_trial_between_syncs_does_not_enter_ddps_collectives():
    def job(rank):
        model = nn.Sequential(nn.BatchNorm1d(5), network()).double()

        def safeguard():
            for _ in range(rank if run.stats.steps % 8 else 1):
                run.loss()
            return -run.stats.steps

        run = build("ddp", model, local_sgd=True, sync_frequency=4, safeguard=safeguard)
        return run.train(16).stats.skipped["rejected"]

    assert run_on_ranks(2, job, timeout=30) == [5, 5]


def test_a_resume_before_the_first_sync_still_switches_local_sgd_on():
    def job(_):
        run, resumed = (
            Run(data=skewed_data(), distributed=True, sync_frequency=5) for _ in range(2)
        )
        resumed.load(run.train(5).save())
        assert_same(resumed.train(15).weights, run.train(15).weights)
        return resumed.weights

    assert_same(*run_on_ranks(2, job))
