"""The bare loop that a framework with our callback must equal, bit for bit."""

import copy
import gc
import importlib
import os
import sys

import torch
import torch.distributed as dist
from layouts import my_data
from problems import Run, adam, assert_same, network
from torch import nn

from aadl_dist import averaged_weights
from benchmarks.ranks import run_on_ranks


def normalised(dtype=torch.float32):
    """Its running statistics are averaged only if the callback passes the model."""
    first, *_, last = network(width=5)
    return nn.Sequential(first, nn.Tanh(), nn.BatchNorm1d(5), last).to(dtype)


def state_of(model):
    return copy.deepcopy(dict(model.state_dict()))


def bare_loop(steps, optimizer=adam, model=None, **options):
    """The raw and the averaged state after each step, and the final `stats`."""
    model = normalised() if model is None else model
    wrapped = nn.parallel.DistributedDataParallel(model) if dist.get_world_size() > 1 else model
    run, raw, averaged = Run(wrapped, optimizer, my_batch(), with_model=True, **options), {}, {}
    for step in range(1, steps + 1):
        run.train(1, with_closure=True)
        raw[step] = state_of(model)
        with averaged_weights(run.optimizer):
            averaged[step] = state_of(model)
    assert not torch.equal(raw[steps]["0.weight"], averaged[steps]["0.weight"])
    return raw, averaged, run.stats


def my_batch(dtype=torch.float32):
    return [tensor.to(dtype) for tensor in my_data()]


def assert_state(actual, expected):
    """Each rank has running statistics of its own, and a checkpoint holds the first rank's."""
    assert actual.keys() == expected.keys()
    for name in expected:
        if dist.get_rank() == 0 or "running" not in name:
            assert_same(actual[name], expected[name])


def launch(ranks, job, deepspeed=False):
    """As under torchrun."""

    def prepared(rank):
        gc.freeze()  # or each collection by a framework would copy the parent's memory
        places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        os.environ.update({name: str(value) for name, value in places.items()})
        os.environ.update(GROUP_RANK="0", MASTER_ADDR="127.0.0.1", CUDA_VISIBLE_DEVICES="")
        if deepspeed:
            os.environ["DS_ACCELERATOR"] = "cpu"
            # A faster all_reduce, which would take a compiler and half a minute to build.
            importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
        else:
            sys.modules["deepspeed"] = None  # Accelerate would spend seconds importing it
        return job()

    return run_on_ranks(ranks, prepared)
