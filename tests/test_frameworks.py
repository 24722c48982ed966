"""Lightning and Accelerate train exactly as a bare loop does. The manual's snippets cover more."""

import pytest
import torch
from layouts import my_data
from problems import Run, adam, assert_near, assert_same, network, regression

import aadl_dist
from benchmarks.ranks import run_on_ranks


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("order", ["before", "after"])
def test_accelerate_before_or_after_prepare(order, ranks, monkeypatch):
    from accelerate import Accelerator

    def job(rank):
        for name, value in {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks}.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        accelerator = Accelerator(cpu=True)
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0)  # makes it cache `step`
        run = Run(optimizer=adam, data=my_data(), plain=order == "after")
        run.model, run.optimizer = accelerator.prepare(run.model, run.optimizer)
        if order == "after":
            assert aadl_dist.accelerate(run.optimizer, store_each_nth=2) is run.optimizer
        for _ in range(16):
            run.optimizer.zero_grad()
            accelerator.backward(run.loss())
            run.optimizer.step()
        return run.weights, run.stats.jumps

    expected = Run(optimizer=adam).train(16)
    assert_near(run_on_ranks(ranks, job), [(expected.weights, 5)] * ranks)


def test_lightning_steps_once_per_batch_and_resumes_exactly(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network, self.calls = network(), 0

        def training_step(self, batch):
            self.calls += 1
            return (self.network(batch[0]) - batch[1]).abs().square().mean()

        def configure_optimizers(self):
            return aadl_dist.accelerate(adam(self.parameters()), store_each_nth=2)

    def job(_):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        for steps, checkpoint in [(11, None), (20, tmp_path / "last.ckpt")]:
            module = Module()
            trainer = lightning.Trainer(accelerator="cpu", max_epochs=steps, **quiet)
            trainer.fit(
                module, torch.utils.data.DataLoader([regression()], None), ckpt_path=checkpoint
            )
            trainer.save_checkpoint(tmp_path / "last.ckpt")
        return module.calls, Run(module.network, plain=True).weights

    assert_same(run_on_ranks(1, job)[0], (9, Run(optimizer=adam).train(20).weights))
