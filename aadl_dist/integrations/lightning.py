"""Acceleration as a callback of Lightning's `Trainer`."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from aadl_dist.integrations._training import Training, reroute

__all__ = ["AccelerationCallback"]

# By name, because older versions of Lightning lack the first.
OTHER_AVERAGES = {"WeightAveraging", "StochasticWeightAveraging"}


class AccelerationCallback(Callback):
    """A Lightning callback that accelerates the optimizers of each call of ``fit``.

    The numbers of :func:`~aadl_dist.stats` are logged under the prefix ``aadl_dist/``.

    Args:
        acceleration_type: The method, as for :func:`~aadl_dist.accelerate`. The default is
            ``"auto"``.
        use_averaged_weights: Whether validation, checkpoints and the model that ``fit`` leaves
            use the averaged weights. It is ignored if one of Lightning's own averaging callbacks
            is present.
        **options: The other options of :func:`~aadl_dist.accelerate`. ``model`` defaults to the
            LightningModule. An optimizer that is already accelerated keeps its own options.

    Raises:
        TypeError: An option is unknown or has the wrong type.
        ValueError: An option is out of range, or has no effect with the chosen method.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> from aadl_dist.integrations.lightning import AccelerationCallback
        >>> trainer = Trainer(max_epochs=10, callbacks=[AccelerationCallback()])
        >>> trainer.fit(module, train_loader)
    """

    def __init__(
        self,
        acceleration_type: str | None = None,
        *,
        use_averaged_weights: bool = True,
        **options: Any,
    ) -> None:
        self._training = Training(acceleration_type, use_averaged_weights, options)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Forget the last run's average, unless a finished `fit` has left it for evaluation."""
        # The average of an interrupted run says nothing of the weights that this stage may load.
        if stage == "fit" or not self._training.has_left_average:
            self._training.stop_averaging()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Accelerate the optimizers, which the strategy has built but not yet loaded."""
        self._start(trainer, pl_module, resumed=False)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.optimizers != self._training.optimizers:  # as when fine-tuning in stages
            self._start(trainer, pl_module, resumed=True)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer._logger_connector.should_update_logs:
            pl_module.log_dict(self._training.metrics(), on_step=True, on_epoch=False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training.leave_average_in_model()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Leave the average in the model, also if a resumed run had nothing left to train."""
        self._training.leave_average_in_model()

    def _start(self, trainer: Trainer, pl_module: LightningModule, resumed: bool) -> None:
        training = self._training
        training.start(trainer.optimizers, pl_module, resumed)
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if any(kind.__name__ in OTHER_AVERAGES for c in callbacks for kind in type(c).__mro__):
            training.stop_averaging()
        # No hook comes before a checkpoint is taken, or encloses the other callbacks' hooks.
        reroute(trainer, "save_checkpoint", training.call_with_average)
        reroute(trainer.fit_loop.epoch_loop.val_loop, "run", training.call_with_average)
        if getattr(trainer.precision_plugin, "scaler", None) is not None:
            reroute(trainer.precision_plugin, "optimizer_step", _step_with_closure)


def _step_with_closure(
    scaled_step: Callable[..., Any], optimizer: Any, closure: Callable[[], Any], **kwargs: Any
) -> Any:
    """Run Lightning's step with a GradScaler so that `optimizer.step` still gets a closure.

    Lightning calls the closure itself and passes none on, but a loss trial needs one.
    """
    losses: list[Any] = []

    def evaluate() -> Any:
        losses.append(closure())
        return losses[-1]

    def repeat() -> Any:
        """Return the known loss on the optimizer's own call, and evaluate it again for a trial."""
        return losses.pop() if losses else closure()

    def step_with_closure(**options: Any) -> Any:
        return step(**options) if losses[-1] is None else step(closure=repeat, **options)

    step, optimizer.step = optimizer.step, step_with_closure
    try:
        return scaled_step(optimizer, closure=evaluate, **kwargs)
    finally:
        optimizer.step = step
