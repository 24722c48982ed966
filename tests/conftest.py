import os

import torch
import torch._dynamo  # optimizers import it on first use, which every forked rank would repeat
from hypothesis import settings

# Ranks are forked, and a forked child cannot use its parent's thread pool.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MPLBACKEND"] = "agg"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
