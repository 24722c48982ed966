"""Ranks that fall out of step finish, or are told why not. Relations may change mid-run."""

import copy
import itertools
import json
import warnings
from contextlib import nullcontext
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from layouts import build, my_data
from problems import Run, adam, assert_near, assert_same, flat, network
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from aadl_dist import averaged_weights, check_replicas, remove_acceleration, reset_history
from aadl_dist.methods.presets import PRESETS
from benchmarks.ranks import run_on_ranks


def test_ranks_at_different_points_are_named_and_the_group_stays_usable():
    def job(rank):
        run = Run(wait_iterations=99).train(4)
        earlier = copy.deepcopy(run.optimizer.state_dict())
        if run.train(4) and rank:
            run.optimizer.load_state_dict(earlier)
        with warnings.catch_warnings(), pytest.raises(RuntimeError) as caught:
            warnings.simplefilter("ignore")
            run.train(2)
        assert str(caught.value).startswith("aadl_dist: the ranks are out of step")
        assert "step 10" in str(caught.value) and "step 6" in str(caught.value)

        zero = build("zero").train(4)
        with pytest.raises(
            RuntimeError, match=r"averaged_weights.*check_replicas|check_replicas.*av"
        ):
            averaged_weights(zero.optimizer).__enter__() if rank else check_replicas(zero.optimizer)

        twins = [Run(data=my_data(), local_sgd=True).train(1) for _ in range(2)]
        with pytest.raises(RuntimeError, match="step 2 of another optimizer"):
            twins[rank].train(1)
        return zero.train(6).weights

    assert_same(*run_on_ranks(2, job))


def test_our_collective_does_not_pair_with_the_users():
    def job(rank):
        group = dist.new_group(timeout=timedelta(seconds=1.5))
        run, total = Run(process_group=group).train(3), torch.ones(160, dtype=torch.float64)
        if rank:
            remove_acceleration(run.optimizer)
            work = dist.all_reduce(total, group=group, async_op=True)
        else:
            with pytest.raises(RuntimeError, match=r"^aadl_dist: .* at step 4\. Likely causes"):
                run.train(1)
            work = dist.all_reduce(total, group=group, async_op=True)
        work.wait()
        return total[0].item()

    assert run_on_ranks(2, job) == [2, 2]


@pytest.mark.parametrize("idle", [range(3), range(9, 14)])
def test_a_stage_with_a_rate_of_0_keeps_in_step_and_stays_put(idle):
    def job(rank):
        run = Run(network(seed=rank))
        for step in range(24):
            is_idle = rank == 0 and step in idle
            run.optimizer.param_groups[0]["lr"] = 0 if is_idle else 0.02
            before = run.weights
            run.closure()
            if is_idle and step == 11:
                run.optimizer.zero_grad(set_to_none=False)  # as in a checkpoint's dummy step
            run.optimizer.step()
            assert torch.equal(before, run.weights) == is_idle
        return run.stats.steps, run.stats.jumps > 0

    assert run_on_ranks(2, job) == [(24, True)] * 2


def test_a_warm_up_from_0_on_all_ranks_equals_the_one_process_run():
    def train(run):
        for step in range(20):
            run.optimizer.param_groups[0]["lr"] = 0.002 * min(step, 1) * (step != 11)
            run.train(1)
        return run.weights, run.stats.steps

    assert_near(run_on_ranks(2, lambda _: train(build("ddp")))[0], train(build()))


@pytest.mark.parametrize(
    ("kind", "unlike"), [("auto", True), ("auto", False), ("quasi_newton", True)]
)
@pytest.mark.filterwarnings("ignore:aadl_dist. ranks that began with equal")
def test_ranks_that_become_replicas_later_stay_equal(kind, unlike):
    def job(rank):
        model, make = network(seed=rank * unlike), partial(torch.optim.SGD, lr=0.03)
        run = Run(model, make, my_data(), acceleration_type=kind).train(11)
        run.model, jumps = DistributedDataParallel(run.model), run.stats.jumps
        return run.train(20).weights, run.stats.jumps > jumps + 3

    first, second = run_on_ranks(2, job)
    assert_same(first, second)
    assert first[1]


def test_new_replicas_that_their_optimizers_part_again_are_warned():
    def job(rank):
        run = Run(network(seed=rank), adam, my_data()).train(11)
        run.model = DistributedDataParallel(run.model)
        with pytest.warns(RuntimeWarning, match="replicas that began equal now differ"):
            run.train(10)

    run_on_ranks(2, job)


def test_one_rank_may_reset_its_history_alone():
    def job(rank):
        for kind in PRESETS:
            run = build("ddp", acceleration_type=kind).train(13)
            if rank:
                reset_history(run.optimizer)
            jumps = run.stats.jumps
            with averaged_weights(run.train(14).optimizer):
                check_replicas(run.optimizer)
            assert run.stats.jumps > jumps or kind == "identity"

    run_on_ranks(2, job)


def test_damage_to_one_ranks_header_costs_the_history_at_most():
    damages = [
        lambda text: text[:-5],
        lambda text: json.dumps(json.loads(text) | {"history": {"average": None}}),
    ]

    def job(rank):
        for kind, damage in itertools.product(["auto", "quasi_newton", "preconditioned"], damages):
            saved = build("ddp", acceleration_type=kind).train(13).save()
            group, run = saved["optimizer"]["param_groups"][0], build("ddp", acceleration_type=kind)
            if rank:
                group["aadl_dist"] = damage(group["aadl_dist"])
            with pytest.warns(RuntimeWarning, match="damaged") if rank else nullcontext():
                jumps = run.load(saved).stats.jumps
            check_replicas(run.train(14).optimizer)
            assert run.stats.jumps > jumps

    run_on_ranks(2, job)


def test_a_process_group_may_go_appear_and_be_replaced(tmp_path):
    def job(rank):
        run, results = Run(data=my_data()), []
        model = run.model
        for name, alone in [("first", 9 + 2 * rank), ("second", 0)]:
            dist.barrier()
            dist.destroy_process_group()
            run.model = model
            run.train(alone)
            store = (tmp_path / name).as_uri()
            dist.init_process_group("gloo", store, timedelta(seconds=60), 2, rank)
            run.optimizer.state.clear()
            run.model, jumps = DistributedDataParallel(model), run.stats.jumps
            results.append(run.train(14).weights)
            assert run.stats.jumps > jumps
        return results

    assert_same(*run_on_ranks(2, job))


def test_local_sgd_trains_one_model():
    def job(rank):
        torch.manual_seed(rank)
        model = nn.Sequential(nn.BatchNorm1d(5), network(seed=rank)).double()
        run = Run(model, data=my_data(), with_model=True, local_sgd=True, sync_frequency=3)
        with pytest.warns(RuntimeWarning, match="unrelated weights"):
            run.train(1)
        assert (flat(model[1].parameters()) - flat(network().parameters())).norm() < 0.2
        with averaged_weights(run.train(40).optimizer):
            return flat([*model.parameters(), *model.buffers()])

    assert_same(*run_on_ranks(2, job))


@pytest.mark.filterwarnings("ignore:aadl_dist. local_sgd=True")
def test_local_sgd_does_not_silently_average_checkpoints_of_separate_runs():
    def job(rank):
        saved = Run(network(seed=rank), distributed=False).train(5).save()
        run = Run(local_sgd=True).load(saved)
        with pytest.warns(RuntimeWarning, match="unrelated weights"):
            return run.train(1).weights

    first = Run().train(6).weights
    assert all((weights - first).norm() < 0.1 for weights in run_on_ranks(2, job))
