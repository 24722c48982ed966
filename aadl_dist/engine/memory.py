"""Keeping the vectors in step with the parameters, which may be added, frozen, moved or loaded."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from aadl_dist.distributed.exchange import is_flat
from aadl_dist.distributed.layouts.base import Layout
from aadl_dist.engine.method import Method
from aadl_dist.optimizers import parameters_of
from aadl_dist.report import size_as_text
from aadl_dist.storage.shards import Shard, local_tensor
from aadl_dist.storage.vectors import STAGE, Vector, Vectors, bytes_needed


class NoRoomForHistory(Exception):
    """A step raises it. A save or a load does without the history."""


class HistoryTooLarge(NoRoomForHistory, torch.OutOfMemoryError):
    """Gives the size, and the options that shrink it."""


class Unsuitable(NoRoomForHistory, ValueError):
    """Names the option that this device or layout cannot serve."""


def _is_out_of_memory(error: RuntimeError | MemoryError) -> bool:
    """The CPU's and MPS's allocators raise a bare RuntimeError."""
    named = any(w in str(error).lower() for w in ("out of memory", "allocate memory", "bad_alloc"))
    return named or isinstance(error, MemoryError | torch.OutOfMemoryError)


def _check(method: Method, weights: Iterable[Tensor], are_flat: bool) -> None:
    options = method.options
    if are_flat and method.needs_shapes:
        raise Unsuitable(
            f"acceleration_type={options.acceleration_type!r} needs the weights' shapes, which the "
            "flat shards of FSDP1 and DeepSpeed have lost. Shard with fully_shard (FSDP2) or "
            "ZeroRedundancyOptimizer, or keep only the average with acceleration_type='identity'."
        )
    homes = {options.history_device or weight.device for weight in weights}
    for device in filter(None, {*homes, options.compute_device}):
        try:
            torch.empty(0, dtype=options.history_dtype, device=device)
        except TypeError as error:  # Apple's GPUs have no float64
            allowed = (
                f"None on {device}, which has no float64, unless history_device and "
                "compute_device are 'cpu'"
            )
            raise Unsuitable(options.complaint("history_dtype", allowed)) from error


class Memory:
    def __init__(self, method: Method, layout: Layout) -> None:
        _check(method, parameters_of(layout.local_optimizer), layout.has_flat_shards)
        self._method = method
        self._exports = WeakIdKeyDictionary()  # from a state dict's checksums to what it aliases
        self.vectors: Vectors | None = None
        self.trainable = ""  # a digit per parameter when the vectors were made; empty if unknown
        self._outline: object = None  # of the parameters that the vectors were last seen to cover

    @torch.inference_mode(False)  # or the steps that follow could not update the tensors
    def allocate(self, shards: Sequence[Shard]) -> Vectors:
        method = self._method
        needs = dict(method.needs)
        home = method.options.history_device
        # The method and the average would each fetch the weights, and more than once.
        if method.shown == "average" and any(home not in (None, s.device) for s in shards):
            needs[STAGE] = Vector("exact", is_saved=False)
        _check(method, (shard.parameter for shard in shards), any(map(is_flat, shards)))
        try:
            vectors = Vectors(shards, needs, method.options)
            vectors.extras = method.allocate_extras(vectors)
            return vectors
        except (RuntimeError, MemoryError) as error:
            if not _is_out_of_memory(error):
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

    def note_export(self, checksums: Tensor, vectors: Vectors) -> None:
        self._exports[checksums] = vectors

    def aliased_by(self, checksums: object) -> Vectors | None:
        return self._exports.get(checksums) if isinstance(checksums, Tensor) else None

    def expire_exports(self) -> None:
        """A state dict aliases the vectors, so one kept past a change must not pass for valid."""
        while self._exports:
            local_tensor(self._exports.popitem()[0]).add_(1)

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
        new = self.allocate(shards)
        for targets, sources in (
            (new.slots(), old.slots()),
            (new.extras.slots(), old.extras.slots()),
        ):
            for key, views in targets.items():
                for name in views.keys() - sources.get(key, {}).keys():
                    del views[name]
                for name, view in views.items():
                    local_tensor(view).copy_(local_tensor(sources[key][name]))
        self.adopt(new, self.trainable)
        self._method.resume(new)
        return True


def _trainable(layout: Layout) -> str:
    return "".join("01"[p.requires_grad] for p in parameters_of(layout.global_optimizer))
