"""Noticing a clipped gradient, whose slopes cannot show whether a move has lowered the loss.

Its largest entry, or its norm, is the same at different points.
"""

from dataclasses import dataclass, field

BY_VALUE, BY_NORM = range(2)  # indices of `sizes`: the largest entry, and the norm
UNCLIPPED_STEPS = 10  # of the base optimizer, after which the method takes over again


@dataclass
class Clipping:
    """What has been seen of clipping, in a run without a loss."""

    accepted: list[float] = field(default_factory=lambda: [0.0, 0.0])  # the sizes at that point
    limit: float = 0.0  # 0 unless clipping has been seen
    is_by_norm: bool = False
    unclipped: int = 0  # steps since it was last seen

    @property
    def is_near(self) -> bool:
        """Whether the gradient at the accepted point is over half the limit."""
        return self.accepted[self.is_by_norm] > self.limit / 2

    @property
    def has_ended(self) -> bool:
        return self.unclipped >= UNCLIPPED_STEPS

    def repeated(self, sizes: list[float]) -> int | None:
        """Return which size is the same as at the accepted point, if either is."""
        kinds = (BY_VALUE, BY_NORM)
        return next((k for k in kinds if _are_equal(k, sizes[k], self.accepted[k])), None)

    def note_limit(self, kind: int, sizes: list[float]) -> None:
        self.limit, self.is_by_norm, self.unclipped = sizes[kind], kind == BY_NORM, 0

    def note(self, sizes: list[float]) -> None:
        """Take in a step's gradient. One beyond the limit shows that there is none."""
        size = sizes[self.is_by_norm]
        if _are_equal(self.is_by_norm, size, self.limit):
            self.unclipped = 0
        else:
            self.unclipped = min(self.unclipped + 1, UNCLIPPED_STEPS)
            self.limit *= size < self.limit

    @property
    def is_active(self) -> bool:
        return self.limit > 0 and not self.unclipped


def _are_equal(kind: int, size: float, other: float) -> bool:
    return size > 0 and abs(size - other) <= (3e-6 * size if kind == BY_NORM else 0)
