"""Hugging Face's Trainer with our callback, against a bare loop. Each step sees the same batch."""

import gc
import os
from functools import partial

import pytest
import torch
from callback_twin import assert_state, bare_loop, launch, my_batch, normalised, state_of
from problems import assert_same, network
from safetensors.torch import load_file
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

from aadl_dist import stats
from aadl_dist.integrations.transformers import AccelerationCallback

ours = partial(AccelerationCallback, store_each_nth=2)


def adamw(parameters):
    """With Trainer's two groups, which decide the order of sums."""
    first, first_bias, scale, shift, last, last_bias = parameters
    groups = [{"params": [first, scale, last]}, {"params": [first_bias, shift, last_bias]}]
    return torch.optim.AdamW(groups, 0.002, betas=(0.5, 0.999), weight_decay=0.0)


class Regression(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        features, targets = my_batch(self.model[0].weight.dtype)
        loss = (model(features) - targets).abs().square().mean()
        return (loss, {}) if return_outputs else loss


class Witness(TrainerCallback):
    """It stands before our callback, as the loggers do."""

    def __init__(self):
        self.evaluated, self.logs = {}, {}

    def on_evaluate(self, args, state, control, model, metrics, **_):
        self.evaluated[state.global_step] = state_of(model)
        metrics["eval_score"] = abs(state.global_step - 9)  # best at step 9

    def on_init_end(self, *_, **__):
        gc.freeze()  # as some training scripts do

    def on_step_end(self, args, state, control, model, **_):
        self.raw = state_of(model)

    def on_log(self, args, state, control, logs, **_):
        self.logs.update(logs)

    def on_train_end(self, args, state, control, model, **_):
        self.last = state_of(model)


def trainer_for(folder, *callbacks, model=None, **settings):
    defaults = {
        "max_steps": 13,
        "use_cpu": True,
        "report_to": "none",
        "disable_tqdm": True,
        "optim": "adamw_torch",
        "learning_rate": 0.002,
        "adam_beta1": 0.5,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "save_steps": 3,
        "label_names": ["labels"],
    }
    witness, samples = Witness(), [{"labels": 0}] * 16
    trainer = Regression(
        normalised() if model is None else model,
        TrainingArguments(str(folder), **defaults | settings),
        train_dataset=samples,
        eval_dataset=samples[:2],
        callbacks=[witness, *callbacks],
    )
    trainer.witness = witness
    return trainer


def train(*arguments, resume=None, **settings):
    trainer = trainer_for(*arguments, **settings)
    trainer.train(resume and str(resume))
    torch.distributed.barrier()  # the first rank may still be writing
    return trainer


def assert_holds(trainer, expected):
    assert_state(state_of(trainer.model), expected)


UNSAVED = {"save_strategy": "no"}
BEST = {
    "load_best_model_at_end": True,
    "metric_for_best_model": "score",
    "greater_is_better": False,
}


@pytest.mark.parametrize(("ranks", "kind"), [(1, "identity"), (2, "auto")])
def test_all_that_a_user_sees_is_averaged_and_resumes_exactly(ranks, kind, tmp_path):
    def job():
        raw, averaged, expected = bare_loop(13, adamw, acceleration_type=kind)
        callback = partial(ours, kind)
        first = train(tmp_path, callback(), EarlyStoppingCallback(1), **BEST)
        for step in (3, 6, 9, 12):
            assert_state(first.witness.evaluated[step], averaged[step])
        assert_holds(first, averaged[9])
        first.evaluate()
        assert_state(first.witness.evaluated[12], averaged[9])
        saved = load_file(tmp_path / "checkpoint-12/model.safetensors")
        assert_state(saved, averaged[12])

        resumed = train(
            tmp_path / "resumed", callback(), resume=tmp_path / "checkpoint-9", **UNSAVED
        )
        assert_state(resumed.witness.last, averaged[13])
        assert_holds(resumed, averaged[13])
        for logs in (resumed.witness.logs, resumed.state.log_history[-1]):
            assert (logs["aadl_dist/steps"], logs["aadl_dist/jumps"]) == (13, expected.jumps)

        off = train(tmp_path / "off", callback(use_averaged_weights=False), save_steps=13)
        assert_state(off.witness.evaluated[9], raw[9])
        saved = load_file(tmp_path / "off/checkpoint-13/model.safetensors")
        assert_state(saved, raw[13])
        assert_holds(off, raw[13])
        return expected.jumps

    assert (min(launch(ranks, job)) > 0) == (kind == "auto")


def test_a_bfloat16_model_resumes_exactly_and_a_trainer_can_train_again(tmp_path):
    def job():
        settings = {"eval_strategy": "no", "save_steps": 9, "learning_rate": 0.02}
        run = partial(trainer_for, tmp_path, **settings)
        whole = run(ours(acceleration_type="outer_nesterov"), model=network(torch.bfloat16))
        whole.train()
        resumed = run(ours(acceleration_type="outer_nesterov"), model=network(torch.bfloat16))
        resumed.train(str(tmp_path / "checkpoint-9"))
        assert_same(*(trainer.optimizer.state_dict()["state"] for trainer in (whole, resumed)))
        assert_holds(resumed, state_of(whole.model))
        # The next run is too short for an average, and must not end on the last one's.
        whole.args.max_steps = 1
        whole.train()
        assert_holds(whole, whole.witness.raw)

    launch(1, job)


@pytest.mark.parametrize("stage", [2, 3])
def test_the_optimizer_that_deepspeed_builds(stage, tmp_path):
    def job():
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        config = {
            "zero_optimization": {
                "stage": stage,
                "stage3_gather_16bit_weights_on_model_save": True,
            },
            "train_micro_batch_size_per_gpu": "auto",
        }
        config["gradient_clipping"] = 0.0

        def run(*arguments, **settings):
            return train(*arguments, model=network(torch.float32), deepspeed=config, **settings)

        _, averaged, expected = bare_loop(13, adamw, model=network(torch.float32))
        whole = run(tmp_path, ours(), eval_steps=9, save_steps=9, **BEST)
        assert whole.is_deepspeed_enabled
        torch.testing.assert_close(whole.witness.evaluated[13], averaged[13], rtol=0, atol=1e-4)
        whole.model(my_batch()[0])  # which must not bring the best checkpoint's raw weights back
        assert_holds(whole, whole.witness.evaluated[9])
        resumed = run(tmp_path / "resumed", ours(), resume=tmp_path / "checkpoint-9", **UNSAVED)
        assert_holds(resumed, whole.witness.evaluated[13])
        assert stats(resumed.optimizer).jumps == expected.jumps > 0

    launch(2, job, deepspeed=True)


def test_a_trial_that_needs_a_closure_is_refused_at_once():
    with pytest.raises(ValueError, match="no closure"):
        AccelerationCallback(safeguard=True)
