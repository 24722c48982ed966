"""A second set of a model's weights, in host memory."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer


class WeightsAside:
    """A copy of this rank's part of all that `averaged_weights` can change."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        # Under DeepSpeed these are master shards, and not the model's.
        stepped = [p for o in optimizers for group in o.param_groups for p in group["params"]]
        # A module with a `train` of its own may merge an adapter into a frozen weight.
        changing = [
            parameter
            for module in model.modules()
            for parameter in module.parameters(recurse=False)
            if parameter.requires_grad or type(module).train is not nn.Module.train
        ]
        self._model, self._parameters = model, [*stepped, *changing]
        self._copies = self._copy()

    def fit_the_model(self) -> bool:
        shapes = {key: tensor.shape for key, tensor in self._live().items()}
        return shapes == {key: copy.shape for key, copy in self._copies.items()}

    def equal_the_model(self) -> bool:
        return all(torch.equal(live.cpu(), self._copies[key]) for key, live in self._live().items())

    def swap(self) -> None:
        # Read all before writing any, since tensors may share memory.
        incoming, self._copies = self._copies, self._copy()
        for key, live in self._live().items():
            if not torch.equal(incoming[key], self._copies[key]):
                live.copy_(incoming[key])
        torch.clear_autocast_cache()

    def _copy(self) -> dict[Hashable, Tensor]:
        return {key: tensor.to("cpu", copy=True) for key, tensor in self._live().items()}

    def _live(self) -> dict[Hashable, Tensor]:
        """Buffers go by name, because moving a model replaces them."""
        tensors: dict[Hashable, Tensor] = {id(p): p for p in self._parameters}
        tensors.update((n, b) for n, b in self._model.named_buffers() if "running_" in n)
        # Through `.data`, or the optimizer would take our writes for training without it.
        return {
            key: data.to_local() if isinstance(data := tensor.data, DTensor) else data
            for key, tensor in tensors.items()
            if tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)
        }
