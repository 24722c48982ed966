"""Lightning with our callback, against a bare loop. An epoch is one batch, and so one step."""

import gc
import importlib
import sys
from functools import partial

import lightning
import pytest
import torch
from callback_twin import assert_state, bare_loop, launch, my_batch, normalised, state_of
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DeepSpeedStrategy
from problems import adam, assert_same, network
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.functional import mse_loss

from aadl_dist import accelerate, stats
from aadl_dist.integrations.lightning import AccelerationCallback

ours = partial(AccelerationCallback, store_each_nth=2)


class Module(lightning.LightningModule):
    def __init__(self, optimizer=adam):
        super().__init__()
        self.network, self.make_optimizer = normalised(), optimizer
        self.calls, self.validated = 0, {}

    def loss(self, batch):
        return (self.network(batch[0]) - batch[1]).abs().square().mean()

    def training_step(self, batch):
        self.calls += 1
        return self.loss(batch)

    def validation_step(self, batch):
        self.validated[self.global_step] = state_of(self.network)
        self.log("score", float(abs(self.global_step - 9)), batch_size=1)  # best at step 9

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class TwoOptimizers(Module):
    """The user has accelerated the second, with options of its own."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        second = adam(self.network[2:].parameters())
        accelerate(second, "identity", store_each_nth=1, model=self)
        return adam(self.network[:2].parameters()), second


def loader():
    return torch.utils.data.DataLoader([my_batch()], None)


def trainer_for(steps, *callbacks, **settings):
    size = torch.distributed.get_world_size()
    defaults = {
        "accelerator": "cpu",
        "devices": size,
        "logger": False,
        "enable_checkpointing": any(isinstance(c, ModelCheckpoint) for c in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "use_distributed_sampler": False,
        "check_val_every_n_epoch": 3,
    }
    return lightning.Trainer(max_epochs=steps, callbacks=list(callbacks), **defaults | settings)


def fit(steps, *callbacks, module=None, resume=None, **settings):
    trainer = trainer_for(steps, *callbacks, **settings)
    trainer.fit(module or Module(), loader(), loader(), ckpt_path=resume)
    return trainer


def assert_holds(trainer, expected):
    assert_state(state_of(trainer.lightning_module.network), expected)


def assert_saved(path, expected):
    saved = torch.load(path, weights_only=True)["state_dict"]
    saved = {name.removeprefix("network."): tensor for name, tensor in saved.items()}
    assert_state(saved, expected)


def zero(parameters):
    return ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=0.002, betas=(0.5, 0.999))


@pytest.mark.parametrize(
    ("ranks", "optimizer", "kind"), [(1, adam, "identity"), (2, zero, "preconditioned")]
)
def test_all_that_a_user_sees_is_averaged_and_resumes_exactly(ranks, optimizer, kind, tmp_path):
    def job():
        _, averaged, expected = bare_loop(13, optimizer, acceleration_type=kind)
        callback, module = partial(ours, kind), partial(Module, optimizer)
        best = ModelCheckpoint(tmp_path, "best", monitor="score", save_weights_only=True)
        timed = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=5, save_top_k=-1)
        stopping = EarlyStopping("score", patience=1)
        first = fit(13, best, timed, stopping, callback(), module=module())
        assert first.lightning_module.calls == 12
        for step in (3, 6, 9, 12):
            assert_state(first.lightning_module.validated[step], averaged[step])
        assert_saved(best.best_model_path, averaged[9])
        assert_saved(tmp_path / "step=5.ckpt", averaged[5])
        first.save_checkpoint(tmp_path / "end.ckpt")
        assert_saved(tmp_path / "end.ckpt", averaged[12])
        assert_holds(first, averaged[12])

        for name in ("step=5.ckpt", "end.ckpt"):
            resumed = fit(13, callback(), module=module(), resume=tmp_path / name)
            assert_holds(resumed, averaged[13])
            assert stats(resumed.optimizers[0]).jumps == expected.jumps
        assert_holds(fit(12, callback(), module=module(), resume=tmp_path / name), averaged[12])

        # Other weights, once loaded, are the ones that count. None of this has an optimizer.
        for trainer in (first, trainer_for(1, callback())):
            checked = trainer.lightning_module or Module(optimizer=None)
            trainer.validate(checked, loader(), best.best_model_path, verbose=False)
            assert_state(checked.validated[trainer.global_step], averaged[9])
            trainer.save_checkpoint(tmp_path / "again.ckpt")
            assert_saved(tmp_path / "again.ckpt", averaged[9])
        return expected.jumps

    assert (min(launch(ranks, job)) > 0) == (kind != "identity")


def test_the_switch_logging_and_what_follows_a_fit(tmp_path):
    def job():
        raw, averaged, expected = bare_loop(13)
        logging = {"logger": CSVLogger(tmp_path), "log_every_n_steps": 13}
        trainer = fit(13, ours(use_averaged_weights=False), **logging)
        assert_same(trainer.lightning_module.validated[9], raw[9])
        trainer.save_checkpoint(tmp_path / "raw.ckpt")
        assert_saved(tmp_path / "raw.ckpt", raw[13])
        assert_holds(trainer, raw[13])
        assert trainer.callback_metrics["aadl_dist/jumps"] == expected.jumps > 0
        skips = {name for name in trainer.callback_metrics if "skipped" in name}
        assert skips == {f"aadl_dist/skipped_{cause}" for cause, n in expected.skipped.items() if n}
        assert "aadl_dist/last_jump_length" in next(tmp_path.rglob("metrics.csv")).read_text()

        early = Module(lambda parameters: accelerate(adam(parameters), store_each_nth=2))
        with pytest.warns(UserWarning, match="ignores history_depth"):
            fit(13, AccelerationCallback(history_depth=4), module=early)
        assert_same(early.network[0].weight, averaged[13]["0.weight"])

        # Neither the end of the trainer nor a training forward brings the raw weights back.
        network = fit(13, ours()).lightning_module.network
        gc.collect()
        network.eval()(my_batch()[0])
        assert_same(state_of(network), averaged[13])

    launch(1, job)


class OnCpu(DeepSpeedStrategy):
    """Lightning lets only GPUs use DeepSpeed, which itself runs on a CPU."""

    def setup_environment(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()

    @property
    def root_device(self):
        return torch.device("cpu", self.local_rank)


def test_under_deepspeed_stage_3_it_validates_and_ends_on_the_average_and_resumes(tmp_path):
    def job():
        def run(*callbacks, **settings):
            strategy = OnCpu(stage=3, process_group_backend="gloo", logging_batch_size_per_gpu=1)
            module = Module()
            module.network = network(torch.float32)
            module.loss = lambda batch: mse_loss(module.network(batch[0].float()), batch[1].float())
            return fit(13, ours(), *callbacks, module=module, strategy=strategy, **settings)

        _, averaged, expected = bare_loop(13, model=network(torch.float32))
        whole = run(ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=9))
        assert stats(whole.optimizers[0]).jumps == expected.jumps > 0
        final = state_of(whole.lightning_module.network)
        torch.testing.assert_close(final, averaged[13], rtol=0, atol=1e-4)
        assert_holds(run(resume=tmp_path / "step=9.ckpt"), final)

    launch(2, job, deepspeed=True)


def test_several_optimizers_resume_exactly(tmp_path):
    """After two steps the first one's average is its only iterate, and the second's is not."""

    def job():
        saving = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
        whole = fit(5, ours(), saving, module=TwoOptimizers(), log_every_n_steps=1)
        for name in ("epoch=1.ckpt", "epoch=2.ckpt"):
            resumed = fit(5, ours(), module=TwoOptimizers(), resume=tmp_path / name)
            assert_holds(resumed, state_of(whole.lightning_module.network))
        assert [whole.callback_metrics[f"aadl_dist/{i}/stride"] for i in (0, 1)] == [2, 1]

    launch(1, job)


@pytest.mark.parametrize("ranks", [1, 2])
def test_beside_weight_averaging_its_average_is_used(ranks, tmp_path):
    def job():
        raw, _, _ = bare_loop(13)
        saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=10)
        whole = fit(13, WeightAveraging(use_buffers=False), ours(), saving)
        mean = torch.stack([state["0.weight"] for state in raw.values()]).mean(0)
        torch.testing.assert_close(whole.lightning_module.network[0].weight, mean)
        theirs = WeightAveraging(use_buffers=False)
        resumed = fit(13, ours(), theirs, resume=tmp_path / "step=10.ckpt")
        assert_holds(resumed, state_of(whole.lightning_module.network))

    launch(ranks, job)


def test_trials_work_with_a_scaler_which_passes_no_closure():
    def job():
        for options in ({"safeguard": True}, {"acceleration_type": "anderson"}):
            _, averaged, expected = bare_loop(13, **options)
            # Scaling by a power of two is exact, so without autocast this is the bare loop.
            precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
            precision.autocast_context_manager = partial(torch.autocast, "cpu", enabled=False)
            trainer = fit(13, ours(**options), plugins=precision)
            assert_holds(trainer, averaged[13])
            trials = expected.jumps + expected.skipped["rejected"]
            assert trainer.lightning_module.calls == 13 + 2 * trials > 13

    launch(1, job)


@pytest.mark.parametrize(
    "options",
    [
        {"history_depth": 1},
        {"acceleration_type": "fast"},
        {"depth": 3},
        {"use_averaged_weights": 0},
    ],
)
def test_a_bad_option_is_refused_at_once(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        AccelerationCallback(**options)


def test_the_package_imports_no_framework():
    def job():
        for name in [name for name in sys.modules if name.startswith(("aadl_dist", "lightning"))]:
            del sys.modules[name]
        sys.modules.update(dict.fromkeys(["lightning", "transformers", "accelerate"]))
        importlib.import_module("aadl_dist.integrations._training")
        with pytest.raises(ImportError, match="lightning"):
            importlib.import_module("aadl_dist.integrations.lightning")

    launch(1, job)
