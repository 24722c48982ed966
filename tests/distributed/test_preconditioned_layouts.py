"""Each matrix has one owner, which changes neither the moves nor what a checkpoint holds."""

import pytest
import torch
import torch.distributed as dist
from layouts import build, load_with_dcp, my_data, save_with_dcp, whole_weights
from problems import Run, assert_near, assert_same
from test_communication import log_collectives
from test_layouts import assert_all_match, observe
from test_quasi_newton_layouts import load_consolidated, save_consolidated
from torch import nn

from aadl_dist import check_replicas
from benchmarks.ranks import run_on_ranks

KIND = {"acceleration_type": "preconditioned"}


def deep():
    torch.manual_seed(0)
    hidden = [layer for _ in range(6) for layer in (nn.Linear(12, 12), nn.Tanh())]
    return nn.Sequential(nn.Linear(5, 12), *hidden, nn.Linear(12, 1)).double()


@pytest.mark.parametrize(
    ("size", "layouts"),
    [
        (3, ["ddp", "zero", "oss", "fsdp2"]),
        (4, ["hsdp", "tensor_parallel", "fsdp2_tensor_parallel"]),
    ],
)
def test_layouts_equal_one_process(size, layouts):
    found = run_on_ranks(size, lambda _: [observe(layout, **KIND) for layout in layouts])
    assert_all_match(found, [observe(None, **KIND)] * len(layouts))


def test_ranks_divide_the_work_and_the_memory_in_a_few_collectives():
    def costs(layout, **options):
        run = build(layout, deep(), store_each_nth=10, **KIND | options).train(3)
        run.closure()
        with torch.profiler.profile(record_shapes=True) as profile, log_collectives() as log:
            run.optimizer.step()  # it learns, and renews the bases
        solved = sum(
            e.input_shapes[0][0] for e in profile.events() if e.name == "aten::linalg_eigh"
        )
        vectors = run.optimizer._aadl_dist.run.memory.vectors
        factors = run.stats.history_bytes - 3 * sum(8 * bucket.size for bucket in vectors.buckets)
        return solved, factors, sum(name == "all_to_all_single" for name, _ in log)

    def job(_):
        unsaved = costs("ddp", save_history=False)
        return {"unsaved": unsaved} | {name: costs(name) for name in ("ddp", "zero", "fsdp2")}

    (solved, factors, _), found = costs(None), run_on_ranks(3, job)
    for name, exchanges in {"unsaved": 1, "ddp": 2, "zero": 0, "fsdp2": 5}.items():
        solves, sizes, counts = zip(*(rank[name] for rank in found), strict=True)
        assert (sum(solves), max(solves), set(counts)) == (solved, 6, {exchanges}), name
        # For a checkpoint, DDP's first rank keeps all factors, and each of FSDP2's a third.
        assert max(sizes[name == "ddp" :]) < (0.65 if name == "fsdp2" else 0.4) * factors, name


def test_resume_is_exact_and_reshards_from_2_ranks_to_3(tmp_path):
    def save_on_the_first_rank(run, folder):
        if dist.get_rank() == 0:
            folder.mkdir()
            torch.save(run.save(), folder / "checkpoint.pt")

    routes = {
        "ddp": (save_with_dcp, load_with_dcp),
        "ddp, one file": (save_on_the_first_rank, load_consolidated),
        "zero": (save_consolidated, load_consolidated),
        "fsdp2": (save_with_dcp, load_with_dcp),
    }

    def resumed(_):
        runs = {name: build(name.split(",")[0], **KIND) for name in routes}
        for name, run in runs.items():
            routes[name][1](run, tmp_path / name)
        return [whole_weights(run.train(10)) for run in runs.values()]

    def unbroken(rank):
        runs = {name: build(name.split(",")[0], **KIND).train(13) for name in routes}
        for name, run in runs.items():
            routes[name][0](run, tmp_path / name)
        dist.barrier()
        assert_same(resumed(rank), expected := [whole_weights(r.train(10)) for r in runs.values()])
        return expected

    expected = run_on_ranks(2, unbroken)[0]
    assert_near(run_on_ranks(3, resumed)[0], expected)


def test_a_later_replicas_file_lacks_the_factors_and_says_so():
    def job(rank):
        saved = [build("ddp", **KIND).train(9).save()]
        dist.broadcast_object_list(saved, 1)
        run = build("ddp", **KIND).load(saved[0])
        if rank == 0:
            with pytest.warns(RuntimeWarning, match="only the first rank's holds them all"):
                run.train(1)
        check_replicas(run.train(14 + rank).optimizer)

    run_on_ranks(2, job)


def test_flat_shards_are_refused_with_what_to_use():
    def job(_):
        with pytest.raises(ValueError, match=r"flat shards.*fully_shard.*ZeroRedundancyOptimizer"):
            build("fsdp1_full_shard_orig", **KIND)

    run_on_ranks(2, job)


def test_under_local_sgd_each_replica_preconditions_its_own_steps():
    def job(_):
        run, alone = (
            Run(data=my_data(), **KIND, **o) for o in ({"local_sgd": True}, {"distributed": False})
        )
        for _ in range(6):
            dist.all_reduce(total := alone.train(2).weights)
            torch.nn.utils.vector_to_parameters(total / 2, alone.model.parameters())
        assert_near(run.train(12).weights, alone.weights)
        return run.weights

    assert_same(*run_on_ranks(2, job))
