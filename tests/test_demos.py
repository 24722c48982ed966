"""The demo and the examples of one file, shortened."""

import argparse
import csv
import os
import re
import runpy
import sys

import pytest
import torch.distributed as dist
from launching import ROOT, reserved_port

from benchmarks.ranks import run_on_ranks

sys.path.insert(0, str(ROOT / "examples"))
import anderson.main  # noqa: F401  # once here, instead of in every forked rank
import pinn.main


def run(script, flags, ranks, folder, capfd):
    """With torchrun's variables on forked ranks, or with none on one."""

    def job(rank):
        dist.destroy_process_group()
        os.chdir(folder)
        if ranks > 1:
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        sys.argv = [script, *flags.split()]
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
        print(end="", flush=True)

    with reserved_port() as port:
        run_on_ranks(ranks, job)
    return capfd.readouterr().out


def error_of(label, output):
    (number,) = re.findall(rf"{label}\D* (\d\.\d+e[-+]\d+)(?: in|\. The)", output)
    return float(number)


def test_the_demo_shows_quasi_newton_ahead_of_lbfgs(tmp_path, capfd):
    output = run("demo.py", "--steps 80", 1, tmp_path, capfd)
    assert error_of("quasi_newton", output) < error_of("L-BFGS", output) < 0.5
    assert (tmp_path / "runs/demo.png").stat().st_size > 10_000


def test_the_demo_also_runs_on_ranks(tmp_path, capfd):
    output = run("demo.py", "--steps 8", 2, tmp_path, capfd)
    assert output.count("syncs exchanged") == 1


def test_ranks_with_uneven_shares_of_the_points_solve_the_equation(tmp_path, capfd):
    output = run("pinn/main.py", "--steps 100 --points 255", 2, tmp_path, capfd)
    # Adam alone is still near 1.
    assert error_of("Relative error", output) < 0.05
    assert (tmp_path / "runs/pinn/solution.png").stat().st_size > 10_000


def test_andersons_curves_agree_on_1_2_and_3_ranks_and_beat_plain_sgd(tmp_path, capfd):
    gaps, exchanged = {}, {}
    for ranks in (1, 2, 3):
        run(
            "anderson/main.py",
            f"--steps 30 --store-each-nth 2 --output {ranks}",
            ranks,
            tmp_path,
            capfd,
        )
        with (tmp_path / f"{ranks}/metrics.csv").open() as file:
            rows = list(csv.DictReader(file))
        gaps[ranks] = [float(row["loss_gap"]) for row in rows]
        exchanged[ranks] = [int(row["bytes_exchanged"]) for row in rows[59::30]]
    assert gaps[2] == pytest.approx(gaps[1], rel=1e-6)
    assert gaps[3] == pytest.approx(gaps[1], rel=1e-6)
    plain, *accelerated = gaps[1][29::30]
    assert 0 < min(accelerated) <= max(accelerated) < plain
    assert exchanged[2][0] > exchanged[2][1] > exchanged[2][2] > 0
    assert (tmp_path / "3/convergence.png").stat().st_size > 10_000


@pytest.mark.parametrize(
    "script",
    [*sorted(ROOT.glob("examples/*/main.py")), ROOT / "examples/demo.py"],
    ids=lambda path: path.parent.name,
)
def test_every_flag_has_a_line_of_help(script, monkeypatch):
    def check(parser):
        assert [action.dest for action in parser._actions if not action.help] == []
        sys.exit(parser.format_help())

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", check)
    with pytest.raises(SystemExit, match="usage:"):
        runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize(
    "flag", ["--steps=0", "--points=-1", f"--output={__file__}"], ids=["steps", "points", "output"]
)
def test_bad_flags_of_the_pinn_are_named(flag, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["main.py", flag])
    with pytest.raises(SystemExit):
        pinn.main.main()
    assert re.search(f"error: .*{flag.partition('=')[0]}", capsys.readouterr().err)
