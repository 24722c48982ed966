"""Other ways to speed a run up. Each is a step post hook."""

from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector


class Periodic:
    """Calls `update` with the flat weights every `stride` steps, and takes on what it returns."""

    def __init__(self, optimizer: torch.optim.Optimizer, stride: int = 10) -> None:
        self._parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self._stride = stride
        self._steps = 0
        optimizer.register_step_post_hook(self._after_step)

    def update(self, weights: Tensor) -> Tensor:
        raise NotImplementedError

    @torch.no_grad()
    def _after_step(self, *_: Any) -> None:
        self._steps += 1
        if self._steps % self._stride == 0:
            weights = self.update(parameters_to_vector(self._parameters))
            parts = weights.split([parameter.numel() for parameter in self._parameters])
            for parameter, part in zip(self._parameters, parts, strict=True):
                parameter.copy_(part.view_as(parameter))


class DenseAnderson(Periodic):
    """Stack the iterates and call `lstsq`, as AADL does without a closure.

    The stack is not told of a jump, which therefore leaks into the next residual.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, stride: int = 10, depth: int = 6) -> None:
        super().__init__(optimizer, stride)
        self._iterates: deque[Tensor] = deque(maxlen=depth)

    def update(self, weights: Tensor) -> Tensor:
        self._iterates.append(weights)
        stacked = torch.stack(list(self._iterates), dim=1)
        if len(self._iterates) >= 3 and stacked.isfinite().all():
            residuals = stacked.diff(dim=1)
            mix = torch.linalg.lstsq(residuals.diff(dim=1), residuals[:, -1:]).solution
            return weights - (residuals[:, 1:] @ mix).squeeze(1)
        return weights
