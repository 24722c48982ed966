"""Counts what a step of ours does, and estimates from that what it would cost on a cluster.

Nothing here runs on a GPU. The counts come from real gloo ranks on the CPU, and those of large
models from tensors on the meta device. The times are estimates from published hardware figures.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from gpt.model import GPT
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from aadl_dist import accelerate, stats
from aadl_dist.methods.preconditioner.batch import CHANGES, Batch, Plan
from aadl_dist.methods.preconditioner.method import REFRESH_PERIOD
from aadl_dist.methods.preconditioner.relaxation import Relaxation, evidence_of
from aadl_dist.options import Options
from aadl_dist.storage.matrices import Matrix, in_batches
from aadl_dist.storage.shards import Shard
from benchmarks.ranks import run_on_ranks
from benchmarks.reporting import Row

# NVIDIA's data sheets for the H100 SXM and for NDR InfiniBand. Our products run in float32, and
# training is taken to reach 40% of the peak in bfloat16.
FLOAT32_FLOPS, TRAINING_FLOPS, MEMORY_BYTES, NETWORK_BYTES = 67e12, 0.4 * 989e12, 3.35e12, 50e9
# Assumed: the host's time for a kernel launch, and a gloo gather's for each doubling of the ranks.
LAUNCH_SECONDS, GATHER_SECONDS = 5e-6, 2e-4
GATHERS = 3  # in a period of the refresh
KINDS = ("auto", "identity", "outer_nesterov", "anderson", "quasi_newton")
READS = {"item", "tolist", "numpy", "equal", "__bool__", "__float__", "__int__"}

Shapes = list[tuple[int, int]]
_GPT2_BLOCK = [(2304, 768), (768, 768), (3072, 768), (768, 3072)]
_LLAMA_BLOCK = [*[(4096, 4096), (1024, 4096), (14336, 4096)] * 2, (4096, 14336)]
# The matrices, and the tokens that one GPU sees in a step.
MODELS: dict[str, tuple[Shapes, int]] = {
    "GPT-2": ([(50257, 768), (1024, 768), *_GPT2_BLOCK * 12], 16_384),
    "8B": ([*[(128256, 4096)] * 2, *_LLAMA_BLOCK * 32], 8192),
}


class _Kernels(TorchDispatchMode):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if func.namespace == "aten" and not func.is_view and name not in ("empty", "_unsafe_view"):
            tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor)]
            self.counts["kernel launches"] += 1
            self.counts["memory bytes"] += sum(tensor.nbytes for tensor in tensors)
            if "bmm" in name:
                self.counts["flops"] += 2 * result.numel() * args[-1].shape[1]
        return result


class _Reads(TorchFunctionMode):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self.counts = counts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.counts["device reads"] += getattr(func, "__name__", "") in READS
        return func(*args, **(kwargs or {}))


@contextmanager
def _counting(counts: Counter[str]) -> Iterator[None]:
    def counted(collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        counts["collectives"] += 1
        with torch._C.DisableTorchFunction():
            return collective(*args, **kwargs)

    with ExitStack() as blocks:
        for name in ("all_gather", "all_reduce", "broadcast"):
            blocks.enter_context(patch.object(dist, name, partial(counted, getattr(dist, name))))
        with _Kernels(counts), _Reads(counts):
            yield


def _counts_on_a_rank(layout: str, kind: str | None) -> Counter[str]:
    """Return the sums over one period of the refresh, with those of the optimizer itself."""
    torch.manual_seed(0)
    model: Any = GPT(2, 32, 2, 16)
    if layout == "FSDP2":
        fully_shard(model)
    elif layout == "FSDP1":
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    else:
        model = DistributedDataParallel(model)
    make: Any = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adam)
    optimizer = (make if layout == "ZeRO" else torch.optim.Adam)(model.parameters(), lr=1e-3)
    if kind:
        accelerate(optimizer, kind)
    counts: Counter[str] = Counter()
    for step in range(2 * REFRESH_PERIOD):
        if step == REFRESH_PERIOD:
            counts = Counter(bytes=-stats(optimizer).bytes_exchanged if kind else 0)
        torch.manual_seed(0 if kind == "quasi_newton" else step)  # it needs one loss
        tokens = torch.randint(256, (8, 17))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:]).backward()
        with _counting(counts):
            optimizer.step()
    counts["bytes"] += stats(optimizer).bytes_exchanged if kind else 0
    return counts


def _count_rows(layout: str, _rank: int) -> list[Row]:
    plain, columns = (
        _counts_on_a_rank(layout, None),
        ("collectives", "bytes", "device reads", "kernel launches"),
    )
    found = {kind: _counts_on_a_rank(layout, kind) for kind in KINDS}
    return [
        {"layout": layout, "type": kind}
        | {column: (counts[column] - plain[column]) / REFRESH_PERIOD for column in columns}
        for kind, counts in found.items()
    ]


def _preconditioner_counts(shapes: Shapes, shards: int) -> tuple[Counter[str], int]:
    """Return the first rank's sums over one period, and the bytes of its column covariances."""
    plans = []
    for rows, columns in shapes:
        weight = torch.empty(math.ceil(rows / shards), columns, device="meta")
        weight.grad = torch.empty_like(weight)
        local = Matrix.of(Shard.of(weight, 0, None))
        plans.append(Plan.of(local._replace(whole=(1, rows, columns))))
    members = in_batches(plans, lambda plan: plan.matrix, lambda plan: plan.forms)
    batches, counts = [Batch(each, Options("auto")) for each in members], Counter[str]()
    for batch in batches:
        every_step: Counter[str] = Counter()
        with _Kernels(every_step):
            batch.notice_surges(batch.remember_start(1e-4, False), False, is_adaptive=True)
            step = batch.take_step(None)
            assert step is not None
            batch.correct(step, Relaxation().now(batch))
            batch.note_weights(False)
        counts += {name: REFRESH_PERIOD * count for name, count in every_step.items()}  # type: ignore[arg-type]
        with _Kernels(counts):
            for row in range(2 * CHANGES):
                batch.record(step, *divmod(row, 2))  # type: ignore[arg-type]
            evidence_of(batch, is_due=True, steps=REFRESH_PERIOD)
            batch.learn(CHANGES)
            batch.rows.refresh()
            batch.columns.refresh()
        # Twice a period, the average and the checks for NaN and drift make eight passes.
        counts["memory bytes"] += 2 * 8 * step.nbytes
    return counts, sum(batch.columns.covariance.nbytes for batch in batches)


def _estimate(model: str, layout: str, ranks: int) -> Row:
    shapes, tokens = MODELS[model]
    counts, covariances = _preconditioner_counts(shapes, ranks if layout == "FSDP2" else 1)
    device = counts["flops"] / FLOAT32_FLOPS + counts["memory bytes"] / MEMORY_BYTES
    host = counts["kernel launches"] * LAUNCH_SECONDS
    network = GATHERS * GATHER_SECONDS * math.log2(ranks)
    network += 2 * covariances / NETWORK_BYTES * (layout == "FSDP2")
    training = 6 * sum(map(math.prod, shapes)) * tokens / TRAINING_FLOPS
    parts = {"device": device, "launches": host, "network": network}
    return (
        {"model": model, "layout": layout, "GPUs": ranks, "training, ms": round(1e3 * training)}
        | {f"{name}, ms": 1e3 * seconds / REFRESH_PERIOD for name, seconds in parts.items()}
        | {"added, %": 100 * (max(device, host) + network) / REFRESH_PERIOD / training}
        | {"column covariances, MB": round(covariances / 1e6)}
    )


def run() -> dict[str, list[Row]]:
    layouts = ("DDP", "ZeRO", "FSDP1", "FSDP2")
    counted = (run_on_ranks(2, partial(_count_rows, layout), 900)[0] for layout in layouts)
    cases = (("GPT-2", "DDP"), ("GPT-2", "FSDP2"), ("8B", "FSDP2"))
    return {
        "Added to a mean step of a 2-layer GPT on 2 ranks": [r for rows in counted for r in rows],
        "Estimate for the default on H100s (never measured)": [
            _estimate(*case, ranks) for case in cases for ranks in (8, 64, 512)
        ],
    }
