"""Limits and too little memory are explained, and an interruption costs the history at most."""

import json
import pickle
import resource
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from problems import Run, assert_near, assert_same

from aadl_dist import accelerate, options, reset_history
from aadl_dist.methods.anderson.history import History
from aadl_dist.methods.preconditioner.batch import Batch
from aadl_dist.methods.quasi_newton.solver import Solver
from aadl_dist.storage.chunks import Chunk
from aadl_dist.storage.vectors import Bucket
from benchmarks.ranks import run_on_ranks


@pytest.mark.parametrize("name", ["history_depth", "relaxation"])
def test_a_limit_is_stated_and_spares_old_pickles(name, monkeypatch):
    limit = options.LIMITS[name]
    with pytest.raises(ValueError, match=f"{name} must be at most {limit}"):
        Run(**{name: limit + 1})
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(options, "LIMITS", {})
        saved = pickle.dumps(Run(**{name: limit + 1}).optimizer)
    assert pickle.loads(saved).state_dict()["param_groups"][0]["aadl_dist"]


def test_a_history_that_does_not_fit_is_explained_before_the_first_update():
    def job(_):
        weight = torch.zeros(5 * 10**6, requires_grad=True)
        weight.grad = torch.ones_like(weight)
        optimizer = torch.optim.Adam([weight])
        optimizer.step()
        before = weight.detach().clone()
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 150 * 10**6, resource.RLIM_INFINITY))
        with pytest.raises(RuntimeError, match=r"needs 220 MB.*history_depth.*history_dtype"):
            accelerate(optimizer, "anderson").step()
        return torch.equal(weight, before), sorted(optimizer.state_dict()["state"][0])

    assert run_on_ranks(1, job) == [(True, ["exp_avg", "exp_avg_sq", "step"])]


@pytest.mark.parametrize("reads_before", range(2))
def test_an_interrupted_stored_iterate_leaves_a_run_that_saves_and_jumps(reads_before, monkeypatch):
    run, read, reads = Run(wait_iterations=14).train(13), Chunk.read, iter(range(99))

    def interrupted(*arguments):
        if next(reads) == reads_before:
            raise KeyboardInterrupt
        return read(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Chunk, "read", interrupted)
        run.train(1)
    # It may have come before the optimizer's update, or after it.
    assert_same(run.weights, Run(plain=True).train(run.stats.steps).weights)
    resumed = Run(wait_iterations=14).load(run.save())
    assert_same(resumed.train(20).weights, run.train(20).weights)
    assert run.stats.jumps and run.loss() < Run(plain=True).train(34).loss()


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize(
    ("kind", "owner", "name"),
    [
        ("auto", History, "record"),
        ("outer_nesterov", Bucket, "store_weights"),
        ("quasi_newton", Solver, "advance"),
        ("preconditioned", Batch, "correct"),
    ],
)
def test_an_interruption_between_passes_restarts_the_method_and_keeps_the_average(
    kind, owner, name, interruption
):
    run = Run(acceleration_type=kind).train(13)
    with patch.object(owner, name, side_effect=interruption), pytest.raises(interruption):
        run.train(1)
    history = json.loads(run.optimizer.state_dict()["param_groups"][0]["aadl_dist"])["history"]
    assert kind == "quasi_newton" or history["averaged"]
    fresh = Run(acceleration_type=kind).load(run.save())
    if kind != "preconditioned":  # whose factors outlast an interruption
        reset_history(fresh.optimizer)
    assert_near(run.train(12).weights, fresh.train(12).weights)
