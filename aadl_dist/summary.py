"""The few numbers that a rank tells the others at a sync, and their total."""

from dataclasses import dataclass, fields

import numpy as np

from aadl_dist.fingerprints import DIGEST_MODULUS
from aadl_dist.mixing import Array, merge_triangles


@dataclass(frozen=True)
class Summary:
    """Its size depends on `history_depth` alone. Sums are weighted, so each element counts once."""

    residuals: int
    finite: bool
    has_trial: bool
    momentum: float
    precision: float
    drift: int
    slopes: Array
    gram: Array
    triangle: Array  # the residuals' R factor; empty unless the solver is QR
    alike: bool = True  # not sent: whether all ranks reported the same Gram matrix

    def pack(self) -> Array:
        return np.concatenate([np.ravel(getattr(self, field.name)) for field in fields(self)[:-1]])

    @np.errstate(invalid="ignore")
    def total(self, rows: Array) -> "Summary":
        """Combine every rank's packed summary. Ranks use the residuals that all of them have."""
        scalars, slopes, grams, triangles = np.split(rows, [6, 10, 10 + self.gram.size], axis=1)
        residuals, finite, has_trial, momentum, precision, drift = scalars.T
        triangle = self.triangle
        if triangle.size and np.isfinite(triangles).all():
            triangle = merge_triangles(triangles.reshape(-1, *triangle.shape))
        return Summary(
            residuals=int(residuals.min()),
            finite=bool(finite.all()),
            has_trial=bool(has_trial.all()),
            momentum=float(momentum.max()),
            precision=float(precision.max()),
            drift=sum(map(int, drift)) % DIGEST_MODULUS,
            slopes=slopes.sum(0).reshape(self.slopes.shape),
            gram=grams.sum(0).reshape(self.gram.shape),
            triangle=triangle,
            alike=bool((grams == grams[0]).all()),
        )
