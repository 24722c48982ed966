"""All of this rank's tensors for "quasi_newton", and the work that spans its buckets."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from aadl_dist.distributed.exchange import Exchange
from aadl_dist.methods.bfgs.bounds import Bounds
from aadl_dist.methods.bfgs.first_guess import FirstGuess
from aadl_dist.methods.bfgs.pairs import Measurement
from aadl_dist.methods.bfgs.transfers import weighted_sum, widest_dtype
from aadl_dist.methods.bfgs.whitening import Strength
from aadl_dist.methods.bfgs.workspace import Terms, Workspace
from aadl_dist.methods.window import Array
from aadl_dist.options import Options
from aadl_dist.storage.shards import Shard
from aadl_dist.storage.vectors import Bucket, Slots


class Tensors:
    def __init__(self, shards: Sequence[Shard], options: Options) -> None:
        self.guess, self.bounds = FirstGuess(shards, options), Bounds(shards)
        self.shard_count = len(shards)
        self.rounding = max((torch.finfo(shard.dtype).eps for shard in shards), default=0.0)
        self._capacity = options.history_depth - 1

    def slots(self) -> Slots:
        flags = self.bounds.slots()
        return {key: slots | flags.get(key, {}) for key, slots in self.guess.slots().items()}

    @torch.inference_mode(False)
    def bind(self, buckets: list[Bucket]) -> None:
        self._by_bucket = {id(bucket): Workspace(bucket) for bucket in buckets}
        self._spaces = list(self._by_bucket.values())
        self._device = buckets[0].device if buckets else torch.device("cpu")
        self.guess.bind({key: views for s in self._spaces for key, views in s.views().items()})
        self.bounds.bind(self._spaces, self._device)

    def space_of(self, bucket: Bucket) -> Workspace:
        return self._by_bucket[id(bucket)]

    def measure(self, ranks: Exchange, lead: Terms, counts: bool, loss: Tensor | None) -> Array:
        """This rank's share of a `Measurement`, and then its loss. The first read of a step."""
        terms = (
            (ranks.share(space.bucket.sharding), part)
            for space in self._spaces
            for part in space.measure(lead, counts)
        )
        sums = weighted_sum(terms, Measurement.length_for(self._capacity), self._device)
        if loss is None:
            return np.append(sums.numpy(force=True), 0.0)
        return torch.cat([sums, loss.to(sums).view(1)]).numpy(force=True)

    def update(self, row: int | None, lead: Terms, accepts: bool, retreats: bool) -> None:
        for space in self._spaces:
            if row is not None:
                space.remember(row, lead)
            if accepts:
                space.accept()
            if retreats:
                space.recall_move()

    def show_change(self, row: int, length: float) -> None:
        for space in self._spaces:
            space.show_change(row, length)

    def mix(
        self, ranks: Exchange, mixing: Tensor, weight: float, refreshes: bool, strength: Strength
    ) -> None:
        """Leave the move in the working vector. See `Pairs.mixing`, which spares a read here."""
        device, spaces = self._device, self._spaces
        mixing = mixing.to(device, widest_dtype(device))
        explained = mixing[0, :-1]
        for space in spaces:
            space.project(explained)
        with torch.autocast(device.type, enabled=False):
            curvatures = self.guess.whiten(ranks, weight, refreshes, strength)
            terms = (
                (ranks.share(space.bucket.sharding), part)
                for space in spaces
                for part in space.products_with_changes()
            )
            products = weighted_sum(terms, self._capacity, device)
            sums = ranks.total(torch.cat([products, weighted_sum(curvatures, 1, device)]))
            scaled = torch.addmv(mixing[-1], mixing[2:-1].T, sums[:-1]) / sums[-1]
            coefficients = scaled.nan_to_num_(0.0, 0.0, 0.0).add_(mixing[1])
        for space in spaces:
            space.combine(coefficients)
            ranks.agree(space.second, space.bucket.sharding)

    def write(self, share: float) -> None:
        for space in self._spaces:
            space.write(share)

    def follow_weights(self) -> None:
        for space in self._spaces:
            space.bucket.store_weights("accepted")
