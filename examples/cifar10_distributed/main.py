"""CIFAR-10 on any number of ranks. On mini-batches few jumps are made: the gain is in the
averaged weights. Jumps pay with --head-only. See examples/README.md."""

import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torchvision.datasets import CIFAR10
from torchvision.transforms import v2

from aadl_dist import accelerate

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from trainer.data import folders
from trainer.flags import acceleration_options, parse
from trainer.launch import InputError, Place, launched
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
    if (root / "train").exists() or (root / "test").exists():
        return folders(root, ("train", "test"), (augmented, plain))
    download(root, place)
    return CIFAR10(root, True, augmented), CIFAR10(root, False, plain)


def download(root: Path, place: Place) -> None:
    """Rank 0 first, which serves a shared file system; then one rank on each other node."""
    for my_turn in (place.rank == 0, place.rank != 0 and place.local_rank == 0):
        problem = None
        try:
            if my_turn:
                CIFAR10(root, download=True)
        except (OSError, RuntimeError) as error:
            problem = str(error)
        problems: list[str | None] = [None] * place.world_size
        dist.all_gather_object(problems, problem)
        if first := next(filter(None, problems), None):
            raise InputError(
                f"could not download CIFAR-10 into {root} ({first}). Put {CIFAR10.filename} "
                "there, or pass --data a folder with train/<class>/ and test/<class>/ images."
            )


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

    with launched(flags.timeout) as place:
        fit(datasets(flags.data, flags.image_size, place), flags, place, speed_up)


if __name__ == "__main__":
    main()
