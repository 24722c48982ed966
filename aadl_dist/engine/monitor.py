"""The one judge of whether someone else has replaced the weights, as by loading others.

It samples a few weights on both sides of each step, so it sees what is written between steps apart
from what the steps do. Nothing is read from a device until a verdict is asked for.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from aadl_dist.storage.shards import local_tensor

TENSORS, ENTRIES = 16, 8  # that are sampled, at most
# A clamp takes back at most one step, and a regular write becomes part of the recent path. So a
# write is foreign if it is this many times as long as that path, which spans some ten steps.
SURPRISE, MEMORY = 2.0, 0.9
# More in-place writes than a load or a clamp would make, over this share of the path, are training.
MANY_WRITES, SEVERAL_STEPS = 3, 0.3
# The loop drives the weights if this share of recent steps is followed by a write that does more
# than take the step back, by the second share of a step.
DRIVING, EXCESS = 0.25, 0.05
BACKLOG = 2100  # samples that may wait for a verdict, which outlasts the longest default stride


@dataclass
class Findings:
    path: float = 0.0  # the length of recent steps and writes
    replaced: bool = False
    driven: float = 0.0  # the share of recent steps that such a write followed

    @property
    def loop_drives(self) -> bool:
        """Whether the loop moves the weights too, as another optimizer of the same ones does."""
        return self.driven > DRIVING


class Monitor:
    def __init__(self, parameters: Iterable[Tensor], findings: Findings | None = None) -> None:
        self._findings = findings or Findings()
        self._samples: list[Tensor] = []  # after a step, before the next, after it, and so on
        self._outline: list[tuple[int, int]] = []
        self._views: list[Tensor] = []
        self.watch(parameters)
        self._initial = None if findings else self._sample()
        self._outline, self._views = [], []  # wrappers may yet replace the weights, and free them

    def watch(self, parameters: Iterable[Tensor]) -> None:
        if self._samples:
            self._findings, self._samples = self.findings(up_to_now=False), []
        dense = (p for p in parameters if p.requires_grad and p.layout == torch.strided)
        usable = [p for p in dense if not nn.parameter.is_lazy(p) and not p.is_meta]
        # From the last one, because it is a model's head that is replaced most often.
        self._parameters = usable[:: -math.ceil(len(usable) / TENSORS) or 1]
        self._outline, self._views = [], []
        self.excuse_writes()

    def excuse_writes(self) -> None:
        """Count the writes so far as our own."""
        self._known_version = self._version()

    def sample_before_step(self) -> None:
        sample, self._initial = self._sample(), None
        # The first step follows no other. One that raised has no end, so it ends here.
        self._samples += [sample] * (1 if len(self._samples) % 2 else 2)

    def sample_after_step(self) -> None:
        self._samples += [self._sample()] * (1 if self._samples else 0)
        self.excuse_writes()
        if len(self._samples) > BACKLOG:
            self._findings, self._samples = self._judge(self._samples), self._samples[-1:]

    def take_verdict(self) -> Findings:
        """Return the findings within a step. `replaced` covers the time since the last call."""
        findings = self._judge(self._samples)
        self._findings, self._samples = replace(findings, replaced=False), self._samples[-1:] * 2
        return findings

    def findings(self, up_to_now: bool = True) -> Findings:
        """Return the findings up to now, or up to the end of the last step. Nothing changes."""
        is_between = len(self._samples) % 2 == 1
        return self._judge(self._samples + ([self._sample()] if up_to_now and is_between else []))

    def is_trained_without_us(self) -> bool:
        """Return whether something else has trained the weights since the last step.

        Fused kernels and writes to `.data` raise no version, so the values are compared too.
        """
        writes, now = self._version() - self._known_version, self._sample()
        if self._initial is not None:
            has_changed = now.shape == self._initial.shape and not now.equal(self._initial.to(now))
            return has_changed and not 0 < writes < MANY_WRITES
        if writes < MANY_WRITES or not self._samples:
            return False
        return bool(now.dist(self._samples[-1].to(now)) > SEVERAL_STEPS * self.findings(False).path)

    @np.errstate(all="ignore")
    def _judge(self, samples: list[Tensor]) -> Findings:
        path, replaced, driven = self._findings.path, self._findings.replaced, self._findings.driven
        if len(samples) < 2:
            return self._findings
        stacked = torch.stack([sample.to(samples[-1]) for sample in samples])
        values: Any = torch.view_as_real(stacked).flatten(1) if stacked.is_complex() else stacked
        # On so few numbers NumPy takes half the time, but samples on a device stay there.
        xp: Any = np if values.is_cpu else torch
        values = values.double().numpy() if values.is_cpu else values
        moves = values[1:] - values[:-1]
        # A clamp leaves each entry between its places before and after the step.
        back, writes = -moves[1:-1:2], moves[2::2]
        beyond = writes - xp.minimum(xp.maximum(writes, back.clip(max=0)), back.clip(min=0))
        norms = xp.sqrt(xp.square(xp.concatenate([moves, beyond])).sum(1)).tolist()
        lengths, excesses = norms[: len(moves)], [0.0, *norms[len(moves) :]]
        for write, excess, step in zip_longest(lengths[::2], excesses, lengths[1::2]):
            is_repair = math.isnan(write) and step is not None and math.isfinite(step)
            replaced |= write > SURPRISE * path or is_repair
            driven += (1 - MEMORY) * (excess > EXCESS * (1 - MEMORY) * path)
            path += write
            if step is not None:
                path, driven = MEMORY * path + step, MEMORY * driven
            path = path if math.isfinite(path) else 0.0
        return Findings(path, replaced, driven)

    def _version(self) -> int:
        """Return the count of in-place writes to one weight. Inference tensors keep none."""
        first = self._parameters[0] if self._parameters else None
        return 0 if first is None or first.is_inference() else first._version

    def _sample(self) -> Tensor:
        weights = [p if type(p) is nn.Parameter else local_tensor(p) for p in self._parameters]
        outline = [(weight.numel(), weight.data_ptr()) for weight in weights]
        if outline != self._outline:
            # While FSDP1 shows whole tensors, there is nothing to compare.
            if self._samples and [n for n, _ in outline] != [n for n, _ in self._outline]:
                return self._samples[-1]
            filled = [w.detach() for w in weights if w.numel() and w.device == weights[0].device]
            self._outline, self._views = outline, list(map(_few_entries, filled))
        return torch.cat(self._views) if self._views else torch.zeros(0, device="cpu")


def _few_entries(weight: Tensor) -> Tensor:
    size = weight.numel()
    return weight.as_strided((min(size, ENTRIES),), (size // ENTRIES or 1,))
