"""Models, and their distribution over the ranks."""

import argparse
from collections.abc import Iterable
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from trainer.errors import InputError, explained
from trainer.launch import Place, device_mesh


def build(flags: argparse.Namespace, classes: int) -> nn.Module:
    if flags.model == "small":
        return small_network(classes)
    if flags.model not in torchvision.models.list_models(torchvision.models):
        raise InputError(
            f"--model must be 'small' or a torchvision classifier, got {flags.model!r}"
        )
    model = _untrained(flags, classes) if flags.weights is None else _pretrained(flags, classes)
    usual = torchvision.models.get_model_weights(flags.model).DEFAULT.transforms().crop_size[0]
    misfit = f"{flags.model} cannot take --image-size {flags.image_size}: its usual size is {usual}"
    with explained(misfit, RuntimeError, AssertionError), torch.no_grad():
        model.eval()(torch.zeros(1, 3, flags.image_size, flags.image_size))
    return model.train()


def _untrained(flags: argparse.Namespace, classes: int) -> nn.Module:
    settings = {"aux_logits": False} if flags.model in ("googlenet", "inception_v3") else {}
    model = torchvision.models.get_model(flags.model, num_classes=classes, **settings)
    if flags.image_size <= 32 and isinstance(model, torchvision.models.ResNet):
        # The ImageNet stem would shrink a 32x32 image to 8x8 at once.
        model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return model


def _pretrained(flags: argparse.Namespace, classes: int) -> nn.Module:
    cache = torch.hub.get_dir()
    # An unknown name, a failed download or a damaged file, whose unpickling can raise anything.
    with explained(
        f"cannot get --weights {flags.weights} of {flags.model}, cached in {cache}", Exception
    ):
        model = torchvision.models.get_model(flags.model, weights=flags.weights)
    if isinstance(model, torchvision.models.Inception3):
        # torchvision refuses aux_logits=False with weights. It drops googlenet's by itself.
        model.aux_logits, model.AuxLogits = False, None
    name, head = last_linear(model)
    if head.out_features != classes:
        model.set_submodule(name, nn.Linear(head.in_features, classes))
    return model


def small_network(classes: int) -> nn.Module:
    blocks = [
        nn.Sequential(
            nn.Conv2d(a, b, 3, padding=1, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(b), nn.ReLU()
        )
        for a, b in [(3, 32), (32, 64), (64, 128)]
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(512, classes))


def last_linear(model: nn.Module) -> tuple[str, nn.Linear]:
    found = [
        (name, module) for name, module in model.named_modules() if isinstance(module, nn.Linear)
    ]
    if not found:
        raise InputError(f"{type(model).__name__} has no linear last layer to fit")
    return found[-1]


def distribute(model: nn.Module, flags: argparse.Namespace, place: Place) -> nn.Module:
    model.to(place.device)
    if flags.layout == "local":
        return model
    if flags.layout in ("ddp", "zero"):
        return DistributedDataParallel(model)
    mesh = device_mesh(flags.layout, flags.layout == "hsdp", flags.shard_size, place)
    for child in model.children():
        if isinstance(child, nn.Sequential):
            fully_shard(child, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


def make_optimizer(
    parameters: Iterable[Tensor], flags: argparse.Namespace
) -> torch.optim.Optimizer:
    cls = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[
        flags.optimizer
    ]
    if flags.layout == "zero":
        return ZeroRedundancyOptimizer(parameters, cls, **hyperparameters(flags))
    return cls(parameters, **hyperparameters(flags))


def hyperparameters(flags: argparse.Namespace) -> dict[str, Any]:
    common = {"lr": flags.lr, "weight_decay": flags.weight_decay}
    if flags.optimizer == "sgd":
        return common | {"momentum": flags.momentum}
    return common | {"betas": (flags.momentum, 0.999)}
