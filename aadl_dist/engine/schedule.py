"""Which steps store an iterate, which of those attempt a jump, and which attempts are syncs."""

from dataclasses import dataclass

from aadl_dist.optimizers import memory_of
from aadl_dist.options import Options

SHORTEST_STRIDE = 10


@dataclass
class Schedule:
    steps: int = 0
    stride: int = SHORTEST_STRIDE
    momentum: float = 0.0  # the largest seen
    stored: int = 0
    stored_at: int = 0  # the step of the newest stored iterate
    attempts: int = 0
    moved_at: int = 0  # the step of the newest attempt whose move stayed

    @property
    def has_just_moved(self) -> bool:
        return 0 < self.moved_at == self.steps

    @property
    def next_step_stores(self) -> bool:
        return self.steps + 1 - self.stored_at >= self.stride

    def count_step(self) -> None:
        self.steps += 1

    def note_move(self) -> None:
        self.moved_at = self.steps

    def count_stored_iterate(self, options: Options) -> tuple[bool, bool]:
        """Whether an attempt falls on this stored iterate, and whether a sync does."""
        period = options.frequency or 1
        attempt = self.steps // period > self.stored_at // period
        self.stored += 1
        self.stored_at = self.steps
        self.attempts += attempt
        return attempt, attempt and self.attempts % options.sync_frequency == 0

    def adopt_stride(self, fixed: int | None, momentum: float) -> bool:
        """Whether it changed. A stride shorter than momentum's memory makes noise look smooth."""
        self.momentum = max(self.momentum, momentum)
        previous, self.stride = self.stride, fixed or max(SHORTEST_STRIDE, memory_of(self.momentum))
        return self.stride != previous
