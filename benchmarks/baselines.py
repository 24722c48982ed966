"""AADL's way of taking the textbook step, to compare costs with."""

from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector


class DenseAnderson:
    """After every step, stack the iterates and call `lstsq`, as AADL does without a closure.

    The stack is not told of a jump, which therefore leaks into the next residual.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, depth: int = 6) -> None:
        self._parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self._iterates: deque[Tensor] = deque(maxlen=depth)
        optimizer.register_step_post_hook(self._after_step)

    @torch.no_grad()
    def _after_step(self, *_: Any) -> None:
        self._iterates.append(weights := parameters_to_vector(self._parameters))
        stacked = torch.stack(list(self._iterates), dim=1)
        if len(self._iterates) < 3 or not stacked.isfinite().all():
            return
        residuals = stacked.diff(dim=1)
        mix = torch.linalg.lstsq(residuals.diff(dim=1), residuals[:, -1:]).solution
        weights = weights - (residuals[:, 1:] @ mix).squeeze(1)
        parts = weights.split([parameter.numel() for parameter in self._parameters])
        for parameter, part in zip(self._parameters, parts, strict=True):
            parameter.copy_(part.view_as(parameter))
