"""Under "quasi_newton", a layout changes only the factors of the weights that it cuts."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from layouts import (
    adam,
    build,
    load_with_dcp,
    problem,
    save_with_dcp,
    whole_weights,
)
from problems import Run, assert_near, assert_same, network, regression
from test_deepspeed import EngineRun, three_groups
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from aadl_dist import averaged_weights, check_replicas
from aadl_dist.distributed.layouts.base import Layout
from aadl_dist.methods.quasi_newton import dense, kronecker
from aadl_dist.storage.shards import Flat
from benchmarks.ranks import run_on_ranks

OPTIONS = {"acceleration_type": "quasi_newton", "store_each_nth": None}
STEPS = 30


def observe(run, steps=STEPS, **how):
    run.train(steps - run.stats.steps, **how)
    assert run.stats.regime == "descending" and run.stats.jumps >= steps // 3
    with averaged_weights(run.optimizer):
        accepted = whole_weights(run)
    return [whole_weights(run), accepted, torch.tensor(run.stats.jumps)]


def as_flat_shards(job):
    """One process with a diagonal initial inverse Hessian."""
    with (
        mock.patch.object(Layout, "flat", lambda *_: Flat([], 1)),
        mock.patch.object(dense, "is_matrix", lambda _: False),
    ):
        return job()


@pytest.fixture
def diagonal_factors(monkeypatch):
    """No cut changes those, so every layout then equals one process."""
    monkeypatch.setattr(kronecker, "LARGEST_BLOCK", 1)
    monkeypatch.setattr(kronecker, "lengths", lambda matrices: matrices.new_ones(()))
    monkeypatch.setattr(kronecker, "_weights", torch.ones_like)


def with_a_scale():
    """LayerNorm's gain is positive, and so bounded entry by entry."""
    model = problem()
    model[1] = nn.Sequential(nn.LayerNorm(8, dtype=torch.float64), nn.Tanh())
    model[1][0].weight.detach().fill_(0.05)
    return model


# On three ranks the shards are uneven, and those of the last layer are empty.
@pytest.mark.parametrize(
    ("size", "layouts", "model"),
    [
        (3, ["ddp", "zero", "fsdp2"], with_a_scale),
        (4, ["hsdp", "tensor_parallel"], problem),
    ],
)
@pytest.mark.usefixtures("diagonal_factors")
def test_layouts_equal_one_process(size, layouts, model):
    """It starts with whitened pairs, and goes on with the dense matrix."""

    def job(_):
        runs = {layout: build(layout, model(), **OPTIONS) for layout in layouts}
        observed = {layout: observe(run, with_closure=True) for layout, run in runs.items()}
        for run in runs.values():
            check_replicas(run.optimizer)
        return observed

    first, *others = run_on_ranks(size, job)
    expected = observe(build(None, model(), **OPTIONS), with_closure=True)
    assert_near(first, dict.fromkeys(layouts, expected))
    assert_same(others, [first] * len(others))


@pytest.mark.parametrize("dense_limit", [None, 0])
def test_whole_weights_equal_one_process_and_cut_ones_gain_about_as_much(dense_limit):
    def train(layout):
        return build(layout, dense_limit=dense_limit, **OPTIONS).train(STEPS, with_closure=True)

    def job(_):
        runs = map(train, ("zero", "fsdp2", "fsdp2_tensor_parallel"))
        return [(whole_weights(run), run.stats.loss) for run in runs]

    (whole, *cut), alone = run_on_ranks(4, job)[0], train(None)
    assert_near(whole[0], alone.weights)
    assert max(loss for _, loss in cut) < 4 * alone.stats.loss < build().train(STEPS).loss()


def test_flat_shards_with_replicas_equal_one_process_with_a_diagonal_start():
    def train(layout=None):
        return observe(build(layout, network(width=6), **OPTIONS), 10)

    assert_near(run_on_ranks(4, lambda _: train("fsdp1_hybrid_shard"))[0], as_flat_shards(train))


@pytest.mark.usefixtures("diagonal_factors")
def test_all_ranks_fall_back_on_clipped_values_where_one_process_does():
    def train(layout):
        run = build(layout, **OPTIONS)
        with pytest.warns(RuntimeWarning, match="is clipped"):
            for _ in range(60):
                run.closure()
                for parameter in run.model.parameters():
                    parameter.grad.clamp_(-1e-3, 1e-3)
                run.optimizer.step()
        return [whole_weights(run), torch.tensor(run.stats.skipped["no_gradient"])]

    found = run_on_ranks(3, lambda _: [train("zero"), train("fsdp2")])
    assert_near(found, [[train(None)] * 2] * 3)


@pytest.mark.usefixtures("diagonal_factors")
def test_decoupled_decay_equals_one_process():
    def train(layout):
        run = build(layout, **OPTIONS)
        run.optimizer.param_groups[0].update(weight_decay=0.1, decoupled_weight_decay=True)
        return observe(run, 15, with_closure=True)

    found = run_on_ranks(3, lambda _: [train("zero"), train("fsdp2")])
    assert_near(found, [[train(None)] * 2] * 3)


def test_ranks_and_groups_that_hold_nothing():
    def train(layout):
        model = problem()
        model[:4].requires_grad_(False)
        return observe(build(layout, model, **OPTIONS), 10)

    found = run_on_ranks(3, lambda _: [train("oss"), train("fsdp2")])
    assert_near(found[-1], [train(None)] * 2)


def test_deepspeed_equals_one_process_with_a_diagonal_start(tmp_path):
    def one_process():
        data = regression(torch.float32)
        return observe(Run(network(torch.float32), three_groups, data, **OPTIONS), 14)

    def job(_):
        run, resumed = EngineRun(2, **OPTIONS).train(9), EngineRun(2, **OPTIONS)
        run.engine.save_checkpoint(tmp_path)
        resumed.engine.load_checkpoint(tmp_path)
        assert_same(observe(resumed, 14), observed := observe(run, 14))
        return observed

    first, second = run_on_ranks(2, job)
    # Its master weights are float32.
    torch.testing.assert_close(first, as_flat_shards(one_process), rtol=0, atol=1e-3)
    assert_same(second, first)


def test_replicas_stay_equal_when_hosts_round_differently():
    def job(rank):
        product = torch.bmm
        with mock.patch("torch.bmm", lambda *pair: product(*pair) * (1 + rank * 1e-13)):
            run = build("ddp", **OPTIONS)
            observed = observe(run)
        check_replicas(run.optimizer)
        return observed

    assert_same(*run_on_ranks(2, job))


def test_a_loss_that_is_nan_on_one_rank_is_refused_by_all():
    def job(rank):
        run = build("zero", **OPTIONS).train(15, with_closure=True)
        refused = run.stats.skipped.get("refused", 0)
        run.optimizer.step(lambda: run.closure() * (torch.nan if rank else 1))
        assert run.stats.skipped["refused"] == refused + 1
        return observe(run, with_closure=True)

    assert_same(*run_on_ranks(2, job))


@pytest.mark.usefixtures("diagonal_factors")
def test_partial_gradients_of_sequence_parallel():
    def train(split):
        torch.manual_seed(2)
        model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).double()
        inputs = targets = torch.randn(3, 6, 4, dtype=torch.float64)
        if split:
            plan = {"0": SequenceParallel(), "1": ColwiseParallel(input_layouts=Shard(1))}
            parallelize_module(
                model, init_device_mesh("cpu", (2,)), plan | {"3": RowwiseParallel()}
            )
            inputs = inputs.chunk(2, 1)[dist.get_rank()]
        optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
        return observe(Run(model, optimizer, (inputs, targets), **OPTIONS), 15)

    assert_near(run_on_ranks(2, lambda _: train(True))[0], train(False))


def test_ranks_that_step_different_tensors_as_pipeline_stages_do():
    def job(rank):
        run = Run(
            optimizer=lambda parameters: adam([*parameters][2:] if rank else [*parameters][:2]),
            **OPTIONS,
        )
        for _ in range(15):
            run.model.zero_grad()
            run.train(1)
            for index, parameter in enumerate(run.model.parameters()):
                dist.broadcast(parameter.detach(), int(index >= 2))
        return run.weights

    assert_near(run_on_ranks(2, job)[0], Run(optimizer=adam, **OPTIONS).train(15).weights)


def save_consolidated(run, folder):
    run.optimizer.consolidate_state_dict(0)
    if dist.get_rank() == 0:
        folder.mkdir()
        torch.save(run.save(), folder / "checkpoint.pt")


def load_consolidated(run, folder):
    run.load(torch.load(folder / "checkpoint.pt", weights_only=True))


def test_a_resume_without_the_history_goes_on_from_the_accepted_point(tmp_path):
    def job(_):
        run, resumed = (build("zero", save_history=False, **OPTIONS) for _ in range(2))
        save_consolidated(run.train(9), tmp_path / "run")
        dist.barrier()
        load_consolidated(resumed, tmp_path / "run")
        with averaged_weights(run.optimizer):
            assert_same(resumed.train(1).weights, run.weights)

    run_on_ranks(2, job)


def test_resume_is_exact_and_reshards_from_2_ranks_to_3(tmp_path):
    routes = dict.fromkeys(["fsdp2", "fsdp1_full_shard_orig"], (save_with_dcp, load_with_dcp))
    routes["zero"] = save_consolidated, load_consolidated

    def resumed(_):
        runs = {layout: build(layout, with_a_scale(), **OPTIONS) for layout in routes}
        for layout, run in runs.items():
            routes[layout][1](run, tmp_path / layout)
        return {layout: observe(run, 13) for layout, run in runs.items()}

    def unbroken(rank):
        expected = {}
        for layout, (save, _) in routes.items():
            run = build(layout, with_a_scale(), **OPTIONS).train(9)
            save(run, tmp_path / layout)
            expected[layout] = observe(run, 13)
        dist.barrier()
        assert_same(resumed(rank), expected)
        return expected

    expected = run_on_ranks(2, unbroken)[0]
    resharded = run_on_ranks(3, resumed)[0]
    # The factors of rows that are cut anew start again, so FSDP2 only goes on from the same point.
    assert (
        resharded.pop("fsdp2")[1] - (fsdp2 := expected.pop("fsdp2")[1])
    ).norm() < fsdp2.norm() / 3
    assert_near(resharded, expected)
