"""What a run trains on: mini-batches of images, or all features at once."""

import argparse
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset

from trainer import models
from trainer.data import Seeded, Tolerant, batches, subset
from trainer.errors import InputError, failing_together, from_every_rank
from trainer.launch import Place

Batch = tuple[Tensor, Tensor]


def batch_size(train: Any, flags: argparse.Namespace) -> int:
    images = min(len(train), flags.subset or len(train))
    return images if flags.head_only else min(flags.batch_size, images)


class ImageTask:
    def __init__(self, train: Any, test: Any, flags: argparse.Namespace, place: Place) -> None:
        self.classes = len(train.classes)
        self._train, self._test = subset(train, flags.subset), subset(test, flags.subset)
        self._flags, self._place = flags, place
        self._unreadable: set[str] = set()
        self._reported = 0
        self.batch_size = batch_size(train, flags)
        self.steps_per_epoch = len(self._train) // self.batch_size
        if (
            self.batch_size < place.world_size * flags.accumulate
            or len(self._test) < place.world_size
        ):
            raise InputError(
                f"a batch of {self.batch_size} and {len(self._test)} validation images are too few "
                f"for {place.world_size} ranks with --accumulate {flags.accumulate}"
            )

    def model(self) -> nn.Module:
        torch.manual_seed(self._flags.seed)
        with failing_together():  # a download may fail on one node only
            return models.build(self._flags, self.classes)

    def training_batches(self, steps: range) -> Iterable[Batch]:
        place = self._place
        keys = batches(
            len(self._train), self.batch_size, steps, self._flags.seed, place.rank, place.world_size
        )
        return self._loader(Seeded(self._train), batch_sampler=keys)

    def validation_batches(self) -> Iterable[Batch]:
        """Yield this rank's validation images. Those that cannot be read are labelled so."""
        dataset = Tolerant(self._test, self._flags.image_size)
        for images, labels, problems in self._once_each(dataset):
            self._unreadable.update(filter(None, problems))
            yield images, labels

    def report_unreadable(self) -> None:
        """Print what validation left out, if that has changed. Every rank must call it."""
        problems = sorted(set().union(*from_every_rank(self._unreadable)))
        if len(problems) > self._reported and self._place.rank == 0:
            heading = f"Validation skipped {len(problems)} of {len(self._test)} images:"
            more = ["..."] if len(problems) > 10 else []
            print(heading, *problems[:10], *more, sep="\n  ", flush=True)
        self._reported = len(problems)

    def _once_each(self, dataset: Any) -> Iterable[Any]:
        """Every image on exactly one rank, in equally many batches: a forward may communicate."""
        place, flags = self._place, self._flags
        mine = Subset(dataset, range(place.rank, len(dataset), place.world_size))
        per_pass = max(1, flags.batch_size // (place.world_size * flags.accumulate))
        count = -(-(len(dataset) // place.world_size) // per_pass)
        parts = torch.arange(len(mine)).tensor_split(count)
        return self._loader(mine, batch_sampler=[part.tolist() for part in parts])

    def _loader(self, dataset: Any, batch_sampler: Any) -> DataLoader[Any]:
        return DataLoader(
            dataset,
            batch_sampler=batch_sampler,
            num_workers=self._flags.workers,
            pin_memory=self._place.device.type == "cuda",
            generator=torch.Generator(),  # leaves the global random state alone
        )


class HeadTask(ImageTask):
    """The last layer on standardised features, computed once. Each step sees all of them."""

    def __init__(self, train: Any, test: Any, flags: argparse.Namespace, place: Place) -> None:
        train.transform = test.transform
        super().__init__(train, test, flags, place)
        backbone = super().model()
        name, head = models.last_linear(backbone)
        backbone.set_submodule(name, nn.Identity())
        backbone.to(place.device).eval()
        self._width = head.in_features
        features, labels = self._features(backbone, self._once_each(self._train))
        test_features, test_labels = self._features(backbone, super().validation_batches())
        mean = self._mean(features)
        # Unit length on average, so that one learning rate suits every backbone.
        scale = (self._mean((features - mean).square()) * self._width).sqrt().clamp(min=1e-6)
        self._training = (features - mean) / scale, labels
        self._validation = (test_features - mean) / scale, test_labels

    def model(self) -> nn.Module:
        torch.manual_seed(self._flags.seed)
        return nn.Linear(self._width, self.classes)

    def training_batches(self, steps: range) -> Iterator[Batch]:
        return itertools.repeat(self._training, len(steps))

    def validation_batches(self) -> list[Batch]:
        return [self._validation]

    @torch.no_grad()
    def _features(self, backbone: nn.Module, images: Iterable[Batch]) -> Batch:
        device = self._place.device
        parts = [(backbone(x.to(device)), y.to(device)) for x, y in images]
        return torch.cat([x for x, _ in parts]), torch.cat([y for _, y in parts])

    def _mean(self, rows: Tensor) -> Tensor:
        total = rows.sum(0)
        dist.all_reduce(total)
        return total / len(self._train)
