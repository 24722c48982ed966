"""What acceleration has done so far, for programs and for people."""

from dataclasses import dataclass, field

SKIP_CAUSES = {
    "waiting": "within wait_iterations, or while it starts or checks",
    "short_history": "too few stored iterates",
    "noisy": "successive residuals disagree",
    "uphill": "momentum was carrying the weights uphill, or the jump would have",
    "backwards": "the jump led back along the path, so the history restarted",
    "decay": "decoupled weight decay was too fast for jumps to be safe",
    "stalled": "the weights had stopped moving",
    "non_finite": "NaN or infinity",
    "rejected": "the trial's loss did not fall",
    "no_loss": "the trial returned no loss",
    "refused": "the line search did not accept a trial point",
    "turning": "the weights were circling, as in a game",
    "taken_back": "the next step's gradient or loss rejected the jump",
    "runaway": "paused after jumps were taken back",
    "erased": "paused after jumps were overwritten",
    "written": "the loop was moving the weights too",
    "manifold": "every parameter lies on a manifold",
    "no_gradient": "the gradients were not consistent with one deterministic loss",
    "projected": "the loop's constraint was not a bound on single entries",
    "no_matrix": "the preconditioner has no weight to act on",
}

OBSTACLES = {
    "no_matrix": "vectors or scalars, such as biases, or less than a row of a matrix",
    "exempt": "their group sets 'precondition' to False",
    "unknown_optimizer": "the optimizer's step is not known to be a direction plus a weight decay; "
    "if it is one, set 'precondition' to True in the group",
    "written": "the loop writes them, as a projection does",
    "sparse": "their gradients are sparse",
    "manifold": "they lie on a manifold",
}

REGIMES = {
    "starting": "Too few stored iterates to tell yet.",
    "smooth": "The path is smooth, so jumps are being made. Compare with a plain run for the gain.",
    "noisy": "The path is too noisy for Anderson jumps, as on mini-batches or after convergence.",
    "coasting": "Momentum outlasts the sampling interval, so jumps pause. Raise store_each_nth.",
    "turning": "The weights circle, as in a game or after convergence, so jumps are held back.",
    "runaway": "Jumps raised the loss, so they were taken back and are made more rarely.",
    "erased": "Something overwrites the weights after a jump, such as master weights.",
    "written": "The loop or another optimizer moves these weights too, so no jumps are made.",
    "decay": "No jumps are made while lr * weight_decay > (1 - beta2) / 2: they would overdo it.",
    "manifold": "Every parameter lies on a manifold, which a jump would leave.",
    "stalled": "The weights have stopped moving.",
    "diverged": "The weights, the gradient or the loss hold NaN or infinity.",
    "warming up": "The optimizer takes its wait_iterations.",
    "descending": "Each step is a quasi-Newton move. The learning rate no longer applies.",
    "converged": "No move beyond the tolerance helps. The weights rest until the gradient changes.",
    "handed over": "The gradients or a constraint made it fall back to the base optimizer.",
    "preconditioning": "Each of the optimizer's steps takes a whitened direction.",
    "outer steps": "Each sync takes an outer step.",
    "off": "No jumps are made: only the average is kept.",
}


@dataclass(frozen=True)
class Stats:
    """A snapshot of one rank's counters, which `stats` returns. Print it for a summary.

    Attributes:
        steps: Steps that the optimizer has taken.
        jumps: Moves that were made, including preconditioned steps and any taken back later.
        averages: Times that `average=True` replaced the weights by their recent mean.
        skipped: Attempts that made no jump, or whose jump was taken back, by cause.
        regime: What the method found at its newest attempt.
        stride: The sampling interval, which is the number of steps between stored iterates.
        history_bytes: The memory that the acceleration holds on this rank.
        syncs: Times that the ranks have exchanged their summaries.
        bytes_exchanged: The size of the results of this rank's collectives so far.
        last_jump_step: The step of the newest jump, or 0 before the first.
        last_jump_length: The Euclidean length of that jump, over all ranks. Under "quasi_newton"
            it is the move to the newest trial point, which the next step may yet refuse.
        advice: A sentence on what to change, if something is certain to be amiss.
        preconditioned: The number of this rank's parameters that are preconditioned.
        not_preconditioned: The number of the others, by cause.
        relaxation: The factor by which preconditioned steps are lengthened.
        loss: Under "quasi_newton" with a closure, the loss at the last accepted point.
        gradient_norm: Under "quasi_newton", the norm of the gradient there.
        coefficients: γ of the newest Anderson solve, oldest difference first. It is empty, and
            the next two are 0, until the first solve after a start or a restart of the history.
        residual_norm: The Euclidean norm of the newest residual in that solve, over all ranks.
        condition_number: That of the residuals' differences ΔR in that solve, at most 1e16.
    """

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
    preconditioned: int = 0
    not_preconditioned: dict[str, int] = field(default_factory=dict)
    relaxation: float = 1.0
    loss: float | None = None
    gradient_norm: float | None = None
    coefficients: tuple[float, ...] = ()
    residual_norm: float = 0.0
    condition_number: float = 0.0

    def as_metrics(self) -> dict[str, float]:
        """Return flat, finite numbers for any logger. The keys are the same at every step."""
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
        if self.coefficients:
            lines.append(
                f"  last solve: residual norm {self.residual_norm:.3g}, condition number "
                f"{self.condition_number:.3g}"
            )
        if self.preconditioned:
            tensors = "tensor" if self.preconditioned == 1 else "tensors"
            lines.append(
                f"  preconditioned: {self.preconditioned} {tensors}, with a relaxation of "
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
    """Return a number of bytes in the largest unit that suits it."""
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.1f} GB"
