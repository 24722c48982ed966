"""DeepSpeed's real engine."""

import os
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
from layouts import ADAM, my_data
from problems import Run, assert_same, network, regression, rising_loss

from aadl_dist import accelerate, averaged_weights, check_replicas, sync_replicas
from benchmarks.ranks import run_on_ranks

OFFLOAD = {
    "zero_optimization": {"offload_optimizer": {"device": "cpu"}},
    "zero_force_ds_cpu_optimizer": False,
}
BFLOAT16 = {"bf16": {"enabled": True}}
# Several master shards in a group, and parameters that are gathered for each use.
SUB_GROUPS = {"zero_optimization": {"sub_group_size": 9, "stage3_param_persistence_threshold": 0}}
RIDGE = {"acceleration_type": "anderson", "reg_acc": 1e-3, "relaxation": 0.8}
# The stage, further configuration, whether to accelerate late, and our options.
SCENARIOS = [
    (0, {}, False, {}),
    (1, {}, False, {"safeguard": "loss"}),
    (2, {}, True, RIDGE),
    (2, {"gradient_accumulation_steps": 2, **OFFLOAD}, True, {}),
    (3, {}, False, {"safeguard": "loss"}),
    (3, SUB_GROUPS, True, RIDGE),
    (3, OFFLOAD, True, {"acceleration_type": "outer_nesterov"}),
]


def three_groups(parameters):
    """The last is too small to give every rank a part, and begins as zeros."""
    *weights, bias = parameters
    torch.nn.init.zeros_(bias)
    groups = [{"params": weights[:2]}, {"params": weights[2:], "lr": 0.001}, {"params": [bias]}]
    return torch.optim.Adam(groups, **ADAM)


class EngineRun(Run):
    """`late` accelerates DeepSpeed's wrapper; otherwise its client, before `initialize`."""

    def __init__(self, stage, config=None, late=False, plain=False, prepare=id, **options):
        os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(dist.get_rank()))
        import deepspeed

        # A faster all_reduce, which would take a compiler and half a minute to build.
        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
        super().__init__(network(torch.float32), three_groups, plain=plain or late, **options)
        prepare(self)
        settings = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0, **(config or {})}
        settings["zero_optimization"] = {"stage": stage, **settings.get("zero_optimization", {})}
        self.engine, wrapper, _, _ = deepspeed.initialize(
            model=self.model, optimizer=self.optimizer, config=settings
        )
        self.data = [tensor.to(self.model[0].weight.dtype) for tensor in my_data()]
        if late:
            assert accelerate(wrapper, store_each_nth=2, **options) is wrapper

    @property
    def weights(self):
        import deepspeed

        with deepspeed.zero.GatheredParameters(list(self.model.parameters())):
            return super().weights

    def train(self, steps):
        for _ in range(steps * self.engine.gradient_accumulation_steps()):
            self.engine.backward((self.engine(self.data[0]) - self.data[1]).float().square().mean())
            self.engine.step()
        return self


def add_experts(run):
    from deepspeed.moe.layer import MoE

    run.model[0].experts = MoE(5, torch.nn.Linear(5, 5), num_experts=2, ep_size=2)


def observe(run):
    raw = run.train(17 - run.stats.steps).weights
    with averaged_weights(run.optimizer):
        averaged = run.weights
    assert not torch.equal(averaged, raw)
    assert_same(run.weights, raw)
    return run.train(1).weights, averaged, run.stats.steps, run.stats.jumps


def test_each_stage_equals_the_one_process_run():
    def job(_):
        return [observe(EngineRun(*engine, **options)) for *engine, options in SCENARIOS]

    one = partial(Run, optimizer=three_groups, data=regression(torch.float32))
    expected = [observe(one(network(torch.float32), **options)) for *_, options in SCENARIOS]
    assert min(jumps for *_, jumps in expected) >= 5
    first, *others = run_on_ranks(3, job)
    # DeepSpeed's master weights are float32. Without jumps the difference is 8e-3 or more.
    torch.testing.assert_close(first, expected, rtol=0, atol=1e-4)
    assert_same(others, [first, first])


def test_failed_trials_leave_no_trace():
    def job(rank):
        def loss_then_error():
            if (count := rising()) == 5 and rank == 1:
                raise KeyError("mine")
            return count

        rising = rising_loss()
        run, plain = EngineRun(2, safeguard=loss_then_error), EngineRun(2, plain=True)
        assert run.train(11).stats.skipped["rejected"] == 2
        with pytest.raises((KeyError, RuntimeError), match=r"mine|ranks \[1\]"):
            run.train(1)
        assert_same(run.weights, plain.train(12).weights)
        assert len(run.optimizer.param_groups) == 3

    run_on_ranks(2, job)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_preconditioner_gains_on_whole_rows_and_resumes_exactly(stage, tmp_path):
    make = partial(EngineRun, stage, acceleration_type="preconditioned", store_each_nth=None)

    def job(_):
        run, resumed = make().train(75), make()
        run.engine.save_checkpoint(tmp_path)
        resumed.engine.load_checkpoint(tmp_path)
        assert_same(resumed.train(15).weights, run.train(15).weights)
        return run.weights

    plain, ours = (Run(network(torch.float32), three_groups, plain=True) for _ in range(2))
    torch.nn.utils.vector_to_parameters(run_on_ranks(3, job)[0], ours.model.parameters())
    assert ours.loss() < plain.train(110).loss()


@pytest.mark.parametrize("stage", [2, 3])
def test_resume_is_exact_whenever_accelerate_is_called(stage, tmp_path):
    def job(_):
        make = partial(EngineRun, stage, BFLOAT16)
        source = make().train(11)
        source.engine.save_checkpoint(tmp_path)
        with averaged_weights(source.optimizer):
            source.engine.save_checkpoint(tmp_path / "averaged")
        expected = observe(source)
        (run := make()).engine.load_checkpoint(tmp_path / "averaged")
        assert_same(observe(run), expected)
        assert source.stats.jumps > 5
        for late in (False, True):
            run = make(late=late)
            run.engine.load_checkpoint(tmp_path)
            sync_replicas(run.optimizer)
            assert_same(observe(run), expected)
            check_replicas(run.optimizer)
        run = make(plain=True)
        run.engine.load_checkpoint(tmp_path)
        accelerate(run.engine.optimizer, store_each_nth=2)
        assert_same(observe(run), expected)

    run_on_ranks(2, job)


def test_a_universal_load_restarts_the_history_with_a_warning():
    """It copies the groups' keys and Adam's own state, and never calls `load_state_dict`."""

    def job(_):
        header = EngineRun(2).train(5).optimizer.state_dict()["param_groups"][0]["aadl_dist"]
        run = EngineRun(2).train(1)
        run.optimizer.param_groups[0]["aadl_dist"] = header
        with pytest.warns(RuntimeWarning, match="lacks aadl_dist_average"):
            run.train(1)
        return run.train(8).stats.steps, run.stats.jumps

    assert run_on_ranks(2, job) == [(14, 2)] * 2


def test_the_takeover_is_noticed_before_any_step_and_after_plain_ones():
    def job(_):
        fresh = EngineRun(1)
        check_replicas(fresh.optimizer)
        run = EngineRun(2, prepare=lambda run: Run.train(run, 1)).train(20)
        return run.stats.steps, run.stats.jumps

    assert run_on_ranks(2, job) == [(21, 7)] * 2


def test_other_modes_are_refused():
    refused = [
        (0, BFLOAT16, "FP16_UnfusedOptimizer"),
        (1, BFLOAT16 | {"data_types": {"grad_accum_dtype": "fp32"}}, "below stage 2"),
    ]

    def job(_):
        for stage, config, cause in refused:
            for late in (False, True):
                with pytest.raises(ValueError, match=f"{cause}. Use ZeRO stage 2"):
                    EngineRun(stage, config, late).train(1)
        with_experts = EngineRun(0, prepare=add_experts)
        before = with_experts.weights
        with pytest.raises(ValueError, match="expert parallelism"):
            with_experts.train(1)
        assert_same(with_experts.weights, before)
        run = EngineRun(1, late=True)
        with pytest.raises(RuntimeError, match=r"call engine\.step"):
            run.optimizer.step()

    run_on_ranks(2, job)
