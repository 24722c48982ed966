"""Whether "auto" ends at least where the plain run is after two thirds of the steps."""

import warnings
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import torch

from aadl_dist import accelerate, stats
from benchmarks.harm_stochastic_tasks import STOCHASTIC
from benchmarks.harm_tasks import BOUNDED, HELD_OUT, TURNING, Task
from benchmarks.reporting import Row, in_parallel

STEPS = 1500
# Errors are averaged over this many steps, since they swing while the weights circle.
SPAN = 100
SAMPLED = 10
# Below this, an error is float32's rounding.
SOLVED = 1e-6
# On the stochastic networks, a plain run with other random numbers ends up to 1.3 times above the
# bound that `is_unharmed` sets. Only an error beyond this multiple of it counts as harm there.
CHANCE = 1.5
SUITES = {
    "Dynamics that turn": TURNING,
    "Weights with bounds": BOUNDED,
    "Held out": HELD_OUT,
    "Stochastic networks": STOCHASTIC,
}


class Outcome(NamedTuple):
    at_two_thirds: float
    at_end: float
    jumps: int


def train(build: Callable[[], Task], seed: int, steps: int = STEPS, **options: Any) -> Outcome:
    """Plain without options. One NaN on the way makes every later error infinite."""
    torch.manual_seed(seed)
    task = build()
    optimizers = [accelerate(player, **options) for player, _ in task.players if options]
    errors = []
    for step in range(1, steps + 1):
        for optimizer, loss in task.players:
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
        if step % SAMPLED == 0:
            errors.append(task.error().item())
    curve = np.where(np.isfinite(np.cumsum(errors)), errors, np.inf)
    ends = 2 * len(curve) // 3, len(curve)
    early, late = (max(curve[end - SPAN // SAMPLED : end].mean(), SOLVED) for end in ends)
    return Outcome(float(early), float(late), sum(stats(each).jumps for each in optimizers))


def is_unharmed(plain: Outcome, ours: Outcome, margin: float = 1) -> bool:
    """A plain run that has settled on its noise may end above where it was."""
    return ours.at_end <= margin * max(plain.at_two_thirds, plain.at_end)


def _job(suite: str, name: str, seed: int, accelerated: bool) -> Outcome:
    options: dict[str, Any] = {"acceleration_type": "auto"} if accelerated else {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "aadl_dist")
        return train(SUITES[suite][name], seed, **options)


def run(seeds: range, workers: int, tasks: Collection[str]) -> dict[str, list[Row]]:
    cases = [(suite, name) for suite in SUITES for name in SUITES[suite] if name in tasks]
    jobs = [(*case, seed, flag) for case in cases for seed in seeds for flag in (False, True)]
    outcomes = in_parallel(_job, jobs, workers)

    def row(suite: str, name: str) -> Row:
        plain, ours = ([outcomes[suite, name, s, flag] for s in seeds] for flag in (False, True))
        (early, late, _), (_, end, jumps) = np.median(plain, 0), np.median(ours, 0)
        margin = CHANCE if name in STOCHASTIC else 1
        unharmed = sum(is_unharmed(a, b, margin) for a, b in zip(plain, ours, strict=True))
        return {
            "case": name,
            "plain at 2/3": float(early),
            "plain at the end": float(late),
            "auto at the end": float(end),
            "jumps": int(jumps),
            "seeds unharmed": f"{unharmed} of {len(seeds)}",
        }

    return {suite: [row(*case) for case in cases if case[0] == suite] for suite in SUITES}
