"""ImageNet-1k on any number of ranks. --compare also trains the plain optimizer, and plots both.
With --head-only, try --acceleration-type quasi_newton.
See examples/README.md."""

import sys
from pathlib import Path
from typing import Any

import torch
from torchvision.transforms import v2

from aadl_dist import accelerate

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from trainer.data import folders
from trainer.errors import failing_together
from trainer.flags import acceleration_options, parse
from trainer.launch import launched
from trainer.loop import fit


def datasets(root: Path, size: int) -> tuple[Any, Any]:
    finish = [
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    augmented = v2.Compose([v2.RandomResizedCrop(size), v2.RandomHorizontalFlip(), *finish])
    centred = v2.Compose([v2.Resize(size * 8 // 7), v2.CenterCrop(size), *finish])
    with failing_together():
        return folders(root, ("train", "val"), (augmented, centred))


def main() -> None:
    flags = parse(
        __doc__,
        data=Path("data/imagenet"),
        output=Path("runs/imagenet1k"),
        model="resnet50",
        image_size=224,
        epochs=90,
        batch_size=256,
        weight_decay=1e-4,
        schedule="step",
    )

    def speed_up(optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> None:
        accelerate(optimizer, model=model, **acceleration_options(flags))

    with launched(flags.timeout, flags.output) as place:
        fit(datasets(flags.data, flags.image_size), flags, place, speed_up)


if __name__ == "__main__":
    main()
