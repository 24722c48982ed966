"""What the image examples do to --output, and what --resume makes of it."""

import os
import shutil

import pytest
import torch
from example_runner import CIFAR, launch, make_images, metrics, train

RUN = "--epochs 4 --store-each-nth 2 --compare"
RESUME = "--epochs 4 --store-each-nth 2 --resume --max-steps 3"
SAVED = "auto/step-000000002"


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """A comparison on 2 ranks, stopped after 2 steps."""
    data = make_images(tmp_path_factory.mktemp("examples") / "data")
    train(CIFAR, data, f"{RUN} --max-steps 2", ranks=2)
    return data.parent


@pytest.fixture
def data(stopped, tmp_path):
    (tmp_path / "data").symlink_to(stopped / "data")
    return tmp_path / "data"


@pytest.fixture
def copy(stopped, tmp_path):
    return lambda name="out": shutil.copytree(stopped / "out", tmp_path / name)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_refused(data, expected, **options):
    """On both ranks, each command with its message, and with no file changed."""
    before = files(data.parent)
    errors = launch(CIFAR, data, *expected, ranks=2, **options)
    for error, (flags, message) in zip(errors, expected.items(), strict=True):
        assert message in (error or ""), flags
    assert files(data.parent) == before


def test_only_the_runs_own_files_are_removed(data, copy):
    out, linked = copy(), copy("linked")
    folder = out / "auto"
    for name in ("step-000000002-best", "step-best", "step-000000001"):
        shutil.copytree(out / SAVED, folder / name)
    (folder / "step-000000003").mkdir()
    notes = ["step-notes.txt", "metrics.tmp", "step-000000002/rank-7.pt", "step-000000003/notes"]
    for name in notes:
        (folder / name).write_text("mine")
    (folder / "step-000000003/rank-1.pt").write_text("mine too")
    (linked / SAVED).rename(archive := data.parent / "archive")
    (linked / SAVED).symlink_to(archive)
    before = files(folder) | files(archive)

    train(CIFAR, data, RESUME, f"{RESUME} --output linked", ranks=2)
    after = files(folder) | files(archive)
    (kept,) = folder.glob("step-000000003/rank-1.pt.kept-*")
    assert kept.read_text() == "mine too"
    assert {str(p.relative_to(folder)) for p in before if before[p] != after.get(p)} == {
        "flags.json",
        "metrics.csv",
        "step-000000003/rank-1.pt",
        *(f"step-000000002/{name}" for name in ("complete", "rank-0.pt", "rank-1.pt")),
    }
    assert [row["step"] for row in metrics(out)] == [2, 3]
    assert metrics(linked) == metrics(out)


def test_a_kill_while_saving_leaves_the_last_checkpoint(data):
    def die_while_saving(_rank):
        calls = iter([os.fsync, lambda file: (os.ftruncate(file, 99), os.kill(os.getpid(), 9))])
        os.fsync = lambda file: next(calls)(file)

    flags = "--epochs 3 --store-each-nth 2"
    with pytest.raises(TimeoutError, match="died"):
        launch(CIFAR, data, flags, prepare=die_while_saving)
    train(CIFAR, data, f"{flags} --resume", f"{flags} --output unbroken")
    assert metrics(data.parent / "out") == metrics(data.parent / "unbroken")
    assert sorted(os.listdir(data.parent / "out/auto")) == [
        "flags.json",
        "metrics.csv",
        "step-000000009",
    ]


def test_other_flags_apply_from_the_first_resumed_step(data, copy, capfd):
    changes = ["", "--lr 0", "--momentum 0.5", "--weight-decay 0.1", "--warm-up 9", "--epochs 1"]
    outputs = [copy(str(index)) for index in range(len(changes))]
    commands = [f"{RESUME} --output {index} {change}" for index, change in enumerate(changes)]
    start = torch.load(outputs[0] / SAVED / "rank-0.pt")["model"]["module.5.weight"]
    train(CIFAR, data, *commands, ranks=2)
    assert len({metrics(output)[-1]["val_loss"] for output in outputs}) == len(changes)
    frozen = torch.load(outputs[1] / "auto/step-000000003/rank-0.pt")["model"]
    assert torch.equal(frozen["module.5.weight"], start)
    assert "--momentum was 0.9 and is now 0.5" in capfd.readouterr().out


def test_a_checkpoint_that_records_less_resumes_as_it_began(data):
    """As the first release wrote them, whose default was "auto"."""
    recorded = "model layout shard_size optimizer head_only amp subset seed classes batch"
    train(CIFAR, data, f"{RUN} --max-steps 2 --acceleration-type auto", ranks=2)
    old = data.parent / "out"
    new = shutil.copytree(old, data.parent / "new")
    for path in (old / SAVED).glob("rank-*.pt"):
        state = torch.load(path)
        del state["rank"]
        state["settings"] = {k: state["settings"][k] for k in [*recorded.split(), "world size"]}
        torch.save(state | {"schedule": {"last_epoch": 2}}, path)
    train(CIFAR, data, RESUME, f"{RESUME} --output new", ranks=2)
    assert metrics(old) == metrics(new)


def test_a_resumed_run_keeps_its_method_also_in_a_folder_named_accelerated(data):
    train(CIFAR, data, f"{RUN} --max-steps 2 --acceleration-type preconditioned")
    new = data.parent / "out"
    old = shutil.copytree(new, data.parent / "old")
    (old / "preconditioned").rename(old / "accelerated")
    # Release 0.2 logged fewer columns.
    state = torch.load(path := old / "accelerated/step-000000002/rank-0.pt")
    del state["rows"][0]["lr"]
    torch.save(state, path)
    commands = [f"{RESUME} --compare --output {output}" for output in ("out", "old")]
    others = [f"{command} --acceleration-type auto" for command in commands]
    in_new, in_old, *errors = launch(CIFAR, data, *others, *commands)
    assert "no auto run to resume, only preconditioned" in in_new
    assert "--acceleration-type preconditioned, but this run has auto" in in_old
    assert errors == [None, None]
    assert metrics(old, "accelerated")[-1] == metrics(new, "preconditioned")[-1]
    assert sorted(os.listdir(old)) == ["accelerated", "comparison.png", "plain"]


def test_flags_and_classes_that_cannot_apply_are_refused_by_name(data, copy):
    copy()
    renamed = shutil.copytree(data, data.with_name("renamed"))
    for split in ("train", "test"):
        (renamed / split / "eel").rename(renamed / split / "elk")
    expected = {
        RUN: f"out/{SAVED} exists: pass --resume",
        f"{RESUME} --optimizer adam": "--optimizer sgd, but this run has adam",
        f"{RESUME} --image-size 24": "--image-size 16, but this run has 24",
        f"{RESUME} --weights NONE_SUCH": "--weights None",
        f"{RESUME} --batch-size 8": "--batch-size",
        f"{RESUME} --max-steps 1": "--max-steps 1 ends at step 1",
        f"{RESUME} --data renamed": "only one: eel, elk",
    }
    assert_refused(data, expected)
    assert "world size of 2, but this run has 1" in launch(CIFAR, data, RESUME)[0]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_damage_to_one_ranks_file_stops_all_ranks_before_either_run_trains(data, copy):
    damages = {
        "truncated": lambda path: os.truncate(path, 5000),
        "flipped": flip_a_bit,
        "missing": os.remove,
        "foreign": lambda path: torch.save(torch.ones(3), path),
        "swapped": lambda path: shutil.copy(path.with_name("rank-0.pt"), path),
    }
    expected = {}
    for name, damage in damages.items():
        path = copy(name) / "plain/step-000000002/rank-1.pt"
        damage(path)
        expected[f"{RUN} --resume --output {name}"] = str(path.relative_to(data.parent))
    shutil.copytree(copy() / SAVED, data.parent / "out/auto/step-000000099")
    expected[RESUME] = "step-000000099/rank-0.pt was saved by rank 0 at step 2"
    assert_refused(data, expected)


def test_an_unusable_output_is_refused_before_training(data):
    obstacles = [
        "file",
        "a/plain",
        "b/auto/metrics.csv",
        "e/auto/flags.json",
        "c/comparison.png",
        "d/plain/step-000000003",
    ]
    for path in (data.parent / name for name in obstacles):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    assert_refused(data, {f"{RUN} --output {name.split('/')[0]}": name for name in obstacles})


def test_a_fault_on_one_node_is_reported_on_all(data):
    """Each rank works in a folder of its own, as on nodes that share no file system."""
    for rank in "01":
        (data.parent / rank).mkdir()
        shutil.copytree(data, data.parent / rank / "local")
    (data.parent / "1/blocked").write_text("mine")
    (data.parent / "1/local/train/cat/4.JPEG").unlink()
    (data.parent / "0/partial").symlink_to(data)
    expected = {
        "--output blocked": "cannot write in blocked/auto",
        "--data local": "does not hold the same images on every node",
        "--data partial": "partial/train is not a folder",
    }
    assert_refused(data, expected, prepare=lambda rank: os.chdir(str(rank)))
