"""Each rank whitens the rows that it holds, and ranks talk only at a refresh or a sync."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from layouts import build, load_with_dcp, my_data, save_with_dcp, whole_weights
from problems import Run, adam, assert_near, assert_same, flat, network
from test_communication import log_collectives
from test_layouts import assert_all_match, observe
from test_quasi_newton_layouts import load_consolidated, save_consolidated

from aadl_dist import averaged_weights, check_replicas
from benchmarks.ranks import run_on_ranks

KIND = {"acceleration_type": "preconditioned"}


def test_layouts_that_keep_weights_whole_equal_one_process():
    layouts = ["ddp", "zero", "oss"]
    found = run_on_ranks(3, lambda _: [observe(layout, **KIND) for layout in layouts])
    assert_all_match(found, [observe(None, **KIND)] * len(layouts))


@pytest.mark.parametrize(
    ("layout", "size"),
    [
        ("fsdp2", 3),
        ("hsdp", 4),
        ("tensor_parallel", 4),
        ("fsdp2_tensor_parallel", 4),
        ("fsdp1_full_shard", 3),
        ("fsdp1_full_shard_orig", 3),
        ("fsdp1_hybrid_shard_orig", 4),
        ("fsdp1_no_shard_orig", 2),
    ],
)
def test_layouts_that_cut_weights_gain_and_keep_replicas_equal(layout, size):
    def job(_):
        run = build(layout, store_each_nth=None, **KIND).train(120)
        check_replicas(run.optimizer)
        return whole_weights(run)

    first, *others = run_on_ranks(size, job)
    assert_same(others, [first] * len(others))
    torch.nn.utils.vector_to_parameters(first, (run := build(plain=True)).model.parameters())
    assert run.loss() < build(plain=True).train(145).loss()


def test_only_a_refresh_or_a_sync_communicates():
    def calls(layout):
        run, found = build(layout, store_each_nth=None, **KIND).train(20), {}
        for step in range(21, 41):
            run.closure()
            with log_collectives() as log:
                run.optimizer.step()
            found |= {step: [name for name, _ in log]} if log else {}
        return found

    ddp, fsdp2 = run_on_ranks(2, lambda _: [calls("ddp"), calls("fsdp2")])[0]
    assert ddp == {30: ["all_gather"], 40: ["all_gather", "all_gather"]}
    assert fsdp2 == {30: ["all_gather"], 40: ["all_gather", "all_reduce", "all_gather"]}


def test_resume_is_exact_and_reshards_from_2_ranks_to_3(tmp_path):
    def save_on_the_first_rank(run, folder):
        if dist.get_rank() == 0:
            folder.mkdir()
            torch.save(run.save(), folder / "checkpoint.pt")

    routes = {
        "ddp": (save_with_dcp, load_with_dcp),
        "ddp, one file": (save_on_the_first_rank, load_consolidated),
        "zero": (save_consolidated, load_consolidated),
        **dict.fromkeys(
            ["fsdp2", "fsdp1_full_shard", "fsdp1_full_shard_orig"], (save_with_dcp, load_with_dcp)
        ),
    }

    def onwards(run):
        with averaged_weights(run.optimizer):
            shown = whole_weights(run)
        start = whole_weights(run)
        return shown, whole_weights(run.train(10)) - start

    def resumed(_):
        runs = {name: build(name.split(",")[0], **KIND) for name in routes}
        for name, run in runs.items():
            routes[name][1](run, tmp_path / name)
        return list(map(onwards, runs.values()))

    def unbroken(rank):
        runs = {name: build(name.split(",")[0], **KIND).train(15) for name in routes}
        for name, run in runs.items():
            routes[name][0](run, tmp_path / name)
        dist.barrier()
        assert_same(resumed(rank), expected := list(map(onwards, runs.values())))
        return expected

    expected, found = run_on_ranks(2, unbroken)[0], run_on_ranks(3, resumed)[0]
    for name, (shown, move), (expected_shown, expected_move) in zip(
        routes, found, expected, strict=True
    ):
        assert_near(shown, expected_shown)
        if "fsdp" in name:  # the factors of rows that are cut anew start again
            assert torch.cosine_similarity(move, expected_move, 0) > 0.8
        else:
            assert_near(move, expected_move)


def test_replicas_that_round_differently_are_made_equal_and_go_on_plainly():
    def job(rank):
        product, run = torch.baddbmm, build("ddp", **KIND)
        with (
            mock.patch("torch.baddbmm", lambda *a, **k: product(*a, **k).add_(rank * 1e-12)),
            pytest.warns(RuntimeWarning, match="round matrix products differently"),
        ):
            run.train(12)
        check_replicas(run.optimizer)
        plain = build("ddp", plain=True).load(run.save())
        assert_same(run.train(5).weights, plain.train(5).weights)

    run_on_ranks(2, job)


def test_ranks_that_train_models_of_their_own_are_never_overwritten():
    def job(_):
        with pytest.warns(RuntimeWarning, match="distributed=False") as caught:
            weights = Run(data=my_data(), **KIND).train(12).weights
        assert "sync_replicas" not in str(caught[0].message)
        return weights

    assert not torch.allclose(*run_on_ranks(2, job))


def test_with_outer_nesterov_it_is_diloco_over_a_preconditioned_optimizer_and_resumes():
    options = {"optimizer": adam, "store_each_nth": 5}
    diloco = {"outer_lr": 0.7, "outer_momentum": 0.6, "local_sgd": True, "precondition": True}

    def job(_):
        def ours():
            return Run(data=my_data(), acceleration_type="outer_nesterov", **options, **diloco)

        inner, shared = Run(data=my_data(), distributed=False, **KIND, **options), network()
        outer = torch.optim.SGD(shared.parameters(), 0.7, 0.6, nesterov=True)
        for _ in range(13):
            pairs = list(zip(shared.parameters(), inner.train(5).model.parameters(), strict=True))
            for anchor, weight in pairs:
                dist.all_reduce(total := weight.detach().clone())
                anchor.grad = anchor.detach() - total / 2
            outer.step()
            inner.model.load_state_dict(shared.state_dict())
        run = ours().train(33)
        resumed = ours().load(run.save())
        assert_same(resumed.train(32).weights, run.train(32).weights)
        assert_near(run.weights, flat(shared.parameters()))
        assert run.stats.preconditioned == 2
        return run.weights

    assert_same(*run_on_ranks(2, job))
