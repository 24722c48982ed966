"""The running average of the weights, and of the model's statistics."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from aadl_dist.engine.buffers import Named, statistics_of
from aadl_dist.storage.vectors import Vector, Vectors

NEEDS = {"average": Vector("wide", is_position=True)}


class Average:
    """A running average over about the last eighth of the iterates, at the peak learning rate.

    The averaged weights are in the vector "average". This object holds their count, and the
    averaged statistics.
    """

    def __init__(self, model: nn.Module | None) -> None:
        self._model = model
        self.restart()

    def restart(self) -> None:
        self.count = 0
        self.statistics: Named = {}

    def weight(self, learning_rate_share: float, strides: float = 1.0) -> float:
        """Return the weight of an iterate that comes `strides` sampling intervals after the last.

        Averaging stands in for a decay of the learning rate, so the window shrinks as the learning
        rate falls.
        """
        past = learning_rate_share * (self.count + 7 - 7 * strides)
        return 8 * strides / (8 * strides + past) if strides else float(not learning_rate_share)

    @torch.inference_mode(False)
    def update(
        self, vectors: Vectors, weight: float, mean: Callable[[Tensor], Tensor] | None
    ) -> None:
        """Add the current weights and statistics to the average, with this weight.

        `mean` averages a statistic over the replicas of local SGD, which never make theirs equal.
        """
        statistics = self.blended_statistics(weight, mean)
        count, self.count = self.count + 1, 0  # so that an interrupted update is a restart
        for bucket in vectors.filled:
            if weight == 1:
                bucket.store_weights("average")
            for span, values in bucket.chunks_of_weights() if weight < 1 else ():
                average = bucket["average"][span]
                average.lerp_(values.to(average), weight)
        self.count, self.statistics = count, statistics

    def blended_statistics(
        self, weight: float, mean: Callable[[Tensor], Tensor] | None = None
    ) -> Named:
        """Return the averaged statistics, blended with the model's current ones at this weight."""
        found = {}
        for name, buffer in sorted(statistics_of(self._model).items()):
            value = buffer.to(torch.promote_types(buffer.dtype, torch.float32), copy=True)
            value = value if mean is None else mean(value)
            if (
                weight < 1
                and name in self.statistics
                and self.statistics[name].shape == value.shape
            ):
                blend = self.statistics[name].to(value).lerp(value, weight)
                value = torch.where(blend.isfinite(), blend, value)
            found[name] = value
        return found
