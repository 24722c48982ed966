"""Exact resume through ZeRO's consolidation and torch.distributed.checkpoint."""

from contextlib import nullcontext
from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from layouts import (
    LAYOUTS,
    adam,
    build,
    load_into,
    load_with_dcp,
    my_data,
    outputs,
    problem,
    save_with_dcp,
    state_of,
    whole_weights,
)
from problems import Run, assert_near, assert_same, network, through_file
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from aadl_dist import averaged_weights
from aadl_dist.storage.shards import local_tensor
from benchmarks.ranks import run_on_ranks


def save_consolidated(run, folder):
    run.optimizer.consolidate_state_dict(0)
    if dist.get_rank() == 0:
        torch.save(run.save(), folder / "checkpoint.pt")


def load_consolidated(run, folder):
    run.load(torch.load(folder / "checkpoint.pt", weights_only=True))


def finish(run):
    with averaged_weights(run.optimizer):
        averaged = outputs(run)
    return [averaged, whole_weights(run.train(9)), torch.tensor(run.stats.jumps)]


def without_state(layout):
    model, _, data = LAYOUTS[layout](problem())
    return Run(model, lambda parameters: torch.optim.SGD(parameters, 0.02), data)


DCP, CONSOLIDATED = (save_with_dcp, load_with_dcp), (save_consolidated, load_consolidated)
ROUTES = {
    "zero": (lambda: build("zero"), *CONSOLIDATED),
    "oss": (lambda: build("oss"), *CONSOLIDATED),
    "ddp": (lambda: build("ddp"), *DCP),
    "fsdp2": (lambda: build("fsdp2"), *DCP),
    "fsdp2 without state": (lambda: without_state("fsdp2"), *DCP),
    "fsdp1": (lambda: build("fsdp1_full_shard"), *DCP),
    "fsdp1 with original parameters": (lambda: build("fsdp1_full_shard_orig"), *DCP),
}


@pytest.mark.parametrize("route", ROUTES)
def test_resume_is_exact_and_reshards_from_2_ranks_to_3(route, tmp_path):
    make, save, load = ROUTES[route]

    def resumed(_):
        run = make()
        load(run, tmp_path)
        return finish(run)

    def unbroken(rank):
        run = make().train(11)
        save(run, tmp_path)
        dist.barrier()
        expected = finish(run)
        assert_same(resumed(rank), expected)
        assert_same(expected, finish(make().train(11)))
        return expected

    expected = run_on_ranks(2, unbroken)[0]
    assert expected[2] > 4
    assert_near(run_on_ranks(3, resumed)[0], expected)


@pytest.mark.parametrize("layout", ["hsdp", "fsdp2_tensor_parallel"])
def test_resume_on_a_grid(layout, tmp_path):
    def job(_):
        run, resumed = build(layout).train(11), build(layout)
        save_with_dcp(run, tmp_path)
        load_with_dcp(resumed, tmp_path)
        assert_same(finish(resumed), finish(run))

    run_on_ranks(4, job)


def test_a_full_state_dict_resumes():
    def job(_):
        for kind, inside in product(("auto", "preconditioned", "quasi_newton"), (False, True)):
            run, resumed = (build("fsdp2", acceleration_type=kind) for _ in range(2))
            run.train(11)
            with averaged_weights(run.optimizer) if inside else nullcontext():
                state = through_file(state_of(run, full_state_dict=True))
            load_into(resumed, state, full_state_dict=True)
            assert_same(finish(resumed.train(1)), finish(run.train(1)))

    run_on_ranks(2, job)


def test_plain_and_accelerated_load_into_each_other(tmp_path):
    def job(_):
        for name, options in [("plain", {"plain": True}), ("ours", {})]:
            source = build("fsdp2", store_each_nth=5, **options).train(25)
            target = build("fsdp2", store_each_nth=5, plain=name == "ours")
            save_with_dcp(source, tmp_path / name)
            load_with_dcp(target, tmp_path / name, allow_partial_load=True)
            assert_same(target.train(4).weights, source.train(4).weights)

    run_on_ranks(2, job)


def test_a_history_that_was_dropped_restarts_with_one_warning():
    def job(_):
        run, resumed = build("fsdp2").train(11), build("fsdp2")
        state = state_of(run)
        for entry in state["optimizer"]["state"].values():
            del entry["aadl_dist_anchor"]
        with pytest.warns(RuntimeWarning, match="history restarts") as caught:
            load_into(resumed, state)
        assert len(caught) == 1
        moments = [
            [e["exp_avg"].to_local() for e in r.optimizer.state.values()] for r in (run, resumed)
        ]
        assert_same(*moments)
        return resumed.train(9).stats.jumps

    assert run_on_ranks(2, job) == [4, 4]


@pytest.mark.parametrize("layout", ["fsdp2", "fsdp1_full_shard", "fsdp1_shard_grad_op_orig"])
def test_each_rank_may_save_its_own_shards_after_an_evaluation(layout):
    def job(_):
        run, resumed = build(layout).train(11), build(layout)
        with torch.inference_mode(layout == "fsdp2"):
            with averaged_weights(run.optimizer):
                run.optimizer.state_dict()
            saved = run.optimizer.state_dict()
        outputs(run)
        resumed.load(run.save() | ({"optimizer": saved} if layout == "fsdp2" else {}))
        assert_same(finish(resumed), finish(run))

    run_on_ranks(2, job)


def test_fsdp1_scatters_a_checkpoint_with_buffer_averages_from_rank_0():
    def make():
        model = problem()
        model.register_buffer("scale", torch.ones(3, dtype=torch.float64))
        return build("fsdp1_full_shard", model, with_model=True)

    def job(rank):
        unbroken, resumed = make().train(11), make()
        full = through_file(
            FullyShardedDataParallel.full_optim_state_dict(unbroken.model, unbroken.optimizer)
        )
        resumed.model.load_state_dict(through_file(unbroken.model.state_dict()))
        resumed.optimizer.load_state_dict(
            FullyShardedDataParallel.scatter_full_optim_state_dict(
                None if rank else full, resumed.model
            )
        )
        assert_same(finish(resumed), finish(unbroken))

    run_on_ranks(2, job)


def test_one_rank_alone_may_read_the_state_dict_under_fsdp2():
    def job(rank):
        run = build("fsdp2").train(9)
        outputs(run)  # leaves the weights unsharded
        if rank == 0:
            run.optimizer.state_dict()
        return outputs(run.train(3))

    assert_near(run_on_ranks(2, job, timeout=30)[0], outputs(build().train(12)))


@pytest.mark.parametrize("route", ["ddp", "fsdp2", "fsdp2 without state"])
def test_dcp_loads_in_place_so_that_only_one_history_exists(route, tmp_path):
    make = ROUTES[route][0]

    def addresses(state):
        entries = state["optimizer"]["state"].values()
        return [local_tensor(entry["aadl_dist_row0"]).data_ptr() for entry in entries]

    def job(_):
        source = make().train(11)
        save_with_dcp(source, tmp_path)
        expected = finish(source)
        for run in (make(), make().train(17)):
            state = state_of(run)
            dcp.load(state, checkpoint_id=tmp_path)
            load_into(run, state)
            assert addresses(state) == addresses(state_of(run))
            assert_same(finish(run), expected)

    run_on_ranks(2, job)


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_a_state_dict_held_across_steps_is_not_trusted(layout):
    def job(_):
        run = without_state(layout).train(11)
        state = state_of(run)
        state["model"] = through_file(state["model"])
        load_into(run.train(10), state)
        with pytest.warns(RuntimeWarning, match="history restarts"):
            run.train(1)

    run_on_ranks(2, job)


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_a_partial_load_resumes_exactly_beside_an_unused_parameter(layout, tmp_path):
    def make():
        model = problem()
        model.unused = torch.nn.Parameter(torch.ones(4, dtype=torch.float64))
        if layout == "ddp":
            return Run(DistributedDataParallel(model, find_unused_parameters=True), adam, my_data())
        return build(layout, model)

    def job(_):
        source, run = make().train(7), make()
        save_with_dcp(source, tmp_path)
        load_with_dcp(run, tmp_path, allow_partial_load=True)
        with averaged_weights(run.optimizer), averaged_weights(source.optimizer):
            assert_same(whole_weights(run), whole_weights(source))
        assert_same(finish(run), finish(source))

    run_on_ranks(2, job)


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_a_ranks_own_file_holds_the_history_once(layout, tmp_path):
    def job(rank):
        run = build(layout, network(width=4000), precondition=False).train(7)
        torch.save(run.optimizer.state_dict(), tmp_path / str(rank))
        return (tmp_path / str(rank)).stat().st_size / run.stats.history_bytes

    # Beside the history's 11 copies, Adam has 2 and the marks take an eighth.
    assert run_on_ranks(2, job) == pytest.approx([13.125 / 11] * 2, abs=0.05)


@pytest.mark.parametrize("layout", ["zero", "fsdp2", "fsdp1_full_shard_orig"])
def test_every_type_resumes_the_raw_weights_from_inside_averaged_weights(layout, tmp_path):
    save, load = CONSOLIDATED if layout == "zero" else DCP

    def job(_):
        for kind in ("auto", "identity", "outer_nesterov", "quasi_newton", "preconditioned"):
            (folder := tmp_path / kind).mkdir(exist_ok=True)
            run, resumed = (build(layout, acceleration_type=kind) for _ in range(2))
            with averaged_weights(run.train(11).optimizer):
                save(run, folder)
            dist.barrier()
            load(resumed, folder)
            found, expected = finish(resumed.train(1)), finish(run.train(1))
            assert_same(found[1:], expected[1:])
            # A distributed checkpoint has only the blend of the average and the raw weights.
            torch.testing.assert_close(
                found[0], expected[0], rtol=0, atol=1e-14 * (load is load_with_dcp)
            )

    run_on_ranks(2, job)
