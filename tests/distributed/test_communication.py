"""What is sent, and when."""

from contextlib import contextmanager, nullcontext
from datetime import timedelta
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from layouts import build
from problems import Run, assert_near, assert_same, flat, network, rising_loss
from test_textbook import dense_step
from torch import nn

from aadl_dist import accelerate, stats
from aadl_dist.distributed import collectives
from benchmarks.ranks import run_on_ranks


@contextmanager
def log_collectives():
    """Names and result sizes of torch.distributed calls. DDP's and FSDP's own bypass these."""
    log = []

    def logged(name):
        original = getattr(dist, name)

        def call(*args, **kwargs):
            tensors = args[0] if args else kwargs["tensor"]
            parts = tensors if isinstance(tensors, list) else [tensors]
            log.append((name, sum(part.nbytes for part in parts)))
            return original(*args, **kwargs)

        return call

    names = [
        "all_gather",
        "all_to_all_single",
        "broadcast",
        "all_reduce",
        "send",
        "recv",
        "gather",
        "scatter",
    ]
    with patch.multiple(dist, **{name: logged(name) for name in names}):
        yield log


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_collectives_fall_on_syncs_and_do_not_grow_with_the_model(layout):
    def job(_):
        runs = [
            build(layout, network(width=width), sync_frequency=3, precondition=False)
            for width in (6, 600)
        ]
        by_width = []
        for run in runs:
            by_step = {}
            for step in range(1, 19):
                run.closure()
                with log_collectives() as log:
                    run.optimizer.step()
                    run.optimizer.state_dict(), str(run.stats)
                by_step |= {step: list(log)} if log else {}
            assert run.stats.bytes_exchanged == sum(
                n for calls in by_step.values() for _, n in calls
            )
            assert (run.stats.syncs, run.stats.jumps > 0) == (3, True)
            by_width.append(by_step)
        return by_width

    for small, large in run_on_ranks(2, job):
        assert small == large
        names = {step: [name for name, _ in calls] for step, calls in small.items()}
        sync = ["all_gather", "broadcast"]
        assert names == {1: ["all_gather"], 6: sync, 12: sync, 13: ["all_gather"], 18: sync}


@pytest.mark.parametrize("solver", ["anderson", "anderson_normal_equation"])
def test_equals_gathering_the_whole_history(solver):
    def job(rank):
        def gathered(tensor):
            parts = [torch.empty_like(tensor) for _ in range(3)]
            dist.all_gather(parts, tensor.detach())
            return flat(parts).numpy()

        torch.manual_seed(rank)
        weight = torch.randn(20, dtype=torch.float64, requires_grad=True)
        curvature = torch.rand_like(weight)
        optimizer = torch.optim.SGD([weight], 0.5)
        starts, ends = [], []
        accelerate(optimizer, solver, store_each_nth=1, reg_acc=1e-3, safeguard=False)
        for step in range(12):
            starts.append(gathered(weight))
            weight.grad = curvature * weight.detach()
            ends.append(gathered(weight - 0.5 * weight.grad))
            optimizer.step()
            if step >= 1:
                expected = dense_step(starts[-5:], ends[-5:], 1, 1e-3)
                np.testing.assert_allclose(gathered(weight), expected, atol=1e-9)
        return stats(optimizer).jumps

    assert run_on_ranks(3, job) == [11] * 3


def test_all_ranks_show_the_solve_of_one_process():
    def job(_):
        found = build("fsdp2", acceleration_type="anderson", history_depth=4).train(10).stats
        return [*found.coefficients, found.residual_norm, found.condition_number]

    alone = build(acceleration_type="anderson", history_depth=4).train(10).stats
    first, second = run_on_ranks(2, job)
    assert first == second and len(first) > 2
    assert first == pytest.approx(
        [*alone.coefficients, alone.residual_norm, alone.condition_number]
    )


def with_batch_norm():
    return nn.Sequential(nn.BatchNorm1d(5), network()).double()


def test_accumulating_under_no_sync_sends_nothing_and_touches_no_buffer():
    def job(_):
        runs = [build("ddp", with_batch_norm(), **options) for options in ({}, {"plain": True})]
        for run in runs:
            for _ in range(12):
                with log_collectives() as log:
                    with run.model.no_sync():
                        run.closure()
                    run.loss().backward()
                assert not log
                buffers = flat(run.model.buffers())
                run.optimizer.step()
                assert_same(flat(run.model.buffers()), buffers)
        return runs[0].stats.jumps

    assert run_on_ranks(2, job) == [3, 3]


def test_a_rejected_trial_leaves_ddps_buffers_as_in_the_plain_run():
    def job(_):
        rising = rising_loss()
        run = build("ddp", with_batch_norm(), safeguard=lambda: (run.loss(), rising())[1])
        plain = build("ddp", with_batch_norm(), plain=True)
        assert_same(run.train(13).model.state_dict(), plain.train(13).model.state_dict())
        return run.stats.skipped["rejected"]

    assert run_on_ranks(2, job) == [3, 3]


def test_the_jobs_own_group_serves_where_gloo_cannot_start_on_one_rank():
    def job(rank):
        collectives.CONNECTING = timedelta(seconds=0.5)
        with (
            patch.object(dist, "ProcessGroupGloo", side_effect=RuntimeError)
            if rank
            else nullcontext()
        ):
            return build("ddp").train(12).weights

    assert_near(run_on_ranks(2, job), [build().train(12).weights] * 2)


def test_replicas_on_a_mesh_get_one_broadcast_and_the_hosts_exchange_little():
    def job(_):
        model = nn.Sequential(*(nn.Linear(5, 5) for _ in range(20)), nn.Linear(5, 1)).double()
        run = build("hsdp", model, acceleration_type="quasi_newton", dense_limit=0).train(4)
        run.closure()
        with log_collectives() as log:
            run.optimizer.step()
        return {name for name, _ in log}, max(n for name, n in log if name == "all_gather")

    assert run_on_ranks(4, job) == [({"all_gather", "all_reduce", "broadcast"}, 4 * 160 * 8)] * 4


def test_distributed_false_lets_one_rank_step_alone():
    def job(rank):
        with log_collectives() as log:
            return rank or (Run(distributed=False).train(20).stats.jumps, log)

    assert run_on_ranks(2, job)[0] == (7, [])
