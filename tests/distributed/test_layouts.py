"""The layout does not change the mathematics."""

import pytest
import torch
import torch.distributed as dist
from layouts import FSDP1, LAYOUTS, STEPS, adam, build, my_data, outputs, problem, whole_weights
from problems import Run, assert_near, assert_same, flat, network, regression, rising_loss
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

from aadl_dist import averaged_weights, check_replicas
from aadl_dist.methods.presets import PRESETS
from benchmarks.ranks import run_on_ranks

RIDGE = {"reg_acc": 1e-3, "relaxation": 0.8}
SCENARIOS = {
    "defaults": {},
    "qr": {"acceleration_type": "anderson", **RIDGE},
    "gram": {"acceleration_type": "anderson_normal_equation", "sync_frequency": 2, **RIDGE},
    "trial": {"safeguard": "loss"},
    "closure": {"safeguard": True},
}
# Every other type with its defaults. The two that whiten have files of their own, for flat shards.
COVERED = {"auto", "anderson", "anderson_normal_equation", "quasi_newton", "preconditioned"}
SCENARIOS |= {kind: {"acceleration_type": kind} for kind in PRESETS if kind not in COVERED}
GRIDS = ["hsdp", "tensor_parallel", "fsdp2_tensor_parallel", *(n for n in FSDP1 if "hybrid" in n)]
CASES = [(layout, 4 if layout in GRIDS else 3) for layout in LAYOUTS]
CASES += [("zero", 1), ("fsdp2", 1)]
# They differ from another row only in when weights are gathered, which a trial exercises.
VARIANTS = {"oss", *FSDP1} - {"fsdp1_full_shard_orig", "fsdp1_hybrid_shard"}


def observe(layout, name="defaults", **options):
    run = build(layout, **SCENARIOS[name] | options).train(
        STEPS + 1, with_closure=name == "closure"
    )
    raw = outputs(run)
    with averaged_weights(run.optimizer):
        averaged = outputs(run)
    assert not torch.equal(averaged, raw)
    assert_same(outputs(run), raw)
    run.train(1, with_closure=name == "closure")
    assert run.stats.jumps >= 3 or run.stats.regime == "off"
    if layout:
        check_replicas(run.optimizer)
    return [whole_weights(run), averaged, torch.tensor(run.stats.jumps)]


def observe_moving_average(layout):
    run = build(layout, acceleration_type="identity", average=True)
    inputs, targets = run.data
    for step in range(STEPS):
        run.data = inputs, targets + 10 * (-1) ** (step // 2) * inputs[:, step % 5, None]
        run.train(1)
    assert run.stats.averages
    return whole_weights(run)


def forbid_gather_and_scatter():
    def refuse(*_, **__):
        raise AssertionError("gather and scatter must not be used")

    dist.gather = dist.gather_object = dist.scatter_object_list = refuse


def assert_all_match(results, expected):
    assert_near(results[0], expected)
    for result in results[1:]:
        assert_same(result, results[0])


@pytest.mark.parametrize(("layout", "size"), CASES)
def test_equals_the_one_process_run(layout, size):
    is_variant = layout in VARIANTS or size == 1

    def everything(layout):
        if is_variant:
            return observe(layout, "trial")
        if size == 4:  # a grid adds only replicas of shards, which all types count alike
            return [observe(layout, name) for name in ("qr", "trial")]
        return [*(observe(layout, name) for name in SCENARIOS), observe_moving_average(layout)]

    def job(_):
        forbid_gather_and_scatter()
        rejecting, rising = (
            build(layout, safeguard=lambda: (rejecting.loss(), rising())[1]),
            rising_loss(),
        )
        assert rejecting.train(10).stats.skipped["rejected"] == 2
        assert_same(outputs(rejecting), outputs(build(layout, plain=True).train(10)))
        return everything(layout)

    assert_all_match(run_on_ranks(size, job), everything(None))


@pytest.mark.parametrize(("layout", "size"), [("zero", 8), ("fsdp2", 8)])
def test_more_ranks_than_rows_or_tensors(layout, size):
    results = run_on_ranks(size, lambda _: observe(layout, "qr"))
    assert_all_match(results, observe(None, "qr"))


@pytest.mark.parametrize("layout", ["ddp", "zero", "fsdp2"])
def test_a_group_added_mid_run(layout):
    def train(layout):
        model, make, data = LAYOUTS[layout](problem()) if layout else (problem(), adam, None)
        parameters = list(model.parameters())
        run = Run(model, make(parameters[:5]), data, **SCENARIOS["qr"]).train(9)
        model.zero_grad()
        run.optimizer.add_param_group({"params": parameters[5:]})
        assert run.train(STEPS).stats.jumps > 2 + 3
        return run.weights

    assert_all_match(run_on_ranks(3, lambda _: train(layout)), train(None))


def test_each_rank_stores_only_what_it_steps():
    def job(_):
        return [
            build(layout, precondition=False).train(2).stats.history_bytes
            for layout in ("zero", "fsdp2")
        ]

    whole = build(precondition=False).train(2).stats.history_bytes
    assert torch.tensor(run_on_ranks(3, job)).sum(0).tolist() == [whole, whole]


def test_sub_groups_train_models_of_their_own():
    def train(seed, group=None):
        model, data = problem(), regression()
        nn.init.constant_(model[0].bias, seed)
        if group:
            model, data = DistributedDataParallel(model, process_group=group), my_data(group)
        return (
            Run(model, adam, data, process_group=group, **SCENARIOS["qr"])
            .train(STEPS + 2 * seed)
            .weights
        )

    def job(rank):
        groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
        return train(rank % 2, groups[rank % 2])

    results = run_on_ranks(4, job)
    for seed in (0, 1):
        assert_all_match(results[seed::2], train(seed))


@pytest.mark.skipif(torch.__version__ < "2.10", reason="its pipeline schedules abort on gloo")
@pytest.mark.parametrize("name", ["defaults", "qr", "trial"])
def test_pipeline_stages_of_equal_shapes(name):
    def stages():
        torch.manual_seed(0)
        return nn.Sequential(
            *(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(2))
        ).double()

    def job(rank):
        module = stages()[rank]
        inputs, targets = regression()
        stage = PipelineStage(module, rank, 2, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, 2, lambda y, target: (y - target).square().mean())

        def loss():
            """Only the last stage has one."""
            if rank == 0:
                return dist.send(module(inputs), 1)
            hidden = torch.empty_like(inputs)
            dist.recv(hidden, 0)
            return (module(hidden) - targets).square().mean()

        run = Run(module, adam, **({"safeguard": loss} if name == "trial" else SCENARIOS[name]))
        for _ in range(STEPS + 1):
            run.optimizer.zero_grad()
            schedule.step(inputs) if rank == 0 else schedule.step(target=targets)
            run.optimizer.step()
        with averaged_weights(run.optimizer):
            averaged = run.weights
        return run.weights, averaged

    weights, averaged = zip(*run_on_ranks(2, job), strict=True)
    expected = Run(stages(), adam, **SCENARIOS[name]).train(STEPS + 1)
    assert expected.stats.jumps > 3
    assert_near(flat(weights), expected.weights)
    with averaged_weights(expected.optimizer):
        assert_near(flat(averaged), expected.weights)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="even its plain SGD parts from one process")
def test_sequence_parallel_whose_gradients_are_partial_sums():
    def train(split):
        torch.manual_seed(2)
        model = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 6)).double()
        inputs = torch.randn(4, 8, 6, dtype=torch.float64)
        targets = inputs.sin()
        if split:
            plan = [SequenceParallel(), ColwiseParallel(input_layouts=Shard(1)), RowwiseParallel()]
            parallelize_module(
                model, init_device_mesh("cpu", (2,)), dict(zip("013", plan, strict=True))
            )
            inputs = inputs.chunk(2, 1)[dist.get_rank()]
        optimizer = torch.optim.SGD(model.parameters(), 0.2, momentum=0.5, foreach=False)
        run = Run(model, optimizer, (inputs, targets)).train(50)
        assert run.stats.jumps > 10
        return run.weights

    assert_near(run_on_ranks(2, lambda _: train(True))[0], train(False))


def test_another_fsdp_model_stays_unsharded():
    def job(_):
        teacher = fully_shard(network(seed=3), mesh=init_device_mesh("cpu", (2,)))
        teacher.unshard()
        assert build("fsdp2", safeguard="loss").train(10).stats.jumps
        return isinstance(teacher[0].weight, DTensor)

    assert run_on_ranks(2, job) == [False, False]
