"""From the ranks' total summary to one verdict: skip, average, or jump with these coefficients."""

from dataclasses import dataclass, replace

import numpy as np

from aadl_dist import guards, mixing
from aadl_dist.guards import Guard
from aadl_dist.mixing import Array, Window
from aadl_dist.options import Options
from aadl_dist.progress import Progress, memory_of
from aadl_dist.report import REGIMES, SKIP_CAUSES
from aadl_dist.summary import Summary

OUTCOMES = ("jump", "average", "nothing", *SKIP_CAUSES)
# Far below float32's largest number, so neither a jump nor one of its terms can overflow.
LONGEST_JUMP = 1e36


@dataclass(frozen=True)
class Decision:
    outcome: str
    regime: str
    guard: Guard
    coefficients: Array | None = None

    def pack(self, size: int) -> Array:
        coefficients = np.zeros(0) if self.coefficients is None else self.coefficients
        header = [OUTCOMES.index(self.outcome), list(REGIMES).index(self.regime), len(coefficients)]
        padding = np.zeros(size - len(coefficients))
        return np.concatenate([header, coefficients, padding, list(vars(self.guard).values())])

    @classmethod
    def unpack(cls, numbers: Array, size: int) -> "Decision":
        outcome, regime, count = numbers[:3].astype(int)
        guard = Guard(*numbers[3 + size :].tolist())
        coefficients = numbers[3 : 3 + count] if count else None
        return cls(OUTCOMES[outcome], list(REGIMES)[regime], guard, coefficients)


def decide(
    summary: Summary, options: Options, guard: Guard, progress: Progress, start_up: int
) -> Decision:
    """Numerical trouble is a skip, and `guard` is not changed."""
    if not (summary.finite and np.isfinite(summary.gram).all()):
        return Decision("non_finite", "diverged", Guard())
    try:
        with np.errstate(over="raise", invalid="raise", divide="raise", under="ignore"):
            return _decide(summary, options, replace(guard), progress, start_up)
    except (ArithmeticError, ValueError, np.linalg.LinAlgError):
        return Decision("non_finite", "stalled", Guard())


def _decide(
    summary: Summary, options: Options, guard: Guard, progress: Progress, start_up: int
) -> Decision:
    kind, steps, number = options.acceleration_type, progress.steps, progress.stored
    if kind == "identity" and not options.average:
        return Decision("nothing", "off", guard)
    enough_to_tell = summary.residuals >= min(3, options.history_depth - 1)
    if summary.residuals < 2 or not (options.is_textbook or enough_to_tell):
        return Decision("short_history", "starting", replace(guard, jump_length=0.0))

    window = Window(summary.gram, summary.residuals)
    is_open = kind == "auto" and guard.jump_length > 0
    (residual, move), (residual_penalty, move_penalty) = summary.slopes.tolist()
    jump_is_uphill = guards.is_uphill(move - residual, move_penalty - residual_penalty)
    guard.judge_last_jump(window, number, jump_is_uphill)
    if not window.norm(window.newest):
        return Decision("stalled", "stalled", guard)
    coherence = guards.coherence(window)
    gate = guards.OPEN_GATE_COSINE if is_open else guards.GATE_COSINE
    regime = "smooth" if coherence >= gate else "noisy"
    if steps <= options.wait_iterations:
        return Decision("waiting", regime, guard)
    if options.average and enough_to_tell and not is_open and coherence < guards.NOISE_COSINE:
        return Decision("average", regime, guard, mixing.jump_to_mean(window))
    if kind == "identity":
        return Decision("nothing", "off", guard)

    if kind == "auto":
        if regime == "noisy":
            return Decision("noisy", regime, guard)
        memory = memory_of(summary.momentum)
        covered = summary.momentum > 0 and (options.store_each_nth or memory) >= memory
        guard.watch_slope(window, guards.is_uphill(residual, residual_penalty), covered)
        if guard.coasting >= guards.COASTING_WARNING:
            return Decision("uphill", "coasting", guard)
        if guard.uphill >= guards.UPHILL_PAUSE:
            return Decision("uphill", regime, guard)
        if steps <= start_up:
            return Decision("waiting", regime, guard)
        jump = mixing.damped_jump(window, guard.radius)
    else:
        jump = mixing.textbook_jump(window, _weights(summary, window, options), options.relaxation)

    if not window.norm(jump):
        return Decision("stalled", regime, guard)
    jump = guard.admit(jump, window, number, bounded=options.safeguard is not False)
    if kind == "auto":
        jump = options.relaxation * jump
    if not np.abs(jump) @ np.maximum(np.sqrt(window.gram.diagonal()), 1) < LONGEST_JUMP:
        raise OverflowError
    return Decision("jump", regime, guard, jump)


def _weights(summary: Summary, window: Window, options: Options) -> Array:
    if options.acceleration_type == "anderson":
        factor = summary.triangle[:, -summary.residuals :]
        return mixing.weights_by_qr(factor, options.reg_acc, summary.precision)
    return mixing.weights_by_normal_equation(window, options.reg_acc, summary.precision)
