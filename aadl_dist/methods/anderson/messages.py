"""What the ranks send at an attempt: each its summary, and then the first rank its decision."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property

import numpy as np

from aadl_dist.distributed.collectives import Array
from aadl_dist.methods.anderson.guard import Guard
from aadl_dist.methods.anderson.history import History
from aadl_dist.methods.anderson.window import Slopes, Window, merge_triangles, newest_indices
from aadl_dist.methods.interface import Context
from aadl_dist.schema import Signed, conform

# The first columns of a summary. The slopes, the Gram matrix and any R factor follow them.
IS_FINITE, RESIDUALS, PRECISION, GROUPS, ON_MANIFOLD, FREE, HAS_LOSS, LOSS, ARRAYS = range(9)
SINGULAR = 1e16  # the condition number that is reported for a singular matrix


@dataclass
class Solution:
    """The newest least-squares solve. `Stats` describes the fields."""

    coefficients: list[Signed] = field(default_factory=list)
    residual_norm: float = 0.0
    condition_number: float = 0.0


@dataclass
class Decision:
    """What all ranks do at an attempt, and the state in which that leaves them."""

    outcome: str
    regime: str
    jump: list[Signed] = field(default_factory=list)  # in the window's basis
    length: float = 0.0
    guard: Guard = field(default_factory=Guard)
    solution: Solution | None = None


class Evidence:
    """The summaries of all ranks, combined."""

    @np.errstate(all="ignore")
    def __init__(self, rows: Array, capacity: int) -> None:
        self.capacity, size = capacity, 2 * capacity - 1
        gram_begins = ARRAYS + 1 + 2 * size
        self.matrices, sums = rows[:, gram_begins:], rows.sum(0)
        self.is_finite = bool(rows[:, IS_FINITE].all())
        self.precision = float(rows[:, PRECISION].max())
        self.groups = int(rows[:, GROUPS].max())
        self.has_manifold, self.has_free_weights = sums[ON_MANIFOLD] > 0, sums[FREE] > 0
        self.loss = float(sums[LOSS] / sums[HAS_LOSS]) if sums[HAS_LOSS] else None
        count = max(int(rows[:, RESIDUALS].min()), 1)
        self.window = Window(sums[gram_begins:][: size**2].reshape(size, size), count)
        products = sums[ARRAYS + 1 : gram_begins].reshape(2, size)
        self.slopes = Slopes(float(sums[ARRAYS]), *products[:, newest_indices(capacity, count)])

    @cached_property
    def factor(self) -> Array:
        """The R factor of the whole residuals, or an empty matrix if the ranks sent none."""
        width = self.capacity
        stacked = self.matrices[:, (2 * width - 1) ** 2 :].reshape(-1, width)
        merged = merge_triangles([stacked]) if len(stacked) > width else stacked
        return merged[:, -len(self.window.residuals) :]

    def solution(self, gamma: Array) -> Solution:
        """Return γ with the norm of the newest residual and the condition number of ΔR."""
        window = self.window
        if self.factor.size:
            values = np.linalg.svd(np.diff(self.factor, axis=1), compute_uv=False)
        else:
            differences = np.diff(window.residuals, axis=0)
            values = np.linalg.eigvalsh(window.products(differences, differences)).clip(0) ** 0.5
        least, greatest = float(values.min()), float(values.max())
        condition = min(greatest / least if least else math.inf, SINGULAR)
        return Solution(gamma.tolist(), window.norm(window.newest), condition)


def gather(step: Context, history: History, is_finite: bool, with_factor: bool) -> Evidence | None:
    """All-gather the ranks' summaries. Return None if the history had to restart."""
    ranks, shards = step.sync_ranks, step.vectors.shards
    on_manifold = sum(shard.is_on_manifold for shard in shards)
    counts = [is_finite, history.cursor.residuals, history.precision, len(step.groups)]
    counts += [on_manifold, len(shards) - on_manifold, step.loss is not None, step.loss or 0]
    arrays = [history.slopes(ranks, step), history.gram(ranks).ravel()]
    arrays += [history.triangle(ranks).ravel()] if with_factor else []
    rows = step.sync(np.concatenate([counts, *arrays]))
    return None if rows is None else Evidence(rows, history.capacity)


def decide_on_first_rank(
    step: Context, evidence: Evidence, decide: Callable[[], Decision]
) -> Decision:
    """Call `decide` on the first rank, and return its result on all."""
    ranks, decision = step.sync_ranks, Decision("", "")
    if ranks.is_first:
        errors = np.errstate(over="raise", invalid="raise", divide="raise", under="ignore")
        try:
            with step.phase("solve"), errors:
                decision = decide()
        except (ArithmeticError, ValueError, np.linalg.LinAlgError):
            decision = Decision("non_finite", "stalled")
    if ranks.alone:
        return decision
    # There are three lists' worth of numbers, each of at most 26 characters.
    longest = 950 + 3 * 26 * evidence.capacity
    text = ranks.collectives.text_from_first(json.dumps(asdict(decision)), longest)
    return conform(Decision, json.loads(text))
