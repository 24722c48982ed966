"""The BFGS rule on small matrices. A pair is a move s, and the change y of the gradient over it."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dtrtri

from aadl_dist.methods.window import Array

# The vectors whose products are measured: y, the gradient g here and that at the accepted point,
# s, the displacement from the accepted point, and the weights.
Y, G, G_ACCEPTED, S, DISPLACEMENT, WEIGHTS = range(6)


class Measurement(NamedTuple):
    """Sums over all ranks, at the weights that the optimizer was about to step."""

    products: list[list[float]]
    with_moves: list[list[float]]  # each stored move with Y, G and G_ACCEPTED
    size: float
    loss: float | None

    @staticmethod
    def length_for(rows: int) -> int:
        return 36 + 3 * rows + 1

    @classmethod
    def unpack(cls, numbers: Array, loss: float | None) -> "Measurement":
        products, with_moves = numbers[:36].reshape(6, 6), numbers[36:-1].reshape(-1, 3)
        return cls(products.tolist(), with_moves.tolist(), float(numbers[-1]), loss)

    def dot(self, first: int, second: int) -> float:
        return self.products[first][second]

    def norm(self, vector: int) -> float:
        return math.sqrt(self.products[vector][vector])

    @property
    def is_finite(self) -> bool:
        return all(math.isfinite(self.products[vector][vector]) for vector in range(6))

    @property
    def curves_upwards(self) -> bool:
        lengths = self.norm(S) * self.norm(Y)
        return 0 < 1e-10 * lengths < self.dot(S, Y)


@dataclass
class Pairs:
    """Which rows of the vectors hold pairs. All lists run from the oldest to the newest."""

    rows: list[int] = field(default_factory=list)
    columns: list[list[float]] = field(default_factory=list)  # sᵢ · yⱼ for i <= j, by j
    changes: list[float] = field(default_factory=list)  # ‖y‖
    stiffnesses: list[float] = field(default_factory=list)  # ‖y‖ / ‖s‖
    # How far along each move the lowest point on its line lies beyond the accepted point. The
    # next pair starts there, which on a quadratic is an exact line search at no cost.
    lead: list[float] = field(default_factory=list)

    def lead_terms(self) -> list[tuple[int, float]]:
        return [(row, lead) for row, lead in zip(self.rows, self.lead, strict=True) if lead]

    def drop_lead(self) -> None:
        self.lead = [0.0] * len(self.rows)

    def add(self, measured: Measurement) -> int:
        """Returns the row for the measured pair, and puts its products in that row's place."""
        if len(self.rows) == len(measured.with_moves):
            row = self.rows[0]
            for values in (self.rows, self.columns, self.changes, self.stiffnesses, self.lead):
                del values[0]
            self.columns = [column[1:] for column in self.columns]
        else:
            row = len(self.rows)
        measured.with_moves[row] = measured.products[S][:3]
        self.rows.append(row)
        self.columns.append([measured.with_moves[index][Y] for index in self.rows])
        self.changes.append(measured.norm(Y))
        self.stiffnesses.append(measured.norm(Y) / measured.norm(S))
        self.lead.append(0.0)
        return row

    @np.errstate(all="ignore")
    def mixing(self, slopes: list[float], stretch: float, gain: float) -> Array:
        """The compact BFGS formula, given each row's s · g, as one matrix with a column per row.

        Its first row is a, for z = H (g - Σ a y). With p = (y · z for each row, and y · H y for
        the newest y at length 1), the move's coefficients of the stored moves and of z are
        `row 1 + p[:-1] @ the middle rows / p[-1] + the last row / p[-1]`.
        """
        count, size = len(self.rows), len(slopes)
        matrix = np.zeros((size + 3, size + 1))
        if not count:
            matrix[1, -1] = -1
            return matrix
        triangle = np.array([column + [0.0] * (count - len(column)) for column in self.columns]).T
        inverse, rows = dtrtri(triangle)[0], np.array(self.rows)
        explained = inverse @ np.array(slopes)[rows]
        scale = stretch * gain * self.columns[-1][-1] / self.changes[-1] / self.changes[-1]
        matrix[0, rows] = explained
        matrix[1, rows] = -stretch * (triangle.diagonal() * explained) @ inverse
        matrix[2 + rows[:, None], rows] = scale * inverse
        matrix[-1, -1] = -scale
        return matrix
