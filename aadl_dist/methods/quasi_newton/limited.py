"""The inverse Hessian as the last few BFGS updates of an initial one, in the compact form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy.linalg.lapack import dtrtri

from aadl_dist.distributed.exchange import Exchange
from aadl_dist.methods.quasi_newton.initial import InitialHessian, Strength
from aadl_dist.methods.quasi_newton.space import Part, summed
from aadl_dist.schema import Signed


@dataclass
class Pairs:
    """Which rows of the vectors hold pairs. The lists run from the oldest to the newest."""

    spare: int = 0  # the row that never holds one
    rows: list[int] = field(default_factory=list)
    columns: list[list[Signed]] = field(default_factory=list)  # sᵢ · yⱼ for i <= j, by j
    change: float = 0.0  # the newest ‖y‖
    count: int = 0  # since the inverse Hessian was last blank
    gain: float = 1.0  # corrects the initial scale, by where past lines were lowest

    def check(self, capacity: int) -> None:
        rows, lengths = [self.spare, *self.rows], [len(column) - 1 for column in self.columns]
        are_distinct = len(set(rows)) == len(rows) and max(rows) < capacity
        if (
            not are_distinct
            or lengths != list(range(len(lengths)))
            or (self.rows and not self.change)
        ):
            raise ValueError(f"the pairs are {self}")

    def claim_row(self, capacity: int) -> int:
        """Return the row for a new pair, which displaces the oldest if need be."""
        free = [row for row in range(capacity) if row != self.spare and row not in self.rows]
        if not free:
            free, self.columns = [self.rows.pop(0)], [column[1:] for column in self.columns[1:]]
        self.rows.append(free[0])
        return free[0]

    def note(self, change: float, lowest: float) -> None:
        """Record the newest pair, whose line was lowest at this multiple of the direction."""
        self.change, self.count = change, self.count + 1
        gain = self.gain * math.sqrt(math.sqrt(min(max(lowest, 0.3), 3.0)))
        self.gain = min(max(gain, 0.1), 10.0)


def learn(
    ranks: Exchange, parts: Sequence[Part], pairs: Pairs, initial: InitialHessian, capacity: int
) -> None:
    """Update the products and the initial inverse Hessian by the newest pair."""
    newest = pairs.rows[-1]
    terms = (_products(part.moves, part.change_rows[newest], part) for part in parts)
    pairs.columns.append(summed(ranks, parts, terms, capacity)[pairs.rows].tolist())
    _show_change(parts, pairs)
    initial.learn(ranks, pairs.count)


@np.errstate(all="ignore")
def descend(
    ranks: Exchange,
    parts: Sequence[Part],
    pairs: Pairs,
    initial: InitialHessian,
    strength: Strength,
    capacity: int,
) -> None:
    """Replace the gradient in `second` by -H times it."""
    rows, count = pairs.rows, len(pairs.rows)
    triangle = np.array([column + [0.0] * (count - len(column)) for column in pairs.columns]).T
    inverse = dtrtri(triangle)[0]
    slopes = summed(ranks, parts, (_products(p.moves, p.second, p) for p in parts), capacity)
    explained = inverse @ slopes[rows]
    for part in parts:
        for row, coefficient in zip(rows, explained.tolist(), strict=True):
            part.second.sub_(part.change_rows[row], alpha=_finite(coefficient))
    _show_change(parts, pairs)
    curvature = ranks.all_gather([initial.multiply(ranks, strength)]).sum()
    scale = pairs.gain * triangle[-1, -1] / pairs.change / pairs.change / curvature
    products = summed(ranks, parts, (_products(p.changes, p.second, p) for p in parts), capacity)
    of_moves = (triangle.diagonal() * explained - scale * products[rows]) @ inverse
    for part in parts:
        part.second.mul_(-scale)
        for row, coefficient in zip(rows, of_moves.tolist(), strict=True):
            part.second.sub_(part.move_rows[row], alpha=_finite(coefficient))
        ranks.agree(part.second, part.sharding)


def _products(matrix: torch.Tensor, vector: torch.Tensor, part: Part) -> torch.Tensor:
    dtype = part.first.dtype
    if matrix.dtype == dtype:
        return torch.mv(matrix, vector)
    return torch.stack([row.to(dtype).dot(vector.to(dtype)) for row in matrix])


def _show_change(parts: Sequence[Part], pairs: Pairs) -> None:
    for part in parts:
        torch.div(part.change_rows[pairs.rows[-1]], pairs.change, out=part.first)


def _finite(coefficient: float) -> float:
    """Return NaN, which gets the direction rejected, for a factor on which torch would raise."""
    return coefficient if abs(coefficient) < 1e38 else np.nan
