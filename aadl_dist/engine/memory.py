"""Keeping the vectors in step with the parameters, which may be added, frozen, moved or loaded."""

import logging
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from aadl_dist.distributed.layouts.base import Layout
from aadl_dist.methods.base import Method
from aadl_dist.optimizers import parameters_of
from aadl_dist.options import Options
from aadl_dist.report import size_as_text
from aadl_dist.storage.shards import Shard, local_tensor
from aadl_dist.storage.vectors import STAGE, Vector, Vectors, bytes_needed


class NoRoomForHistory(Exception):
    """A step raises it. A save or a load does without the history."""


class HistoryTooLarge(NoRoomForHistory, torch.OutOfMemoryError):
    """Gives the size, and the options that shrink it."""


class DtypeUnsupported(NoRoomForHistory, ValueError):
    """Names the option and the device."""


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's and MPS's allocators raise a bare RuntimeError."""
    words = isinstance(error, RuntimeError) and str(error).lower()
    named = words and any(w in words for w in ("out of memory", "allocate memory", "bad_alloc"))
    return bool(named) or isinstance(error, MemoryError | torch.OutOfMemoryError)


def check_dtype(options: Options, weights: Iterable[Tensor]) -> None:
    """Apple's GPUs have no float64."""
    if options.history_dtype != torch.float64:
        return
    homes = {options.history_device or weight.device for weight in weights}
    for device in filter(None, {*homes, options.compute_device}):
        try:
            torch.empty(0, dtype=torch.float64, device=device)
        except TypeError as error:
            allowed = (
                f"None on {device}, which has no float64, unless history_device and "
                "compute_device are 'cpu'"
            )
            raise DtypeUnsupported(options.complaint("history_dtype", allowed)) from error


class Memory:
    def __init__(self, method: Method) -> None:
        self._method = method
        self.vectors: Vectors | None = None
        self.trainable = ""  # a digit per parameter when the vectors were made; empty if unknown
        self._outline: object = None  # of the parameters that the vectors were last seen to cover

    @torch.inference_mode(False)  # or the steps that follow could not update the tensors
    def allocate(self, shards: Sequence[Shard]) -> Vectors:
        method = self._method
        needs = dict(method.needs)
        needs.setdefault(method.shown, Vector("wide", is_position=True))
        home = method.options.history_device
        # The method and the average would each fetch the weights, and more than once.
        if method.shown == "average" and any(home not in (None, s.device) for s in shards):
            needs[STAGE] = Vector("exact", is_saved=False)
        check_dtype(method.options, (shard.parameter for shard in shards))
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
        self.vectors, self.trainable, self._outline = vectors, trainable, None
        self._method.bind(vectors)

    def start(self, layout: Layout) -> None:
        """Take the memory now, unless a checkpoint has brought it."""
        if self.vectors is None:
            self.follow_parameters(layout)
        self.trainable = self.trainable or _trainable(layout)

    def follow_parameters(self, layout: Layout) -> bool:
        """Whether the vectors had to be made anew, and so are empty."""
        outline, trainable = layout.outline(), _trainable(layout)
        if outline is not None and (outline, trainable) == (self._outline, self.trainable):
            return False
        shards = layout.expose_shards()
        # Under ZeRO a change may touch one rank's shards only, but all ranks must restart.
        if trainable == self.trainable and self._follow_devices(shards):
            self._outline = outline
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
        try:
            return self.vectors if self._follow_devices(shards) else None
        except NoRoomForHistory:
            return self.vectors  # they can be shown and saved from where they are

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
