"""The ranks' relations over a run: the handshake, the drift check and local SGD."""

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
    "aadl_dist: local SGD's replicas began from unrelated weights, whose mean would be no model, "
    "so all now start from the first rank's. Seed the ranks alike before building the model."
)


@dataclass
class Relations:
    began_equal: bool = False  # all ranks were replicas at the first step
    found_apart: bool = False  # local SGD has switched itself on
    bytes_exchanged: int = 0
    began_featureless: bool = False  # each tensor was constant, so equality proved nothing


class Replicas:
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
        return self._layout.trains_apart or self._found_apart

    @property
    def bytes_exchanged(self) -> int:
        topology = self._topology
        return self._earlier_bytes + (topology.bytes_exchanged if topology else 0)

    @property
    def are_absent(self) -> bool:
        group = group_for(self._layout, self._options)
        return group is None or group.size() == 1

    @property
    def are_apart(self) -> bool:
        return self.is_local_sgd and not self.are_absent

    @property
    def have_own_rates(self) -> bool:
        return self.is_local_sgd or self.topology.has_stages

    @property
    def are_outdated(self) -> bool:
        """Whether the process group has appeared, gone or been replaced since the handshake."""
        cooperates = self._topology is not None and self._options.distributed is not False
        return cooperates and self._world is not dist.group.WORLD

    def shake_hands(self, greeting: Greeting) -> Topology:
        """As late as possible, because wrappers may swap the parameters."""
        if self._topology is None or self.are_outdated:
            is_new = greeting.is_new or self.are_outdated or not self._began_equal
            self._greeting = greeting = greeting._replace(is_new=is_new, is_part=self._holds_part)
            topology = Topology(self._layout, self._options, greeting)
            # Replicas may have parted since they began equal.
            parted = self._began_equal and topology.same_shapes and not topology.sharded
            if self.is_local_sgd or parted:
                topology.declare_all_replicas(self._options, greeting)
            self.forget_handshake()
            self._topology, self._world = topology, dist.group.WORLD
        return self._topology

    def forget_handshake(self) -> None:
        self._earlier_bytes, self._topology = self.bytes_exchanged, None

    def start(self, warn: Warn) -> bool:
        """Whether the weights had to be replaced by the first rank's."""
        topology = self.topology
        if topology.unequal_steps:
            self.forget_handshake()
            raise RuntimeError(
                "aadl_dist: ranks resumed from different points (their steps differ): load the "
                "optimizer's checkpoint on every rank"
            )
        are_replicas = topology.all_are_replicas or topology.team is not None
        self._began_equal = are_replicas and not topology.collectives.alone
        # With distributed=True, ranks that part are the replicas of local SGD.
        self._began_featureless |= topology.is_featureless and not self._options.distributed
        unequal_starts = topology.has_newcomers and topology.distinct_weights > 1
        topology.note_start()
        if not (unequal_starts and self.is_local_sgd):
            return False
        if replaced := start_as_one(self._layout, topology):
            warn(UNRELATED_WARNING)
        return replaced

    def meet_to_publish(self, occasion: str) -> None:
        """Outside a step. The layout's own collective must not pair with another rank's DDP."""
        if self._layout.publishes_together:
            collectives = collectives_for(self._layout, self._options)
            collectives.announce(occasion)
            collectives.all_gather([])

    def exchange(self, at_sync: bool) -> Exchange:
        """Replicas that train apart act on their own between syncs."""
        if at_sync or not self.is_local_sgd:
            return Exchange(self.topology, self.is_local_sgd)
        return Exchange(self.topology.team, is_one_replica=True)

    def tell_parts_from_replicas(self, step: int) -> None:
        """Ranks that all begin at 0 may hold different unknowns. Only their gradients can tell."""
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
        return 0 if self.is_local_sgd else self.topology.drift_token(vectors)

    def identity(self) -> int:
        """A checksum that finds new replicas, or 0 where there can be none."""
        topology = self.topology
        may_merge = topology.distinct_weights > 1 and not topology.all_are_replicas
        may_merge &= not (self.is_local_sgd or self._holds_part)
        return topology.plain_checksum() if may_merge else 0

    def merge(self, identities: Array) -> bool:
        """Whether ranks that began unlike have been made equal, as wrapping in DDP does.

        They stay replicas even if unequal optimizer states have parted them again since.
        """
        if merged := identities[0] > 0 and len(set(identities)) < self.topology.distinct_weights:
            self._began_equal = len(set(identities)) == 1
            self.forget_handshake()
        return bool(merged)

    def share_gradients(self, vectors: Vectors) -> bool:
        """Return whether all replicas have equal gradients, as DDP makes them. All ranks ask."""
        token = self.topology.drift_token(vectors, of_gradients=True)
        return not have_drifted(self.topology.collectives.all_gather([token])[:, 0])

    def switch_local_sgd_on(self) -> bool:
        """Do so if `distributed=True` allows it, and return whether it does."""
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
