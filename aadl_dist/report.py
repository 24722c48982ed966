"""What acceleration has done so far, for programs and for people."""

from dataclasses import dataclass

SKIP_CAUSES = {
    "waiting": "within wait_iterations or momentum's start-up",
    "short_history": "too few stored iterates",
    "noisy": "successive strides disagree",
    "uphill": "momentum was carrying the weights uphill",
    "stalled": "the weights had stopped moving",
    "non_finite": "NaN or infinity",
    "rejected": "the trial's loss did not fall",
    "no_loss": "the trial returned no loss",
}

REGIMES = {
    "starting": "Too few stored iterates to tell yet.",
    "smooth": "Strides agree, so jumps are being made. Compare with a plain run to see the gain.",
    "noisy": "Strides disagree, as on mini-batches or after convergence, so jumps would not help. "
    "Try evaluating under averaged_weights().",
    "coasting": "Momentum outlasts the stride, so jumps are paused. Raise store_each_nth.",
    "stalled": "The weights have stopped moving, so there is nothing to accelerate.",
    "diverged": "The weights hold NaN or infinity.",
    "off": "acceleration_type='identity' makes no jumps.",
}


@dataclass(frozen=True)
class Stats:
    """A snapshot of one rank's counters."""

    steps: int
    jumps: int
    averages: int
    skipped: dict[str, int]
    regime: str
    stride: int
    history_bytes: int
    syncs: int
    bytes_exchanged: int

    def __str__(self) -> str:
        averages = f", {self.averages} moving averages" if self.averages else ""
        lines = [
            f"aadl_dist: {self.jumps} jumps{averages} in {self.steps} steps (stride {self.stride})",
            f"  regime: {self.regime}. {self._verdict()}",
        ]
        if skips := [
            f"{n} {cause} ({SKIP_CAUSES.get(cause, cause)})"
            for cause, n in self.skipped.items()
            if n
        ]:
            lines.append(f"  skipped: {', '.join(skips)}")
        lines.append(
            f"  history: {_size(self.history_bytes)}; "
            f"{self.syncs} syncs exchanged {_size(self.bytes_exchanged)}"
        )
        return "\n".join(lines)

    def _verdict(self) -> str:
        if not self.steps:
            return (
                "This optimizer has not stepped. If training has begun, a framework has replaced "
                "it: accelerate the one that it made."
            )
        if (
            self.regime == "smooth"
            and self.skipped["rejected"] + self.skipped["no_loss"] > self.jumps
        ):
            return "Strides agree, but most jumps fail the loss trial."
        if self.regime == "smooth" and not self.jumps:
            return "Strides agree, but no jump has been made yet."
        if self.regime == "noisy" and self.jumps > self.skipped["noisy"] == 0:
            return "Strides disagree, and forced jumps are likely to hurt. Try 'auto'."
        return REGIMES.get(self.regime, "")


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.1f} GB"
