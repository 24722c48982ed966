"""How the ranks relate to each other over a run: the handshake, the drift check and local SGD."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from aadl_dist.distributed.collectives import Array
from aadl_dist.distributed.exchange import Exchange
from aadl_dist.distributed.layouts.base import Layout
from aadl_dist.distributed.repair import start_as_one
from aadl_dist.distributed.topology import (
    Greeting,
    Topology,
    check_cooperation,
    collectives_for,
    group_for,
    have_drifted,
)
from aadl_dist.optimizers import parameters_of
from aadl_dist.options import Options
from aadl_dist.storage.checksums import fingerprint
from aadl_dist.storage.vectors import Vectors

Warn = Callable[[str], None]

UNRELATED_WARNING = (
    "aadl_dist: the replicas of local SGD began from unrelated weights, whose mean would not be a "
    "useful model, so all now start from the first rank's weights. Set the same seed on every rank "
    "before building the model."
)


@dataclass
class Relations:
    """What a checkpoint keeps of `Replicas`."""

    began_equal: bool = False  # all ranks were replicas at the first step
    found_apart: bool = False  # local SGD has switched itself on
    bytes_exchanged: int = 0
    began_featureless: bool = False  # each tensor was constant, so equality proved nothing


class Replicas:
    """Keeps the current topology, and what the run has found out about the ranks."""

    def __init__(self, layout: Layout, options: Options) -> None:
        check_cooperation(layout, options)
        self._layout, self._options = layout, options
        self._topology: Topology | None = None
        self._began_equal = self._found_apart = self._began_featureless = self._holds_part = False
        self._world: Any = None
        self._earlier_bytes = 0

    @property
    def topology(self) -> Topology:
        assert self._topology is not None, "shake_hands comes first"
        return self._topology

    @property
    def is_local_sgd(self) -> bool:
        if self._options.local_sgd is not None:
            return self._options.local_sgd
        return self._layout.is_local_sgd or self._found_apart

    @property
    def bytes_exchanged(self) -> int:
        topology = self._topology
        return self._earlier_bytes + (topology.bytes_exchanged if topology else 0)

    @property
    def are_absent(self) -> bool:
        """Whether this rank has no other rank to cooperate with."""
        group = group_for(self._layout, self._options)
        return group is None or group.size() == 1

    @property
    def use_local_sgd(self) -> bool:
        """Whether several replicas are trained by local SGD."""
        return self.is_local_sgd and not self.are_absent

    @property
    def have_own_lrs(self) -> bool:
        """Whether the ranks may rightly have different learning rates."""
        return self.is_local_sgd or self.topology.has_stages

    @property
    def are_outdated(self) -> bool:
        """Whether the process group has appeared, gone or been replaced since the handshake."""
        cooperates = self._topology is not None and self._options.distributed is not False
        return cooperates and self._world is not dist.group.WORLD

    def shake_hands(self, greeting: Greeting) -> Topology:
        """Return the topology, which all ranks build together if there is no current one.

        Call it as late as possible, because wrappers may replace the parameters.
        """
        if self._topology is None or self.are_outdated:
            is_new = greeting.is_new or self.are_outdated or not self._began_equal
            self._greeting = greeting = greeting._replace(is_new=is_new, is_part=self._holds_part)
            topology = Topology(self._layout, self._options, greeting)
            # Replicas may have drifted apart since they began equal.
            parted = self._began_equal and topology.same_shapes and not topology.sharded
            if self.is_local_sgd or parted:
                topology.declare_all_replicas(self._options, greeting)
            self.forget_handshake()
            self._topology, self._world = topology, dist.group.WORLD
        return self._topology

    def forget_handshake(self) -> None:
        self._earlier_bytes, self._topology = self.bytes_exchanged, None

    def start(self, warn: Warn) -> bool:
        """Check that the ranks can step together. Return whether the weights were replaced.

        Under local SGD, replicas with unrelated weights all take those of the first rank.
        """
        topology = self.topology
        if topology.unequal_steps:
            self.forget_handshake()
            raise RuntimeError(
                "aadl_dist: the ranks have resumed from different steps. Load the same checkpoint "
                "of the optimizer on every rank."
            )
        are_replicas = topology.all_are_replicas or topology.team is not None
        self._began_equal = are_replicas and not topology.collectives.alone
        # With distributed=True, ranks that drift apart are the replicas of local SGD.
        self._began_featureless |= topology.is_featureless and not self._options.distributed
        unequal_starts = topology.has_newcomers and topology.distinct_weights > 1
        topology.note_start()
        if not (unequal_starts and self.is_local_sgd):
            return False
        if replaced := start_as_one(self._layout, topology):
            warn(UNRELATED_WARNING)
        return replaced

    def meet_to_publish(self, occasion: str) -> None:
        """Wait for all ranks before publishing outside a step, if publishing is a collective.

        Otherwise that collective might be matched with one of DDP's on another rank.
        """
        if self._layout.publishes_together:
            collectives = collectives_for(self._layout, self._options)
            collectives.announce(occasion)
            collectives.all_gather([])

    def exchange(self, at_sync: bool) -> Exchange:
        """Return the ranks that work together. Between syncs of local SGD, that is one replica."""
        if at_sync or not self.is_local_sgd:
            return Exchange(self.topology, self.is_local_sgd)
        return Exchange(self.topology.team, is_one_replica=True)

    def tell_parts_from_replicas(self, step: int) -> None:
        """Compare the gradients of ranks that began with equal, constant weights.

        Ranks that all begin at 0 may hold different unknowns. If their gradients differ, they are
        no longer treated as replicas.
        """
        if not (self._began_featureless and self._began_equal) or self.is_local_sgd:
            return
        parameters = parameters_of(self._layout.global_optimizer)
        self.topology.announce(step)
        mine = fingerprint(p.grad for p in parameters if p.grad is not None)
        if len(set(self.topology.collectives.all_gather([mine])[:, 0])) > 1:
            self._began_equal, self._holds_part = False, True
            self.forget_handshake()
            self.shake_hands(self._greeting)
            self.topology.announce(step)

    def drift_token(self, vectors: Vectors) -> int:
        """Return this rank's term of the drift check, or 0 under local SGD."""
        return 0 if self.is_local_sgd else self.topology.drift_token(vectors)

    def identity(self) -> int:
        """Return a checksum by which `merge` finds new replicas, or 0 if there can be none."""
        topology = self.topology
        may_merge = topology.distinct_weights > 1 and not topology.all_are_replicas
        may_merge &= not (self.is_local_sgd or self._holds_part)
        return topology.plain_checksum() if may_merge else 0

    def merge(self, identities: Array) -> bool:
        """Return whether ranks that began unequal have been made equal, as DDP's wrapper does.

        If so, a new handshake is needed. They stay replicas even if unequal optimizer states have
        made them differ again since.
        """
        if merged := identities[0] > 0 and len(set(identities)) < self.topology.distinct_weights:
            self._began_equal = len(set(identities)) == 1
            self.forget_handshake()
        return bool(merged)

    def share_gradients(self, vectors: Vectors) -> bool:
        """Return whether all replicas have equal gradients. All ranks must call it."""
        token = self.topology.drift_token(vectors, of_gradients=True)
        return not have_drifted(self.topology.collectives.all_gather([token])[:, 0])

    def switch_local_sgd_on(self) -> bool:
        """Switch local SGD on if `distributed=True` allows it, and return whether it is on."""
        automatic = self._options.distributed and self._options.local_sgd is None
        if automatic and self.topology.all_are_replicas:
            logging.getLogger("aadl_dist").info("the replicas differ: switching local SGD on")
            self._found_apart = True
        return self._found_apart

    def save(self) -> Relations:
        return Relations(
            self._began_equal, self._found_apart, self.bytes_exchanged, self._began_featureless
        )

    def load(self, saved: Relations | None) -> None:
        saved = saved or Relations(self._began_equal)
        self._began_equal, self._found_apart = saved.began_equal, saved.found_apart
        self._began_featureless = saved.began_featureless
        self._earlier_bytes += saved.bytes_exchanged - self.bytes_exchanged
