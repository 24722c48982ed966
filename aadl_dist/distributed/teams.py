"""Local SGD over a sharded model: each team of ranks shards one replica."""

import weakref
from typing import Any

import torch.distributed as dist

from aadl_dist.distributed.collectives import timeout_of

_groups: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = weakref.WeakKeyDictionary()


def teams_of(leaders: dict[int, int]) -> list[tuple[int, ...]]:
    """Return the ranks of each team, given the first rank of each rank's device mesh.

    Raises:
        ValueError: They cannot be the replicas of local SGD.
    """
    teams = [
        tuple(sorted(rank for rank in leaders if leaders[rank] == leader))
        for leader in sorted(set(leaders.values()))
    ]
    if len(set(map(len, teams))) > 1:
        raise ValueError(
            f"local_sgd needs replicas that are sharded alike, but their ranks are {teams}"
        )
    return teams


def subgroup(group: Any, ranks: tuple[int, ...]) -> Any:
    """Return a process group of some of this group's ranks. Only those ranks have to call it."""
    known = _groups.setdefault(group, {})
    if ranks not in known:
        known[ranks] = dist.new_group(
            list(ranks), timeout_of(group), dist.get_backend(group), use_local_synchronization=True
        )
    return known[ranks]
