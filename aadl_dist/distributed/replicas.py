"""The ranks' relations over a run: the handshake, the drift check and local SGD."""

import logging
from typing import Any

from aadl_dist.distributed.exchange import Exchange
from aadl_dist.distributed.layouts.base import Layout
from aadl_dist.distributed.topology import Topology, check_cooperation
from aadl_dist.optimizers import has_zero_rate
from aadl_dist.options import Options
from aadl_dist.storage.vectors import Vectors

DRIFT_WARNING = (
    "aadl_dist: replicas that began equal now differ. Likely causes: a learning rate or scheduler "
    "that differs between ranks, a step taken under no_sync or skipped on one rank, or weights "
    "changed on one rank. check_replicas(optimizer) names the first difference, and "
    "sync_replicas(optimizer) repairs it. If they are meant to train apart, pass local_sgd=True."
)


class Replicas:
    def __init__(self, layout: Layout, options: Options) -> None:
        check_cooperation(layout, options)
        self._layout, self._options = layout, options
        self._topology: Topology | None = None
        self._began_equal = False  # all ranks were replicas at the first step
        self._found_apart = False  # local SGD has switched itself on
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

    def shake_hands(self, counters: dict[str, int], momentum: float) -> Topology:
        """Once, and as late as possible, because wrappers may swap the parameters."""
        if self._topology is None:
            topology = Topology(self._layout, self._options, counters, momentum)
            # A resumed run's replicas may have parted since they began equal.
            parted = self._began_equal and topology.same_shapes and not topology.sharded
            if self.train_apart or parted:
                topology.declare_all_replicas()
            self._topology = topology
        return self._topology

    def forget_handshake(self) -> None:
        self._topology = None

    def start(self) -> None:
        if unequal := self.topology.unequal_counters:
            self.forget_handshake()
            raise RuntimeError(
                f"ranks resumed from different points (their {unequal[0]} differ): "
                "load the optimizer's checkpoint on every rank"
            )
        self._began_equal = self.topology.all_are_replicas and not self.topology.collectives.alone

    def exchange(self, at_sync: bool) -> Exchange:
        """Replicas that train apart act on their own between syncs."""
        together = at_sync or not self.train_apart
        return Exchange(self.topology, self.train_apart) if together else Exchange()

    def take_drift_for_local_sgd(self) -> bool:
        """Whether replicas that are found apart are meant to be."""
        automatic = self._options.distributed and self._options.local_sgd is None
        if automatic and self.topology.all_are_replicas:
            logging.getLogger("aadl_dist").info("replicas train apart: switching local SGD on")
            self._found_apart = True
        return self._found_apart

    def average(self, vectors: Vectors) -> None:
        collectives, groups = self.topology.collectives, self._layout.local_optimizer.param_groups
        if not collectives.alone and collectives.all_gather([vectors.weights_are_finite()]).all():
            for bucket in vectors.buckets:
                # The mean of equal numbers can round to another, which would move frozen weights.
                if not has_zero_rate(groups[bucket.group]):
                    bucket.map_weights(collectives.mean)

    def save(self) -> dict[str, Any]:
        flags = {"began_equal": self._began_equal, "found_apart": self._found_apart}
        return {**flags, "bytes_exchanged": self.bytes_exchanged}

    def load(self, saved: dict[str, Any]) -> None:
        self._began_equal = saved.get("began_equal", False)
        self._found_apart = saved.get("found_apart", False)
        self._earlier_bytes += saved.get("bytes_exchanged", 0) - self.bytes_exchanged
