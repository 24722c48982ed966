"""What the types that extrapolate from a history of strides have in common."""

from dataclasses import asdict, astuple, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from aadl_dist.methods import safeguards
from aadl_dist.methods.base import Method, Proposal, Step
from aadl_dist.methods.history import Cursor, History
from aadl_dist.methods.safeguards import Guard
from aadl_dist.methods.window import Array, Window, jump_to_mean
from aadl_dist.options import Options
from aadl_dist.report import REGIMES, SKIP_CAUSES
from aadl_dist.schema import Schema, count, flag, magnitude
from aadl_dist.storage.vectors import Vector, Vectors

OUTCOMES = ("jump", "average", "nothing", *SKIP_CAUSES)
# Far below float32's largest number, so neither a jump nor one of its terms can overflow.
LONGEST_JUMP = 1e36


class Totals(NamedTuple):
    """Over all ranks, which use the residuals that all of them have."""

    residuals: int
    precision: float
    gram: Array
    own: Array  # one row per rank of the type's `own_summary`


class Decision(NamedTuple):
    outcome: str
    regime: str
    jump: Array | None = None


class SecantMethod(Method):
    saved_as = "secant"
    schema: ClassVar[Schema] = {
        "cursor": {"newest": count, "residuals": count, "after_jump": flag},
        "guard": dict.fromkeys(
            ("radius", "uphill", "coasting", "jump_length", "jump_residual", "jump_number"),
            magnitude,
        ),
    }
    least_residuals: ClassVar[int] = 3
    uses_slopes: ClassVar[bool] = False

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.history, self.guard = History(options.history_depth), Guard()
        self._rows = 2 * self.history.capacity - 1
        self.needs = {"anchor": Vector("exact", True), "row": Vector("compact", rows=self._rows)}
        self.summary_size = 3 + self._rows**2
        self._finite, self._alike, self._jump = True, True, np.zeros(0)

    @property
    def has_started(self) -> bool:
        return self.history.cursor.newest > 0

    def bind(self, vectors: Vectors | None) -> None:
        self.history.bind(vectors)

    def restart(self) -> None:
        self.guard = Guard()
        self.history.restart()

    def record(self, step: Step) -> None:
        groups = step.optimizer.param_groups if self.uses_slopes else None
        self._finite = self.history.record(step.stored, groups)

    def summarise(self, step: Step) -> Array:
        history = self.history
        counts = [history.cursor.residuals, self._finite, history.precision]
        gram = history.gram(step.ranks.share)
        return np.concatenate([counts, gram.ravel(), self.own_summary(step).ravel()])

    def own_summary(self, step: Step) -> Array:
        return np.zeros(0)

    def propose(self, summaries: Array, step: Step) -> Proposal:
        counts, grams, own = np.split(summaries, [3, 3 + self._rows**2], axis=1)
        self._alike = bool((grams == grams[0]).all())
        decision, guard = Decision("non_finite", "diverged"), Guard()
        # Hosts can round a solve differently, so the first rank decides for all.
        if step.ranks.is_first and counts[:, 1].all() and np.isfinite(grams).all():
            guard = replace(self.guard)
            try:
                with np.errstate(over="raise", invalid="raise", divide="raise", under="ignore"):
                    gram = grams.sum(0).reshape(self._rows, -1)
                    totals = Totals(int(counts[:, 0].min()), counts[:, 2].max(), gram, own)
                    decision = self.decide(totals, guard, step)
            except (ArithmeticError, ValueError, np.linalg.LinAlgError):
                decision, guard = Decision("non_finite", "stalled"), Guard()
        jump = np.zeros(0) if decision.jump is None else decision.jump
        labels = [OUTCOMES.index(decision.outcome), list(REGIMES).index(decision.regime), len(jump)]
        padding = np.zeros(self._rows - len(jump))
        numbers = step.ranks.from_first(np.concatenate([labels, jump, padding, astuple(guard)]))
        outcome, regime, length = numbers[:3].astype(int)
        self._jump, self.guard = numbers[3 : 3 + length], Guard(*numbers[3 + self._rows :].tolist())
        return Proposal(OUTCOMES[outcome], list(REGIMES)[regime], bool(length))

    def decide(self, totals: Totals, guard: Guard, step: Step) -> Decision:
        """It changes nothing but the `guard` that it is given."""
        options = self.options
        enough_to_tell = totals.residuals >= min(3, self.history.capacity)
        if totals.residuals < min(self.least_residuals, self.history.capacity):
            guard.jump_length = 0.0
            return Decision("short_history", "starting")
        window = Window(totals.gram, totals.residuals)
        is_open = self.uses_slopes and guard.jump_length > 0
        guard.judge_last_jump(window, step.stored, self.last_jump_ended_uphill(totals))
        if not window.norm(window.newest):
            return Decision("stalled", "stalled")
        coherence = safeguards.coherence(window)
        gate = safeguards.OPEN_GATE_COSINE if is_open else safeguards.GATE_COSINE
        regime = "smooth" if coherence >= gate else "noisy"
        if step.number <= options.wait_iterations:
            return Decision("waiting", regime)
        is_noise = enough_to_tell and not is_open and coherence < safeguards.NOISE_COSINE
        if options.average and is_noise:
            return Decision("average", regime, jump_to_mean(window))
        return self.extrapolate(window, regime, totals, guard, step)

    def last_jump_ended_uphill(self, totals: Totals) -> bool:
        return False

    def extrapolate(
        self, window: Window, regime: str, totals: Totals, guard: Guard, step: Step
    ) -> Decision:
        raise NotImplementedError

    def bounded(
        self, jump: Array, window: Window, regime: str, guard: Guard, step: Step, scale: float = 1
    ) -> Decision:
        if not window.norm(jump):
            return Decision("stalled", regime)
        jump = scale * guard.admit(jump, window, step.stored, self.options.safeguard is not False)
        if not np.abs(jump) @ np.maximum(np.sqrt(window.gram.diagonal()), 1) < LONGEST_JUMP:
            raise OverflowError
        return Decision("jump", regime, jump)

    def move(self, step: Step) -> None:
        # Replicas that train apart must come out equal, whatever their histories.
        mean = step.ranks.mean if step.ranks.train_apart and not self._alike else None
        self.history.jump(self._jump, step.is_held, mean)

    def undo(self) -> None:
        self.history.undo_jump()

    def conclude(self, outcome: str) -> None:
        if outcome == "rejected" and self.guard.jump_length:
            self.guard.shrink()
        elif outcome == "no_loss":
            self.guard.jump_length = 0.0

    def save(self) -> dict[str, Any]:
        return {"cursor": asdict(self.history.cursor), "guard": asdict(self.guard)}

    def load(self, saved: dict[str, Any]) -> None:
        cursor = Cursor(**saved["cursor"])
        if cursor.residuals > min(self.history.capacity, cursor.newest):
            raise ValueError(f"it cannot hold {cursor.residuals} residuals")
        self.history.resume(cursor)
        self.guard = Guard(**saved["guard"])
