"""Where the ranks meet, from the variables of torchrun, Slurm or Open MPI."""

import subprocess
import zlib
from collections.abc import Mapping
from datetime import timedelta

import torch.distributed as dist

from trainer.errors import InputError

Environment = Mapping[str, str]

# Rank, world size and local rank. torchrun comes first, since Slurm may have started it.
TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
OPEN_MPI = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK")
# The step's count, which only srun sets: a batch script's own shell is one process.
SRUN = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
# Below the ports that Linux hands to outgoing connections, and below torch's defaults.
PORTS = range(10000, 29000)


def ranks(environment: Environment) -> tuple[int, ...]:
    """Rank, world size and local rank."""
    names = _launcher(environment)
    return tuple(int(environment.get(name, 0)) for name in names) if names else (0, 1, 0)


def open_store(environment: Environment, run_name: str, timeout: timedelta) -> dist.Store:
    rank, world_size, _ = ranks(environment)
    if world_size == 1:
        return dist.HashStore()
    host, (port, prefix) = first_host(environment), port_and_prefix(environment, run_name)
    try:
        store, _, _ = next(
            dist.rendezvous(f"tcp://{_bracketed(host)}:{port}", rank, world_size, timeout=timeout)
        )
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"rank {rank} cannot meet the others at {host}:{port} ({str(error).splitlines()[0]}). "
            "Set MASTER_ADDR to the host of rank 0, and MASTER_PORT to a port that is free there"
        ) from error
    return dist.PrefixStore(prefix, store)


def first_host(environment: Environment) -> str:
    if host := environment.get("MASTER_ADDR"):
        return host
    if _launcher(environment) == OPEN_MPI:
        # The Slurm step is that of mpirun's daemons, which leaves out mpirun's own node.
        on_one_node = environment.get("OMPI_COMM_WORLD_LOCAL_SIZE") == environment[OPEN_MPI[1]]
        nodes = environment.get("SLURM_JOB_NODELIST")
    else:
        on_one_node = environment.get("SLURM_STEP_NUM_NODES") == "1"
        nodes = environment.get("SLURM_STEP_NODELIST") or environment.get("SLURM_JOB_NODELIST")
    if on_one_node:
        return "127.0.0.1"
    advice = "set MASTER_ADDR to the host of rank 0 (with mpirun: -x MASTER_ADDR=...)"
    if not nodes:
        raise InputError(advice)
    try:
        hosts = subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True)
        return hosts.split()[0]
    except (OSError, subprocess.CalledProcessError, IndexError) as error:
        raise InputError(f"scontrol cannot list {nodes} ({error}): {advice}") from error


def port_and_prefix(environment: Environment, run_name: str) -> tuple[str, str]:
    """Each job gets its own port. The prefix keeps apart two jobs that draw the same one."""
    if port := environment.get("MASTER_PORT"):
        return port, f"attempt {environment.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    job = _job_name(environment) or run_name
    return str(PORTS[zlib.crc32(job.encode(errors="replace")) % len(PORTS)]), ascii(job)


def _job_name(environment: Environment) -> str | None:
    """Only from variables that the launcher sets alike on every node."""
    launcher = _launcher(environment)
    if launcher == OPEN_MPI:
        return environment.get("PMIX_NAMESPACE") or environment.get("OMPI_MCA_ess_base_jobid")
    if launcher == SRUN and (job := environment.get("SLURM_JOB_ID")):
        return f"{job}.{environment.get('SLURM_STEP_ID')}"
    return None


def _launcher(environment: Environment) -> tuple[str, str, str] | None:
    launchers = (TORCHRUN, OPEN_MPI, SRUN)
    return next((n for n in launchers if n[0] in environment and n[1] in environment), None)


def _bracketed(host: str) -> str:
    """An IPv6 address, as a URL needs it."""
    return f"[{host.strip('[]')}]" if ":" in host else host
