"""What the types that extrapolate from a history of strides have in common."""

from collections.abc import Callable
from dataclasses import asdict, fields, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from aadl_dist.methods import safeguards
from aadl_dist.methods.base import Method, Proposal, Step
from aadl_dist.methods.history import Cursor, History
from aadl_dist.methods.safeguards import Guard
from aadl_dist.methods.window import Array, Window, jump_to_mean
from aadl_dist.options import Options
from aadl_dist.schema import Schema, count, flag, magnitude, number
from aadl_dist.storage.shards import Shard
from aadl_dist.storage.vectors import Vector, Vectors

# Every outcome and regime that a decision can name, since it travels as numbers.
WORDS = (
    *("jump", "average", "nothing", "waiting", "short_history", "uphill", "non_finite"),
    *("starting", "smooth", "noisy", "coasting", "stalled", "diverged", "off", "manifold"),
    *safeguards.FAULTS,
)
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
    keeps: int = -1  # if not negative, all but this many residuals are forgotten


class SecantMethod(Method):
    saved_as = "secant"
    schema: ClassVar[Schema] = {
        "cursor": {"newest": count, "residuals": count, "after_jump": flag},
        "guard": {field.name: magnitude for field in fields(Guard)}
        | {"loss": number, "fault": range(len(safeguards.FAULTS)).__contains__},
    }
    least_residuals: ClassVar[int] = 3
    has_gate: ClassVar[bool] = False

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
        super().bind(vectors)
        self.history.bind(vectors)

    def restart(self) -> None:
        self.guard = Guard()
        self.history.restart()

    def record(self, step: Step) -> None:
        self._finite = self.history.record(step.stored, step.optimizer.param_groups)

    def summarise(self, step: Step) -> Array:
        history = self.history
        counts = [history.cursor.residuals, self._finite, history.precision]
        gram = history.gram(step.ranks.share)
        return np.concatenate([counts, gram.ravel(), self.own_summary(step).ravel()])

    def own_summary(self, step: Step) -> Array:
        return np.zeros(0)

    def own_part(self, summaries: Array) -> Array:
        return summaries[:, 3 + self._rows**2 :]

    def propose(self, summaries: Array, step: Step) -> Proposal:
        counts, grams, own = np.split(summaries, [3, 3 + self._rows**2], axis=1)
        self._alike = bool((grams == grams[0]).all())
        decision, guard, length = Decision("non_finite", "diverged"), Guard(), 0.0
        # Hosts can round a solve differently, so the first rank decides for all.
        if step.ranks.is_first and counts[:, 1].all() and np.isfinite(grams).all():
            guard = replace(self.guard)
            try:
                with np.errstate(over="raise", invalid="raise", divide="raise", under="ignore"):
                    gram = grams.sum(0).reshape(self._rows, -1)
                    totals = Totals(int(counts[:, 0].min()), counts[:, 2].max(), gram, own)
                    decision = self.decide(totals, guard, step)
                    if decision.jump is not None:
                        length = Window(gram, totals.residuals).norm(decision.jump)
            except (ArithmeticError, ValueError, np.linalg.LinAlgError):
                decision, guard = Decision("non_finite", "stalled"), Guard()
        jump = np.zeros(0) if decision.jump is None else decision.jump
        labels = [WORDS.index(decision.outcome), WORDS.index(decision.regime)]
        labels += [len(jump), decision.keeps]
        padding = np.zeros(self._rows - len(jump))
        state = list(vars(guard).values())
        numbers = step.ranks.from_first(np.concatenate([labels, [length], jump, padding, state]))
        outcome, regime, terms, keeps = map(int, numbers[:4])
        self._jump, self.guard = numbers[5 : 5 + terms], Guard(*numbers[5 + self._rows :].tolist())
        if keeps >= 0:
            self.history.forget_all_but(keeps)
        is_elsewhere = keeps >= 0 and WORDS[outcome] != "erased"
        return Proposal(WORDS[outcome], WORDS[regime], terms > 0, is_elsewhere, float(numbers[4]))

    def decide(self, totals: Totals, guard: Guard, step: Step) -> Decision:
        """It changes nothing but the `guard` that it is given."""
        options = self.options
        enough_to_tell = totals.residuals >= min(3, self.history.capacity)
        if totals.residuals < min(self.least_residuals, self.history.capacity):
            guard.jump_length = 0.0
            return Decision("short_history", "starting")
        window = Window(totals.gram, totals.residuals)
        is_open = self.has_gate and guard.jump_length > 0
        self.judge_last_jump(window, totals, guard, step)
        if not window.norm(window.newest):
            return Decision("stalled", "stalled")
        coherence = safeguards.coherence(window)
        gate = safeguards.OPEN_GATE_COSINE if is_open else safeguards.GATE_COSINE
        regime = "smooth" if coherence >= gate and not guard.is_in_long_noise else "noisy"
        guard.note_regime(self.has_gate and coherence < gate)
        if step.number <= options.wait_iterations:
            return Decision("waiting", regime)
        is_noise = enough_to_tell and not is_open and coherence < safeguards.NOISE_COSINE
        if options.average and is_noise:
            return Decision("average", regime, jump_to_mean(window))
        return self.extrapolate(window, regime, totals, guard, step)

    def judge_last_jump(self, window: Window, totals: Totals, guard: Guard, step: Step) -> None:
        """Called at every attempt that has a window, with or without a jump to judge."""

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
        self.jump(step, step.is_held, fenced=False)

    def jump(self, step: Step, is_held: Callable[[Shard], bool], fenced: bool) -> None:
        # Replicas that train apart must come out equal, whatever their histories.
        mean = step.ranks.mean if step.ranks.train_apart and not self._alike else None
        self.history.jump(self._jump, is_held, mean, fenced)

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
