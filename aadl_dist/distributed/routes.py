"""Moving many tensors between their holders and their owners, in one collective."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from aadl_dist.distributed.exchange import Exchange
from aadl_dist.storage.shards import Box, index_of

Tensors = Mapping[Hashable, Tensor]


class Place(NamedTuple):
    key: Hashable
    owner: int
    boxes: dict[int, Box]  # the part that each rank holds


class Link(NamedTuple):
    key: Hashable
    owner: int
    holder: int
    where: tuple[slice, ...]


class Route:
    """All ranks build it from the same places, in the same order."""

    def __init__(self, ranks: Exchange, places: Sequence[Place], is_double: bool) -> None:
        self._dtype = torch.float64 if is_double else torch.float32
        outward: list[Link] = []
        inward: list[Link] = []
        for key, owner, boxes in places:
            links = {rank: Link(key, owner, rank, index_of(box)) for rank, box in boxes.items()}
            # Of ranks that hold the same part, one sends it: if possible, the owner itself.
            senders = {str(boxes[rank]): rank for rank in sorted(boxes, key=owner.__eq__)}
            outward += links.values()
            inward += [links[rank] for rank in senders.values()]
        self._inward, self._outward = (
            (
                [link for link in links if ranks.rank in (link.owner, link.holder)],
                any(link.owner != link.holder for link in links),
            )
            for links in (inward, outward)
        )

    def to_owners(self, ranks: Exchange, parts: Tensors, wholes: Tensors) -> None:
        self._move(ranks, *self._inward, parts, wholes, is_inward=True)

    def from_owners(self, ranks: Exchange, wholes: Tensors, parts: Tensors) -> None:
        self._move(ranks, *self._outward, parts, wholes, is_inward=False)

    def _move(
        self,
        ranks: Exchange,
        links: list[Link],
        crosses: bool,
        parts: Tensors,
        wholes: Tensors,
        is_inward: bool,
    ) -> None:
        as_holder, as_owner = defaultdict(list), defaultdict(list)
        for key, owner, holder, where in links:
            if owner != ranks.rank:
                as_holder[owner].append(parts[key])
            elif holder != ranks.rank:
                as_owner[holder].append(wholes[key][where])
            elif parts[key] is not wholes[key] and parts[key].numel():
                whole = wholes[key][where]
                whole.copy_(parts[key]) if is_inward else parts[key].copy_(whole)
        if crosses:
            sent, received = (as_holder, as_owner) if is_inward else (as_owner, as_holder)
            ranks.collectives.all_to_all(sent, received, self._dtype)
