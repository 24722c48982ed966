"""A second set of a model's weights, in host memory."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from aadl_dist.attach import attachment_of, unwrap
from aadl_dist.optimizers import parameters_of
from aadl_dist.storage.shards import local_tensor


class WeightsAside:
    """Holds a copy of this rank's part of every tensor that `averaged_weights` can change."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        runs = [attachment.run for o in optimizers if (attachment := attachment_of(unwrap(o)[0]))]
        stepped = [p for run in runs for p in parameters_of(run.layout.global_optimizer)]
        # Such a run steps master weights, from which its framework derives the model's.
        self._publishers = [run for run in runs if run.layout.has_master_weights]
        # A module with a `train` of its own may merge an adapter into a frozen weight.
        changing = [
            parameter
            for module in model.modules()
            for parameter in module.parameters(recurse=False)
            if parameter.requires_grad or type(module).train is not nn.Module.train
        ]
        self._model, self._parameters = model, stepped + changing * (not self._publishers)
        self._copies = self._copy()

    def fit_the_model(self) -> bool:
        """Return whether the model still has the same tensors, with the same shapes."""
        shapes = {key: tensor.shape for key, tensor in self._live().items()}
        return shapes == {key: copy.shape for key, copy in self._copies.items()}

    def equal_the_model(self) -> bool:
        return all(torch.equal(live.cpu(), self._copies[key]) for key, live in self._live().items())

    def swap(self) -> None:
        """Exchange the copies with the model's values."""
        # Read all before writing any, since tensors may share memory.
        incoming, self._copies = self._copies, self._copy()
        for key, live in self._live().items():
            if not torch.equal(incoming[key], self._copies[key]):
                live.copy_(incoming[key])
        for run in self._publishers:
            run.publish("averaged_weights")
        torch.clear_autocast_cache()

    def _copy(self) -> dict[Hashable, Tensor]:
        return {key: tensor.to("cpu", copy=True) for key, tensor in self._live().items()}

    def _live(self) -> dict[Hashable, Tensor]:
        """Return the model's tensors. Buffers are keyed by name, since a move replaces them."""
        tensors: dict[Hashable, Tensor] = {id(p): p for p in self._parameters}
        tensors.update((n, b) for n, b in self._model.named_buffers() if "running_" in n)
        # Through `.data`, or the optimizer would take our writes for training without it.
        return {
            key: local_tensor(tensor.data)
            for key, tensor in tensors.items()
            if tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)
        }
