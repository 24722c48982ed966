"""Very small mini-batch problems, whose labels are drawn from a random teacher network."""

from functools import cache, partial
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn

from benchmarks.noisy_tasks import Data, NoisyTask

FEATURES, WIDTH, CLASSES = 32, 48, 10
SAMPLES, HELD_OUT = 20_000, 4_000


@cache
def teacher(_: Path, heavy_tails: bool = False) -> tuple[Data, Data]:
    """Draw correlated inputs, and labels from a teacher's softmax, so no loss comes near 0."""
    generator = torch.Generator().manual_seed(0)
    normal = partial(torch.randn, generator=generator)
    mixing = torch.logspace(0, -1, FEATURES)[:, None] * normal(FEATURES, FEATURES)
    inputs = normal(SAMPLES, FEATURES) @ mixing
    inputs /= inputs.std()
    hidden = (inputs @ normal(FEATURES, WIDTH) / FEATURES**0.5).tanh()
    logits = hidden @ normal(WIDTH, CLASSES)
    labels = torch.multinomial(logits.softmax(1), 1, generator=generator).flatten()
    if heavy_tails:  # only in training, so that no single sample decides the held-out loss
        inputs[HELD_OUT:] *= (1.5 * normal(SAMPLES - HELD_OUT, 1)).exp()
    return (inputs[HELD_OUT:], labels[HELD_OUT:]), (inputs[:HELD_OUT], labels[:HELD_OUT])


def student(depth: int = 2) -> nn.Module:
    widths = pairwise([FEATURES, *[WIDTH] * depth])
    hidden = (nn.Sequential(nn.Linear(a, b), nn.ReLU()) for a, b in widths)
    return nn.Sequential(*hidden, nn.Linear(WIDTH, CLASSES))


_task = partial(NoisyTask, "synthetic", teacher, student, 32, 250)
TASKS = {
    "SGD": _task(1.0, "SGD"),
    "SGD with momentum": _task(0.1, "SGD with momentum"),
    "RMSprop": _task(0.01, "RMSprop"),
    "AdamW": _task(0.01, "AdamW"),
    # Rare huge inputs make the held-out loss rise and fall from the best learning rate on.
    "unsteady AdamW": NoisyTask(
        "synthetic", partial(teacher, heavy_tails=True), partial(student, 3), 32, 250, 0.01, "AdamW"
    ),
}
