"""The logic that the Lightning and Hugging Face callbacks share."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from aadl_dist import accelerate, averaged_weights, reset_history, stats
from aadl_dist.attach import attachment_of, unwrap
from aadl_dist.integrations._weights import WeightsAside


class Training:
    """Holds a callback's options, and the model and optimizers of its latest run."""

    def __init__(
        self, kind: str | None, use_averaged_weights: bool, options: dict[str, Any]
    ) -> None:
        options = options if kind is None else {"acceleration_type": kind, **options}
        if not isinstance(use_averaged_weights, bool):
            raise TypeError(
                f"use_averaged_weights must be True or False, got {use_averaged_weights!r}"
            )
        # A bad option fails here, and not after the model and the data have been loaded.
        accelerate(torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0), **options)
        self._use_averaged_weights, self._options = use_averaged_weights, options
        self._model = nn.Module()
        self._raw: WeightsAside | None = None
        self.optimizers: list[Optimizer] = []
        self.shows_average = False

    @property
    def has_left_average(self) -> bool:
        """Whether a finished run has left the averaged weights in the model."""
        return self._raw is not None

    def start(self, optimizers: Sequence[Optimizer], model: nn.Module, resumed: bool) -> None:
        """Accelerate a run's optimizers. `resumed` says that they have loaded a checkpoint."""
        plain = [o for o in optimizers if attachment_of(unwrap(o)[0]) is None]
        # Accelerate wraps an optimizer anew for each run, but the parameter groups stay.
        earlier = [optimizer.param_groups for optimizer in self.optimizers]
        reused = [o for o in optimizers if any(o.param_groups is groups for groups in earlier)]
        if self._options and not plain and not self.optimizers:
            warnings.warn(
                "aadl_dist: the optimizer is accelerated already and keeps its own options, so "
                f"AccelerationCallback ignores {', '.join(self._options)}.",
                stacklevel=2,
            )
        for optimizer in plain:
            accelerate(optimizer, **{"model": model, **self._options})
        for optimizer in () if resumed else reused:
            reset_history(optimizer)  # the last run's end has rewritten the weights
        self.optimizers, self._model, self._raw = list(optimizers), model, None
        self.shows_average = self._use_averaged_weights

    def metrics(self) -> dict[str, float]:
        """Return the optimizers' `stats` for a logger, without the causes of skips that are 0."""
        numbered = len(self.optimizers) > 1
        return {
            f"aadl_dist/{index}/{name}" if numbered else f"aadl_dist/{name}": float(value)
            for index, optimizer in enumerate(self.optimizers)
            for name, value in stats(optimizer).as_metrics().items()
            if value or not name.startswith("skipped_")
        }

    def call_with_average(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `method` while the model holds the averaged weights.

        After the run, the raw weights are put back first, so that a checkpoint that is saved then
        still resumes exactly.
        """
        if not self.shows_average or (self._raw is not None and not self._raw.fit_the_model()):
            return method(*args, **kwargs)
        with ExitStack() as restore:
            if self._raw is not None:
                self._raw.swap()
                restore.callback(self._raw.swap)
            restore.enter_context(self._averaged_weights())
            if self._raw is not None and not self._raw.equal_the_model():
                restore.close()  # the user has changed the weights since, and means those
            return method(*args, **kwargs)

    def leave_average_in_model(self) -> None:
        """Copy the averaged weights into the model, and set the raw ones aside.

        An `averaged_weights` block that is left open would restore the raw ones when it is
        collected.
        """
        if self.shows_average and self._raw is None:
            with self._averaged_weights():
                self._raw = WeightsAside(self._model, self.optimizers)
            self._raw.swap()

    def stop_averaging(self) -> None:
        """Leave the model's weights as they are from now on, and free the raw ones."""
        self.shows_average, self._raw = False, None

    @contextmanager
    def _averaged_weights(self) -> Iterator[None]:
        with ExitStack() as blocks:
            # Only the outermost block sees the raw buffers, so it is that of the last to load.
            for optimizer in reversed(self.optimizers):
                blocks.enter_context(averaged_weights(optimizer))
            yield


class _Detour(functools.partial):
    """Marks a method that `reroute` has replaced."""


def reroute(owner: object, name: str, through: Callable[..., Any]) -> None:
    """Make `owner.name(...)` call `through(method, ...)`, in place of any earlier detour."""
    method = getattr(owner, name)
    setattr(owner, name, _Detour(through, method.args[0] if type(method) is _Detour else method))
