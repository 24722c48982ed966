"""Keeping the vectors in step with the parameters, which may be added, frozen, moved or loaded."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from aadl_dist.distributed.layouts.base import Layout
from aadl_dist.methods.base import Method
from aadl_dist.optimizers import parameters_of
from aadl_dist.storage.checksums import element_checksums
from aadl_dist.storage.shards import Shard, real_view
from aadl_dist.storage.vectors import Vector, Vectors


class Memory:
    def __init__(self, method: Method) -> None:
        self._method = method
        self.vectors: Vectors | None = None
        # Of the weights that loaded vectors were saved beside, by parameter id, until compared.
        self.expected_checksums: dict[int, Tensor] | None = None
        self._trainable: set[int] | None = None  # None from a load until the next step

    @torch.inference_mode(False)  # or the steps that follow could not update the tensors
    def allocate(self, shards: Sequence[Shard]) -> Vectors:
        method = self._method
        needs = dict(method.needs)
        needs.setdefault(method.shown, Vector("wide", is_position=True))
        return Vectors(shards, needs, method.allocate_extras(shards), method.options)

    def adopt(self, vectors: Vectors | None, checksums: dict[int, Tensor] | None = None) -> None:
        self.vectors, self.expected_checksums, self._trainable = vectors, checksums, None
        self._method.bind(vectors)

    def start(self, layout: Layout) -> None:
        if self._trainable is None:
            self._trainable = _trainable_ids(layout)

    def follow_parameters(self, layout: Layout) -> bool:
        """Whether the vectors had to be made anew."""
        shards, trainable = layout.expose_shards(), _trainable_ids(layout)
        # Under ZeRO a change may touch one rank's shards only, but all ranks must restart.
        if self.vectors and trainable == self._trainable and self.vectors.covers(shards):
            return False
        self.adopt(None)  # free the old ones first
        vectors = self.allocate(shards)
        vectors.fill_missing()
        self.adopt(vectors)
        self._trainable = trainable
        logging.getLogger("aadl_dist").debug("allocated a history of %d bytes", vectors.nbytes)
        return True

    def vectors_to_save(self, layout: Layout) -> Vectors | None:
        """None if parameters were added or moved. A freeze may be over by the next step."""
        ours = {id(shard.parameter) for shard in self.vectors.shards} if self.vectors else ()
        shards = layout.expose_shards(also=ours)
        grown = self._trainable is not None and not _trainable_ids(layout) <= self._trainable
        return self.vectors if self.vectors and not grown and self.vectors.covers(shards) else None

    def matches_weights(self, layout: Layout) -> bool:
        """Whether loaded vectors belong to the weights. Those without checksums never moved."""
        checksums, self.expected_checksums = self.expected_checksums, None
        if checksums is None or self.vectors is None:
            return True
        layout.expose_shards()
        self.vectors.fill_missing(checksums)
        return all(
            torch.equal(element_checksums(real_view(parameter)).cpu(), checksums[id(parameter)])
            for parameter in (shard.parameter for shard in self.vectors.shards)
            if id(parameter) in checksums
        )

    def expect_nothing(self) -> None:
        self.expected_checksums = None


def _trainable_ids(layout: Layout) -> set[int]:
    return {id(p) for p in parameters_of(layout.global_optimizer) if p.requires_grad}
