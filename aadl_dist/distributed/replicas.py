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
)
from aadl_dist.optimizers import has_zero_rate
from aadl_dist.options import Options
from aadl_dist.storage.checksums import DIGEST_MODULUS
from aadl_dist.storage.vectors import Vectors

Warn = Callable[[str], None]

UNRELATED_WARNING = (
    "aadl_dist: local SGD's replicas began from unrelated weights, whose mean would be no model, "
    "so all now start from the first rank's. Seed the ranks alike before building the model."
)
DRIFT_WARNING = (
    "aadl_dist: replicas that began equal now differ. Likely causes: a learning rate or scheduler "
    "that differs between ranks, a step taken under no_sync or skipped on one rank, or weights "
    "changed on one rank. check_replicas(optimizer) names the first difference, and "
    "sync_replicas(optimizer) repairs it. If they are meant to train apart, pass local_sgd=True."
)
SHARED_GRADIENTS_WARNING = (
    "aadl_dist: local_sgd=True, but the replicas have not trained apart since the last sync. DDP "
    "averages their gradients at every step: drop the one or the other. Without DDP, give each "
    "rank data of its own."
)


@dataclass
class Relations:
    began_equal: bool = False  # all ranks were replicas at the first step
    found_apart: bool = False  # local SGD has switched itself on
    bytes_exchanged: int = 0


class Replicas:
    def __init__(self, layout: Layout, options: Options) -> None:
        check_cooperation(layout, options)
        self._layout, self._options = layout, options
        self._topology: Topology | None = None
        self._began_equal = self._found_apart = self._has_parted = False
        self._drifted = False
        self._world: Any = None
        self._earlier_bytes = 0

    @property
    def topology(self) -> Topology:
        assert self._topology is not None, "shake_hands comes first"
        return self._topology

    @property
    def train_apart(self) -> bool:
        if self._options.local_sgd is not None:
            return self._options.local_sgd
        return self._layout.trains_apart or self._found_apart

    @property
    def bytes_exchanged(self) -> int:
        topology = self._topology
        return self._earlier_bytes + (topology.collectives.bytes_exchanged if topology else 0)

    @property
    def are_absent(self) -> bool:
        group = group_for(self._layout, self._options)
        return group is None or group.size() == 1

    @property
    def are_apart(self) -> bool:
        return self.train_apart and not self.are_absent

    @property
    def have_own_rates(self) -> bool:
        return self.train_apart or self.topology.has_stages

    @property
    def are_outdated(self) -> bool:
        """Whether the process group has appeared, gone or been replaced since the handshake."""
        cooperates = self._topology is not None and self._options.distributed is not False
        return cooperates and self._world is not dist.group.WORLD

    def shake_hands(self, greeting: Greeting) -> Topology:
        """As late as possible, because wrappers may swap the parameters."""
        if self._topology is None or self.are_outdated:
            is_new = greeting.is_new or self.are_outdated or not self._began_equal
            topology = Topology(self._layout, self._options, greeting._replace(is_new=is_new))
            # Replicas may have parted since they began equal.
            parted = self._began_equal and topology.same_shapes and not topology.sharded
            if self.train_apart or parted:
                topology.declare_all_replicas()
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
        self._began_equal = topology.all_are_replicas and not topology.collectives.alone
        unequal_starts = topology.has_newcomers and topology.distinct_weights > 1
        topology.note_start()
        if not (unequal_starts and self.train_apart):
            return False
        if replaced := start_as_one(self._layout, topology.collectives):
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
        together = at_sync or not self.train_apart
        return Exchange(self.topology, self.train_apart) if together else Exchange()

    def drift_token(self, vectors: Vectors) -> int:
        return 0 if self.train_apart else self.topology.drift_token(vectors)

    def identity(self) -> int:
        """A checksum that finds new replicas, or 0 where there can be none."""
        topology = self.topology
        may_merge = topology.distinct_weights > 1 and not topology.all_are_replicas
        return topology.plain_checksum() if may_merge else 0

    def merge(self, identities: Array) -> bool:
        """Whether ranks that began unlike have been made equal, as wrapping in DDP does.

        They stay replicas even if unequal optimizer states have parted them again since.
        """
        if merged := identities[0] > 0 and len(set(identities)) < self.topology.distinct_weights:
            self._began_equal = len(set(identities)) == 1
            self.forget_handshake()
        return bool(merged)

    def drift(self, tokens: Array, vectors: Vectors, warn: Warn) -> bool:
        """Whether the replicas are equal again after a time apart, unlike their histories."""
        had_drifted, self._drifted = self._drifted, sum(map(int, tokens)) % DIGEST_MODULUS > 0
        automatic = self._options.distributed and self._options.local_sgd is None
        if self._drifted and automatic and self.topology.all_are_replicas:
            logging.getLogger("aadl_dist").info("replicas train apart: switching local SGD on")
            self._found_apart, self._drifted = True, False
            return self.average(vectors)
        if self._drifted:
            warn(DRIFT_WARNING)
        return had_drifted and not self._drifted

    def average(self, vectors: Vectors, warn: Warn | None = None) -> bool:
        """Give all ranks their mean, unless some rank's weights are not finite."""
        collectives = self.topology.collectives
        groups = (self._layout.groups[bucket.group] for bucket in vectors.buckets)
        moving = [not has_zero_rate(group, read_device=True) for group in groups]
        checks = warn and self._options.local_sgd and not self._has_parted and any(moving)
        checksum = self.topology.plain_checksum() if checks else 0
        rows = collectives.all_gather([vectors.weights_are_finite(), checksum, *moving])
        self._has_parted |= len(set(rows[:, 1])) > 1
        if warn and checks and not self._has_parted:
            warn(SHARED_GRADIENTS_WARNING)
        # The mean of equal numbers can round to another, which would move frozen weights.
        for bucket, is_moving in zip(vectors.buckets, rows[:, 2:].max(0), strict=True):
            if is_moving and rows[:, 0].all():
                bucket.map_weights(collectives.mean)
        return bool(rows[:, 0].all())

    def save(self) -> Relations:
        return Relations(self._began_equal, self._found_apart, self.bytes_exchanged)

    def load(self, saved: Relations | None) -> None:
        saved = saved or Relations(self._began_equal)
        self._began_equal, self._found_apart = saved.began_equal, saved.found_apart
        self._earlier_bytes += saved.bytes_exchanged - self.bytes_exchanged
        self._drifted = False
