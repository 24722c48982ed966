"""Image folders, and batches that depend only on the seed and the step."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, Subset
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import is_image_file, pil_loader

from trainer.launch import InputError


class Folder(ImageFolder):
    """An ImageFolder that passes over hidden files and names what it cannot read."""

    def __init__(self, root: Path, transform: Callable[..., Any]) -> None:
        if not root.is_dir():
            raise InputError(f"{root} is not a folder: expected {root}/<class>/<images>")
        try:
            super().__init__(root, transform, loader=_read, is_valid_file=self._is_image)
        except FileNotFoundError as error:
            raise InputError(f"{root} lacks images: {error}") from error

    def find_classes(self, directory: str | Path) -> tuple[list[str], dict[str, int]]:
        names = sorted(
            p.name for p in Path(directory).iterdir() if p.is_dir() and not _is_hidden(p.name)
        )
        if not names:
            raise InputError(
                f"{directory} has no class folders: expected {directory}/<class>/<images>"
            )
        return names, {name: index for index, name in enumerate(names)}

    def _is_image(self, path: str) -> bool:
        return is_image_file(path) and not any(
            map(_is_hidden, Path(path).relative_to(self.root).parts)
        )


def folders(
    root: Path, splits: tuple[str, str], transforms: tuple[Any, Any]
) -> tuple[Folder, Folder]:
    train, test = (Folder(root / s, t) for s, t in zip(splits, transforms, strict=True))
    if odd := sorted(set(train.classes) ^ set(test.classes)):
        raise InputError(
            f"{train.root} and {test.root} must have the same classes, but {len(odd)} are "
            f"in only one: {', '.join(odd[:5])}"
        )
    return train, test


def subset(dataset: Any, size: int | None) -> Any:
    """A fixed random choice, since folders are sorted by class."""
    if size is None or size >= len(dataset):
        return dataset
    return Subset(dataset, np.random.default_rng(0).permutation(len(dataset))[:size].tolist())


class Seeded(Dataset[Any]):
    """Items are asked for as (index, seed), so crops do not depend on workers or on a resume."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, key: tuple[int, int]) -> Any:
        index, seed = key
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return self._dataset[index]


def batches(
    size: int, batch_size: int, steps: range, seed: int, rank: int, world_size: int
) -> Iterator[list[tuple[int, int]]]:
    """This rank's share of each step's batch. An epoch's last, partial batch is dropped."""
    per_epoch, shuffled_epoch = size // batch_size, None
    for step in steps:
        epoch, position = divmod(step, per_epoch)
        if epoch != shuffled_epoch:
            random = np.random.default_rng([seed, epoch])
            order, seeds = random.permutation(size), random.integers(2**32, size=size)
            shuffled_epoch = epoch
        mine = slice(position * batch_size + rank, (position + 1) * batch_size, world_size)
        yield list(zip(order[mine].tolist(), seeds[mine].tolist(), strict=True))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _read(path: str) -> Image.Image:
    """Pillow goes by content, so greyscale, CMYK and PNG files named .JPEG all become RGB."""
    try:
        return pil_loader(path)
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from error
