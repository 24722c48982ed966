"""Allocating the vectors, and following parameters that are added, frozen, moved or loaded."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from aadl_dist.distributed.layouts.base import Layout
from aadl_dist.engine import averaging
from aadl_dist.methods.interface import Method, Slots
from aadl_dist.optimizers import parameters_of
from aadl_dist.options import Options
from aadl_dist.report import size_as_text
from aadl_dist.storage.shards import Shard, local_tensor
from aadl_dist.storage.vectors import Vectors

# A parameter's past is one digit: 0 never trained, 1 trained, 2 frozen since, 3 unfrozen again. A 3
# always keeps its history, since a layer that is frozen on and off would restart it each time.
# This table gives the next digit, by the current one and then by `requires_grad`.
NEXT_PAST = {"0": "01", "1": "21", "2": "23", "3": "33"}
IS_COVERED = str.maketrans("0123", "0101")


class NoRoomForHistory(Exception):
    """The history cannot be allocated. A step raises this; a save or a load goes on without it."""


class HistoryTooLarge(NoRoomForHistory, torch.OutOfMemoryError):
    """The history does not fit in memory. The message names the options that shrink it."""


class Unsuitable(NoRoomForHistory, ValueError):
    """An option does not suit the parameters or their device. The message names the option."""


class Memory:
    """Owns a run's vectors, and keeps track of which parameters they cover."""

    def __init__(self, slots: Slots, options: Options, layout: Layout) -> None:
        _check_dtype(options, parameters_of(layout.local_optimizer))
        _check_density(slots, options, layout)
        self._slots, self._options = slots, options
        self._exports = WeakIdKeyDictionary()  # from a state dict's checksums to what it aliases
        self.vectors: Vectors | None = None
        self.covered = ""  # a digit per parameter, 1 if the vectors cover it; empty if unknown
        self.pasts = self._trainable = ""
        self._outline: object = None  # of the parameters that the vectors were last seen to cover

    def allocate(
        self, shards: Sequence[Shard], methods: Iterable[Method], layout: Layout
    ) -> Vectors:
        """Return new vectors for the average and these methods."""
        _check_dtype(self._options, (shard.parameter for shard in shards))
        _check_density(self._slots, self._options, layout)
        vectors = Vectors(
            [s._replace(flat=layout.flat(s.parameter)) for s in shards], self._options
        )
        self.provide(vectors, methods, layout)
        return vectors

    def provide(self, vectors: Vectors, methods: Iterable[Method], layout: Layout) -> None:
        """Allocate the memory of these methods, and free that of the others."""
        methods = list(methods)
        for idle in (m for m in self._slots.methods if m not in methods):
            vectors.free(idle.needs)
            vectors.workspaces.pop(idle.name, None)
        try:
            self._fill(vectors, methods, layout)
            return
        except (RuntimeError, MemoryError) as error:
            if not _is_out_of_memory(error):
                raise
        # Outside the handler, whose traceback would keep what was allocated.
        size = size_as_text(self.outline_of(vectors.shards, methods, layout).nbytes)
        raise HistoryTooLarge(
            f"aadl_dist: the history needs {size} on this rank, which does not fit. Lower "
            "history_depth, pass history_dtype=torch.bfloat16 or history_device='cpu', or keep "
            "only the average with acceleration_type='identity'."
        )

    def outline_of(
        self, shards: Sequence[Shard], methods: Iterable[Method], layout: Layout
    ) -> Vectors:
        """Return what `allocate` would, on the meta device."""
        options = replace(self._options, history_device=None, compute_device=None)
        vectors = Vectors([s._replace(device=torch.device("meta")) for s in shards], options)
        self._fill(vectors, methods, layout)
        return vectors

    def adopt(self, vectors: Vectors | None, covered: str = "") -> None:
        """Replace the vectors. `covered` has a "1" for each parameter that the new ones cover."""
        self.vectors, self.covered, self._outline, self._trainable = vectors, covered, None, ""

    def note_export(self, checksums: Tensor, vectors: Vectors) -> None:
        """Record that the state-dict entry with these checksums aliases the vectors."""
        self._exports[checksums] = vectors

    def aliased_by(self, checksums: object) -> Vectors | None:
        """Return the vectors that the state-dict entry with these checksums aliases, if any."""
        return self._exports.get(checksums) if isinstance(checksums, Tensor) else None

    def expire_exports(self) -> None:
        """Invalidate the checksums of earlier state dicts, before the vectors are written.

        A state dict aliases the vectors, so one that is kept past a change must not pass for valid.
        """
        while self._exports:
            local_tensor(self._exports.popitem()[0]).add_(1)

    def note_frozen(self, layout: Layout) -> None:
        """Update `pasts` from the parameters' `requires_grad`. It is called at every step."""
        if (trainable := layout.trainable()) != self._trainable:
            self.pasts, self._trainable = self._pasts_with(trainable), trainable

    def note_gradients(self, layout: Layout) -> bool:
        """Cover tensors that have a gradient without requiring one. Return whether any is new."""
        if "0" not in self.pasts:
            return False
        pairs = zip(self.pasts, parameters_of(layout.global_optimizer), strict=True)
        pasts = "".join("3" if past == "0" and p.grad is not None else past for past, p in pairs)
        is_new, self.pasts = pasts != self.pasts, pasts
        return is_new

    def follow_parameters(self, layout: Layout, methods: list[Method], may_drop: bool) -> bool:
        """Make the vectors cover the current parameters. Return whether they are new and empty."""
        outline, wanted = layout.outline(), self.pasts.translate(IS_COVERED)
        self.covered = self.covered or wanted
        if not may_drop and not _grows(self.covered, wanted):
            wanted = self.covered
        if outline is not None and (outline, wanted) == (self._outline, self.covered):
            return False
        shards = layout.expose_shards(wanted)
        # Under ZeRO a change may touch one rank's shards only, but all ranks must restart.
        if wanted == self.covered and self._follow_devices(shards, layout):
            self._outline = outline
            return False
        self.adopt(None)  # free the old ones first
        self.adopt(self.allocate(shards, methods, layout), wanted)
        return True

    def usable_vectors(self, layout: Layout, despite_growth: bool = False) -> Vectors | None:
        """Return the vectors, or None if parameters have been added or replaced since.

        With `despite_growth`, added parameters are tolerated.
        """
        if self.vectors is None:
            return None
        wanted = self.wanted(layout)
        covered = self.covered or wanted
        if _grows(covered, wanted) and not despite_growth:
            return None
        shards = layout.expose_shards(covered.ljust(len(wanted), "0"))
        try:
            return self.vectors if self._follow_devices(shards, layout) else None
        except NoRoomForHistory:
            return self.vectors  # they can be shown and saved from where they are

    def wanted(self, layout: Layout) -> str:
        """Return the digits of the parameters that the next step's vectors will cover."""
        return self._pasts_with(layout.trainable()).translate(IS_COVERED)

    def frozen(self, layout: Layout) -> list[Tensor]:
        """Return the parameters that are frozen, and have never been unfrozen after a freeze.

        If all parameters are frozen, the user is only evaluating, so none is returned.
        """
        pairs = zip(parameters_of(layout.global_optimizer), self.wanted(layout), strict=True)
        return [p for p, digit in pairs if digit == "0"] if "1" in layout.trainable() else []

    def _pasts_with(self, trainable: str) -> str:
        pairs = zip(self.pasts.ljust(len(trainable), "0"), trainable, strict=False)
        return "".join(NEXT_PAST[past][now == "1"] for past, now in pairs)

    @torch.inference_mode(False)  # or the steps that follow could not update the tensors
    @torch.no_grad()
    def _fill(self, vectors: Vectors, methods: Iterable[Method], layout: Layout) -> None:
        vectors.allocate(averaging.NEEDS if self._slots.has_average else {})
        for method in (m for m in methods if m.name not in vectors.workspaces):
            vectors.allocate(method.needs)
            vectors.workspaces[method.name] = method.make_workspace(vectors, layout.local_optimizer)

    @torch.no_grad()
    def _follow_devices(self, shards: Sequence[Shard], layout: Layout) -> bool:
        """Return whether the vectors cover these shards, if need be after moving them."""
        old = self.vectors
        if old is None or old.covers(shards):
            return old is not None
        unmoved = [
            new._replace(device=was.device) for new, was in zip(shards, old.shards, strict=False)
        ]
        if len(shards) != len(old.shards) or not old.covers(unmoved):
            return False
        methods = [method for method in self._slots.methods if method.name in old.workspaces]
        new, sources = self.allocate(shards, methods, layout), old.containers()
        for key, containers in new.containers().items():
            for name, container in containers.items():
                container.unpack(local_tensor(sources[key][name].pack()))
        self.adopt(new, self.covered)
        with new.without_autocast():
            for method in methods:
                method.resume(new)
        return True


def _grows(covered: str, wanted: str) -> bool:
    """Return whether `wanted` includes a parameter that `covered` does not."""
    return len(covered) != len(wanted) or ("0", "1") in zip(covered, wanted, strict=True)


def _is_out_of_memory(error: RuntimeError | MemoryError) -> bool:
    """Return whether an allocation failed. The CPU and MPS raise a plain RuntimeError for that."""
    named = any(w in str(error).lower() for w in ("out of memory", "allocate memory", "bad_alloc"))
    return named or isinstance(error, MemoryError | torch.OutOfMemoryError)


def _check_density(slots: Slots, options: Options, layout: Layout) -> None:
    """Refuse sparse parameters if the method takes every step itself. Others skip them."""
    trained = (p for p in parameters_of(layout.global_optimizer) if p.requires_grad)
    if not slots.has_average and any(p.layout != torch.strided for p in trained):
        raise Unsuitable(
            f"acceleration_type={options.acceleration_type!r} cannot train a parameter with a "
            "sparse layout. Keep its values in a dense parameter, and build the sparse tensor from "
            "them in the forward pass."
        )


def _check_dtype(options: Options, weights: Iterable[Tensor]) -> None:
    """Refuse a `history_dtype` that one of the devices does not support."""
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
