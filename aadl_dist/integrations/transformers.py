"""Acceleration as a callback of Hugging Face's `Trainer`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from aadl_dist.integrations._training import Training, reroute
from aadl_dist.workarounds import callers

__all__ = ["AccelerationCallback"]

AVERAGED_METHODS = ("evaluate", "predict", "save_model", "_save_checkpoint")


class AccelerationCallback(TrainerCallback):
    """A Hugging Face callback that accelerates the optimizer of each call of ``Trainer.train``.

    The numbers of :func:`~aadl_dist.stats` are logged under the prefix ``aadl_dist/``.

    Args:
        acceleration_type: The method, as for :func:`~aadl_dist.accelerate`. The default is
            ``"auto"``.
        use_averaged_weights: Whether evaluation, checkpoints and the model that ``train`` leaves
            use the averaged weights.
        **options: The other options of :func:`~aadl_dist.accelerate`. ``model`` defaults to the
            Trainer's model. An optimizer that is already accelerated keeps its own options.

    Raises:
        TypeError: An option is unknown or has the wrong type.
        ValueError: An option is out of range, or has no effect with the chosen method.
            ``safeguard=True`` is refused, because the Trainer passes no closure to ``step``.

    Example:
        >>> from transformers import Trainer
        >>> from aadl_dist.integrations.transformers import AccelerationCallback
        >>> trainer = Trainer(model, args, train_dataset=data, callbacks=[AccelerationCallback()])
        >>> trainer.train()
    """

    def __init__(
        self,
        acceleration_type: str | None = None,
        *,
        use_averaged_weights: bool = True,
        **options: Any,
    ) -> None:
        if options.get("safeguard") is True:
            raise ValueError(
                "safeguard must be None, False or a callable that returns the loss, got True: "
                "Trainer passes the optimizer no closure"
            )
        self._training = Training(acceleration_type, use_averaged_weights, options)
        self._loads_optimizer_with_best = False

    def on_init_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        trainer = _trainer_of(state)
        reroute(trainer, "_load_optimizer_and_scheduler", partial(self._load_optimizer, trainer))

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """Accelerate the optimizer, and make evaluation and saving use the averaged weights."""
        trainer, name = _trainer_of(state), type(self).__name__
        self._training.start([trainer.optimizer], trainer.model, resumed=state.global_step > 0)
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

    def _load_optimizer(self, trainer: Any, load: Callable[..., Any], folder: str | None) -> Any:
        """Accelerate the optimizer before it loads a checkpoint that this callback has marked.

        A plain optimizer would round our history to the weights' dtype, or drop it under FSDP.
        DeepSpeed's float32 master shards lose nothing.
        """
        record = Path(folder or "", TRAINER_STATE_NAME)
        if folder is not None and record.is_file() and not trainer.is_deepspeed_enabled:
            marks = TrainerState.load_from_json(str(record)).stateful_callbacks
            if type(self).__name__ in marks:
                self._training.start([trainer.optimizer], trainer.model, resumed=True)
        return load(folder)


def _trainer_of(state: TrainerState) -> Any:
    """Return the Trainer that owns this state, by searching the call stack."""
    for frame in callers():
        if isinstance(trainer := frame.f_locals.get("self"), Trainer) and trainer.state is state:
            return trainer
    raise RuntimeError("aadl_dist: AccelerationCallback works only in a transformers.Trainer")
