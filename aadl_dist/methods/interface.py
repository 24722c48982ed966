"""What a method is, and all that it may ask of the engine."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol

from numpy.typing import ArrayLike
from torch.optim import Optimizer

from aadl_dist.distributed.collectives import Array
from aadl_dist.distributed.exchange import Exchange
from aadl_dist.options import Options
from aadl_dist.storage.shards import Shard
from aadl_dist.storage.vectors import Bucket, Vector, Vectors, Workspace

Path = Literal["unknown", "noisy", "smooth"]


@dataclass
class Schedule:
    """When iterates are stored. The engine keeps it, and it is the same on all ranks."""

    momentum: float = 0.0  # the largest that any rank's optimizer has named
    stored: int = 0  # iterates so far
    stored_at: int = 0  # the step of the newest
    attempts: int = 0
    moved_at: int = 0  # the step of the newest jump that was kept
    peak_learning_rate: float = 0.0
    path: Path = "unknown"  # under "auto", it decides which slot acts


class Context(Protocol):
    """One call of `optimizer.step`, as a method sees it.

    Every `stride` steps an iterate is stored. Some stored iterates are attempts to jump, and some
    attempts are syncs. The last two differ only under local SGD.
    """

    number: int  # of this step, from 1
    optimizer: Optimizer  # to be read only
    groups: list[dict[str, Any]]  # all parameter groups, by `bucket.group`
    closure: Callable[[], Any] | None
    returned: Any  # by the closure
    schedule: Schedule  # to be read only
    stride: int
    stores: bool
    is_attempt: bool
    is_sync: bool
    loop_drives: bool  # after `sync`: whether the loop moves the weights too, beyond clamping

    @property
    def vectors(self) -> Vectors:
        """This rank's. The history restarts here if the parameters have changed, so ask first."""

    @property
    def buckets(self) -> Sequence[Bucket]:
        """Those that the optimizer is about to step."""

    def is_ready(self, shard: Shard) -> bool:
        """Return whether a shard is in one of `buckets`."""

    @property
    def is_last_group(self) -> bool:
        """Whether the gradients of all groups have now been shown."""

    @property
    def ranks(self) -> Exchange:
        """The ranks that take every step together. Under local SGD that is one replica."""

    @property
    def sync_ranks(self) -> Exchange:
        """The ranks that `sync` reaches in this step."""

    @property
    def loss(self) -> float | None:
        """This rank's value of what is minimised, if there is a closure."""

    @property
    def learning_rate_share(self) -> float:
        """The learning rate as a share of its peak."""

    def sync(self, numbers: ArrayLike) -> Array | None:
        """All-gather `numbers`, one row per rank, once in an attempt.

        Returns None if the history had to restart, as it then has on all ranks.
        """

    def try_move(self, move: Callable[[], None], undo: Callable[[], None]) -> str | None:
        """Make a jump after `sync`, under the loss trial if there is one. Return why it failed."""

    def publish(self) -> None:
        """Make other writes to the weights reach the next forward pass. All ranks must."""

    def hide_gradients(self) -> None:
        """Keep these gradients from the optimizer's update. They are back for `after_step`."""

    def overflowed(self) -> bool:
        """Return whether a fused optimizer is skipping this step, which then does not count.

        It waits for the device, so ask only in a step that does so anyway.
        """

    def held_still(self, by_gradient: bool = True) -> Callable[[Shard], bool]:
        """Return a test for shards that have a learning rate of 0, or no gradient."""

    def restart_average(self) -> None:
        """Start the average of the weights again, as after a jump."""

    def give_up(self) -> None:
        """Restart the history, because some rank's weights are not finite."""

    def count(self, outcome: str, regime: str, length: float = 0.0) -> None:
        """Count "jump", "average", "nothing", or a cause of skips from `report.py`."""

    def warn_once(self, message: str) -> None:
        """Issue a RuntimeWarning, unless this run has done so before."""

    def phase(self, name: str) -> AbstractContextManager[object]:
        """Return a block outside any autocast, which `torch.profiler` shows by name."""


@dataclass
class Nothing:
    """The state of a method that has none."""


class Method:
    """One part of an `acceleration_type`. Its moments run under `no_grad`, on every rank.

    It declares its vectors in `needs`, its numbers in `State`, and any other tensors in its
    workspace. The engine allocates, saves and reshards all three.
    """

    name: ClassVar[str]  # methods that agree on it can load each other's history
    State: ClassVar[type] = Nothing  # a dataclass of numbers, all with defaults

    def __init__(self, options: Options) -> None:
        self.options = options
        self.needs: dict[str, Vector] = {}
        self.state: Any = self.State()

    def before_closure(self, step: Context) -> None:
        """The user's pre-hooks have run, and the optimizer is about to call any closure."""

    def on_gradients(self, step: Context) -> None:
        """The gradients of `step.buckets` are ready. DeepSpeed shows one group at a time."""

    def after_step(self, step: Context) -> None:
        """The optimizer has stepped."""

    def at_iterate(self, step: Context) -> None:
        """The weights are a stored iterate. At a sync of local SGD, they have been averaged."""

    def clean_up(self, step: Context) -> None:
        """All methods are done, or the step has raised. The user's post-hooks come next."""

    def make_workspace(self, vectors: Vectors, optimizer: Optimizer) -> Workspace:
        """Return what becomes `vectors.workspaces[name]`. It may not communicate."""
        return Workspace()

    def resume(self, vectors: Vectors) -> None:
        """Derive what is not saved, after a load. Raise ValueError if the state cannot be."""

    def report(self, vectors: Vectors) -> dict[str, Any]:
        """Return this method's fields of `Stats`."""
        return {}

    @property
    def holds_trial(self) -> bool:
        """Whether the model holds a point that is yet to be judged, and not the vector shown."""
        return False

    @property
    def judges_overflow(self) -> bool:
        """Whether it must see a step that `GradScaler` would skip, to take its own move back."""
        return False

    def survives(self, error: Exception) -> bool:
        """Return whether this error of the closure's is to count as a loss of NaN."""
        return False


@dataclass
class Slots:
    """The methods of one run, in the order in which they act."""

    preconditioner: Method | None
    extrapolation: Method | None
    has_average: bool  # without it, the extrapolation takes every step and keeps what is shown
    tries_closure: bool  # whether `safeguard=None` makes a loss trial of a closure
    switch: "Switch | None"

    @property
    def methods(self) -> list[Method]:
        return [m for m in (self.preconditioner, self.extrapolation, self.switch) if m]

    @property
    def shown(self) -> str:
        """The name of the vector that `averaged_weights` shows."""
        return "average" if self.has_average else "accepted"


class Switch(Method):
    """Decides whether the preconditioner or the extrapolation acts."""

    def judge(self, step: Context) -> Path:
        """Return the path from now on, alike on all ranks. It is asked at the end of each step."""
        raise NotImplementedError
