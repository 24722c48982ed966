"""No hang and no silent divergence."""

import os
import signal
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from launching import run_script
from layouts import ADAM, build, outputs, problem
from problems import Run, assert_same, network, sgd
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial

from aadl_dist import accelerate, check_replicas, reset_history
from benchmarks.ranks import run_on_ranks


def test_options_that_differ_are_named_on_every_rank():
    odd_ones = {
        "history_depth": 9,
        "acceleration_type": "anderson",
        "store_each_nth": 3,
        "sync_frequency": 2,
        "relaxation": 0.5,
        "safeguard": "loss",
        "local_sgd": True,
    }

    def job(rank):
        for name, value in odd_ones.items():
            run = build("ddp", **({name: value} if rank == 2 else {}))
            before = run.weights
            with pytest.raises(ValueError, match=rf"{name} differs between ranks: ranks \[2\]"):
                run.train(1)
            assert_same(run.weights, before)

    run_on_ranks(3, job)


def test_a_checkpoint_loaded_on_one_rank_only_is_an_error():
    def job(rank):
        saved = build("ddp").train(5).save()
        run = build("ddp")
        if rank == 0:
            run.optimizer.load_state_dict(saved["optimizer"])
        with pytest.raises(RuntimeError, match="on every rank"):
            run.train(1)
        assert run.load(saved).train(5).stats.jumps == 2

    run_on_ranks(2, job)


def test_unsupported_layouts_are_refused():
    def job(rank):
        groups = [dist.new_group([0]), dist.new_group([1])]
        for layout in ("zero", "fsdp2", "fsdp1_full_shard"):
            with pytest.raises(ValueError, match="distributed must be"):
                build(layout, distributed=False)
            with pytest.raises(ValueError, match="local_sgd must be"):
                build(layout, local_sgd=True)
            with pytest.raises(ValueError, match="process_group must include"):
                build(layout, process_group=groups[rank]).train(1)
        with pytest.raises(ValueError, match="same parameter shapes"):
            Run(network(width=3 + rank), local_sgd=True).train(1)
        overlapped = ZeroRedundancyOptimizer(
            problem().parameters(), torch.optim.Adam, overlap_with_ddp=True, **ADAM
        )
        with pytest.raises(ValueError, match="overlap_with_ddp"):
            accelerate(overlapped)
        partial = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (2,)), [Partial()])
        with pytest.raises(ValueError, match="Partial"):
            accelerate(sgd([nn.Parameter(partial)]))

    run_on_ranks(2, job)


def test_a_nan_on_one_rank_makes_all_skip():
    def job(rank):
        run = build("fsdp2").train(9)
        run.closure()
        if rank == 1:
            run.model[2].bias.grad.to_local()[0] = torch.nan
        run.optimizer.step()
        return run.stats.jumps, run.stats.skipped["non_finite"], int(run.weights.isnan().sum())

    assert run_on_ranks(3, job) == [(1, 1, 1)] * 3


def test_a_history_reset_on_one_rank_keeps_replicas_equal():
    def job(rank):
        run = build("ddp").train(11)
        if rank:
            reset_history(run.optimizer)
        check_replicas(run.train(20).optimizer)
        return run.stats.jumps

    assert run_on_ranks(2, job) == [9, 9]


@pytest.mark.parametrize(
    ("layout", "failing_call"),
    [("ddp", 1), ("zero", 1), ("zero", 2), ("fsdp2", 2), ("fsdp1_full_shard_orig", 2)],
)
def test_a_trial_that_raises_on_one_rank_rolls_back_and_raises_on_all(layout, failing_call):
    def job(rank):
        losses = []

        def safeguard():
            losses.append(run.loss())
            if rank == 1 and len(losses) == failing_call:
                raise KeyError("mine")
            return losses[-1]

        run = build(layout, safeguard=safeguard)
        with pytest.raises(KeyError if rank else RuntimeError, match="mine" if rank else r"\[1\]"):
            run.train(8)
        assert_same(outputs(run), outputs(build(layout, plain=True).train(8)))
        return run.train(10).stats.jumps

    assert run_on_ranks(2, job) == [2, 2]


def test_a_rank_that_never_steps_fails_the_handshake_with_advice():
    def job(rank):
        group = dist.new_group(timeout=timedelta(seconds=0.5))
        if rank == 0:
            with pytest.raises(RuntimeError, match="distributed=False"):
                Run(process_group=group).train(1)

    run_on_ranks(2, job)


def test_a_killed_rank_ends_the_others():
    def job(rank):
        run = Run().train(9)
        pids = [None, None]
        dist.all_gather_object(pids, os.getpid())
        if rank == 1:
            signal.pause()
        os.kill(pids[1], signal.SIGKILL)
        run.train(1)

    with pytest.raises(RuntimeError, match=r"rank 0 failed(.|\n)*all_gather"):
        run_on_ranks(2, job, timeout=30)


@pytest.mark.parametrize("layout", ["ddp", "zero"])
def test_uneven_inputs_under_join(layout):
    def job(rank):
        run = build(layout)
        for _epoch in range(2):
            if layout == "zero":
                with Join([run.model, run.optimizer]):
                    run.train(9 + 6 * rank)
            else:
                with suppress(RuntimeError), Join([run.model], throw_on_early_termination=True):
                    run.train(9 + 6 * rank)
        assert run.stats.jumps > 3
        return run.weights, run.stats.steps

    first, second = run_on_ranks(2, job)
    assert_same(first, second)
    assert first[1] == (30 if layout == "zero" else 18)


def test_torchrun_restarts_a_killed_job_to_the_unbroken_result(tmp_path):
    run_script("--max-restarts=1", Path(__file__).with_name("restartable.py"), tmp_path, ranks=2)

    def unbroken(_):
        run = build("ddp").train(30)
        assert run.stats.jumps > 5
        return run.weights, run.stats.jumps

    for rank, expected in enumerate(run_on_ranks(2, unbroken)):
        assert_same(torch.load(tmp_path / f"final{rank}.pt"), (1, *expected))
