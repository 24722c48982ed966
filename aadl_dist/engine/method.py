"""What the engine asks of an acceleration type."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from aadl_dist.options import Options
from aadl_dist.storage.vectors import Extras, Vector, Vectors

if TYPE_CHECKING:
    from aadl_dist.engine.step import Step


@dataclass
class Nothing:
    """The state of a type that has none."""


class Method:
    """A type acts `before` and `after` the optimizer's step, under `no_grad`, on every rank.

    It declares its tensors in `needs` and its numbers in `State`. The engine allocates, saves,
    reshards and restarts both.
    """

    saved_as: ClassVar[str]  # types that agree on this can load each other's history
    State: ClassVar[type] = Nothing  # a dataclass of numbers, all with defaults
    shown: ClassVar[str] = "average"  # the vector that `averaged_weights` shows
    leaves_trials: ClassVar[bool] = False  # so that `remove_acceleration` keeps what is shown
    own_options: ClassVar[tuple[str, ...]] = ()  # which all other types refuse
    reads_gradients: ClassVar[bool] = True  # or `before` does not wait for the closure
    needs_shapes: ClassVar[bool] = False  # so that it refuses flat shards

    def __init__(self, options: Options) -> None:
        """Refuses options that do not suit the type."""
        self.options = options
        self.needs: dict[str, Vector] = {}
        self.state: Any = self.State()
        self.schedule: Any = Nothing()  # like `state`, but it outlives a restart

    def before(self, step: "Step") -> None:
        """The gradients of `step.buckets` are ready. DeepSpeed calls it once for each group."""

    def after(self, step: "Step") -> None:
        """The optimizer has stepped. After writing the weights, call `step.publish`."""

    # The rest is for the few types that need it.

    @property
    def stride(self) -> int:
        """Steps between its stored iterates."""
        return 1

    def newest_share(self, steps: int) -> float:
        """The share of a stride that has passed since the average took the weights in."""
        return 0.0

    def allocate_extras(self, vectors: Vectors) -> Extras:
        """Whatever else goes with these vectors, as `vectors.extras`. It may not communicate."""
        return Extras()

    def resume(self, vectors: Vectors) -> None:
        """`state` and the vectors have been loaded or moved. It may raise ValueError."""

    def survives(self, error: Exception) -> bool:
        """Whether this error of the closure's is to count as a loss of NaN."""
        return False
