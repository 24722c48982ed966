"""What acceleration has done so far, for programs and for people."""

from dataclasses import dataclass, field

SKIP_CAUSES = {
    "waiting": "within wait_iterations, or while it starts or checks",
    "short_history": "too few stored iterates",
    "noisy": "successive strides disagree",
    "uphill": "momentum was carrying the weights uphill",
    "stalled": "the weights had stopped moving",
    "non_finite": "NaN or infinity",
    "rejected": "the trial's loss did not fall",
    "no_loss": "the trial returned no loss",
    "refused": "the next step showed that the loss had not fallen",
    "turning": "the weights were circling, as in a game",
    "taken_back": "the next step's gradient or loss condemned the jump",
    "runaway": "paused after jumps were taken back",
    "erased": "paused after jumps were overwritten",
    "written": "the loop was moving the weights too",
    "manifold": "every parameter lies on a manifold",
    "no_gradient": "the gradient was that of no loss",
    "projected": "the loop's constraint was no bound on single entries",
    "no_matrix": "the preconditioner has no weight to act on",
}

OBSTACLES = {
    "no_matrix": "vectors or scalars, such as biases",
    "exempt": "their group sets 'precondition' to False",
    "unknown_optimizer": "the optimizer's step is not known to be a direction plus a weight decay; "
    "if it is one, set 'precondition' to True in the group",
    "written": "the loop writes them, as a projection does",
    "sparse": "their gradients are sparse",
    "manifold": "they lie on a manifold",
    "flat_shard": "their shard is flat",
}

REGIMES = {
    "starting": "Too few stored iterates to tell yet.",
    "smooth": "Strides agree, so jumps are being made. Compare with a plain run to see the gain.",
    "noisy": "Strides disagree, as on mini-batches or after convergence.",
    "coasting": "Momentum outlasts the stride, so jumps are paused. Raise store_each_nth.",
    "turning": "The weights circle, as in a game, where jumps would spiral outwards.",
    "runaway": "Jumps raised the loss, so they were taken back and are made more rarely.",
    "erased": "Something overwrites the weights after a jump, such as master weights.",
    "written": "The loop or another optimizer moves these weights too, so no jumps are made.",
    "manifold": "Every parameter lies on a manifold, which a jump would leave.",
    "stalled": "The weights have stopped moving.",
    "diverged": "The weights, the gradient or the loss hold NaN or infinity.",
    "warming up": "The optimizer takes its wait_iterations.",
    "descending": "Each step is a quasi-Newton move. The optimizer's rate no longer applies.",
    "converged": "No move beyond the tolerance helps, so the weights rest until the loss changes.",
    "handed over": "The gradient or the constraint does not suit it, so the optimizer runs alone.",
    "preconditioning": "Each of the optimizer's steps takes a whitened direction.",
    "outer steps": "Each sync takes an outer step.",
    "off": "No jumps are made: only the average is kept.",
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
    last_jump_step: int = 0
    last_jump_length: float = 0.0
    advice: str = ""
    # Parameters of this rank that are preconditioned, and those that are not, by cause.
    preconditioned: int = 0
    not_preconditioned: dict[str, int] = field(default_factory=dict)
    relaxation: float = 1.0
    # Under "quasi_newton", at the last accepted point. The loss needs a closure.
    loss: float | None = None
    gradient_norm: float | None = None

    def as_metrics(self) -> dict[str, float]:
        """Flat numbers for any logger. The keys are the same at every step."""
        fields = (item for item in vars(self).items() if item[0] not in ("loss", "gradient_norm"))
        numbers = {name: n for name, n in fields if isinstance(n, int | float)}
        return numbers | {f"skipped_{cause}": n for cause, n in self.skipped.items()}

    def __str__(self) -> str:
        averages = f", {self.averages} moving averages" if self.averages else ""
        lines = [
            f"aadl_dist: {self.jumps} jumps{averages} in {self.steps} steps (stride {self.stride})",
            f"  regime: {self.regime}. {REGIMES.get(self.regime, '')}",
        ]
        if self.gradient_norm is not None:
            loss = "" if self.loss is None else f"loss {self.loss:.6g}, "
            lines.append(f"  accepted point: {loss}gradient norm {self.gradient_norm:.3g}")
        if self.preconditioned:
            lines.append(
                f"  preconditioned: {self.preconditioned} parameters, with a relaxation of "
                f"{self.relaxation:.2f}"
            )
        if described := _describe(self.not_preconditioned, OBSTACLES):
            lines.append(f"  not preconditioned: {described}")
        if described := _describe(self.skipped, SKIP_CAUSES):
            lines.append(f"  skipped: {described}")
        lines.append(f"  history: {size_as_text(self.history_bytes)}")
        if self.bytes_exchanged:
            lines[-1] += f"; {self.syncs} syncs exchanged {size_as_text(self.bytes_exchanged)}"
        return "\n".join([*lines, f"  advice: {self.advice}"] if self.advice else lines)


def _describe(counts: dict[str, int], meanings: dict[str, str]) -> str:
    return ", ".join(f"{n} {key} ({meanings.get(key, key)})" for key, n in counts.items() if n)


def size_as_text(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.1f} GB"
