"""Building `Stats` from a run."""

from typing import Any

from aadl_dist.engine.run import Run
from aadl_dist.report import SKIP_CAUSES, Stats

ENOUGH_STRIDES = 4  # for a first jump


def stats_of(run: Run) -> Stats:
    """Return the run's counters together with the reports of its acting methods."""
    tally, outcomes, vectors = run.tally, dict(run.tally.outcomes), run.memory.vectors
    jumps, averages, _ = (outcomes.pop(name, 0) for name in ("jump", "average", "nothing"))
    reports: dict[str, Any] = {"advice": _advice(run)}
    for method in run.acting:
        if vectors and method.name in vectors.workspaces:
            reports |= method.report(vectors)
    return Stats(
        steps=tally.steps,
        jumps=jumps,
        averages=averages,
        skipped=dict.fromkeys(SKIP_CAUSES, 0) | outcomes,
        regime=tally.regime,
        stride=run.stride,
        history_bytes=(vectors.nbytes if vectors else 0) + reports.pop("host_bytes", 0),
        syncs=tally.syncs,
        bytes_exchanged=run.replicas.bytes_exchanged,
        last_jump_step=tally.last_jump_step,
        last_jump_length=tally.last_jump_length,
        **reports,
    )


def _advice(run: Run) -> str:
    """Return advice on what is certainly wrong, or an empty string."""
    tally, options = run.tally, run.options
    if not tally.steps:
        return (
            "This optimizer has not stepped. If training has begun, a framework has replaced it. "
            "Accelerate the optimizer that the framework has made."
        )
    if (
        not tally.outcomes
        and tally.steps >= ENOUGH_STRIDES * run.stride
        and run.slots.extrapolation
    ):
        period = max(options.frequency or 1, run.stride) * options.sync_frequency
        return (
            f"No attempt yet: frequency={options.frequency} and sync_frequency="
            f"{options.sync_frequency} allow one in {period} steps. Lower them to jump sooner."
        )
    return ""
