"""The ways to spread the model and AdamW over the ranks, and to save and load each."""

import argparse
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from gpt.model import GPT, Block
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from trainer import checkpoints
from trainer.errors import InputError, explained, failing_together
from trainer.launch import Place, device_mesh

LAYOUTS = ("ddp", "zero", "fsdp1", "fsdp2", "hsdp", "deepspeed3", "local-fsdp2")

State = dict[str, Any]


class TorchLayout:
    """A model and its optimizer under one of PyTorch's own wrappers."""

    def __init__(self, model: GPT, flags: argparse.Namespace, place: Place) -> None:
        self._place = place
        self.model = _wrap(model, flags, place)
        self.optimizer: torch.optim.Optimizer = (
            ZeroRedundancyOptimizer(self.model.parameters(), torch.optim.AdamW, **_adamw(flags))
            if flags.layout == "zero"
            else torch.optim.AdamW(self.model.parameters(), **_adamw(flags))
        )

    def step(self, loss: Tensor) -> None:
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def save(self, folder: Path, step: int, record: State, previous: Path | None) -> Path:
        """Save this rank's shards with `record`, remove `previous`, and return the checkpoint."""
        if isinstance(self.model, FSDPModule):
            self.model.reshard()  # a forward without a backward leaves the root's weights gathered
        weights = {name: p.detach().clone() for name, p in self.model.named_parameters()}
        state = {"model": weights, "optimizer": self._optimizer_state()}
        return checkpoints.save(folder, step, record | state, previous, self._place)

    def load(self, checkpoint: Path) -> State:
        """Restore the model and the optimizer, and return all that this rank saved."""
        state = checkpoints.read(checkpoint, self._place)
        with torch.no_grad():
            for name, parameter in self.model.named_parameters():
                parameter.copy_(state["model"][name])
        optimizer_state = [state["optimizer"]]
        if isinstance(self.optimizer, ZeroRedundancyOptimizer):
            dist.broadcast_object_list(optimizer_state)
        self.optimizer.load_state_dict(optimizer_state[0])
        return state

    def _optimizer_state(self) -> State | None:
        if isinstance(self.optimizer, ZeroRedundancyOptimizer):
            self.optimizer.consolidate_state_dict(0)
            if self._place.rank != 0:
                return None
        return self.optimizer.state_dict()


class DeepSpeedLayout:
    """The same under DeepSpeed's ZeRO stage 3, which writes its own files into a checkpoint."""

    FOLDER, TAG = "deepspeed", "state"

    def __init__(self, model: GPT, flags: argparse.Namespace, place: Place) -> None:
        self._place = place
        # DeepSpeed reads its device from these, whatever the launcher.
        os.environ["DS_ACCELERATOR"] = place.device.type
        os.environ["LOCAL_RANK"] = str(place.device.index or 0)
        with explained("--layout deepspeed3 needs DeepSpeed: pip install deepspeed", ImportError):
            import deepspeed
        self.model, self.optimizer, _, _ = deepspeed.initialize(
            model=model,
            optimizer=torch.optim.AdamW(model.parameters(), **_adamw(flags)),
            config={
                "train_micro_batch_size_per_gpu": flags.batch_size // place.world_size,
                "gradient_clipping": 0.0,
                # The default bucket would take 2 GB, whatever the model's size.
                "zero_optimization": {"stage": 3, "reduce_bucket_size": 5_000_000},
            },
        )

    def step(self, loss: Tensor) -> None:
        self.model.backward(loss)
        self.model.step()

    def save(self, folder: Path, step: int, record: State, previous: Path | None) -> Path:
        """Save the engine and `record`, remove `previous`, and return the checkpoint."""
        target = checkpoints.path_of(folder, step) / self.FOLDER
        self.model.save_checkpoint(target, self.TAG, save_latest=False)
        checkpoint = checkpoints.save(folder, step, record, previous, self._place)
        if previous is not None and self._place.rank == 0 and not previous.is_symlink():
            with suppress(OSError):
                shutil.rmtree(previous / self.FOLDER)
                previous.rmdir()
        return checkpoint

    def load(self, checkpoint: Path) -> State:
        """Restore the engine, and return the record that this rank saved."""
        folder = checkpoint / self.FOLDER
        with failing_together():
            # DeepSpeed would only warn, and train on from random weights.
            if not any(folder.glob(f"{self.TAG}/*_model_states.pt")):
                raise InputError(f"{folder} lacks DeepSpeed's files: restore it from a copy")
        self.model.load_checkpoint(folder, self.TAG)
        return checkpoints.read(checkpoint, self._place)


Layout = TorchLayout | DeepSpeedLayout


def build(flags: argparse.Namespace, place: Place) -> Layout:
    """Return a new model and its AdamW in --layout. All ranks start from the same weights."""
    torch.manual_seed(flags.seed)
    model = GPT(flags.layers, flags.width, flags.heads, flags.context).to(place.device)
    return (DeepSpeedLayout if flags.layout == "deepspeed3" else TorchLayout)(model, flags, place)


def _wrap(model: GPT, flags: argparse.Namespace, place: Place) -> nn.Module:
    if flags.layout in ("ddp", "zero"):
        return DistributedDataParallel(model)
    if flags.layout == "fsdp1":
        return FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy([Block]),
            device_id=place.device,
            use_orig_params=True,
        )
    mesh = device_mesh(flags.layout, flags.layout != "fsdp2", flags.shard_size, place)
    if flags.layout == "local-fsdp2":
        mesh = mesh["shard"]  # gradients stay within the group, and `accelerate` joins the groups
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


def _adamw(flags: argparse.Namespace) -> dict[str, Any]:
    return {"lr": flags.lr, "betas": (0.9, 0.95), "weight_decay": flags.weight_decay}
