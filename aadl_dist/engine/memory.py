"""Keeping the vectors in step with the parameters, which may be added, frozen, moved or loaded."""

import logging
from collections.abc import Sequence

import torch

from aadl_dist.distributed.layouts.base import Layout
from aadl_dist.methods.base import Method
from aadl_dist.optimizers import parameters_of
from aadl_dist.report import size_as_text
from aadl_dist.storage.shards import Shard, local_tensor
from aadl_dist.storage.vectors import Vector, Vectors, bytes_needed


class HistoryTooLarge(torch.OutOfMemoryError):
    """Gives the size, and the options that shrink it."""


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's and MPS's allocators raise a bare RuntimeError."""
    words = isinstance(error, RuntimeError) and str(error).lower()
    named = words and any(w in words for w in ("out of memory", "allocate memory", "bad_alloc"))
    return bool(named) or isinstance(error, MemoryError | torch.OutOfMemoryError)


class Memory:
    def __init__(self, method: Method) -> None:
        self._method = method
        self.vectors: Vectors | None = None
        self.trainable = ""  # a digit per parameter when the vectors were made; empty if unknown

    @torch.inference_mode(False)  # or the steps that follow could not update the tensors
    def allocate(self, shards: Sequence[Shard]) -> Vectors:
        method = self._method
        needs = dict(method.needs)
        needs.setdefault(method.shown, Vector("wide", is_position=True))
        try:
            return Vectors(shards, needs, method.allocate_extras(shards), method.options)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        # Outside the handler, whose traceback would keep what was allocated.
        size = size_as_text(bytes_needed(shards, needs, method.options))
        raise HistoryTooLarge(
            f"aadl_dist: the history needs {size} on this rank, which does not fit. Lower "
            "history_depth, pass history_dtype=torch.bfloat16 or history_device='cpu', or keep "
            "only the average with acceleration_type='identity'."
        )

    def adopt(self, vectors: Vectors | None, trainable: str = "") -> None:
        self.vectors, self.trainable = vectors, trainable
        self._method.bind(vectors)

    def start(self, layout: Layout) -> None:
        """Take the memory now, unless a checkpoint has brought it."""
        if self.vectors is None:
            self.follow_parameters(layout)
        self.trainable = self.trainable or _trainable(layout)

    def follow_parameters(self, layout: Layout) -> bool:
        """Whether the vectors had to be made anew, and so are empty."""
        shards, trainable = layout.expose_shards(), _trainable(layout)
        # Under ZeRO a change may touch one rank's shards only, but all ranks must restart.
        if trainable == self.trainable and self._follow_devices(shards):
            return False
        self.adopt(None)  # free the old ones first
        vectors = self.allocate(shards)
        vectors.fill_missing()
        self.adopt(vectors, trainable)
        logging.getLogger("aadl_dist").debug("allocated a history of %d bytes", vectors.nbytes)
        return True

    def usable_vectors(self, layout: Layout, despite_growth: bool = False) -> Vectors | None:
        """None if parameters were added or replaced. A freeze may be over by the next step."""
        if self.vectors is None:
            return None
        ours = {id(shard.parameter) for shard in self.vectors.shards}
        shards, now = layout.expose_shards(also=ours), _trainable(layout)
        before = self.trainable or now
        if despite_growth:
            shards = [shard for shard in shards if id(shard.parameter) in ours]
        elif len(before) != len(now) or ("0", "1") in zip(before, now, strict=True):
            return None
        return self.vectors if self._follow_devices(shards) else None

    @torch.no_grad()
    def _follow_devices(self, shards: Sequence[Shard]) -> bool:
        """Whether the vectors cover these shards, if need be after moving to their devices."""
        old = self.vectors
        if old is None or old.covers(shards):
            return old is not None
        unmoved = [
            new._replace(device=was.device) for new, was in zip(shards, old.shards, strict=False)
        ]
        if len(shards) != len(old.shards) or not old.covers(unmoved):
            return False
        new, state = self.allocate(shards), self._method.save()
        for targets, sources in (new.slots(), old.slots()), (new.extra_slots(), old.extra_slots()):
            for key, views in targets.items():
                for name, view in views.items():
                    local_tensor(view).copy_(local_tensor(sources[key][name]))
        self.adopt(new, self.trainable)
        self._method.load(state)
        return True


def _trainable(layout: Layout) -> str:
    return "".join("01"[p.requires_grad] for p in parameters_of(layout.global_optimizer))
