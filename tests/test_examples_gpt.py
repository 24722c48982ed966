"""The GPT example, end to end on a tiny model."""

import importlib
import json
import sys

import pytest
import torch
from example_runner import GPT, launch, metrics, train
from gpt import model

RUN = "--steps 8 --warm-up 2 --eval-every 4 --lr 0.02"
needs_fsdp = pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 needs GPUs there")


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(" ".join(f"{n} squared is {n * n}." for n in range(200)))
    return path


def test_no_prediction_sees_a_later_byte():
    network, tokens = model.GPT(2, 16, 2, 8), torch.arange(8).repeat(2, 1)
    tokens[1, 5] = 99
    original, changed = network(tokens)
    assert torch.isclose(original, changed, atol=1e-6).all(1).tolist() == [True] * 5 + [False] * 3


def test_a_comparison_learns_and_records_its_schedule_and_flags(text):
    train(GPT, text, f"{RUN} --compare --eval-every 1")
    output = text.with_name("out")
    for name in ("plain", "auto"):
        rows = metrics(output, name)
        assert rows[-1]["held_out_loss"] < 0.8 * rows[0]["held_out_loss"]
        assert [rows[step]["lr"] for step in (0, 1, 5)] == pytest.approx([0.01, 0.02, 0.011])
        assert json.loads((output / name / "flags.json").read_text())["width"] == 16
    assert (output / "comparison.png").stat().st_size > 10_000


@pytest.mark.parametrize("layout", ["zero", "fsdp1", pytest.param("fsdp2", marks=needs_fsdp)])
def test_a_stopped_run_resumes_exactly(layout, text):
    commands = ("--output unbroken", "--max-steps 4", "--resume")
    train(GPT, text, *(f"{RUN} --layout {layout} {command}" for command in commands), ranks=2)
    assert metrics(text.with_name("out")) == metrics(text.with_name("unbroken"))


@pytest.mark.parametrize(
    ("layout", "method"),
    [("deepspeed3", "auto"), pytest.param("local-fsdp2", "outer_nesterov", marks=needs_fsdp)],
)
def test_a_layout_with_checkpoints_of_its_own_resumes_exactly(layout, method, text):
    if layout == "deepspeed3":
        # DeepSpeed's engine needs it. Once here, instead of in every forked rank.
        importlib.import_module("torch._inductor.compile_fx")

    def prepare(_rank):
        if method == "auto":
            # A faster all_reduce, which would take a compiler and half a minute to build.
            sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None

    ranks, layout = (2, layout) if layout == "deepspeed3" else (4, f"{layout} --shard-size 2")
    # In new processes each time, since DeepSpeed keeps the first process group that it sees.
    for command in ("--max-steps 4", "--resume", "--output unbroken"):
        train(GPT, text, f"{RUN} --layout {layout} {command}", ranks=ranks, prepare=prepare)
    assert [path.name for path in text.parent.glob("out/*/step-*")] == ["step-000000008"]
    assert metrics(text.with_name("out"), method) == metrics(text.with_name("unbroken"), method)


def test_bad_input_is_named(text):
    text.with_name("other.txt").write_text(text.read_text().upper())
    messages = {
        "--data missing.txt": "cannot read --data missing.txt",
        "--context 1000": "needs at least 10010",
        "": "step-000000002 exists: pass --resume",
        "--resume --width 32": "--width 16, but this run has 32",
        "--resume --data other.txt": "--data checksum",
        "--resume --max-steps 1": "--max-steps 1 is before",
    }
    first, *errors = launch(GPT, text, "--max-steps 2", *messages)
    assert first is None
    for error, message in zip(errors, messages.values(), strict=True):
        assert message in error
