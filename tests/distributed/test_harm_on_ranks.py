"""The safeguards reach the one-process verdict on every rank."""

import pytest
import torch
from layouts import build, outputs
from problems import assert_near, assert_same

from aadl_dist import accelerate, reset_history, stats
from benchmarks.ranks import run_on_ranks


@pytest.mark.parametrize("layout", ["zero", "fsdp1_full_shard"])
def test_one_ranks_loss_takes_the_jump_back_on_all(layout):
    def train(layout, spoils):
        run = build(layout).train(8, with_closure=True)
        run.optimizer.step(lambda: run.closure() * (torch.nan if spoils else 1))
        return outputs(run.train(9)), run.stats.skipped["taken_back"]

    expected, _ = train(None, True)
    for found, taken_back in run_on_ranks(2, lambda rank: train(layout, rank == 1)):
        assert_near(found, expected)
        assert taken_back == 1


def test_a_rank_that_resets_alone_after_a_jump_still_joins_the_look():
    def job(rank):
        run = build("ddp").train(8)
        if rank:
            reset_history(run.optimizer)
        return run.train(12).weights, run.stats.jumps

    (first, jumps), (second, _) = run_on_ranks(2, job)
    assert_same(first, second)
    assert jumps > 1


def test_a_small_group_is_held_by_its_sums_over_the_ranks():
    def train(part):
        torch.manual_seed(0)
        curvature = torch.logspace(-1, -3, 12, dtype=torch.float64)[part]
        large = torch.linspace(2e3, 3e3, 12, dtype=torch.float64)[part].clone().requires_grad_()
        small = torch.full((12,), 5.0, dtype=torch.float64)[part].clone().requires_grad_()
        optimizer = accelerate(torch.optim.SGD([{"params": [large]}, {"params": [small]}], 1.0))
        for _ in range(120):
            large.grad = curvature * (large.detach() - 10)
            small.grad = small.detach() - 5 + 1e-3 * torch.randn(12)[part]
            optimizer.step()
        return large.detach(), small.detach(), stats(optimizer).jumps

    large, small, jumps = train(slice(None))
    parts = [slice(0, 5), slice(5, 12)]
    for part, found in zip(parts, run_on_ranks(2, lambda rank: train(parts[rank])), strict=True):
        assert_near(found, (large[part], small[part], jumps))
    assert jumps > 5
    assert_near(small, 5 + (small - 5).clamp(-5e-3, 5e-3))
