"""Running the image and GPT examples on tiny generated data, in ranks that are forked once."""

import csv
import os
import re
import runpy
import sys
from contextlib import ExitStack

import numpy as np
import torch
import torch.distributed as dist
from launching import ROOT, reserved_port
from PIL import Image

from benchmarks.ranks import run_on_ranks

sys.path.insert(0, str(ROOT / "examples"))
import trainer.launch
import trainer.loop  # once here, instead of in every forked rank

CIFAR, IMAGENET, GPT = (
    ROOT / f"examples/{name}/main.py" for name in ("cifar10_distributed", "imagenet1k", "gpt")
)
SMALL = "--model small --image-size 16 --batch-size 12 --workers 0 --lr 0.02 --timeout 1"
SMALL_GPT = (
    "--layers 1 --width 16 --heads 2 --context 8 --batch-size 8 --eval-batches 2 --timeout 1"
)
VARIABLES = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    "mpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
}


def make_images(root):
    """Three tinted classes, 39 training and 15 validation images, with ImageNet's oddities."""
    random = np.random.default_rng(0)
    for split, count in {"train": 13, "val": 5, "test": 5}.items():
        for label, name in enumerate(["cat", "dog", "eel"]):
            folder = root / split / name
            folder.mkdir(parents=True)
            for index in range(count):
                pixels = random.integers(180, size=(20, 24, 3)) + 60 * np.eye(3)[label]
                image = Image.fromarray(pixels.astype(np.uint8))
                image = image.convert({0: "L", 1: "CMYK"}.get(index, "RGB"))
                image.save(folder / f"{index}.JPEG", "PNG" if index == 2 else "JPEG")
            (folder / "._0.JPEG").write_text("macOS metadata")
        (root / split / ".ipynb_checkpoints").mkdir()
    return root


def launch(script, data, *commands, ranks=1, launcher="torchrun", prepare=None):
    """Runs each string of flags in turn, beside `data` and by default into its neighbour `out`.

    Returns for each the error message that all ranks gave, or None.
    """

    def run(flags, port):
        os.environ["MASTER_PORT"] = str(port)
        small = SMALL_GPT if script == GPT else SMALL
        sys.argv = ["main.py", f"--data={data}", "--output=out", *f"{small} {flags}".split()]
        if dist.is_initialized():
            trainer.launch.leave(torch.device("cpu"))
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as stop:
            return str(stop)
        return None

    def job(rank):
        os.chdir(data.parent)
        os.environ.update(CUDA_VISIBLE_DEVICES="", MASTER_ADDR="127.0.0.1")
        if ranks > 1:
            os.environ.update(zip(VARIABLES[launcher], map(str, (rank, ranks, rank)), strict=True))
        if prepare:
            prepare(rank)
        return [run(flags, port) for flags, port in zip(commands, ports, strict=True)]

    with ExitStack() as stack:
        ports = [stack.enter_context(reserved_port()) for _ in commands]
        first, *others = run_on_ranks(ranks, job)
    assert all(errors == first for errors in others), (first, others)
    return first


def train(script, data, *commands, **options):
    assert launch(script, data, *commands, **options) == [None] * len(commands)


def metrics(output, run="auto"):
    """The columns that describe the training, and not the time or memory that it took."""
    kept = re.compile("step|epoch|lr|jumps|val_images|.*_accuracy|(train|.*val|held_out)_loss")
    with (output / run / "metrics.csv").open() as file:
        return [
            {name: float(value) for name, value in row.items() if value and kept.fullmatch(name)}
            for row in csv.DictReader(file)
        ]
