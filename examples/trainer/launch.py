"""One set-up for plain python, torchrun, Slurm and Open MPI."""

import os
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

# Rank, world size and local rank. torchrun comes first, since Slurm may have started it.
LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    # The step's count, which only srun sets: a batch script's own shell is one process.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)


class InputError(Exception):
    """A problem with the user's files or flags, reported without a traceback."""


@dataclass(frozen=True)
class Place:
    rank: int
    world_size: int
    local_rank: int
    device: torch.device


@contextmanager
def launched(timeout_minutes: float) -> Iterator[Place]:
    """Join the process group: NCCL and the local GPU if there is one, else gloo."""
    try:
        place = _find_place(os.environ)
        _join(place, timedelta(minutes=timeout_minutes))
        yield place
    except InputError as error:
        # A data loader's worker puts its traceback before the message.
        raise SystemExit(f"error: {str(error).rpartition('InputError: ')[2].strip()}") from None
    dist.barrier()
    dist.destroy_process_group()


def _find_place(environment: Mapping[str, str]) -> Place:
    names = next((n for n in LAUNCHERS if n[0] in environment and n[1] in environment), None)
    rank, world_size, local_rank = (
        (int(environment.get(n, 0)) for n in names) if names else (0, 1, 0)
    )
    if not torch.cuda.is_available():
        return Place(rank, world_size, local_rank, torch.device("cpu"))
    # Slurm may show each task only its own GPU.
    return Place(
        rank, world_size, local_rank, torch.device("cuda", local_rank % torch.cuda.device_count())
    )


def _join(place: Place, timeout: timedelta) -> None:
    on_gpu = place.device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(place.device)
    store = None
    if place.world_size == 1:
        store = dist.HashStore()
    else:
        os.environ["MASTER_ADDR"] = os.environ.get("MASTER_ADDR") or _first_host(os.environ)
        os.environ.setdefault("MASTER_PORT", "29500")
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=place.rank,
        world_size=place.world_size,
        timeout=timeout,
        device_id=place.device if on_gpu else None,
    )
    # Or a rank that stops at once on bad input would cut off one that is still connecting.
    dist.barrier()


def _first_host(environment: Mapping[str, str]) -> str:
    local_size = environment.get("OMPI_COMM_WORLD_LOCAL_SIZE")
    on_one_node = local_size is not None and local_size == environment["OMPI_COMM_WORLD_SIZE"]
    if on_one_node or environment.get("SLURM_STEP_NUM_NODES") == "1":
        return "127.0.0.1"
    nodes = environment.get("SLURM_STEP_NODELIST") or environment.get("SLURM_JOB_NODELIST")
    if nodes and shutil.which("scontrol"):
        return subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()[
            0
        ]
    raise InputError("set MASTER_ADDR to the host of rank 0 (with mpirun: -x MASTER_ADDR=...)")
