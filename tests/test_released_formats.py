"""What earlier releases saved opens whole, and trains on as it did. Never regenerate a fixture.

Files named `results` hold what each run went on to under the release that saved it.
"""

import pickle
import zipfile
from pathlib import Path

import pytest
import torch
from layouts import build, load_with_dcp, whole_weights
from problems import Run, adam, assert_near, assert_same, with_idle_parts
from torch import nn

from aadl_dist import averaged_weights
from benchmarks.ranks import run_on_ranks

FIXTURES = Path(__file__).parent / "fixtures"
RECORDED = torch.load(FIXTURES / "format1_results.pt", weights_only=True)


def results(run):
    found = {"weights": whole_weights(run)}
    with averaged_weights(run.optimizer):
        found["averaged"] = whole_weights(run)
    found["next"] = whole_weights(run.train(2))
    return found | {"steps": run.stats.steps, "jumps": run.stats.jumps}


def test_a_state_dict():
    """It was saved at step 15, beside its averaged weights."""
    saved = torch.load(FIXTURES / "format1.pt", weights_only=True)
    run = Run(with_idle_parts(), adam, with_model=True).load(saved)
    with averaged_weights(run.optimizer):
        assert_near(run.model.state_dict(), saved["averaged"])
    states = [run.save()["optimizer"]["state"], saved["optimizer"]["state"]]
    for entry in (entry for state in states for entry in state.values()):
        del entry["aadl_dist_average"]  # which format 1 had yet to fill
    assert_same(*states)
    assert (run.stats.steps, run.stats.jumps) == (15, 4)
    assert run.train(1).stats.jumps == 5


def test_a_pickled_optimizer():
    model, optimizer = pickle.loads((FIXTURES / "format1.pickle").read_bytes())
    found, expected = results(Run(model, optimizer, plain=True)), dict(RECORDED["pickle"])
    # The jump is the recorded one, but for two weights that it now stops short of crossing 0.
    fenced = (found["next"] - expected["next"]).abs() > 1e-6
    assert fenced.sum() == 2 and (found["next"][fenced] * found["weights"][fenced] > 0).all()
    assert_near(found, expected | {"next": expected["next"].where(~fenced, found["next"])})


@pytest.mark.parametrize(("layout", "ranks"), [("fsdp2", 2), ("ddp", 3)])
def test_a_distributed_checkpoint_of_2_ranks(layout, ranks):
    def job(_):
        options = {"store_each_nth": 3, "history_depth": 4, "safeguard": False, "reg_acc": 1e-3}
        run = build(layout, acceleration_type="anderson", **options)
        load_with_dcp(run, FIXTURES / "format1_sharded")
        return results(run)

    assert_near(run_on_ranks(ranks, job)[0], RECORDED["sharded"])


def test_an_identity_run_at_its_second_stored_iterate():
    """Its average was not yet in its own slot, and a type that keeps no other reads no other."""

    def job(_):
        options = {"acceleration_type": "identity", "store_each_nth": 3, "history_depth": 3}
        whole, light = build("ddp", average=True, **options), build("ddp", **options)
        load_with_dcp(whole, FIXTURES / "format1_identity")
        with pytest.warns(RuntimeWarning, match="only the average was read"):
            load_with_dcp(light, FIXTURES / "format1_identity")
        return results(whole), results(light)

    (whole, light), expected = run_on_ranks(1, job)[0], RECORDED["identity"]
    assert_near(whole, expected)
    assert_near(light, expected | {"averaged": expected["weights"]})


def test_identity_takes_the_average_from_a_whole_history():
    saved = torch.load(FIXTURES / "format1.pt", weights_only=True)
    run = Run(with_idle_parts(), adam, with_model=True, acceleration_type="identity").load(saved)
    with averaged_weights(run.optimizer):
        assert_near(run.model.state_dict(), saved["averaged"])


FORMAT_2_KINDS = ("auto", "identity", "outer_nesterov", "quasi_newton")


@pytest.fixture(scope="module")
def format2(tmp_path_factory):
    """Per type: state dicts from outside and inside `averaged_weights`, a pickle, and DCP's."""
    folder = tmp_path_factory.mktemp("format2")
    with zipfile.ZipFile(FIXTURES / "format2.zip") as archive:
        archive.extractall(folder)
    return folder


def recorded_in(folder):
    return torch.load(folder / "results.pt", weights_only=True)


def small_sharded_run(layout, kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 1, bias=False)).double()
    return build(layout, model, acceleration_type=kind)


@pytest.mark.parametrize("kind", FORMAT_2_KINDS)
@pytest.mark.parametrize("name", ["outside.pt", "inside.pt", "pickle"])
def test_format_2_on_one_process(kind, name, format2):
    """Saved at step 16, which under "auto" is just after a jump."""
    path = format2 / kind / name
    if name == "pickle":
        run = Run(*pickle.loads(path.read_bytes()), plain=True)
    else:
        run = Run(with_idle_parts(), adam, with_model=True, acceleration_type=kind)
        saved = torch.load(path, weights_only=True)
        run.model.load_state_dict(saved["model"])
        run.optimizer.load_state_dict(saved["optimizer"])
    whole = torch.load(format2 / kind / "outside.pt", weights_only=True)
    assert_same(run.save()["optimizer"]["state"], whole["optimizer"]["state"])
    expected = recorded_in(format2 / kind)
    with averaged_weights(run.optimizer):
        assert_near(run.model.state_dict(), expected["shown"])
    assert_near(results(run), expected["one process"])


@pytest.mark.parametrize(("layout", "ranks"), [("fsdp2", 2), ("ddp", 3)])
def test_format_2_from_distributed_checkpoints_of_2_ranks(layout, ranks, format2):
    def resumed(kind):
        load_with_dcp(run := small_sharded_run(layout, kind), format2 / kind / "sharded")
        return results(run)

    found = run_on_ranks(ranks, lambda _: list(map(resumed, FORMAT_2_KINDS)))[0]
    assert_near(found, [recorded_in(format2 / kind)["sharded"] for kind in FORMAT_2_KINDS])
