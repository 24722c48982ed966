"""A text file as bytes, and batches of it that depend only on the seed and the step."""

import argparse
import zlib

import numpy as np
import torch
from torch import Tensor

from trainer.errors import InputError, explained, failing_together, from_every_rank
from trainer.launch import Place


class Text:
    """Trains on the first nine tenths of --data, and holds out the rest.

    A batch is this rank's share of --batch-size sequences. Each is one byte longer than
    --context, since the targets are the inputs shifted by one.
    """

    def __init__(self, flags: argparse.Namespace, place: Place) -> None:
        self._flags, self._place, self._length = flags, place, flags.context + 1
        with failing_together(), explained(f"cannot read --data {flags.data}", OSError):
            content = flags.data.read_bytes()
        self.checksum = zlib.crc32(content)
        if len(set(from_every_rank(self.checksum))) > 1:
            raise InputError(f"--data {flags.data} does not hold the same text on every node")
        if len(content) < 10 * self._length:
            raise InputError(
                f"--data {flags.data} has {len(content)} bytes, but --context {flags.context} "
                f"needs at least {10 * self._length}"
            )
        if flags.batch_size < place.world_size:
            raise InputError(
                f"--batch-size {flags.batch_size} is too small for {place.world_size} ranks"
            )
        split = len(content) - len(content) // 10
        self._training, self._held_out = np.split(np.frombuffer(content, np.uint8), [split])

    def training_batch(self, step: int) -> Tensor:
        random = np.random.default_rng([self._flags.seed, step])
        last = len(self._training) - self._length
        starts = random.integers(last, size=self._flags.batch_size, endpoint=True)
        return self._my_sequences(self._training, starts)

    def held_out_batches(self) -> list[Tensor]:
        """Return the same batches at every call, evenly spaced over the held-out text."""
        count, size = self._flags.eval_batches, self._flags.batch_size
        starts = np.linspace(0, len(self._held_out) - self._length, count * size, dtype=int)
        return [self._my_sequences(self._held_out, part) for part in np.split(starts, count)]

    def _my_sequences(self, text: np.ndarray, starts: np.ndarray) -> Tensor:
        mine = starts[self._place.rank :: self._place.world_size]
        sequences = text[mine[:, None] + np.arange(self._length)]
        return torch.from_numpy(sequences).to(self._place.device, torch.long)
