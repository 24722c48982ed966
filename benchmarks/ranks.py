"""Run a function on real ranks of this machine. The tests and notebooks use it too."""

import gc
import io
import multiprocessing
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist


def run_on_ranks(
    world_size: int, job: Callable[[int], Any], timeout: float = 120, backend: str = "gloo"
) -> list[Any]:
    """`job(rank)` for each rank. Forking spares each an import of torch, but CUDA forbids it."""
    context: Any = multiprocessing.get_context("fork" if backend == "gloo" else "spawn")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [
            context.Process(target=_run, args=(rank, world_size, job, folder, timeout, backend))
            for rank in range(world_size)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + timeout
        while any(p.is_alive() for p in processes) and time.monotonic() < deadline:
            if any(folder.glob("*.error")):
                deadline = min(deadline, time.monotonic() + 1)
            time.sleep(0.02)
        for process in processes:
            process.kill()
            process.join()
        if errors := sorted(folder.glob("*.error"), key=lambda path: path.stat().st_mtime_ns):
            raise RuntimeError(f"rank {errors[0].stem} failed:\n{errors[0].read_text()}")
        results = [folder / f"{rank}.result" for rank in range(world_size)]
        if unfinished := [path.stem for path in results if not path.exists()]:
            raise TimeoutError(f"ranks {unfinished} died or did not finish in {timeout} s")
        return [torch.load(path, weights_only=False) for path in results]


def _run(
    rank: int,
    world_size: int,
    job: Callable[[int], Any],
    folder: Path,
    timeout: float,
    backend: str,
) -> None:
    # Or each pass of the collector would copy all the pages that a fork shares with its parent.
    gc.freeze()
    try:
        torch.set_num_threads(1)
        dist.init_process_group(
            backend,
            init_method=(folder / "store").as_uri(),
            rank=rank,
            world_size=world_size,
            timeout=timedelta(seconds=timeout),
        )
        # Joining is no barrier, and a job that closes the group would cut off a slower rank.
        _meet(folder, "joined", rank, world_size, timeout)
        stream = io.BytesIO()
        torch.save(job(rank), stream)
        (folder / f"{rank}.result").write_bytes(stream.getvalue())
    except BaseException:
        (folder / f"{rank}.error").write_text(traceback.format_exc())
        return
    # Leaving early would cut off a rank that is still receiving.
    _meet(folder, "finished", rank, world_size, timeout)


def _meet(folder: Path, stage: str, rank: int, world_size: int, timeout: float) -> None:
    """A barrier on files, which holds whatever becomes of the process group."""
    (folder / f"{rank}.{stage}").touch()
    deadline = time.monotonic() + timeout
    while len(list(folder.glob(f"*.{stage}"))) < world_size and time.monotonic() < deadline:
        time.sleep(0.005)
