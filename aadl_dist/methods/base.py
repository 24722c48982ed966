"""What the engine asks of an acceleration type, and what it hands over."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch.optim import Optimizer

from aadl_dist.distributed.exchange import Exchange
from aadl_dist.methods.window import Array
from aadl_dist.options import Options
from aadl_dist.schema import Schema
from aadl_dist.storage.shards import Shard
from aadl_dist.storage.vectors import Bucket, Extras, Vector, Vectors


@dataclass
class Step:
    number: int  # counted from 1, and including this one
    stored: int  # iterates stored, including this one once it is
    momentum: float  # the largest that any rank's optimizer has named
    stores: bool  # whether this step ends in a stored iterate
    after_move: bool  # whether the last step's attempt made a move that stayed
    optimizer: Optimizer  # the one that steps this rank's shards, to be read only
    ranks: Exchange
    loss: Any  # what the closure returned, or None
    is_held: Callable[[Shard], bool]  # frozen by a rate of 0, or by having no gradient
    warn_once: Callable[[str], None]
    at_sync: bool = False  # False at the attempts that replicas make alone, between two syncs
    is_finite: bool = True  # the weights on all ranks, from `propose` on, if there is an average


class Proposal(NamedTuple):
    outcome: str  # what `stats` counts: "jump", "average", "nothing", or the cause of a skip
    regime: str
    moves: bool = False  # whether the engine is to call `move`
    restarts_average: bool = False
    length: float = 0.0  # of the move, over all ranks, for `stats`


class Method:
    """At each stored iterate: `record`. At an attempt: `summarise`, `propose`, `move`, `conclude`.

    All of them run under `no_grad` on every rank, and all ranks must reach one proposal.
    """

    name: ClassVar[str]
    saved_as: ClassVar[str]  # types that agree on this can load each other's state
    schema: ClassVar[Schema] = {}  # of `save`. A key that a checkpoint lacks keeps its first value
    stride: ClassVar[int | None] = None  # None: from the options and the momentum
    tries_closure: ClassVar[bool] = False  # whether `safeguard=None` makes a trial of a closure
    # The vector that `averaged_weights` shows. The engine keeps "average"; any other is our own.
    shown: ClassVar[str] = "average"
    moves_restart_average: ClassVar[bool] = True
    own_options: ClassVar[tuple[str, ...]] = ()  # which all other types refuse

    def __init__(self, options: Options) -> None:
        """Refuses options that do not suit the type."""
        self.options = options
        self.needs: dict[str, Vector] = {}
        self.summary_size = 0
        self.vectors: Vectors | None = None

    @classmethod
    def create(cls, options: Options) -> "Method":
        return cls(options)

    @property
    def has_started(self) -> bool:
        """Whether the vectors hold anything since the last restart."""
        return False

    def allocate_extras(self, shards: Sequence[Shard]) -> Extras | None:
        """For `vectors.extras`. It may not communicate, nor change `self`."""
        return None

    def bind(self, vectors: Vectors | None) -> None:
        """Let go of the old vectors. `restart` or `load` follows."""
        self.vectors = vectors

    def restart(self) -> None:
        """Forget everything. It may not write the vectors, which a state dict may alias."""

    def watches(self, number: int, stores: bool, after_move: bool) -> bool:
        """Whether step `number` calls `before_update` and `after_update`. Ranks must agree."""
        return False

    def before_update(self, step: Step, buckets: Sequence[Bucket]) -> None:
        """These weights are about to be stepped, and their gradients are ready.

        DeepSpeed steps one group at a time, so it may be called several times in a step.
        """

    def after_update(self, step: Step) -> Proposal | None:
        """A proposal from here gets no trial. A stored iterate may still follow in this step."""
        return None

    def record(self, step: Step) -> None:
        """It may not communicate."""

    def summarise(self, step: Step) -> Array:
        """This rank's `summary_size` numbers."""
        return np.zeros(0)

    def propose(self, summaries: Array, step: Step) -> Proposal:
        """From one row per rank. Numerical trouble is a skip."""
        raise NotImplementedError

    def move(self, step: Step) -> None:
        """Write this rank's weights. The engine then publishes them."""

    def undo(self) -> None:
        """Take the move back, bitwise."""

    def conclude(self, outcome: str) -> None:
        """The proposal's outcome, or "rejected" or "no_loss" from its trial."""

    def save(self) -> dict[str, Any]:
        """All but the tensors, for JSON."""
        return {}

    def load(self, saved: dict[str, Any]) -> None:
        """The vectors are bound and filled. It may raise ValueError, and may not communicate."""
