"""CUDA and NCCL. Every check runs in a new process, so that other tests can still fork."""

import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from layouts import load_into, state_of
from problems import (
    Run,
    adam,
    assert_near,
    assert_same,
    network,
    regression,
    rising_loss,
    sgd,
    through_file,
)
from test_contract import shown
from test_second_device import STRIDED, devices_in, keep_contract
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from aadl_dist import check_replicas, sync_replicas
from aadl_dist.methods.presets import PRESETS
from benchmarks.ranks import run_on_ranks


@cache
def count_gpus():
    """In another process, since `conftest` hides them from this one."""
    if not any(Path("/dev", driver).exists() for driver in ("nvidiactl", "kfd", "dxg")):
        return 0
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.check_output(command, timeout=120))


@pytest.fixture(autouse=True)
def gpus(gpus_for_new_processes):
    return count_gpus() or pytest.skip("needs a GPU")


def on_gpu(model=None, optimizer=adam, dtype=torch.float64, **options):
    model = network(dtype) if model is None else model
    return Run(model.cuda(), optimizer, [t.cuda() for t in regression(dtype)], **options)


class RunOnGpu(Run):
    def __init__(self, model=None, optimizer=sgd, **options):
        model = network() if model is None else model
        # Only what is on the host, so that parameters which share memory on the GPU keep doing so.
        for tensor in (t for t in (*model.parameters(), *model.buffers()) if t.is_cpu):
            tensor.data = tensor.detach().cuda()
        data = [t.cuda() for t in regression(next(model.parameters()).dtype)]
        super().__init__(model, optimizer, data, **options)


def keeps_the_contract(_):
    for kind in PRESETS:
        keep_contract(RunOnGpu, kind)


def equals_the_cpu_run(_):
    for kind in PRESETS:
        expected = Run(optimizer=adam, acceleration_type=kind).train(14)
        elsewhere = (
            [] if kind in ("quasi_newton", "preconditioned") else [("cpu", "cuda"), (None, "cpu")]
        )
        for places in [(None, None), ("cpu", None), *elsewhere]:
            run = on_gpu(acceleration_type=kind, history_device=places[0], compute_device=places[1])
            assert_near(run.train(14).weights.cpu(), expected.weights)
            assert run.stats.jumps == expected.stats.jumps
            assert run.stats.jumps or kind == "identity"


def does_not_synchronise_between_stored_iterates(_):
    fused = partial(torch.optim.Adam, fused=True)
    for kind in STRIDED:
        run = on_gpu(optimizer=fused, acceleration_type=kind, store_each_nth=10).train(41)
        torch.cuda.set_sync_debug_mode("error")
        for _ in range(8):
            run.optimizer.step()
        torch.cuda.set_sync_debug_mode("default")
        assert run.stats.steps == 49 and (run.stats.jumps or kind == "identity")


def keeps_the_history_on_the_host(_):
    run = on_gpu(history_device="cpu").train(3)
    assert devices_in(run.optimizer.state_dict()) == {(True, "cpu"), (False, "cuda")}


def shows_the_average_after_the_model_has_left(_):
    for kind in PRESETS:
        run = on_gpu(acceleration_type=kind).train(9)
        expected = {name: tensor.cpu() for name, tensor in shown(run).items()}
        run.model.cpu()
        assert_same(dict(shown(run)), expected)


def notices_a_captured_step(_):
    run = on_gpu(optimizer=partial(torch.optim.Adam, capturable=True)).train(5)
    graph = torch.cuda.CUDAGraph()
    with pytest.warns(RuntimeWarning, match="CUDA graph"), torch.cuda.graph(graph):
        run.optimizer.step()
    graph.replay()
    assert_same(shown(run), run.model.state_dict())


def loads_a_full_state_under_offload(_):
    def build():
        model = fully_shard(network().cuda(), offload_policy=CPUOffloadPolicy())
        return Run(model, adam, [t.cuda() for t in regression()])

    run, resumed = build().train(7), build()
    assert devices_in(run.optimizer.state_dict()) == {(True, "cpu"), (False, "cpu")}
    load_into(resumed, through_file(state_of(run, full_state_dict=True)), full_state_dict=True)
    assert_near(resumed.train(5).loss(), run.train(5).loss())
    assert resumed.stats.jumps == run.stats.jumps > 0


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
        keeps_the_contract,
        equals_the_cpu_run,
        keeps_the_history_on_the_host,
        shows_the_average_after_the_model_has_left,
        notices_a_captured_step,
        loads_a_full_state_under_offload,
        does_not_synchronise_between_stored_iterates,
        skips_a_fused_overflow,
        restores_the_random_state,
        resumes_from_a_cpu_checkpoint,
    ],
)
def test_on_one_gpu(check):
    run_on_ranks(1, check, timeout=240, backend="nccl")


def train_over_nccl(layout, options, rank):
    torch.cuda.set_device(rank)
    model = network().cuda()
    model = fully_shard(model) if layout == "fsdp2" else DistributedDataParallel(model)
    zero = partial(
        ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adam, lr=0.002, betas=(0.5, 0.999)
    )
    data = [t.cuda() for t in regression(part=rank, parts=dist.get_world_size())]
    run = Run(model, zero if layout == "zero" else adam, data, **options).train(9)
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


def test_sync_replicas_puts_nested_state_on_each_ranks_own_gpu(gpus):
    if gpus < 2:
        pytest.skip("needs two GPUs")
    expected = [[f"cuda:{rank}", "cpu"] * 2 for rank in range(2)]
    assert run_on_ranks(2, devices_after_sync, backend="nccl") == expected


@pytest.mark.parametrize("layout", ["ddp", "zero", "fsdp2"])
@pytest.mark.parametrize("kind", ["auto", "preconditioned", "outer_nesterov", "quasi_newton"])
def test_nccl_equals_the_one_process_run(gpus, layout, kind):
    options = {"acceleration_type": kind, "safeguard": "loss" if kind == "auto" else None}
    expected = Run(optimizer=adam, **options).train(17)
    assert expected.stats.jumps
    job = partial(train_over_nccl, layout, options)
    for weights in run_on_ranks(min(gpus, 2), job, backend="nccl"):
        assert_near(weights, expected.weights)
