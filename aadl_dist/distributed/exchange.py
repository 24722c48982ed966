"""All that a method sees of the ranks."""

from collections.abc import Hashable

from aadl_dist.distributed.collectives import Collectives
from aadl_dist.distributed.topology import Topology


class Exchange:
    """Without a topology, a replica that acts on its own between the syncs of local SGD."""

    def __init__(self, topology: Topology | None = None, trains_apart: bool = False) -> None:
        self._topology = topology
        collectives = Collectives() if topology is None else topology.collectives
        self.alone, self.is_first = collectives.alone, collectives.is_first
        self.train_apart = trains_apart and not self.alone  # they have just been averaged
        self.all_gather = collectives.all_gather
        self.from_first = collectives.from_first
        self.mean = collectives.mean

    def share(self, sharding: Hashable) -> float:
        """How much an element counts in a sum over ranks: 1 / its number of copies."""
        return 1.0 if self._topology is None or self.alone else self._topology.share(sharding)
