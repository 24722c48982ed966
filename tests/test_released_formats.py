"""What earlier releases saved opens whole, and trains on as it did. Never regenerate a fixture.

Files named `results` hold what each run went on to under the release that saved it. Where today's
result is meant to differ, the expected one is worked out here from the recorded one.
"""

import pickle
import zipfile
from pathlib import Path

import pytest
import torch
from layouts import build, load_with_dcp, my_data, whole_weights
from problems import Run, adam, assert_near, assert_same, with_idle_parts
from torch import nn

from aadl_dist import averaged_weights, remove_acceleration
from benchmarks.ranks import run_on_ranks

FIXTURES = Path(__file__).parent / "fixtures"
RECORDED = torch.load(FIXTURES / "format1_results.pt", weights_only=True)
KINDS = {
    2: ("auto", "identity", "outer_nesterov", "quasi_newton"),
    3: ("auto", "identity", "outer_nesterov", "quasi_newton", "preconditioned"),
}
KINDS[4] = (*KINDS[3], "anderson", "auto on noise")


def type_of(kind):
    return kind.split()[0]


def results(run):
    found = {"weights": whole_weights(run)}
    with averaged_weights(run.optimizer):
        found["averaged"] = whole_weights(run)
    found["next"] = whole_weights(run.train(2))
    return found | {"steps": run.stats.steps, "jumps": run.stats.jumps}


def assert_holds(run, saved, but=()):
    """Every tensor that was stored comes back."""
    state = run.save()["optimizer"]["state"]
    for index, entry in saved["optimizer"]["state"].items():
        keys = [key for key in entry if key.removeprefix("aadl_dist_") not in but]
        assert_same([state[index][key] for key in keys], [entry[key] for key in keys])


def blended(average, raw, iterates, strides):
    """Before format 3, what was shown left out the steps since the last stored iterate."""
    return average.lerp(raw, 8 * strides / (iterates + strides + 7))


def with_newest_steps(recorded, iterates, strides):
    return recorded | {
        "averaged": blended(recorded["averaged"], recorded["weights"], iterates, strides)
    }


@pytest.mark.parametrize("kind", ["auto", "identity"])
def test_a_state_dict_of_format_1(kind):
    """It was saved at step 15, half a stride after a jump. "identity" takes only its average."""
    saved = torch.load(FIXTURES / "format1.pt", weights_only=True)
    run = Run(with_idle_parts(), adam, with_model=True, acceleration_type=kind).load(saved)
    with averaged_weights(run.optimizer):
        for name, weight in run.model.named_parameters():
            assert_near(weight, blended(saved["averaged"][name], saved["model"][name], 1, 0.5))
    if kind == "auto":
        assert_holds(run, saved, but=["average"])  # which format 1 had yet to fill
        assert (run.stats.steps, run.stats.jumps, run.train(1).stats.jumps) == (15, 4, 5)


def test_a_pickled_optimizer_of_format_1():
    def revived():
        return Run(*pickle.loads((FIXTURES / "format1.pickle").read_bytes()), plain=True)

    # Two steps later it jumped. That release had no fence at 0, which today's jump stops short of.
    remove_acceleration((plain := revived()).optimizer)
    recorded, start = RECORDED["pickle"], plain.train(2).weights
    fenced = torch.where(start > 0, recorded["next"].maximum(start / 4), recorded["next"])
    expected = with_newest_steps(recorded, 1, 1 / 3) | {"next": fenced}
    assert_near(results(revived()), expected)


@pytest.mark.parametrize(("layout", "ranks"), [("fsdp2", 2), ("ddp", 3)])
def test_a_distributed_checkpoint_of_format_1(layout, ranks):
    def job(_):
        options = {"store_each_nth": 3, "history_depth": 4, "safeguard": False, "reg_acc": 1e-3}
        run = build(layout, acceleration_type="anderson", **options)
        load_with_dcp(run, FIXTURES / "format1_sharded")
        return results(run)

    recorded = RECORDED["sharded"]
    strides = (recorded["steps"] - 2) % 3 / 3
    assert_near(run_on_ranks(ranks, job)[0], with_newest_steps(recorded, 1, strides))


def test_an_identity_run_of_format_1_at_its_second_stored_iterate():
    """Its average was not yet in its own slot, and a type that keeps no other reads no other."""

    def job(_):
        options = {"acceleration_type": "identity", "store_each_nth": 3, "history_depth": 3}
        whole, light = build("ddp", average=True, **options), build("ddp", **options)
        load_with_dcp(whole, FIXTURES / "format1_identity")
        with pytest.warns(RuntimeWarning, match="only the average was read"):
            load_with_dcp(light, FIXTURES / "format1_identity")
        return results(whole), results(light)

    (whole, light), recorded = run_on_ranks(1, job)[0], RECORDED["identity"]
    assert_near(whole, with_newest_steps(recorded, 2, (recorded["steps"] - 2) % 3 / 3))
    assert_near(light, recorded | {"averaged": recorded["weights"]})


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Per format and type: state dicts from outside and inside the average, a pickle, and DCP's."""
    root = tmp_path_factory.mktemp("formats")
    for version in KINDS:
        with zipfile.ZipFile(FIXTURES / f"format{version}.zip") as archive:
            archive.extractall(root / str(version))
    return {
        (version, kind): root / str(version) / kind for version in KINDS for kind in KINDS[version]
    }


def assert_goes_on(found, recorded, version, kind):
    if version == 4 or kind not in ("quasi_newton", "preconditioned"):
        return assert_near(found, recorded)
    # Their moves are chosen otherwise today.
    same = ("weights", "averaged", "steps")
    assert_near([found[key] for key in same], [recorded[key] for key in same])
    return None


@pytest.mark.parametrize(("version", "kind"), [(v, kind) for v in KINDS for kind in KINDS[v]])
@pytest.mark.parametrize("name", ["outside.pt", "inside.pt", "pickle"])
def test_on_one_process(version, kind, name, folders):
    folder = folders[version, kind]
    if name == "pickle":
        run = Run(*pickle.loads((folder / name).read_bytes()), plain=True)
    else:
        run = Run(with_idle_parts(), adam, with_model=True, acceleration_type=type_of(kind))
        saved = torch.load(folder / name, weights_only=True)
        run.model.load_state_dict(saved["model"])
        run.optimizer.load_state_dict(saved["optimizer"])
    whole = torch.load(folder / "outside.pt", weights_only=True)
    is_migrated = (version, kind) == (3, "preconditioned")
    assert_holds(run, whole, but=["previous", "rows", "columns"] * is_migrated)
    recorded = torch.load(folder / "results.pt", weights_only=True)
    with averaged_weights(run.optimizer):
        assert_near(run.model.state_dict(), recorded["shown"])
        loss = run.loss()
    assert_goes_on(results(run), recorded["one process"], version, kind)
    if kind == "quasi_newton":
        assert run.train(30).loss() < loss / 2


def test_the_factors_of_format_3_go_on_whitening(folders):
    def next_step(with_factors):
        saved = torch.load(folders[3, "preconditioned"] / "outside.pt", weights_only=True)
        for entry in () if with_factors else saved["optimizer"]["state"].values():
            entry.pop("aadl_dist_rows", None), entry.pop("aadl_dist_columns", None)
        run = Run(with_idle_parts(), adam, acceleration_type="preconditioned").load(saved)
        return run.weights - run.train(2).weights

    recorded = torch.load(folders[3, "preconditioned"] / "results.pt")["one process"]
    went = recorded["weights"] - recorded["next"]
    kept, lost = (1 - torch.cosine_similarity(next_step(flag), went, 0) for flag in (True, False))
    assert kept < lost / 3


def small_sharded_run(layout, kind, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 1, bias=False)).double()
    return build(layout, model, acceleration_type=kind, **options)


@pytest.mark.parametrize(
    ("layout", "ranks", "is_partial"), [("fsdp2", 2, True), ("ddp", 3, True), ("fsdp2", 3, False)]
)
def test_distributed_checkpoints_of_2_ranks(layout, ranks, is_partial, folders):
    """They lack the preconditioner's keys, so either those may be missing, or are not asked for."""

    def resumed(kind, folder):
        run = small_sharded_run(layout, kind, precondition=None if is_partial else False)
        may_lack_keys = is_partial and kind in ("auto", "preconditioned")
        load_with_dcp(run, folder / "sharded", allow_partial_load=may_lack_keys)
        return results(run)

    folders = {key: folder for key, folder in folders.items() if key[0] < 4}
    found = run_on_ranks(ranks, lambda _: [resumed(kind, f) for (_, kind), f in folders.items()])[0]
    for each, ((version, kind), folder) in zip(found, folders.items(), strict=True):
        recorded = torch.load(folder / "results.pt", weights_only=True)["sharded"]
        if version == 2 and kind != "quasi_newton":
            iterates, strides = (
                (1 if kind == "auto" else (recorded["steps"] - 2) // 2),
                recorded["steps"] % 2 / 2,
            )
            recorded = with_newest_steps(recorded, iterates, strides)
        assert_goes_on(each, recorded, version, kind)


@pytest.mark.parametrize(("layout", "ranks"), [("fsdp2", 2), ("ddp", 3)])
def test_distributed_checkpoints_of_format_4(layout, ranks, folders):
    def resumed(kind):
        run = small_sharded_run(layout, type_of(kind))
        load_with_dcp(run, folders[4, kind] / "sharded")
        return results(run)

    found = run_on_ranks(ranks, lambda _: {kind: resumed(kind) for kind in KINDS[4]})[0]
    for kind in KINDS[4]:
        recorded = torch.load(folders[4, kind] / "results.pt", weights_only=True)["sharded"]
        if layout == "ddp" and kind in ("quasi_newton", "preconditioned", "auto on noise"):
            del recorded["next"], recorded["jumps"]  # whitening depends on how the rows are cut
        assert_near({key: found[kind][key] for key in recorded}, recorded)


def test_local_sgd_of_format_2_goes_on_without_a_warm_up(folders):
    saved = torch.load(folders[2, "outer_nesterov"] / "outside.pt", weights_only=True)

    def job(_):
        runs = (
            Run(
                with_idle_parts(),
                adam,
                my_data(),
                acceleration_type="outer_nesterov",
                local_sgd=True,
                **given,
            )
            for given in ({}, {"outer_lr": 0.7, "outer_momentum": 0.9})
        )
        assert_same(*(run.load(run.load(saved).train(3).save()).train(5).weights for run in runs))

    run_on_ranks(2, job)
