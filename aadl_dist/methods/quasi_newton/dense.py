"""The whole inverse Hessian, by the self-scaled Broyden rule. Every rank keeps it, on the host.

See Al-Baali (1998), and Urbán, Stefanou and Pons (2025) for its use on physics-informed nets.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy.linalg.blas import dspmv, dspr, dspr2
from scipy.linalg.lapack import dtrttp
from torch import Tensor
from torch.distributed.tensor import DTensor

from aadl_dist.distributed.collectives import Array
from aadl_dist.distributed.exchange import Exchange
from aadl_dist.methods.quasi_newton.space import Part
from aadl_dist.storage.shards import Shard, part_of, whole_shape

# With fewer weights, the full rule swells H at each step and overshoots in curved valleys.
BROYDEN_FROM = 100
# A few pairs cannot correct the initial scale of a larger matrix, so each may shrink all of it.
SHRINKING_FROM, MOST_SHRINK = 30, 1.3
TRUST_IN_UNITS = 5.0  # the prior weight of the units in `scales_of`, in squared logarithms


@dataclass
class Dense:
    """H = scale * matrix, so that no pass over it is spent on scaling."""

    triangle: np.ndarray = field(default_factory=lambda: np.zeros(0), compare=False)  # packed
    scale: float = 0.0  # 0 while it is not in use

    def begin(self, matrix: Array, scale: float) -> None:
        self.triangle, self.scale = dtrttp(matrix)[0], scale

    def times(self, vector: Array) -> Array:
        return dspmv(len(vector), self.scale, self.triangle, vector)

    def learn(self, s: Array, y: Array, s_b_s: float | None, is_whitened: bool = False) -> None:
        """Update H by a pair. `s_b_s` is s · H⁻¹ s, without which the rule is plain BFGS."""
        size, sy, hy = len(s), float(s @ y), self.times(y)
        yhy, shrink, phi = float(y @ hy), 1.0, 1.0
        if not (0 < sy < math.inf and 0 < yhy < math.inf):
            return
        if s_b_s is not None and s_b_s > 0:
            shrink, phi = _self_scaling(s_b_s / sy, yhy / sy, size, is_whitened)
        # H <- (H - hy hyᵀ / yhy + phi yhy v vᵀ) / shrink + s sᵀ / sy, with v = s / sy - hy / yhy
        along_s = (phi * yhy / sy + shrink) / sy
        half = (along_s / 2 * s - phi / sy * hy) / self.scale
        dspr2(size, 1.0, s, half, self.triangle, overwrite_ap=True)
        if phi != 1:
            dspr(size, (phi - 1) / yhy / self.scale, hy, self.triangle, overwrite_ap=True)
        self.scale = float(self.scale / shrink)
        if not 1e-50 < self.scale < 1e50:
            self.triangle, self.scale = self.triangle * self.scale, 1.0


def _self_scaling(b: float, h: float, size: int, is_whitened: bool) -> tuple[float, float]:
    """Return the divisor of H, and the parameter of Broyden's family, in which 1 is BFGS."""
    if size >= SHRINKING_FROM and not is_whitened:
        return min(MOST_SHRINK, 1 / b), 1.0
    if size < BROYDEN_FROM or not 1e-12 < (a := b * h - 1) < 1e12:
        return min(1.0, 1 / b), 1.0
    rho = min(1.0, h * (1 - math.sqrt(a / (1 + a))))
    theta = max((rho - 1) / a, min(1 / rho, (1 - b) / b))
    sigma, first = max(1 + a * theta, 1e-12), min(1.0, 1 / b)
    second = sigma ** (1 / (1 - size))
    shrink = min(first * second, sigma) if theta <= 0 else first * min(second, 1 / theta)
    return shrink, (1 - theta) / sigma


def scales_of(units: Array, gradient: Array) -> Array:
    """Return the units, to the extent that larger entries have smaller gradients.

    In laboratory units they do, in proportion. A random start says nothing of scales.
    """
    sizes, slopes = np.log(units[gradient != 0]), np.log(np.abs(gradient[gradient != 0]))
    sizes -= sizes.mean() if len(sizes) else 0
    return units ** np.clip(
        (TRUST_IN_UNITS - sizes @ slopes) / (TRUST_IN_UNITS + sizes @ sizes), 0, 1
    )


class Numbering:
    """Each entry's place in one vector of all weights, which is the same on any layout."""

    def __init__(self, ranks: Exchange, parts: Sequence[Part]) -> None:
        shards = [shard for part in parts for shard in part.bucket.shards]
        said = [(s, [whole_shape(s).numel(), _position(s), is_matrix(s)]) for s in shards]
        self._parts, self._starts, self._counts, self.size = parts, {}, {}, 0
        self.tensors = self.matrices = 0
        for number, holders in ranks.census(said):
            size, _, matrix = next(iter(holders.values()))
            if ranks.rank in holders:
                copies = [rank for rank, each in holders.items() if each == holders[ranks.rank]]
                self._starts[number], self._counts[number] = self.size, ranks.rank == copies[0]
            self.size += size
            self.tensors, self.matrices = self.tensors + 1, self.matrices + matrix
        self._places: list[tuple[np.ndarray, Array]] = []

    def gather(self, ranks: Exchange, *vectors: Iterable[Tensor]) -> Array:
        """Return a row of all weights for each vector, given as one flat tensor per part."""
        whole = np.zeros((len(vectors), self.size))
        for row, tensors in zip(whole, vectors, strict=True):
            for (places, counts), tensor in zip(self._places_of_parts(), tensors, strict=True):
                values = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(
                    force=True
                )
                row[places] = values if ranks.alone else values * counts
        return _total(ranks, whole)

    def scatter(self, ranks: Exchange, whole: Array) -> None:
        """Write the first rank's vector into `second`, since hosts may round differently."""
        if not ranks.alone:
            ranks.collectives.copy_first(torch.from_numpy(whole), ranks.collectives.ranks)
        for (places, _), part in zip(self._places_of_parts(), self._parts, strict=True):
            part.second.copy_(torch.from_numpy(whole[places]))

    def assemble(self, ranks: Exchange, blocks: Iterable[tuple[Shard, Tensor]]) -> Array:
        """Return a matrix of all weights, from each shard's block or diagonal."""
        matrix = np.zeros((self.size, self.size))
        for shard, block in blocks:
            places = self._places_of(shard)
            index = (places, places) if block.ndim == 1 else np.ix_(places, places)
            matrix[index] = block.numpy(force=True) * self._counts[shard.number]
        return _total(ranks, matrix)

    def _places_of_parts(self) -> list[tuple[np.ndarray, Array]]:
        """Return each part's places, and a mask of the entries that this rank contributes."""
        for part in self._parts[len(self._places) :]:
            shards = part.bucket.shards
            counts = [np.full(s.shape.numel(), float(self._counts[s.number])) for s in shards]
            self._places.append(
                (np.concatenate([*map(self._places_of, shards)]), np.concatenate(counts))
            )
        return self._places

    def _places_of(self, shard: Shard) -> np.ndarray:
        whole = torch.arange(whole_shape(shard).numel(), device="cpu").view(whole_shape(shard))
        return self._starts[shard.number] + part_of(whole, shard.parameter).numpy().ravel()


def _position(shard: Shard) -> list[int]:
    """Return a key that is equal on the ranks that hold the same entries."""
    if not isinstance(parameter := shard.parameter, DTensor):
        return []
    pairs = zip(parameter.device_mesh.get_coordinate() or (), parameter.placements, strict=False)
    return [index for index, placement in pairs if not placement.is_replicate()]


def is_matrix(shard: Shard) -> bool:
    return sum(length > 1 for length in shard.parameter.shape) > 1


def _total(ranks: Exchange, values: Array) -> Array:
    return values if ranks.alone else ranks.collectives.total(torch.from_numpy(values)).numpy()
