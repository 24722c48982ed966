"""Accelerate trains exactly as a bare loop does. The manual's snippets cover more."""

import pytest
import torch
from layouts import my_data
from problems import Run, adam, assert_near

import aadl_dist
from benchmarks.ranks import run_on_ranks


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("order", ["before", "after"])
def test_accelerate_before_or_after_prepare(order, ranks, monkeypatch):
    from accelerate import Accelerator

    def job(rank):
        for name, value in {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks}.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        accelerator = Accelerator(cpu=True)
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0)  # makes it cache `step`
        run = Run(optimizer=adam, data=my_data(), plain=order == "after")
        run.model, run.optimizer = accelerator.prepare(run.model, run.optimizer)
        if order == "after":
            assert aadl_dist.accelerate(run.optimizer, store_each_nth=2) is run.optimizer
        for _ in range(16):
            run.optimizer.zero_grad()
            accelerator.backward(run.loss())
            run.optimizer.step()
        return run.weights, run.stats.jumps

    expected = Run(optimizer=adam).train(16)
    assert_near(run_on_ranks(ranks, job), [(expected.weights, expected.stats.jumps)] * ranks)
    assert expected.stats.jumps > 3
