"""One set-up for plain python, torchrun, Slurm and Open MPI."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from trainer import rendezvous
from trainer.errors import InputError


@dataclass(frozen=True)
class Place:
    rank: int
    world_size: int
    local_rank: int
    device: torch.device


@contextmanager
def launched(timeout_minutes: float, output: Path = Path()) -> Iterator[Place]:
    """Join the process group. `output` tells jobs apart where the launcher gives them no name."""
    try:
        yield (place := _join(timedelta(minutes=timeout_minutes), output))
    except InputError as error:
        # A data loader's worker puts its traceback before the message.
        raise SystemExit(f"error: {str(error).rpartition('InputError: ')[2].strip()}") from None
    leave(place.device)


def leave(device: torch.device) -> None:
    dist.barrier()
    # It must outlive its group, which on torch 2.6 would deadlock with gloo's threads on the GIL.
    backend = dist.distributed_c10d._get_default_group()._get_backend(device)
    dist.destroy_process_group()
    del backend


def device_mesh(layout: str, in_groups: bool, shard_size: int | None, place: Place) -> DeviceMesh:
    """Return FSDP2's mesh: all ranks, or groups of `shard_size`, by default those of a node."""
    if place.device.type == "cpu" and torch.__version__ < "2.7":
        raise InputError(
            f"--layout {layout} needs GPUs on torch {torch.__version__}: "
            "use --layout zero, or a newer torch"
        )
    if not in_groups:
        return init_device_mesh(place.device.type, (place.world_size,), mesh_dim_names=("shard",))
    per_node = torch.tensor(place.local_rank + 1, device=place.device)
    dist.all_reduce(per_node, dist.ReduceOp.MAX)
    shards = shard_size or int(per_node)
    if place.world_size % shards:
        raise InputError(f"--shard-size {shards} does not divide {place.world_size} ranks")
    shape = (place.world_size // shards, shards)
    return init_device_mesh(place.device.type, shape, mesh_dim_names=("replicate", "shard"))


def _join(timeout: timedelta, output: Path) -> Place:
    rank, world_size, local_rank = rendezvous.ranks(os.environ)
    store = rendezvous.open_store(os.environ, os.path.abspath(output), timeout)
    device = choose_device(store, rank, world_size, local_rank)
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=rank,
        world_size=world_size,
        timeout=timeout,
        device_id=device if on_gpu else None,
    )
    # Or a rank that stops at once on bad input would cut off one that is still connecting.
    dist.barrier()
    return Place(rank, world_size, local_rank, device)


def choose_device(store: dist.Store, rank: int, world_size: int, local_rank: int) -> torch.device:
    """A GPU if every rank has one to itself, as NCCL demands. Otherwise all use the CPU."""
    device, identity = torch.device("cpu"), ""
    if torch.cuda.is_available():
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        # Not the index: Slurm may show each task only its own GPU, as number 0.
        identity = f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid}"
    store.set(f"gpu of {rank}", identity)
    gpus = {store.get(f"gpu of {other}") for other in range(world_size)} - {b""}
    if len(gpus) == world_size:
        return device
    if gpus and rank == 0:
        print(
            f"{world_size} ranks have {len(gpus)} GPU(s), and NCCL needs one for each, so this run "
            "uses gloo on the CPU. To train on GPUs, start one rank per GPU.",
            flush=True,
        )
    return torch.device("cpu")
