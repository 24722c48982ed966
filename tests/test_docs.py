"""Every Python snippet in the manual runs as written, and jumps."""

import gc
import os
import runpy
import sys

import pytest
import torch.distributed as dist
from launching import ROOT, jumps_reported, reserved_port, snippets

from benchmarks.ranks import run_on_ranks

PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/*.md"))]
SNIPPETS = {f"{page}-{i}": code for page in PAGES for i, code in enumerate(snippets(page))}


def ranks_for(name):
    if "frameworks" in name and "pyro" not in SNIPPETS[name]:
        return [1, 2]
    return [2] if "init_process_group" in SNIPPETS[name] else [1]


@pytest.mark.parametrize(
    ("name", "ranks"), [(n, ranks) for n in SNIPPETS for ranks in ranks_for(n)]
)
def test_snippet(name, ranks, tmp_path, capfd):
    script = tmp_path / "snippet.py"
    script.write_text(SNIPPETS[name])
    if "frameworks" in name:
        # Once here, instead of in every forked rank.
        import lightning  # noqa: F401
        from transformers import Trainer  # noqa: F401

    def job(rank):
        """As under torchrun, whose start would take ten seconds."""
        dist.destroy_process_group()
        os.chdir(tmp_path)
        gc.freeze()  # or each collection by a framework would copy the parent's memory
        if "deepspeed" not in SNIPPETS[name]:
            sys.modules["deepspeed"] = None  # Accelerate would spend seconds importing it
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        if ranks > 1:
            places = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0}
            sizes = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            store = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "test"}
            os.environ.update({key: str(value) for key, value in (places | sizes | store).items()})
        runpy.run_path(str(script), run_name="__main__")
        print(end="", flush=True)

    with reserved_port() as port:
        run_on_ranks(ranks, job)
    output = capfd.readouterr().out
    assert len(jumps_reported(output)) == ranks
    assert min(jumps_reported(output)) > 0 or "regime: off" in output
    assert ("syncs exchanged" in output) == (ranks > 1)
