"""Named flat vectors with one number per local weight, and the workspaces of the methods."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from aadl_dist.options import Options
from aadl_dist.storage.chunks import plan_chunks
from aadl_dist.storage.containers import Container, Containers
from aadl_dist.storage.shards import Shard, real_view

# A CPU wants chunks that stay in cache; a GPU wants few kernel launches.
CPU_CHUNK = 1 << 18
DEVICE_CHUNK = 1 << 22

Slots = dict[int, dict[str, Tensor]]  # by a parameter's id, and then by name


class Vector(NamedTuple):
    """Declares a vector that a method needs, with one number per weight.

    Its precision is "exact" for the weights' dtype, "wide" for float32 or wider, or "compact" for
    `history_dtype`.
    """

    precision: Literal["exact", "wide", "compact"]
    is_position: bool = False  # it starts as the weights, and not as zeros
    rows: int = 0  # if set, a matrix of that many vectors, saved as name0, name1, ...
    is_saved: bool = True  # or it is working space, which means nothing between steps


class Workspace:
    """Holds the tensors that a method keeps beside its vectors, for one set of shards."""

    def containers(self) -> Containers:
        """Return the tensors that a checkpoint saves, and that a load fills in place."""
        return {}

    def derived(self) -> list[Tensor]:
        """Return the lasting tensors that are not saved, for `stats` to count."""
        return []


def chunk_limit(device: torch.device) -> int:
    """Return the largest number of elements to process at once on this device."""
    return CPU_CHUNK if device.type == "cpu" else DEVICE_CHUNK


class Bucket:
    """Holds the vectors of the shards with the same parameter group, sharding, dtype and device."""

    def __init__(self, shards: list[Shard], options: Options) -> None:
        self.shards = shards
        _, self.group, self.sharding, _, self.dtype, self.weights_device = shards[0][:6]
        self.device = options.history_device or self.weights_device
        self.compute_device = options.compute_device or self.device
        wide = torch.promote_types(self.dtype, torch.float32)
        self.work_dtype = torch.promote_types(wide, options.history_dtype or wide)
        limit = chunk_limit(self.compute_device)
        self.chunks = plan_chunks([shard.shape for shard in shards], limit)
        self._sizes = [shard.shape.numel() for shard in shards]
        self.size = sum(self._sizes)
        self.longest_chunk = min(self.size, limit)
        self._dtypes = {"exact": self.dtype, "wide": wide, "compact": options.history_dtype or wide}
        self._tensors: dict[str, Tensor] = {}
        self._views: dict[tuple[str, int | None], list[Tensor]] = {}

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def allocate(self, name: str, vector: Vector) -> None:
        shape = (vector.rows, self.size) if vector.rows else (self.size,)
        dtype = self._dtypes[vector.precision]
        self._tensors[name] = torch.zeros(shape, dtype=dtype, device=self.device)

    def free(self, name: str) -> None:
        self._tensors.pop(name, None)
        self._views.clear()

    def weights(self) -> list[Tensor]:
        return [real_view(shard.parameter) for shard in self.shards]

    def gradients(self) -> list[Tensor]:
        return [shard.gradient() for shard in self.shards]

    def per_shard(self, flat: Tensor) -> list[Tensor]:
        """Return views of a flat vector, in the shape of each shard."""
        parts = flat.split_with_sizes(self._sizes)
        return [part.view(shard.shape) for part, shard in zip(parts, self.shards, strict=True)]

    def views(self, name: str, row: int | None = None) -> list[Tensor]:
        """Return cached views of the vector `name`, or of one of its rows, for each shard."""
        if (name, row) not in self._views:
            with torch.inference_mode(False):
                self._views[name, row] = self.per_shard(
                    self[name] if row is None else self[name][row]
                )
        return self._views[name, row]

    def chunks_of_weights(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield each chunk's span and its flat weights, which may alias the parameters."""
        weights = self.weights()
        return ((chunk.span, chunk.read(weights)) for chunk in self.chunks)

    def store_weights(self, name: str) -> None:
        """Copy the weights into the vector `name`."""
        torch._foreach_copy_(self.views(name), self.weights())

    def load_weights(self, name: str, blend: float = 0.0) -> None:
        """Copy the vector `name` into the weights, of which the fraction `blend` is kept."""
        weights = self.weights()
        for chunk in self.chunks:
            values = self[name][chunk.span].to(weights[0].device)
            chunk.write(
                weights, values.lerp(chunk.read(weights).to(values), blend) if blend else values
            )

    def map_weights(self, function: Callable[[Tensor], Tensor]) -> None:
        """Replace each chunk of the weights by `function` of it, on the weights' own device."""
        parameters = self.weights()
        for chunk in self.chunks:
            chunk.write(parameters, function(chunk.read(parameters)))

    def weights_are_finite(self) -> bool:
        peaks = [values.abs().max() for _, values in self.chunks_of_weights()]
        return bool(torch.stack(peaks).isfinite().all())


class Vectors:
    """Holds this rank's buckets and the methods' workspaces, for one set of shards."""

    def __init__(self, shards: Sequence[Shard], options: Options) -> None:
        self.shards, self.options = shards, options
        self.workspaces: dict[str, Any] = {}  # by the name of each method that has its memory
        self._vectors: dict[str, Vector] = {}
        kinds: dict[Hashable, list[Shard]] = defaultdict(list)
        for shard in shards:
            kinds[shard.group, shard.sharding, shard.dtype, shard.device].append(shard)
        self.buckets = [Bucket(kind, options) for kind in kinds.values()]
        self.filled = [bucket for bucket in self.buckets if bucket.size]
        self.device_types = {
            d.type for b in self.filled for d in (b.weights_device, b.device, b.compute_device)
        }

    @property
    def nbytes(self) -> int:
        tensors = [bucket[name] for bucket in self.buckets for name in self._vectors]
        for workspace in self.workspaces.values():
            containers = (c for each in workspace.containers().values() for c in each.values())
            tensors += [*workspace.derived(), *(t for c in containers for t in c.contents)]
        return sum(tensor.nbytes for tensor in tensors)

    @contextmanager
    def without_autocast(self) -> Iterator[None]:
        """Switch autocast off for the length of the block, on all devices that are in use."""
        with ExitStack() as blocks:
            for device in filter(torch.is_autocast_enabled, self.device_types):
                blocks.enter_context(torch.autocast(device, enabled=False))
            yield

    def allocate(self, vectors: dict[str, Vector]) -> None:
        """Allocate those of the named vectors that do not exist yet."""
        for name, vector in (item for item in vectors.items() if item[0] not in self._vectors):
            for bucket in self.buckets:
                bucket.allocate(name, vector)
                if vector.is_position and bucket.weights_device.type != "meta":
                    bucket.store_weights(name)
            self._vectors[name] = vector

    def free(self, names: Iterable[str]) -> None:
        for name in names:
            self._vectors.pop(name, None)
            for bucket in self.buckets:
                bucket.free(name)

    def covers(self, shards: Sequence[Shard]) -> bool:
        """Return whether these are exactly the shards that the vectors were made for."""
        return len(shards) == len(self.shards) and all(map(Shard.same_as, shards, self.shards))

    def containers(self) -> Containers:
        """Return the containers of all vectors and workspaces that a checkpoint saves."""
        slots = self.slots()
        found = {
            key: {name: Container.like(shard, view) for name, view in slots[key].items()}
            for shard in self.shards
            for key in [id(shard.parameter)]
        }
        for workspace in self.workspaces.values():
            for key, containers in workspace.containers().items():
                found[key] |= containers
        return found

    def weights_are_finite(self) -> bool:
        return all(bucket.weights_are_finite() for bucket in self.filled)

    def slots(self) -> Slots:
        """Return views of every saved vector, in each parameter's local shape."""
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

    def fill_missing(self, present: Collection[int] = ()) -> None:
        """Reset the vectors of parameters whose id is not `present`, as if they had never moved."""
        for view, value in self._at_rest(lambda key: key not in present):
            view.copy_(value)

    def have_moved(self, keys: Collection[int]) -> bool:
        """Return whether these parameters' vectors differ from what `fill_missing` would write."""
        pairs = self._at_rest(keys.__contains__)
        return any((view != value.to(view.device)).any() for view, value in pairs)

    def _at_rest(self, is_chosen: Callable[[int], bool]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each view of the chosen parameters, with its value if they had never moved."""
        shards = [shard for shard in self.shards if is_chosen(id(shard.parameter))]
        slots = self.slots() if shards else {}
        for shard in shards:
            weight = real_view(shard.parameter)
            if weight.shape == shard.shape and not weight.is_meta:
                for name, view in slots[id(shard.parameter)].items():
                    is_position = name in self._vectors and self._vectors[name].is_position
                    yield view, weight if is_position else view.new_zeros(())
