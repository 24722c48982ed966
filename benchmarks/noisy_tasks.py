"""Mini-batch problems, scored by their held-out loss."""

import gzip
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, cross_entropy
from torchvision import datasets, models
from torchvision.models.resnet import BasicBlock

Data = tuple[Tensor, Tensor]


@cache
def fashion_mnist(root: Path) -> tuple[Data, Data]:
    def read(name: str, header: int) -> Tensor:
        content = gzip.decompress((root / f"{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    def split(name: str) -> Data:
        images = read(f"{name}-images-idx3", 16).view(-1, 1, 28, 28) / 255
        return (avg_pool2d(images, 2).flatten(1) - 0.29) / 0.35, read(
            f"{name}-labels-idx1", 8
        ).long()

    return split("train"), split("t10k")


@cache
def cifar10(root: Path) -> tuple[Data, Data]:
    def split(name: str) -> Data:
        folder = datasets.ImageFolder(root / name)
        pixels = torch.from_numpy(np.stack([np.asarray(image) for image, _ in folder]))
        return (pixels.permute(0, 3, 1, 2) / 255 - 0.47) / 0.25, torch.tensor(folder.targets)

    images, labels = split("test")
    return split("train"), (images[::4], labels[::4])


@cache
def halved_cifar10(root: Path) -> tuple[Data, Data]:
    (images, labels), (held_out, truth) = cifar10(root)
    return (avg_pool2d(images, 2), labels), (avg_pool2d(held_out, 2), truth)


def windows(text: bytes, context: int, spacing: int, vocabulary: int = 256) -> Data:
    """Cut a text into windows, whose targets are the same bytes one place later."""
    tokens = torch.tensor(np.frombuffer(text, np.uint8)).long().clamp(max=vocabulary - 1)
    spans = tokens.unfold(0, context + 1, spacing)
    return spans[:, :-1], spans[:, 1:]


@cache
def characters(_: Path) -> tuple[Data, Data]:
    """Windows of 32 characters from the standard library; every tenth module is held out."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))

    def split(held_out: bool, spacing: int) -> Data:
        text = b"".join(p.read_bytes() for i, p in enumerate(modules) if (i % 10 == 0) == held_out)
        return windows(text, 32, spacing, vocabulary=128)

    return split(False, 1), split(True, 400)


def perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(196, 128), nn.ReLU(), nn.Linear(128, 10))


def convolutional() -> nn.Module:
    blocks = [
        nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(b), nn.ReLU())
        for a, b in [(3, 16), (16, 32), (32, 64)]
    ]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(256, 10))


class CharacterTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(128, 48)
        self.position = nn.Parameter(0.02 * torch.randn(32, 48))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(48, 4, 192, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(48), nn.Linear(48, 128))
        self.mask = nn.Transformer.generate_square_subsequent_mask(32)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embedding(tokens) + self.position
        for layer in self.layers:
            hidden = layer(hidden, self.mask, is_causal=True)
        return self.head(hidden)


def residual() -> nn.Module:
    def halving(a: int, b: int) -> nn.Module:
        return BasicBlock(
            a, b, 2, nn.Sequential(nn.Conv2d(a, b, 1, 2, bias=False), nn.BatchNorm2d(b))
        )

    stem = nn.Conv2d(3, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()
    blocks = BasicBlock(16, 16), halving(16, 32), halving(32, 64)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def vision_transformer() -> nn.Module:
    return models.VisionTransformer(16, 4, 2, 4, hidden_dim=48, mlp_dim=96, num_classes=10)


class CharacterLstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(128, 32)
        self.lstm = nn.LSTM(32, 96, batch_first=True)
        self.head = nn.Linear(96, 128)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(tokens))[0])


@cache
def imagenet_weights() -> dict[str, Tensor]:
    from huggingface_hub import hf_hub_download  # only this task needs them
    from safetensors.torch import load_file

    return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def pretrained() -> nn.Module:
    """The first two of ResNet-18's four stages, which hold enough for images of 32 pixels."""
    whole = models.resnet18()
    whole.load_state_dict(imagenet_weights())
    stages = list(whole.children())[:6]
    return nn.Sequential(*stages, whole.avgpool, nn.Flatten(), nn.Linear(128, 10))


def loss_on(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    return cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


@dataclass(frozen=True)
class NoisyTask:
    """Describes a model, its data and how long it trains."""

    data: str
    load: Callable[[Path], tuple[Data, Data]]
    build: Callable[[], nn.Module]
    batch: int
    steps: int
    learning_rate: float  # where the search for the best one begins
    optimizer: str = "SGD with momentum"
    evaluations: int = 1  # evenly spaced, with the last at the end
    pretrained_loss: Callable[[Any, Path], float] | None = None  # of the model, given the data


# The defaults were chosen on these.
TASKS = {
    "perceptron": NoisyTask("fashion", fashion_mnist, perceptron, 128, 2000, 0.1),
    "conv net": NoisyTask("cifar", halved_cifar10, convolutional, 64, 500, 0.03),
    "transformer": NoisyTask("text", characters, CharacterTransformer, 16, 500, 0.01, "AdamW"),
    "vision transformer": NoisyTask(
        "cifar", halved_cifar10, vision_transformer, 32, 500, 0.003, "AdamW"
    ),
    "LSTM": NoisyTask("text", characters, CharacterLstm, 16, 500, 0.03, "AdamW"),
    "residual net": NoisyTask("cifar", halved_cifar10, residual, 64, 500, 0.1),
    "fine-tuning": NoisyTask("cifar", cifar10, pretrained, 16, 200, 0.003, "AdamW"),
}
