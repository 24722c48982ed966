"""Which rank works on which matrix's factors, and where they are kept for a checkpoint.

Of the ranks that hold parts or copies of a matrix, one owns it. A state dict may not communicate,
so the owner backs the factors up where a checkpoint looks for them: sharded over the mesh of a
DTensor, and otherwise whole on the first replica, whose file users load on all ranks.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from aadl_dist.distributed.exchange import Exchange, whole_shape
from aadl_dist.distributed.routes import Place, Route
from aadl_dist.methods.kronecker.factors import Form, Kronecker
from aadl_dist.options import Options
from aadl_dist.storage.shards import Shard, box_of, local_tensor, spread_over_mesh
from aadl_dist.storage.vectors import Extras, Slots, chunk_limit

LOST_WARNING = (
    "aadl_dist: the state dict lacks some matrices' factors, which are learnt anew. Among "
    "replicas, only the first rank's holds them all, and none does with save_history=False."
)


class Owners(Extras):
    """A matrix is known by its shard's number, which is the same on all ranks that share it."""

    def __init__(
        self,
        shards: Sequence[Shard],
        form_of: Callable[[Shard], Form | None],
        floor: float,
        options: Options,
    ) -> None:
        self._shards = {shard.number: shard for shard in shards}
        forms = {shard.number: form_of(shard) for shard in shards if whole_shape(shard).numel()}
        self._forms = {index: form for index, form in forms.items() if form is not None}
        self._floor, self._options = floor, options
        # Until the ranks have met, each keeps all that it may be asked to load.
        self._kept = {index: self._blank(index) for index in self._forms}
        self.exist = False  # whether any rank has a matrix
        self.dismiss()

    def slots(self) -> Slots:
        return {id(self._shards[index].parameter): kept for index, kept in self._kept.items()}

    def tensors(self) -> list[Tensor]:
        kept = (local_tensor(tensor) for each in self._kept.values() for tensor in each.values())
        roots = (root for factors, _ in self._batches for root in factors.roots.values())
        return [*kept, *self._working.values(), *roots]

    def pick(self, per_shard: Sequence[Tensor]) -> list[Tensor]:
        """Those of the matrices."""
        return [
            t for number, t in zip(self._shards, per_shard, strict=True) if number in self._forms
        ]

    def batches(self) -> list[tuple[Kronecker, list[Shard]]]:
        """Those that this rank owns."""
        return [(f, [self._shards[index] for index in members]) for f, members in self._batches]

    def dismiss(self) -> None:
        """The kept factors have been overwritten, so owners have to fetch them again."""
        self._relations: object = None
        self._batches: list[tuple[Kronecker, list[int]]] = []
        self._working: dict[Hashable, Tensor] = {}

    def serve(self, ranks: Exchange) -> bool:
        """Whether they were appointed among these ranks."""
        return self._relations == (ranks.topology,)

    @torch.inference_mode(False)
    def appoint(self, ranks: Exchange, warn: Callable[[str], None] | None) -> None:
        """All ranks at once. The dearest matrix first, each goes to its least burdened holder."""
        blanks = {i: self._kept.get(i) or self._blank(i) for i in self._forms}
        census = ranks.census((self._shards[i], self._report(i, blanks[i])) for i in self._forms)
        burdens: Counter[int] = Counter()
        weights, factors, owned, keeps = [], [], [], set()
        for index, holders in sorted(census, key=lambda pair: -_first(pair[1])["cost"]):
            owner, first = min(holders, key=burdens.__getitem__), _first(holders)
            burdens[owner] += first["cost"]
            keepers = list(holders) if first["is_on_mesh"] else [min(holders)]
            keepers = keepers if self._options.save_history or len(holders) == 1 else []
            weights.append(Place(index, owner, {r: h["box"] for r, h in holders.items()}))
            for name in first["factors"]:
                boxes = {rank: holders[rank]["factors"][name] for rank in keepers}
                factors.append(Place((index, name), owner, boxes))
            owned += [index] * (owner == ranks.rank)
            keeps |= {index} if ranks.rank in keepers else set()
        if warn and any(not self._kept.get(index) for index in keeps):
            warn(LOST_WARNING)
        is_double = any(_first(holders)["is_double"] for _, holders in census)
        self._weights, self._factors = (Route(ranks, p, is_double) for p in (weights, factors))
        self._kept = {index: blanks[index] for index in keeps}
        self._take_on(sorted(owned), ranks)
        self.exist, self._relations = bool(weights), (ranks.topology,)

    def apply(
        self, ranks: Exchange, work: Callable[..., Any], *inputs: list[Tensor], writes: bool = True
    ) -> None:
        """Owners call `work(factors, *matrices)` per batch. The result replaces the first input.

        The inputs are this rank's parts, as `pick` gives them.
        """
        parts: list[Any] = [dict(zip(self._forms, each, strict=True)) for each in inputs]
        wholes = [self._gather(ranks, each) for each in parts]
        for factors, members in self._batches:
            shape, dtype = factors.form[:2], factors.rows.state.dtype
            flats = ([whole[index].view(shape) for index in members] for whole in wholes)
            stacks = (each[0][None] if len(each) == 1 else torch.stack(each) for each in flats)
            results = work(factors, *(stack.to(dtype) for stack in stacks))
            for index, result in zip(members, results if writes else (), strict=False):
                wholes[0][index].view(shape).copy_(result)
        if writes:
            self._weights.from_owners(ranks, wholes[0], parts[0])

    def reset(self) -> None:
        for factors, _ in self._batches:
            factors.reset()

    def refresh(self) -> bool:
        return all([factors.refresh() for factors, _ in self._batches])  # noqa: C419

    def back_up(self, ranks: Exchange) -> None:
        """After the factors have changed."""
        self._factors.from_owners(ranks, self._working, self._kept_parts)

    def _gather(self, ranks: Exchange, parts: dict[Hashable, Tensor]) -> dict[Hashable, Tensor]:
        wholes = {
            index: parts[index] if parts[index].shape == shape else parts[index].new_empty(shape)
            for index, shape in self._shapes.items()
        }
        self._weights.to_owners(ranks, parts, wholes)
        return wholes

    def _take_on(self, owned: list[int], ranks: Exchange) -> None:
        """In batches of one form, which are small enough to need no large temporaries."""
        kinds = defaultdict(list)
        for index in owned:
            like = self._like(index)
            kinds[self._forms[index], like.dtype, like.device].append(index)
        self.dismiss()
        for (form, _, device), members in kinds.items():
            most = max(chunk_limit(device) // (form.rows * form.columns), 1)
            for batch in (members[start : start + most] for start in range(0, len(members), most)):
                factors = Kronecker(len(batch), form, self._floor, self._like(batch[0]))
                self._batches.append((factors, batch))
                for index, slots in zip(batch, factors.slots(), strict=True):
                    self._working |= {(index, name): slot for name, slot in slots.items()}
        self._shapes: dict[Hashable, torch.Size] = {i: whole_shape(self._shards[i]) for i in owned}
        self._kept_parts: dict[Hashable, Tensor] = {
            (index, name): local_tensor(tensor)
            for index, kept in self._kept.items()
            for name, tensor in kept.items()
        }
        self._factors.to_owners(ranks, self._kept_parts, self._working)
        for factors, _ in self._batches:
            factors.derive()
        # An owner that keeps a matrix's factors whole needs no second copy of them.
        for index, kept in self._kept.items():
            for name in [
                n for n in kept if (index, n) in self._working and type(kept[n]) is Tensor
            ]:
                kept[name] = self._kept_parts[index, name] = self._working[index, name]

    def _report(self, index: int, factors: dict[str, Tensor]) -> dict[str, Any]:
        shard = self._shards[index]
        return {
            "cost": self._forms[index].cost,
            "box": box_of(shard.parameter),
            "factors": {name: box_of(tensor) for name, tensor in factors.items()},
            "is_on_mesh": any(type(tensor) is not Tensor for tensor in factors.values()),
            "is_double": shard.dtype == torch.float64,
        }

    def _like(self, index: int) -> Tensor:
        shard = self._shards[index]
        dtype = torch.promote_types(shard.dtype, torch.float32)
        return torch.empty(0, dtype=dtype, device=self._options.history_device or shard.device)

    def _blank(self, index: int) -> dict[str, Tensor]:
        (slots,) = Kronecker(1, self._forms[index], self._floor, self._like(index)).slots()
        parameter = self._shards[index].parameter
        return {name: spread_over_mesh(parameter, slot) for name, slot in slots.items()}


def _first(holders: dict[int, Any]) -> Any:
    return next(iter(holders.values()))
