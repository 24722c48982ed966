"""The image examples, end to end on tiny generated folders."""

import json
import pickle
import shutil
import sys
from argparse import Namespace
from urllib.error import URLError

import numpy as np
import pytest
import torch
import torchvision
from example_runner import CIFAR, IMAGENET, SMALL, launch, make_images, metrics, train
from launching import jumps_reported, run_script
from PIL import Image
from torchvision.datasets.utils import calculate_md5

from trainer import models
from trainer.data import Folder, folders, report_skipped
from trainer.errors import InputError
from trainer.flags import acceleration_options, parse, plain_options
from trainer.metrics import PLOTTED, read


@pytest.fixture
def data(tmp_path):
    return make_images(tmp_path / "data")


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
    if "sdp" in flags and torch.__version__ < "2.7":
        assert "needs GPUs" in launch(script, data, flags, ranks=ranks)[0]
        return
    flags += " --epochs 3 --acceleration-type anderson --store-each-nth 2 --eval-every 5"
    flags += " --schedule cosine"
    commands = (f"{flags} --output unbroken", f"{flags} --max-steps 5", f"{flags} --resume")
    train(script, data, *commands, ranks=ranks, launcher=launcher)
    unbroken = metrics(data.parent / "unbroken", "anderson")
    assert [(row["step"], row["val_images"]) for row in unbroken] == [(5, 15), (9, 15)]
    assert unbroken[-1]["jumps"] == 2
    assert unbroken[-1]["averaged_val_loss"] != unbroken[-1]["val_loss"]
    assert metrics(data.parent / "out", "anderson") == unbroken
    cosine = [(1 + np.cos(np.pi * step / 9)) / 2 for step in (4, 8)]
    recorded = json.loads((data.parent / "out/anderson/flags.json").read_text())
    assert (recorded["store_each_nth"], recorded["world_size"]) == (2, ranks)
    assert [row["lr"] / recorded["lr"] for row in unbroken] == pytest.approx(cosine)
    if "--compare" in flags:
        assert metrics(data.parent / "out", "plain") == metrics(data.parent / "unbroken", "plain")


HEAD = "--head-only --epochs 200 --lr 1 --momentum 0 --schedule constant --compare"


def assert_jumps_paid(output):
    plain, accelerated = (metrics(output, name)[-1] for name in ("plain", "auto"))
    assert accelerated["jumps"] > 0
    assert accelerated["train_loss"] < 0.8 * plain["train_loss"]
    assert (output / "comparison.png").exists()


def test_fitting_imagenets_head_jumps_and_pays(data):
    train(IMAGENET, data, f"{HEAD} --layout zero", ranks=2)
    assert_jumps_paid(data.parent / "out")


def test_fitting_cifars_head_under_torchrun_from_its_folder(data):
    flags = [f"--data={data}", f"--output={data.parent}/out", *f"{SMALL} {HEAD}".split()]
    output = run_script("main.py", *flags, ranks=2, cwd=CIFAR.parent)
    assert len(jumps_reported(output)) == 1
    assert_jumps_paid(data.parent / "out")


def test_quasi_newton_fits_the_head_at_a_rate_far_too_low_and_resumes(data):
    flags = "--head-only --acceleration-type quasi_newton --epochs 20 --eval-every 5 --layout zero"
    commands = ("--output unbroken --compare", "--max-steps 10", "--resume")
    train(CIFAR, data, *(f"{flags} {command}" for command in commands), ranks=2)
    plain, ours = (metrics(data.parent / "unbroken", name) for name in ("plain", "quasi_newton"))
    assert ours[-1]["train_loss"] < 0.2 * plain[-1]["train_loss"]
    assert metrics(data.parent / "out", "quasi_newton") == ours


def test_outer_nesterov_speeds_up_slow_local_sgd_and_resumes_between_syncs(data):
    flags = (
        "--layout local --acceleration-type outer_nesterov --store-each-nth 2 --epochs 4 "
        "--eval-every 7 --lr 0.001 --momentum 0 --schedule constant --outer-momentum 0.9"
    )
    commands = ("--output unbroken --compare", "--max-steps 7", "--resume")
    train(CIFAR, data, *(f"{flags} {command}" for command in commands), ranks=2)
    plain, ours = (metrics(data.parent / "unbroken", name) for name in ("plain", "outer_nesterov"))
    assert ours[-1]["jumps"] == 6
    assert ours[-1]["train_loss"] < 0.9 * plain[-1]["train_loss"]
    assert metrics(data.parent / "out", "outer_nesterov") == ours


def test_the_methods_flags_go_to_the_accelerated_run_only_when_typed(monkeypatch):
    def parsed(line):
        monkeypatch.setattr(sys, "argv", ["main.py", "--layout=local", *line.split()])
        return parse(None)

    assert acceleration_options(parsed("--out runs")) == {"local_sgd": True}
    flags = parsed("--outer-lr 0.7 --outer-momentum 0.5 --sync-frequency 3")
    shared = {"local_sgd": True, "sync_frequency": 3}
    assert acceleration_options(flags) == shared | {"outer_lr": 0.7, "outer_momentum": 0.5}
    assert plain_options(flags) == shared | {"acceleration_type": "identity"}
    flags = parsed("--no-precondition --sync-frequency 3")
    assert acceleration_options(flags) == shared | {"precondition": False}
    assert plain_options(flags) == shared | {"acceleration_type": "identity"}


@pytest.mark.parametrize("delimiter", [",", ", ", ";", "\t"])
def test_metrics_are_read_as_spreadsheets_save_them(delimiter, tmp_path):
    path = tmp_path / "metrics.csv"
    rows = [["My run"], [name.title() for name in PLOTTED], [*"012345"], [""] * 6]
    path.write_text(text := "".join(delimiter.join(row) + "\n" for row in rows))
    assert read(path) == {name: [index] for index, name in enumerate(PLOTTED)}
    path.write_text(text.replace("2", "two"))
    with pytest.raises(ValueError, match=r"line 3: val_loss .* got 'two'"):
        read(path)


def build(model, size, weights=None):
    return models.build(Namespace(model=model, image_size=size, weights=weights), classes=3)


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_the_standard_models_keep_small_images_large(name):
    with torch.device("meta"):
        model = build(name, 32)
        assert model.conv1.stride == (1, 1)
        output = model(torch.zeros(2, 3, 32, 32))
    assert output.shape == (2, 3)
    assert model.training


@pytest.mark.parametrize("name", ["resnet18", "googlenet", "inception_v3"])
def test_pretrained_weights_get_one_head_for_the_datas_classes(name, monkeypatch):
    with torch.device("meta"):
        options = {} if name == "resnet18" else {"init_weights": False}
        shapes = torchvision.models.get_model(name, **options).state_dict()
    published = {key: torch.full(t.shape, 0.25, dtype=t.dtype) for key, t in shapes.items()}
    weights = torchvision.models.get_model_weights(name)
    monkeypatch.setattr(weights, "get_state_dict", lambda *_, **__: published)

    model = build(name, 75, "DEFAULT")
    assert next(model.parameters()).eq(0.25).all()
    assert model(torch.zeros(2, 3, 75, 75)).shape == (2, 3)
    # DDP stops at a parameter that gets no gradient.
    assert not [key for key, _ in model.named_parameters() if "aux" in key.lower()]
    if name == "inception_v3":
        with pytest.raises(InputError, match="--image-size 32: its usual size is 299"):
            build(name, 32, "DEFAULT")


def test_damaged_weights_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    url = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url
    cached = tmp_path / "hub/checkpoints" / url.rpartition("/")[2]
    cached.parent.mkdir(parents=True)
    cached.write_text("half a download")
    with pytest.raises(InputError, match=f"DEFAULT of squeezenet1_1, cached in {tmp_path}"):
        build("squeezenet1_1", 64, "DEFAULT")


def empty(folder):
    shutil.rmtree(folder)
    folder.mkdir()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: shutil.rmtree(root / "val"), "val is not a folder"),
        (lambda root: empty(root / "val"), "val has no class folders"),
        (lambda root: empty(root / "train/dog"), "no valid file for the classes dog"),
        (lambda root: (root / "val/eel").rename(root / "val/elk"), "only one: eel, elk"),
        (lambda root: (root / "val/pup").symlink_to("dog"), "dog and .*pup are the same folder"),
    ],
)
def test_bad_folders_are_named(damage, message, data):
    damage(data)
    with pytest.raises(InputError, match=message):
        folders(data, ("train", "val"), (None, None))


def test_bad_flags_and_images_are_named_without_a_traceback(data):
    (data / "train/cat/3.JPEG").write_text("?")
    messages = {
        "--model resnet19": "got 'resnet19'",
        "--history-depth 2": "history_depth must be",
        "--optimizer adam --momentum 1": "beta",
        "--max-steps 1 --workers 1 --batch-size 39": "train/cat/3.JPEG",
    }
    for error, message in zip(launch(IMAGENET, data, *messages), messages.values(), strict=True):
        assert message in error
        assert "Traceback" not in error


@pytest.mark.parametrize(
    ("name", "dtype"), [("deep.png", "uint16"), ("float.tiff", "float32"), ("wide.tiff", "int32")]
)
def test_images_that_would_be_clipped_are_refused_by_name(name, dtype, tmp_path):
    (tmp_path / "cat").mkdir()
    Image.fromarray(np.full((4, 4), 1000, dtype)).save(tmp_path / "cat" / name)
    with pytest.raises(InputError, match=f"cat/{name}: .* would be clipped"):
        Folder(tmp_path, None)[0]


def test_files_that_are_not_used_are_counted(data, capsys):
    (data / "val/dog/photo.heic").touch()
    (data / "val/loose.png").touch()
    report_skipped([Folder(data / "val", None)])
    # Four more are hidden.
    count, examples = capsys.readouterr().out.split("such as")
    assert count.startswith("Skipped 6 ")
    assert examples.startswith(" dog/photo.heic, loose.png")


def test_a_corrupt_validation_image_on_one_rank_is_skipped_and_named(data, capfd):
    (data / "val/cat/3.JPEG").write_text("?")
    train(IMAGENET, data, "--max-steps 1", "--max-steps 1 --head-only --output head", ranks=2)
    for output in (data.parent / "out", data.parent / "head"):
        assert metrics(output)[-1]["val_images"] == 14
        assert (output / "auto/step-000000001/complete").exists()
    printed = capfd.readouterr().out
    assert printed.count("skipped 1 of 15 images") == 2
    assert "val/cat/3.JPEG" in printed


def test_links_are_followed_but_repeat_no_image_and_no_class(data, tmp_path):
    root = data / "train"
    (root / "cat/more").mkdir()
    (root / "cat/5.JPEG").rename(root / "cat/more/5.JPEG")
    (root / "dog").rename(tmp_path / "dogs")
    (root / "dog").symlink_to(tmp_path / "dogs")
    (tmp_path / "eels").mkdir()
    (root / "eel/5.JPEG").rename(tmp_path / "eels/5.JPEG")
    (root / "eel/far").symlink_to(tmp_path / "eels")
    without_loops = torchvision.datasets.folder.make_dataset(
        root, {"cat": 0, "dog": 1, "eel": 2}, is_valid_file=lambda path: "/._" not in path
    )
    assert len(without_loops) == 39

    loops = {
        "train": root,
        "itself": "itself",
        "cat/cat": root / "cat",
        "cat/more/up": "..",
        "cat/split": root,
        "cat/data": data,
        "cat/dogs": root / "dog",
        "dog/cats": root / "cat/more",
        "eel/far/back": root / "eel",
        "eel/far_again": tmp_path / "eels",
    }
    for link, target in loops.items():
        (root / link).symlink_to(target)
    assert Folder(root, None).samples == without_loops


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

    train(CIFAR, tmp_path / "data", "--epochs 1", ranks=2)
    (row,) = metrics(tmp_path / "out")
    assert (row["step"], row["val_images"]) == (3, 8)
    # The test images have 8 different labels out of 10.
    assert row["val_accuracy"] < row["val_top5_accuracy"] < 1


def test_a_failed_download_is_tried_by_one_rank_and_reported_by_all(tmp_path):
    def offline(rank):
        def download(_):
            raise URLError(f"rank {rank} is offline")

        torchvision.datasets.CIFAR10.download = download

    (error,) = launch(CIFAR, tmp_path / "data", "", ranks=2, prepare=offline)
    assert "could not download CIFAR-10" in error
    assert "rank 0 is offline" in error
