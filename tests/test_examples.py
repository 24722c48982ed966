"""The image examples, end to end on tiny generated folders."""

import csv
import os
import pickle
import runpy
import shutil
import sys
from urllib.error import URLError

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchvision
from launching import ROOT, jumps_reported, reserved_port, run_script
from PIL import Image
from torchvision.datasets.utils import calculate_md5

from benchmarks.ranks import run_on_ranks

CIFAR, IMAGENET = (
    ROOT / f"examples/{name}/main.py" for name in ("cifar10_distributed", "imagenet1k")
)
SMALL = "--model small --image-size 16 --batch-size 12 --workers 0 --lr 0.02"
VARIABLES = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    "mpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
}


@pytest.fixture
def data(tmp_path):
    """Three tinted classes, 39 training and 15 validation images, with ImageNet's oddities."""
    random, root = np.random.default_rng(0), tmp_path / "data"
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


def launch(script, data, flags, ranks=1, output="out", launcher="torchrun", prepare=None):
    """Forked, with a launcher's variables. Returns the metrics, or the ranks' error messages."""
    output = data.parent / output

    def job(rank):
        dist.destroy_process_group()
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        if ranks > 1:
            os.environ.update(zip(VARIABLES[launcher], map(str, (rank, ranks, rank)), strict=True))
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        sys.argv = ["main.py", f"--data={data}", f"--output={output}", *f"{SMALL} {flags}".split()]
        if prepare:
            prepare(rank)
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as stop:
            return str(stop)
        return None

    with reserved_port() as port:
        errors = run_on_ranks(ranks, job)
    return errors if any(errors) else metrics(output / "accelerated")


def metrics(folder):
    with (folder / "metrics.csv").open() as file:
        return [
            {k: float(v) for k, v in row.items() if k != "seconds"} for row in csv.DictReader(file)
        ]


@pytest.mark.parametrize(
    ("script", "ranks", "launcher", "flags"),
    [
        (CIFAR, 1, "torchrun", "--workers 1 --amp bfloat16 --history-dtype bfloat16"),
        (CIFAR, 2, "slurm", "--layout ddp --accumulate 2"),
        (CIFAR, 2, "mpi", "--layout zero --optimizer adamw --lr 0.001"),
        (IMAGENET, 2, "torchrun", "--layout fsdp --compare"),
        (IMAGENET, 4, "torchrun", "--layout hsdp --shard-size 2"),
        (IMAGENET, 2, "torchrun", "--layout local --sync-frequency 2 --compare"),
    ],
)
def test_every_layout_validates_each_image_once_and_resumes(script, ranks, launcher, flags, data):
    flags += " --epochs 3 --acceleration-type anderson --store-each-nth 2 --eval-every 5"
    unbroken = launch(script, data, flags, ranks, "unbroken", launcher)
    assert [(row["step"], row["val_images"]) for row in unbroken] == [(5, 15), (9, 15)]
    assert unbroken[-1]["jumps"] == 2
    assert unbroken[-1]["averaged_val_loss"] != unbroken[-1]["val_loss"]
    launch(script, data, f"{flags} --max-steps 5", ranks, launcher=launcher)
    assert launch(script, data, f"{flags} --resume", ranks, launcher=launcher) == unbroken
    if "--compare" in flags:
        assert metrics(data.parent / "out/plain") == metrics(data.parent / "unbroken/plain")


def test_a_kill_while_saving_leaves_the_last_checkpoint(data):
    def die_while_saving(_rank):
        calls = iter([os.fsync, lambda file: (os.ftruncate(file, 99), os.kill(os.getpid(), 9))])
        os.fsync = lambda file: next(calls)(file)

    flags = "--epochs 4 --store-each-nth 2"
    with pytest.raises(TimeoutError, match="died"):
        launch(CIFAR, data, flags, prepare=die_while_saving)
    assert launch(CIFAR, data, f"{flags} --resume") == launch(CIFAR, data, flags, output="unbroken")


HEAD = "--head-only --epochs 200 --lr 1 --momentum 0 --schedule constant --compare"


def assert_jumps_paid(output):
    plain, accelerated = (metrics(output / name)[-1] for name in ("plain", "accelerated"))
    assert accelerated["jumps"] > 0
    assert accelerated["train_loss"] < 0.8 * plain["train_loss"]
    assert (output / "comparison.png").exists()


def test_fitting_imagenets_head_jumps_and_pays(data):
    launch(IMAGENET, data, f"{HEAD} --layout zero", ranks=2)
    assert_jumps_paid(data.parent / "out")


def test_fitting_cifars_head_under_torchrun_from_its_folder(data):
    flags = [f"--data={data}", f"--output={data.parent}/out", *f"{SMALL} {HEAD}".split()]
    output = run_script("main.py", *flags, ranks=2, cwd=CIFAR.parent)
    assert len(jumps_reported(output)) == 1
    assert_jumps_paid(data.parent / "out")


@pytest.mark.parametrize(("script", "model"), [(CIFAR, "resnet18"), (IMAGENET, "resnet50")])
def test_the_standard_models_train(script, model, data):
    flags = f"--model {model} --image-size 32 --max-steps 1 --subset 4"
    assert launch(script, data, flags)[0]["val_images"] == 4


def empty(folder):
    shutil.rmtree(folder)
    folder.mkdir()


@pytest.mark.parametrize(
    ("damage", "flags", "message"),
    [
        (lambda root: shutil.rmtree(root / "val"), "", "val is not a folder"),
        (lambda root: empty(root / "val"), "", "val has no class folders"),
        (lambda root: empty(root / "train/dog"), "", "no valid file for the classes dog"),
        (lambda root: (root / "val/eel").rename(root / "val/elk"), "", "only one: eel, elk"),
        (lambda root: (root / "val/cat/3.JPEG").write_text("?"), "--workers 1", "val/cat/3.JPEG"),
        (id, "--model resnet19", "got 'resnet19'"),
        (id, "--history-depth 2", "history_depth must be"),
    ],
)
def test_bad_input_is_named(damage, flags, message, data):
    damage(data)
    (error,) = launch(IMAGENET, data, f"--epochs 1 {flags}")
    assert message in error
    assert "Traceback" not in error


def test_an_earlier_run_is_neither_overwritten_nor_misread(data):
    launch(CIFAR, data, "--epochs 1")
    assert "pass --resume" in launch(CIFAR, data, "--epochs 1")[0]
    assert "saved with optimizer sgd" in launch(CIFAR, data, "--resume --optimizer adam")[0]


def test_pretrained_weights_get_a_head_for_the_datas_classes(data, tmp_path, monkeypatch):
    weights, published = torchvision.models.ResNet18_Weights.DEFAULT, torchvision.models.resnet18()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    cached = tmp_path / "hub/checkpoints" / weights.url.rpartition("/")[2]
    cached.parent.mkdir(parents=True)
    torch.save(published.state_dict(), cached)

    launch(IMAGENET, data, "--model resnet18 --weights DEFAULT --lr 1e-12 --max-steps 1")
    (checkpoint,) = tmp_path.glob("out/accelerated/step-*/rank-0.pt")
    trained = torch.load(checkpoint)["model"]
    torch.testing.assert_close(trained["module.conv1.weight"], published.conv1.weight)
    assert trained["module.fc.weight"].shape == (3, 512)


def test_cifar_is_downloaded_and_trained_on(tmp_path, monkeypatch):
    """Local files in the published format, of 8 images each, stand in for the server."""
    cifar, random = torchvision.datasets.CIFAR10, np.random.default_rng(0)
    folder = tmp_path / cifar.base_folder
    folder.mkdir()

    def publish(name, content):
        (folder / name).write_bytes(pickle.dumps(content))
        return calculate_md5(folder / name)

    batch = {"data": random.integers(256, size=(8, 3072), dtype=np.uint8), "labels": [*range(8)]}
    for split in ("train_list", "test_list"):
        files = [[name, publish(name, batch)] for name, _ in getattr(cifar, split)]
        monkeypatch.setattr(cifar, split, files)
    names = {"label_names": list("abcdefghij")}
    monkeypatch.setitem(cifar.meta, "md5", publish(cifar.meta["filename"], names))
    monkeypatch.setattr(
        torchvision.datasets.cifar,
        "download_and_extract_archive",
        lambda _url, root, **_: shutil.copytree(folder, root / cifar.base_folder),
    )

    (row,) = launch(CIFAR, tmp_path / "data", "--epochs 1", ranks=2)
    assert (row["step"], row["val_images"]) == (3, 8)


def test_a_failed_download_is_tried_by_one_rank_and_reported_by_all(tmp_path):
    def offline(rank):
        def download(_):
            raise URLError(f"rank {rank} is offline")

        torchvision.datasets.CIFAR10.download = download

    for error in launch(CIFAR, tmp_path / "data", "", ranks=2, prepare=offline):
        assert "could not download CIFAR-10" in error
        assert "rank 0 is offline" in error
