"""Resumes that are exact only because of a rule that is easy to lose."""

import copy

import torch
from problems import Run, adam, assert_same, flat, network
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from benchmarks.ranks import run_on_ranks


def test_a_checkpoint_that_is_loaded_under_autocast_resumes_exactly():
    def make():
        return Run(network(torch.float32), adam, acceleration_type="preconditioned")

    original, resumed = make().train(25), make()
    with torch.autocast("cpu"):
        resumed.load(original.save())
    assert_same(resumed.train(10).weights, original.train(10).weights)


def test_fsdp1_resumes_exactly_if_a_rank_holds_a_tiny_matrix():
    def job(rank):
        def make():
            torch.manual_seed(0)
            layers = nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2), nn.Linear(2, 8)
            model = FullyShardedDataParallel(
                nn.Sequential(*layers), use_orig_params=True, device_id=torch.device("cpu")
            )
            torch.manual_seed(rank)
            data = torch.randn(4, 2), torch.randn(4, 8)
            return Run(model, adam, data, acceleration_type="preconditioned", with_model=True)

        original, resumed = make().train(25), make()
        for new, old in zip(resumed.model.parameters(), original.model.parameters(), strict=True):
            new.data.copy_(old)
        resumed.optimizer.load_state_dict(copy.deepcopy(original.optimizer.state_dict()))
        weights = [flat(run.train(10).model.parameters()) for run in (resumed, original)]
        assert_same(*weights)
        return resumed.stats.preconditioned

    assert any(run_on_ranks(2, job))
