"""Image folders, and batches that depend only on the seed and the step."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, Subset
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import is_image_file

from trainer.errors import InputError, explained

UNREADABLE = -1  # the label of a validation image that cannot be read


class Folder(ImageFolder):
    """An ImageFolder that passes over hidden files and loops, and names what it cannot read."""

    def __init__(self, root: Path, transform: Callable[..., Any]) -> None:
        self.skipped: list[Path] = []
        with explained(f"cannot list {root}", OSError):
            if not root.is_dir():
                raise InputError(f"{root} is not a folder: expected {root}/<class>/<images>")
            super().__init__(root, transform, loader=_read)

    def find_classes(self, directory: str | Path) -> tuple[list[str], dict[str, int]]:
        root, around = Path(directory), _enclosing(Path(directory))
        classes: dict[Path, str] = {}
        for path in sorted(root.iterdir()):
            if _is_hidden(path.name) or not path.is_dir() or path.resolve() in around:
                self.skipped.append(path)
                continue
            if (first := classes.setdefault(path.resolve(), path.name)) != path.name:
                raise InputError(f"the classes {root / first} and {path} are the same folder")
        if not classes:
            raise InputError(f"{root} has no class folders: expected {root}/<class>/<images>")
        return list(classes.values()), {name: i for i, name in enumerate(classes.values())}

    def make_dataset(
        self, directory: str | Path, class_to_idx: dict[str, int], *_: Any, **__: Any
    ) -> list[tuple[str, int]]:
        root = Path(directory)
        homes = {(root / name).resolve() for name in class_to_idx}
        seen = homes | _enclosing(root)
        images = {name: _images(root / name, homes, seen, self.skipped) for name in class_to_idx}
        if empty := [name for name, paths in images.items() if not paths]:
            raise InputError(
                f"{root} lacks images: found no valid file for the classes {', '.join(empty)}"
            )
        return [(path, class_to_idx[name]) for name, paths in images.items() for path in paths]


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


def report_skipped(datasets: Iterable[Any]) -> None:
    """Print how many entries of each image folder are not used, with the first few."""
    for dataset in datasets:
        if isinstance(dataset, Folder) and dataset.skipped:
            # Hidden files come last, since they are rarely meant as data.
            paths = sorted(dataset.skipped, key=lambda path: (_is_hidden(path.name), path))
            examples = ", ".join(str(path.relative_to(dataset.root)) for path in paths[:3])
            print(
                f"Skipped {len(paths)} files or folders in {dataset.root} that are hidden, "
                f"repeated, outside a class or not named as images, such as {examples}",
                flush=True,
            )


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


class Tolerant(Dataset[Any]):
    """Gives (image, label, problem), with a blank image in place of one that cannot be read.

    Dropping it could leave a rank with fewer batches than the others, which would wait for it.
    """

    def __init__(self, dataset: Any, image_size: int) -> None:
        self._dataset, self._image_size = dataset, image_size

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int, str]:
        try:
            image, label = self._dataset[index]
        except InputError as error:
            return torch.zeros(3, self._image_size, self._image_size), UNREADABLE, str(error)
        return image, label, ""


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


def _enclosing(folder: Path) -> set[Path]:
    """The folder and all above it, along the path as given and along its real one."""
    return {p.resolve() for p in (folder, *folder.absolute().parents, *folder.resolve().parents)}


def _images(folder: Path, homes: set[Path], seen: set[Path], skipped: list[Path]) -> list[str]:
    """List the images in torchvision's order, and add everything else to `skipped`.

    Links are followed, except upwards, into a class or a second time.
    """

    def is_new(path: Path) -> bool:
        real = path.resolve()
        if real in seen or (
            path.is_symlink() and (real in _enclosing(path.parent) or homes & set(real.parents))
        ):
            return False
        seen.add(real)
        return True

    def fail(error: OSError) -> None:
        raise error

    found = []
    for parent, children, files in os.walk(folder, onerror=fail, followlinks=True):
        entries = {*children, *files}
        children[:] = [c for c in sorted(children) if not _is_hidden(c) and is_new(Path(parent, c))]
        images = [name for name in files if is_image_file(name) and not _is_hidden(name)]
        found += [(parent, name) for name in images]
        skipped += [Path(parent, name) for name in entries.difference(children, images)]
    return [os.path.join(*parts) for parts in sorted(found)]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _read(path: str) -> Image.Image:
    """Read an image as RGB. Pillow goes by content, so a PNG file may be named .JPEG."""
    try:
        with Image.open(path) as image:
            # Pillow clips these modes to 0..255, and only the user knows their true range.
            if image.mode.partition(";")[0] in ("I", "F"):
                raise ValueError(
                    f"its pixels have more than 8 bits (mode {image.mode}) and would be clipped. "
                    "Rescale it to 8 bits per channel"
                )
            return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from error
