"""The running average of the weights, and of the model's statistics."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from aadl_dist.engine.buffers import Named, as_text, from_text, statistics_of
from aadl_dist.storage.vectors import Vectors

# Training changes the weights' distance from their average gradually. A load does not.
SURPRISE = 5.0
REACH_DECAY = 0.9


class Average:
    """It spans about the last eighth of its iterates."""

    def __init__(self, model: nn.Module | None) -> None:
        self._model = model
        self.count = 0
        self.statistics: Named = {}
        self._reach = 0.0  # how far the weights have lately been from it

    def restart(self) -> None:
        self.count, self.statistics = 0, {}

    def squared_distance(self, vectors: Vectors, share: Callable[[Hashable], float]) -> float:
        """This rank's part."""
        total = 0.0
        for bucket in vectors.filled if self.count else ():
            average = bucket["average"]
            parts = [
                torch.dist(values.to(average), average[span])
                for span, values in bucket.chunks_of_weights()
            ]
            total += share(bucket.sharding) * sum(
                part * part for part in torch.stack(parts).tolist()
            )
        return total

    def is_left_behind(self, distance: float) -> bool:
        return self._reach > 0 and not distance <= SURPRISE * self._reach

    def note_distance(self, distance: float) -> None:
        """Restart if other weights have been loaded, or these are not finite."""
        finite = distance < torch.inf
        if self.is_left_behind(distance) or not finite:
            self.restart()
            self._reach = 0.0
        else:
            self._reach = max(distance, REACH_DECAY * self._reach)

    @torch.inference_mode(False)
    def read_statistics(self, mean: Callable[[Tensor], Tensor] | None) -> Named:
        """`mean` is over replicas that train apart, whose statistics are never made equal."""
        found = {}
        for name, buffer in sorted(statistics_of(self._model).items()):
            value = buffer.to(torch.promote_types(buffer.dtype, torch.float32), copy=True)
            found[name] = value if mean is None else mean(value)
        return found

    @torch.inference_mode(False)
    def update(self, vectors: Vectors, statistics: Named) -> None:
        count, self.count = self.count + 1, 0  # so that an interrupted update is a restart
        weight = 8 / (count + 7)
        for bucket in vectors.filled:
            for span, values in bucket.chunks_of_weights():
                average = bucket["average"][span]
                average.copy_(values) if weight == 1 else average.lerp_(values.to(average), weight)
        earlier, self.statistics = self.statistics if weight < 1 else {}, {}
        for name, value in statistics.items():
            if name in earlier and earlier[name].shape == value.shape:
                blend = earlier[name].to(value).lerp(value, weight)
                value = torch.where(blend.isfinite(), blend, value)
            self.statistics[name] = value
        self.count = count

    def save(self) -> dict[str, Any]:
        return {"count": self.count, "reach": self._reach, "buffers": as_text(self.statistics)}

    def load(self, saved: dict[str, Any]) -> None:
        self.statistics = from_text(saved["buffers"], self._model)
        self.count, self._reach = saved["count"], saved["reach"]
