"""Named flat vectors beside this rank's shards. All lasting model-sized memory is here."""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from aadl_dist.options import Options
from aadl_dist.storage.chunks import Chunk, plan_chunks
from aadl_dist.storage.shards import Shard, real_view

# A CPU wants chunks that stay in cache; a GPU wants few kernel launches.
CPU_CHUNK = 1 << 18
DEVICE_CHUNK = 1 << 22
# The vector that stands in for the weights during a step, if the history is on another device.
STAGE = "stage"

Slots = dict[int, dict[str, Tensor]]  # by a parameter's id, and then by name


class Vector(NamedTuple):
    """One number per weight: in the weights' dtype, in float32 or wider, or in `history_dtype`."""

    precision: Literal["exact", "wide", "compact"]
    is_position: bool = False  # it starts as the weights, and not as zeros
    rows: int = 0  # if set, a matrix of that many vectors, saved as name0, name1, ...
    is_saved: bool = True  # or it is working space, which means nothing between steps


class Extras:
    """A type's tensors that are not shaped like the parameters."""

    def slots(self) -> Slots:
        """Views that a checkpoint saves as they are, and that a load fills in place."""
        return {}

    def tensors(self) -> list[Tensor]:
        """All that `stats` is to count."""
        return []


def chunk_limit(device: torch.device) -> int:
    return CPU_CHUNK if device.type == "cpu" else DEVICE_CHUNK


class Bucket:
    """Shards with the same parameter group, sharding, dtype and device, and their vectors."""

    def __init__(self, shards: list[Shard], vectors: dict[str, Vector], options: Options) -> None:
        self.shards = shards
        _, self.group, self.sharding, _, self.dtype, self._model_device = shards[0][:6]
        self.device = options.history_device or self._model_device
        self.compute_device = options.compute_device or self.device
        wide = torch.promote_types(self.dtype, torch.float32)
        self.work_dtype = torch.promote_types(wide, options.history_dtype or wide)
        limit = chunk_limit(self.compute_device)
        self.chunks = plan_chunks([shard.shape for shard in shards], limit)
        self._sizes = [shard.shape.numel() for shard in shards]
        self.size = sum(self._sizes)
        self.longest_chunk = min(self.size, limit)
        dtypes = _dtypes(self.dtype, options)
        self._tensors: dict[str, Tensor] = {}
        for name, (precision, _, rows, _) in vectors.items():
            shape = (rows, self.size) if rows else (self.size,)
            pins = name == STAGE and (self._model_device.type, self.device.type) == ("cuda", "cpu")
            self._tensors[name] = torch.zeros(
                shape, dtype=dtypes[precision], device=self.device, pin_memory=pins
            )
        self._views: dict[tuple[str, int | None], list[Tensor]] = {}
        self._is_staged = False
        self._fetched_version: int | None = None  # of the stage, while it holds the weights

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    @property
    def weights_device(self) -> torch.device:
        return self.device if self._is_staged else self._model_device

    def weights(self) -> list[Tensor]:
        """While they are staged, a write to them reaches the model only with `flush`."""
        if not self._is_staged:
            return self.parameters()
        if self._fetched_version is None:
            self._fetch(self.parameters())
            self._fetched_version = self[STAGE]._version
        return self.views(STAGE)

    def gradients(self) -> list[Tensor]:
        """While they are staged, these last only until the next call of `weights`."""
        gradients = [shard.gradient() for shard in self.shards]
        if not self._is_staged:
            return gradients
        self._fetch(gradients)
        return self.views(STAGE)

    def parameters(self) -> list[Tensor]:
        """The model's own weights, whether or not they are staged."""
        return [real_view(shard.parameter) for shard in self.shards]

    def set_staged(self, is_staged: bool) -> None:
        self._is_staged = is_staged and STAGE in self._tensors
        self._fetched_version = None

    def flush(self) -> None:
        if self._fetched_version is not None and self._fetched_version != self[STAGE]._version:
            parameters, stage = self.parameters(), self[STAGE]
            for chunk, is_queued in self._crossing():
                arrived = stage[chunk.span].to(self._model_device, non_blocking=is_queued)
                chunk.write(parameters, arrived)
            self._fetched_version = stage._version

    def per_shard(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split_with_sizes(self._sizes)
        return [part.view(shard.shape) for part, shard in zip(parts, self.shards, strict=True)]

    def views(self, name: str, row: int | None = None) -> list[Tensor]:
        if (name, row) not in self._views:
            with torch.inference_mode(False):
                self._views[name, row] = self.per_shard(
                    self[name] if row is None else self[name][row]
                )
        return self._views[name, row]

    def chunks_of_weights(self) -> Iterator[tuple[slice, Tensor]]:
        """Each chunk's span, and its flat weights, which may alias the parameters."""
        weights = self.weights()
        return ((chunk.span, chunk.read(weights)) for chunk in self.chunks)

    def store_weights(self, name: str) -> None:
        torch._foreach_copy_(self.views(name), self.weights())

    def load_weights(self, name: str, blend: float = 0.0) -> None:
        """With this share left to the present ones."""
        weights = self.weights()
        for chunk in self.chunks:
            values = self[name][chunk.span].to(weights[0].device)
            chunk.write(
                weights, values.lerp(chunk.read(weights).to(values), blend) if blend else values
            )

    def map_weights(self, function: Callable[[Tensor], Tensor]) -> None:
        """On the model's device, from which ranks exchange weights."""
        parameters, self._fetched_version = self.parameters(), None
        for chunk in self.chunks:
            chunk.write(parameters, function(chunk.read(parameters)))

    def weights_are_finite(self) -> bool:
        peaks = [values.abs().max() for _, values in self.chunks_of_weights()]
        return bool(torch.stack(peaks).isfinite().all())

    def _fetch(self, tensors: list[Tensor]) -> None:
        self._fetched_version = None
        for chunk, is_queued in self._crossing():
            self[STAGE][chunk.span].copy_(chunk.read(tensors), non_blocking=is_queued)

    def _crossing(self) -> Iterator[tuple[Chunk, bool]]:
        """Only the last copy blocks. A stream runs in order, so the others have then arrived.

        That needs the host's side to be the stage: a temporary there would be used too early.
        """
        queues = self.device.type == "cpu"
        return ((chunk, queues and chunk is not self.chunks[-1]) for chunk in self.chunks)


class Vectors:
    def __init__(
        self, shards: Sequence[Shard], vectors: dict[str, Vector], options: Options
    ) -> None:
        self.shards, self._vectors = shards, vectors
        self.extras: Any = Extras()
        kinds: dict[Hashable, list[Shard]] = defaultdict(list)
        for shard in shards:
            kinds[shard.group, shard.sharding, shard.dtype, shard.device].append(shard)
        self.buckets = [Bucket(kind, vectors, options) for kind in kinds.values()]
        self.filled = [bucket for bucket in self.buckets if bucket.size]
        self.device_types = {d.type for b in self.filled for d in (b.device, b.compute_device)}
        places = {
            id(s.parameter): n for n, s in enumerate(s for b in self.buckets for s in b.shards)
        }
        self._places = [places[id(shard.parameter)] for shard in shards]

    @property
    def nbytes(self) -> int:
        extras = {(t.data_ptr(), t.nbytes) for t in self.extras.tensors()}
        sizes = (bucket[name].nbytes for bucket in self.buckets for name in self._vectors)
        return sum(sizes) + sum(size for _, size in extras)

    def weights(self) -> list[Tensor]:
        """In the order of `shards`, as `views` are."""
        return self._in_order(map(Bucket.weights, self.buckets))

    def views(self, name: str) -> list[Tensor]:
        return self._in_order(bucket.views(name) for bucket in self.buckets)

    def _in_order(self, by_bucket: Iterable[list[Tensor]]) -> list[Tensor]:
        tensors = [tensor for each in by_bucket for tensor in each]
        return [tensors[place] for place in self._places]

    def covers(self, shards: Sequence[Shard]) -> bool:
        return len(shards) == len(self.shards) and all(map(Shard.same_as, shards, self.shards))

    def stage(self, is_staged: bool) -> None:
        """While they are staged, the weights cross to the history's device at most once."""
        for bucket in self.filled:
            bucket.set_staged(is_staged)

    def flush(self) -> None:
        """Give the model what has been written to staged weights."""
        for bucket in self.filled:
            bucket.flush()

    def weights_are_finite(self) -> bool:
        return all(bucket.weights_are_finite() for bucket in self.filled)

    def slots(self) -> Slots:
        """Views of every vector, in each parameter's local shape."""
        slots: Slots = {id(shard.parameter): {} for shard in self.shards}
        for bucket in self.buckets:
            for name, vector in self._vectors.items():
                if not vector.is_saved:
                    continue
                rows = enumerate(bucket[name]) if vector.rows else [("", bucket[name])]
                for suffix, flat in rows:
                    for shard, view in zip(bucket.shards, bucket.per_shard(flat), strict=True):
                        slots[id(shard.parameter)][f"{name}{suffix}"] = view
        return slots

    def fill_missing(self, present: Container[int] = ()) -> None:
        """Give the other parameters the vectors that they would have if they had never moved."""
        for view, value in self._at_rest(lambda key: key not in present):
            view.copy_(value)

    def have_moved(self, keys: Container[int]) -> bool:
        """Whether these parameters' vectors hold more than `fill_missing` would put there."""
        pairs = self._at_rest(keys.__contains__)
        return any((view != value.to(view.device)).any() for view, value in pairs)

    def _at_rest(self, is_chosen: Callable[[int], bool]) -> Iterator[tuple[Tensor, Tensor]]:
        shards = [shard for shard in self.shards if is_chosen(id(shard.parameter))]
        slots = self.slots() if shards else {}
        for shard in shards:
            weight = real_view(shard.parameter)
            if weight.shape == shard.shape and not weight.is_meta:
                for name, view in slots[id(shard.parameter)].items():
                    is_position = name in self._vectors and self._vectors[name].is_position
                    yield view, weight if is_position else view.new_zeros(())


def bytes_needed(shards: Sequence[Shard], vectors: dict[str, Vector], options: Options) -> int:
    return sum(
        shard.shape.numel() * max(rows, 1) * _dtypes(shard.dtype, options)[precision].itemsize
        for shard in shards
        for precision, _, rows, _ in vectors.values()
    )


def _dtypes(weights: torch.dtype, options: Options) -> dict[str, torch.dtype]:
    wide = torch.promote_types(weights, torch.float32)
    return {"exact": weights, "wide": wide, "compact": options.history_dtype or wide}
