"""`Stats` for a run, with advice that fits all of it and not only its last attempt."""

from aadl_dist.engine.run import Run
from aadl_dist.report import SKIP_CAUSES, Stats

# The average takes about this many attempts to catch up with weights that have converged.
SETTLING_ATTEMPTS = 15
# An attempt needs this many stored iterates.
ENOUGH_ITERATES = 4


def stats_of(run: Run) -> Stats:
    tally, outcomes, vectors = run.tally.read(), dict(run.tally.outcomes), run.memory.vectors
    jumps, averages, _ = (outcomes.pop(name, 0) for name in ("jump", "average", "nothing"))
    return Stats(
        steps=tally.steps,
        jumps=jumps,
        averages=averages,
        skipped=dict.fromkeys(SKIP_CAUSES, 0) | outcomes,
        regime=tally.regime,
        stride=run.method.stride,
        history_bytes=(vectors.nbytes if vectors else 0) + getattr(run.method.state, "nbytes", 0),
        syncs=tally.syncs,
        bytes_exchanged=run.replicas.bytes_exchanged,
        last_jump_step=tally.last_jump_step,
        last_jump_length=tally.last_jump_length,
        advice=_advice(run),
        loss=tally.loss,
        gradient_norm=tally.gradient_norm,
    )


def _advice(run: Run) -> str:
    tally, options, stride = run.tally, run.options, run.method.stride
    if not tally.steps:
        return (
            "This optimizer has not stepped. If training has begun, a framework has replaced it: "
            "accelerate the one that it made."
        )
    if not tally.outcomes and tally.steps >= ENOUGH_ITERATES * stride and len(run.method.needs) > 1:
        period = max(options.frequency or 1, stride) * options.sync_frequency
        return (
            f"No attempt yet: frequency={options.frequency} and sync_frequency="
            f"{options.sync_frequency} allow one in {period} steps. Lower them to jump sooner."
        )
    kind, reason = _better_type(run)
    if kind in ("", options.acceleration_type):
        return ""
    failed = sum(tally.outcomes.get(cause, 0) for cause in ("rejected", "no_loss"))
    trials = "Most jumps failed the loss trial. " * (failed > tally.outcomes.get("jump", 0))
    return trials + reason.format(f"acceleration_type={kind!r}")


def _better_type(run: Run) -> tuple[str, str]:
    tally = run.tally
    if run.replicas.train_apart:
        return "outer_nesterov", "Under local SGD, try {}, which is DiLoCo."
    if tally.outcomes.keys() & {"no_gradient", "projected"}:
        return "auto", "This run needs the optimizer's own path, which {} follows."
    smooth, noisy, handed_over = (
        tally.regimes.get(r, 0) for r in ("smooth", "noisy", "handed over")
    )
    if smooth and noisy <= smooth + SETTLING_ATTEMPTS * tally.has_settled:
        story = (
            "Strides agreed until the run settled" if tally.has_settled else "The run was smooth"
        )
        return "quasi_newton", story + ". If the loss is deterministic, try {}: it is far faster."
    if not (noisy or handed_over):
        return "", ""
    jumps = tally.outcomes.get("jump", 0)
    story = "The run was noisy"
    if jumps > smooth and noisy:
        story += ", and forced jumps are likely to hurt"
    elif jumps:
        story = f"The last jump was at step {tally.last_jump_step}, and most of the run was noisy"
    if run.layout.has_flat_shards:
        return "identity", story + ". On mini-batches, {} keeps only the average, and saves memory."
    return "preconditioned", story + ". On mini-batches, try {}: it needs fewer steps."
