"""CUDA and NCCL. Every check runs in a new process, so that other tests can still fork."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from problems import Run, adam, assert_near, assert_same, network, regression, rising_loss
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from aadl_dist import check_replicas, sync_replicas
from benchmarks.ranks import run_on_ranks

GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(not GPUS, reason="needs a GPU")


def on_gpu(model=None, optimizer=adam, dtype=torch.float64, **options):
    model = network(dtype) if model is None else model
    return Run(model.cuda(), optimizer, [t.cuda() for t in regression(dtype)], **options)


def equals_the_cpu_run(_):
    for kind in ("auto", "anderson", "anderson_normal_equation"):
        expected = Run(optimizer=adam, acceleration_type=kind).train(14)
        for places in [(None, None), ("cpu", None), ("cpu", "cuda"), (None, "cpu")]:
            run = on_gpu(acceleration_type=kind, history_device=places[0], compute_device=places[1])
            assert_near(run.train(14).weights.cpu(), expected.weights)
            assert run.stats.jumps == expected.stats.jumps > 0


def does_not_synchronise_between_stored_iterates(_):
    run = on_gpu(optimizer=partial(torch.optim.Adam, fused=True), store_each_nth=10).train(41)
    torch.cuda.set_sync_debug_mode("error")
    for _ in range(8):
        run.optimizer.step()
    torch.cuda.set_sync_debug_mode("default")
    assert (run.stats.steps, run.stats.jumps) == (49, 1)


def skips_a_fused_overflow(_):
    run = on_gpu(optimizer=partial(torch.optim.Adam, fused=True), dtype=torch.float32).train(9)
    before, scaler = run.weights, torch.amp.GradScaler()
    scaler.scale(run.loss() * torch.inf).backward()
    scaler.step(run.optimizer)
    assert_same(run.weights, before)
    assert run.stats.steps == 9


def restores_the_random_state(_):
    def with_dropout():
        return nn.Sequential(nn.Dropout(0.1), network())

    rising = rising_loss()
    run = on_gpu(
        with_dropout(), acceleration_type="anderson", safeguard=lambda: (run.loss(), rising())[1]
    )
    assert run.train(12).stats.skipped["rejected"] == 4
    assert_same(run.weights, on_gpu(with_dropout(), plain=True).train(12).weights)


def resumes_from_a_cpu_checkpoint(_):
    source = Run(optimizer=adam).train(11)
    run = on_gpu().load(source.save())
    assert all(entry["step"].device.type == "cpu" for entry in run.optimizer.state.values())
    assert_near(run.train(5).weights.cpu(), source.train(5).weights)


@pytest.mark.parametrize(
    "check",
    [
        equals_the_cpu_run,
        does_not_synchronise_between_stored_iterates,
        skips_a_fused_overflow,
        restores_the_random_state,
        resumes_from_a_cpu_checkpoint,
    ],
)
def test_on_one_gpu(check):
    run_on_ranks(1, check, backend="nccl")


def train_over_nccl(layout, rank):
    torch.cuda.set_device(rank)
    model = network().cuda()
    model = fully_shard(model) if layout == "fsdp2" else DistributedDataParallel(model)
    zero = partial(
        ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adam, lr=0.002, betas=(0.5, 0.999)
    )
    data = [t.cuda() for t in regression(part=rank, parts=dist.get_world_size())]
    run = Run(model, zero if layout == "zero" else adam, data, safeguard="loss").train(9)
    sync_replicas(run.optimizer)
    check_replicas(run.train(8).optimizer)
    return run.weights.cpu()


def devices_after_sync(rank):
    torch.cuda.set_device(rank)
    run = on_gpu().train(3)
    weight = run.model[0].weight
    run.optimizer.state[weight]["factors"] = [torch.ones(2).cuda(), torch.ones(2)]
    sync_replicas(run.optimizer)
    entry = run.optimizer.state[weight]
    return [str(t.device) for t in (entry["exp_avg"], entry["step"], *entry["factors"])]


@pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
def test_sync_replicas_puts_nested_state_on_each_ranks_own_gpu():
    expected = [[f"cuda:{rank}", "cpu"] * 2 for rank in range(2)]
    assert run_on_ranks(2, devices_after_sync, backend="nccl") == expected


@pytest.mark.parametrize("layout", ["ddp", "zero", "fsdp2"])
def test_nccl_equals_the_one_process_run(layout):
    expected = Run(optimizer=adam, safeguard="loss").train(17)
    assert expected.stats.jumps
    for weights in run_on_ranks(min(GPUS, 2), partial(train_over_nccl, layout), backend="nccl"):
        assert_near(weights, expected.weights)
