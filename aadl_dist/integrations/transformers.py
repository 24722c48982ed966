"""Acceleration as a callback of Hugging Face's `Trainer`."""

import traceback
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from aadl_dist.integrations._training import Training, is_accelerated, reroute

__all__ = ["AccelerationCallback"]

AVERAGED_METHODS = ("evaluate", "predict", "save_model", "_save_checkpoint")


class AccelerationCallback(TrainerCallback):
    """Accelerates the optimizer of each `train`, and logs its `stats` under "aadl_dist/".

    Args:
        use_averaged_weights: Evaluation, checkpoints and the model left by `train` have the
            averaged weights.
        **options: Those of `accelerate`, where `model` defaults to the Trainer's. An optimizer
            that is accelerated already keeps its own.

    Raises:
        TypeError, ValueError: An option is bad.
    """

    def __init__(self, *, use_averaged_weights: bool = True, **options: Any) -> None:
        if options.get("safeguard") is True:
            raise ValueError(
                "safeguard must be None, False or a callable that returns the loss, got True: "
                "Trainer passes the optimizer no closure"
            )
        self._training = Training(use_averaged_weights, options)
        self._loads_optimizer_with_best = False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        trainer, checkpoint = _calling_trainer()
        optimizer, name = trainer.optimizer, type(self).__name__
        # Trainer has loaded our checkpoint into a plain optimizer, which rounds the history to the
        # weights' dtype, or under FSDP drops it. DeepSpeed's float32 master shards lose nothing.
        is_ours = checkpoint is not None and name in trainer.state.stateful_callbacks
        must_reload = is_ours and not (trainer.is_deepspeed_enabled or is_accelerated(optimizer))
        if must_reload:
            optimizer.param_groups[0].pop("aadl_dist", None)
        self._training.start([optimizer], trainer.model, resumed=checkpoint is not None)
        if must_reload:
            trainer._load_optimizer_and_scheduler(checkpoint)
        trainer.state.stateful_callbacks[name] = []  # marks checkpoints, with nothing to restore

        for method in AVERAGED_METHODS:
            reroute(trainer, method, self._training.call_with_average)
        # Go first, so that the loggers see our metrics, and the averaged model at the end.
        handler = trainer.callback_handler
        handler.callbacks = [self, *(other for other in handler.callbacks if other is not self)]
        self._loads_optimizer_with_best = trainer.is_deepspeed_enabled

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if not {"loss", "train_loss"}.isdisjoint(kwargs["logs"]):
            metrics = self._training.metrics()
            kwargs["logs"].update(metrics)
            state.log_history[-1].update(metrics)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        # The best checkpoint's weights are averaged already. But if its optimizer was loaded too,
        # that is waiting to put the raw ones back.
        holds_best = args.load_best_model_at_end and state.best_model_checkpoint is not None
        if not holds_best or self._loads_optimizer_with_best:
            self._training.leave_average_in_model()
        self._training.stop_averaging()


def _calling_trainer() -> tuple[Any, str | None]:
    """The Trainer and the checkpoint that it resumes from, neither of which callbacks are given."""
    for frame, _ in traceback.walk_stack(None):
        names = frame.f_locals
        if isinstance(names.get("self"), Trainer) and "resume_from_checkpoint" in names:
            return names["self"], names["resume_from_checkpoint"]
    raise RuntimeError("aadl_dist: AccelerationCallback works only inside Trainer.train()")
