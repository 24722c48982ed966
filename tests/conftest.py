import gc
import json
import os

import pytest
import torch
import torch._dynamo  # optimizers import it on first use, which every forked rank would repeat
import torch.distributed.checkpoint.state_dict
from hypothesis import settings

# Ranks are forked, and a forked child cannot use its parent's thread pool.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MPLBACKEND"] = "agg"

# With a GPU in sight, a backward pass starts threads, after which a forked child cannot run one.
# Workers inherit these variables, so the user's own values are kept beside them.
GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
os.environ.setdefault("AADL_TEST_GPUS", json.dumps({n: os.getenv(n) for n in GPU_VARIABLES}))
os.environ.update(dict.fromkeys(GPU_VARIABLES, ""))

if torch.__version__ < "2.7":
    from torch.distributed._shard.sharded_tensor.api import _SHARDED_OPS
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives

    # Its get_state_dict asks this, and fails on an FSDP1 tensor of which a rank holds no row.
    _SHARDED_OPS[torch.Tensor.is_meta.__get__] = lambda *_: False
    # What its FSDP2 lacks on a CPU: events, and a mean that does not need NCCL.
    torch.cpu.Stream.record_event = lambda _: torch.cpu.Event()
    torch.cpu.Stream.wait_event = lambda *_: None
    _fsdp_collectives._get_gradient_divide_factors = lambda shards, replicas, _: (
        1,
        shards.size() * (replicas.size() if replicas else 1),
    )

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture
def gpus_for_new_processes(monkeypatch):
    torch.cuda.is_available()  # so that this process has looked, and found none
    for name, value in json.loads(os.environ["AADL_TEST_GPUS"]).items():
        monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, value)


def pytest_collection_finish():
    gc.freeze()  # or every collection and heap search would walk all the imported frameworks


def pytest_runtest_setup(item):
    if "deepspeed" in item.nodeid:
        os.environ["DS_ACCELERATOR"] = "cpu"
        import deepspeed  # noqa: F401  # once here, instead of in every forked rank
