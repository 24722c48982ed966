"""Run by torchrun: rank 1 is killed once, and the restarted job resumes from its checkpoint."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from layouts import build

folder, attempt = Path(sys.argv[1]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
rank = int(os.environ["RANK"])
# torchrun's own store would still hold the dead ranks' addresses.
store = (folder / f"store{attempt}").as_uri()
dist.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
run = build("ddp")
if attempt:
    run.load(torch.load(folder / "checkpoint.pt", weights_only=True))
else:
    run.train(11)
    if rank == 0:
        torch.save(run.save(), folder / "checkpoint.pt")
    run.train(4)
    if rank == 1:
        os.kill(os.getpid(), 9)
run.train(30 - run.stats.steps)
torch.save((attempt, run.weights, run.stats.jumps), folder / f"final{rank}.pt")
dist.barrier()
dist.destroy_process_group()
