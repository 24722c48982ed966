"""CIFAR-10 on any number of ranks. --compare also trains the plain optimizer, and plots both.
With --head-only, try --acceleration-type quasi_newton.
See examples/README.md."""

import os
import sys
from pathlib import Path
from typing import Any

import torch
from torchvision.datasets import CIFAR10
from torchvision.transforms import v2

from aadl_dist import accelerate

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from trainer.data import folders
from trainer.errors import explained, failing_together, from_every_rank
from trainer.flags import acceleration_options, parse
from trainer.launch import Place, launched
from trainer.loop import fit


def datasets(root: Path, size: int, place: Place) -> tuple[Any, Any]:
    """From root/{train,test}/<class>/ if there is such a folder, else torchvision's download."""
    resize = v2.Resize((size, size))
    finish = [
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    ]
    augmented = v2.Compose(
        [resize, v2.RandomCrop(size, size // 8), v2.RandomHorizontalFlip(), *finish]
    )
    plain = v2.Compose([resize, *finish])
    # On any node, or the ranks would part here.
    if any(from_every_rank(any(os.path.lexists(root / split) for split in ("train", "test")))):
        with failing_together():
            return folders(root, ("train", "test"), (augmented, plain))
    download(root, place)
    return CIFAR10(root, True, augmented), CIFAR10(root, False, plain)


def download(root: Path, place: Place) -> None:
    """Rank 0 first, which serves a shared file system; then one rank on each other node."""
    problem = (
        f"could not download CIFAR-10 into {root}. Put {CIFAR10.filename} there, or pass --data "
        "a folder with train/<class>/ and test/<class>/ images"
    )
    for my_turn in (place.rank == 0, place.rank != 0 and place.local_rank == 0):
        with failing_together(), explained(problem, OSError, RuntimeError):
            if my_turn:
                CIFAR10(root, download=True)


def main() -> None:
    flags = parse(
        __doc__,
        data=Path("data/cifar10"),
        output=Path("runs/cifar10"),
        model="resnet18",
        image_size=32,
        epochs=200,
        batch_size=128,
        weight_decay=5e-4,
        schedule="cosine",
    )

    def speed_up(optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> None:
        accelerate(optimizer, model=model, **acceleration_options(flags))

    with launched(flags.timeout, flags.output) as place:
        fit(datasets(flags.data, flags.image_size, place), flags, place, speed_up)


if __name__ == "__main__":
    main()
