"""Packed projections, local SGD over shards, and unknowns that are split by hand."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from layouts import adam, fsdp2, grid, load_into, my_data, problem, state_of, whole_weights
from problems import Run, assert_near, assert_same, flat, regression
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from aadl_dist import accelerate, averaged_weights, check_replicas, stats, sync_replicas
from aadl_dist.methods.presets import PRESETS
from benchmarks.ranks import run_on_ranks

pytestmark = pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 needs GPUs there")


def test_a_packed_projection_on_a_2_d_mesh_trains_as_its_parts_would():
    """The ranks hold the same numbers, however the placement says that they interleave."""

    def fit(kind, placements):
        torch.manual_seed(dist.get_rank())
        start, goal = torch.randn(2, 4, 6, dtype=torch.float64)
        curvature = torch.rand_like(goal) + 0.1
        weight = nn.Parameter(DTensor.from_local(start, mesh, placements))
        optimizer = torch.optim.SGD([weight], 0.01, foreach=False)
        if kind:
            accelerate(optimizer, kind)
        for _ in range(20 if kind == "quasi_newton" else 90):
            gradient = curvature * (weight.detach().to_local() - goal)
            weight.grad = DTensor.from_local(gradient, mesh, placements)
            optimizer.step()
        dist.all_reduce(error := (weight.detach().to_local() - goal).square().sum())
        return error

    def job(_):
        nonlocal mesh
        mesh, packed = grid("dp", "tp"), _StridedShard(0, split_factor=2)
        plain = fit(None, [Shard(1), Shard(0)])
        for kind in (kind for kind in PRESETS if kind != "identity"):
            errors = [fit(kind, [Shard(1), each]) for each in (packed, Shard(0))]
            assert_near(*errors)
            assert errors[0] < 0.9 * plain, kind

    mesh = None
    run_on_ranks(4, job)


def local_run(sharded, kind="outer_nesterov", **options):
    """Two replicas, each on its own half of the data, and each sharded over half of the ranks."""
    model, mesh = (
        problem(),
        init_device_mesh(
            "cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("replica", "shard")
        ),
    )
    if sharded:
        model = fsdp2(model, mesh["shard"])[0]
    data = regression(part=mesh["replica"].get_local_rank(), parts=2)
    settings = {"acceleration_type": kind, "local_sgd": True, "store_each_nth": 5}
    run = Run(model, adam, data, **settings | options)
    run.group = mesh["shard"].get_group()
    return run


@pytest.mark.parametrize(
    ("kind", "options"), [("outer_nesterov", {}), ("auto", {"sync_frequency": 2})]
)
def test_local_sgd_over_fsdp2_equals_that_over_whole_replicas(kind, options):
    def train(sharded):
        run = local_run(sharded, kind, **options).train(43)
        with averaged_weights(run.optimizer):
            shown = whole_weights(run)
        sync_replicas(run.optimizer, mean=True)
        check_replicas(run.optimizer)
        assert run.stats.jumps > 2
        return shown, whole_weights(run)

    expected = run_on_ranks(2, lambda _: train(False))[0]
    assert_near(run_on_ranks(6, lambda _: train(True)), [expected] * 6)


def test_diloco_over_fsdp2_preconditions_gains_and_resumes_between_two_syncs(tmp_path):
    def job(rank):
        run, resumed = (local_run(True, precondition=True) for _ in range(2))
        place = {"checkpoint_id": tmp_path / str(rank // 2), "process_group": run.group}
        dcp.save(state_of(run.train(63)), **place)
        dcp.load(state := state_of(resumed), **place)
        load_into(resumed, state)
        assert_same(whole_weights(resumed.train(27)), weights := whole_weights(run.train(27)))
        assert run.stats.preconditioned
        assert run.loss() < local_run(True, "identity").train(120).loss()
        return weights

    first, *others = run_on_ranks(4, job)
    assert_same(others, [first] * 3)


def test_local_sgd_needs_several_replicas():
    def job(_):
        model = fully_shard(problem(), mesh=init_device_mesh("cpu", (2,)))
        with pytest.raises(ValueError, match=r"local_sgd must be.*several replicas"):
            Run(model, adam, my_data(), local_sgd=True)

    run_on_ranks(2, job)


@pytest.mark.parametrize("kind", ["anderson", "auto", "quasi_newton"])
def test_unknowns_that_are_split_over_ranks_and_start_at_0_are_not_taken_for_replicas(kind):
    def solve(part):
        slopes, goal = (
            torch.linspace(0.02, 0.4, 6).double()[part],
            torch.arange(2.0, 8).double()[part],
        )
        weight = torch.zeros_like(goal, requires_grad=True)
        optimizer = accelerate(torch.optim.SGD([weight], 1.0), kind, store_each_nth=1)
        for _ in range(60):
            weight.grad = slopes * (weight.detach() - goal)
            optimizer.step()
        assert stats(optimizer).jumps
        return weight.detach()

    found = flat(run_on_ranks(2, lambda rank: solve(slice(3 * rank, 3 * rank + 3))))
    torch.testing.assert_close(found, torch.arange(2.0, 8).double(), rtol=0, atol=1e-2)
