"""Saving and loading on one process."""

import gc
import json
import pickle
import weakref

import pytest
import torch
from problems import Run, adam, assert_same, network, sgd, through_file, with_idle_parts
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from aadl_dist import accelerate, averaged_weights, remove_acceleration
from aadl_dist.storage.vectors import Vectors


def bare_sgd(parameters):
    return torch.optim.SGD(parameters, 0.03)


@pytest.mark.parametrize("optimizer", [bare_sgd, sgd])
@pytest.mark.parametrize("kind", ["auto", "anderson"])
@pytest.mark.parametrize("stop", [0, 1, 16, 23])
def test_resume_is_bitwise_under_sgd_and_between_attempts(optimizer, kind, stop):
    def build():
        options = {"acceleration_type": kind, "store_each_nth": 3, "frequency": 5}
        return Run(with_idle_parts(), optimizer, with_model=True, **options)

    unbroken = build().train(stop)
    resumed = build().load(build().load(unbroken.save()).save())
    for steps in (0, 30):
        assert_same(resumed.train(steps).weights, unbroken.train(steps).weights)
        with averaged_weights(resumed.optimizer), averaged_weights(unbroken.optimizer):
            assert_same(resumed.model.state_dict(), unbroken.model.state_dict())
    assert resumed.stats == unbroken.stats
    assert resumed.stats.jumps


@pytest.mark.parametrize("optimizer", [bare_sgd, adam])
@pytest.mark.parametrize("stop", [0, 25])
def test_plain_and_accelerated_checkpoints_load_into_each_other(optimizer, stop):
    def build(**options):
        return Run(with_idle_parts(), optimizer, **options)

    options = {"store_each_nth": 5}
    for source, target in [(options, {"plain": True}), ({"plain": True}, options)]:
        saved = build(**source).train(stop)
        loaded = build(**target).train(3).load(saved.save())
        assert_same(loaded.train(4).weights, saved.train(4).weights)
    assert loaded.train(20).stats.jumps


def test_accelerate_may_follow_the_load():
    unbroken = Run(optimizer=adam).train(15)
    resumed = Run(optimizer=adam, plain=True).load(unbroken.save())
    accelerate(resumed.optimizer, store_each_nth=2)
    assert_same(resumed.train(15).weights, unbroken.train(15).weights)
    assert all(len(entry) == 3 for entry in resumed.optimizer.state.values())


def test_the_history_may_be_left_out():
    run = Run(optimizer=adam, save_history=False).train(15)
    saved = run.save()
    assert set(saved["optimizer"]["state"][0]) == {"step", "exp_avg", "exp_avg_sq"}
    resumed = Run(optimizer=adam).load(saved).train(15)
    assert (resumed.stats.steps, resumed.stats.jumps) == (30, 4 + 5)


def edit_header(saved, **changes):
    """At any depth."""

    def edit(part):
        return part | {key: changes[key] for key in changes if key in part}

    group = saved["optimizer"]["param_groups"][0]
    group["aadl_dist"] = json.dumps(json.loads(group["aadl_dist"], object_hook=edit))


def entry(saved):
    return saved["optimizer"]["state"][2]


DAMAGE = {
    "history_depth 9": lambda saved: edit_header(saved, history_depth=9),
    "format version 5": lambda saved: edit_header(saved, version=5, schedule="anything"),
    "header is damaged": lambda saved: edit_header(saved, cursor=None),
    "damaged .*radius": lambda saved: edit_header(saved, radius=None),
    "damaged .*fault": lambda saved: edit_header(saved, fault=7),
    "damaged .*stored_at": lambda saved: edit_header(saved, stored_at="soon"),
    "damaged .*residuals": lambda saved: edit_header(saved, residuals=99),
    "damaged .*cannot be": lambda saved: edit_header(saved, stored_at=10**6),
    "damaged .*Zip": lambda saved: edit_header(saved, statistics="UEsDBA=="),
    "lacks aadl_dist_row3": lambda saved: entry(saved).pop("aadl_dist_row3"),
    "has shape": lambda saved: entry(saved).update(aadl_dist_anchor=torch.zeros(2)),
    "does not belong": lambda saved: saved["model"]["0.bias"].add_(1e-9),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_an_unusable_history_restarts_with_one_warning(message):
    saved = Run(optimizer=adam).train(15).save()
    DAMAGE[message](saved)
    run = Run(optimizer=adam)
    with pytest.warns(RuntimeWarning, match=message) as caught:
        run.load(saved).train(5)
    assert len(caught) == 1
    assert_same(run.weights, Run(optimizer=adam, plain=True).load(saved).train(5).weights)
    jumps = run.stats.jumps
    assert run.train(10).stats.jumps > jumps


def test_another_model_is_refused_or_restarts_and_the_optimizer_stays_usable():
    saved = Run(optimizer=bare_sgd).train(15).save()["optimizer"]
    smaller, twin = (Run(network()[:3], bare_sgd).train(9) for _ in range(2))
    with pytest.raises(ValueError, match="doesn't match the size"):
        smaller.optimizer.load_state_dict(saved)
    assert_same(smaller.train(9).weights, twin.train(9).weights)
    wider = Run(network(width=9), bare_sgd)
    with pytest.warns(RuntimeWarning, match="the model needs"):
        wider.optimizer.load_state_dict(saved)
    assert wider.train(20).stats.jumps > 4


def test_a_state_dict_kept_while_training_went_on_is_not_trusted():
    run = Run(optimizer=bare_sgd).train(15)
    stale = {"model": run.save()["model"], "optimizer": run.optimizer.state_dict()}
    run.train(10)
    with pytest.warns(RuntimeWarning, match="does not belong"):
        Run(optimizer=bare_sgd).load(stale).train(1)


@pytest.mark.parametrize("kind", ["auto", "identity"])
def test_a_state_dict_from_inside_averaged_weights_also_fits_the_raw_ones(kind):
    run = Run(acceleration_type=kind).train(15)
    with averaged_weights(run.optimizer):
        inside = run.save()
    resumed = Run(acceleration_type=kind).load(inside | {"model": run.model.state_dict()})
    assert_same(resumed.train(9).weights, run.train(9).weights)
    with pytest.warns(RuntimeWarning, match="does not belong"):
        resumed.load(inside | {"model": network(seed=1).state_dict()}).train(1)


class WithEvalMode(torch.optim.SGD):
    """Like schedule-free optimizers, it rewrites the weights for evaluation."""

    def switch(self, training):
        self.param_groups[0]["train_mode"] = training
        for parameter in self.param_groups[0]["params"]:
            parameter.detach().mul_(2 if training else 0.5)


@pytest.mark.parametrize("first", ["model", "optimizer"])
def test_resume_is_exact_when_saved_in_an_optimizers_eval_mode(first):
    unbroken, resumed = (Run(optimizer=lambda p: WithEvalMode(p, 0.02)) for _ in range(2))
    unbroken.train(15).optimizer.switch(False)
    saved = unbroken.save()
    for part in sorted(saved, key=lambda part: part != first):
        getattr(resumed, part).load_state_dict(saved[part])
    for run in (unbroken, resumed):
        run.optimizer.switch(True)
    assert_same(resumed.train(9).weights, unbroken.train(9).weights)


@pytest.mark.parametrize("stop", [0, 25])
def test_a_return_to_an_earlier_step_brings_its_stride_back(stop):
    run = Run(store_each_nth=None).train(stop)
    saved = run.save()
    run.optimizer.param_groups[0]["momentum"] = 0.98
    assert run.train(10).stats.stride == 50
    assert_same(
        run.load(saved).train(45).weights, Run(store_each_nth=None).train(stop + 45).weights
    )


def test_resume_is_exact_when_a_layer_that_was_just_frozen_loses_its_entries():
    """As in torch.distributed.checkpoint, which loads no state for frozen parameters."""
    unbroken, resumed = (
        Run(optimizer=adam, store_each_nth=4).train(21),
        Run(optimizer=adam, store_each_nth=4),
    )
    for run in (unbroken, resumed):
        run.model[0].requires_grad_(False)
    saved = unbroken.train(1).save()
    del saved["optimizer"]["state"][0], saved["optimizer"]["state"][1]
    assert_same(resumed.load(saved).train(30).weights, unbroken.train(30).weights)


@pytest.mark.parametrize("kind", ["auto", "preconditioned"])
@pytest.mark.parametrize("model_first", [True, False])
def test_a_flattened_state_dict_resumes_exactly(kind, model_first):
    """With one optimizer for each part of the model, in one dict, as in torchtitan."""
    options = StateDictOptions(flatten_optimizer_state_dict=True)

    def build():
        model = network()
        parts = (adam(part.parameters()) for part in (model[:2], model[2:]))
        kinds = kind, "identity"
        return [Run(model, part, acceleration_type=k) for part, k in zip(parts, kinds, strict=True)]

    def train(runs, steps):
        for run in runs * steps:
            run.train(1)
        return runs[0].weights

    unbroken, resumed = build(), build()
    train(unbroken, 15)
    model, saved = resumed[0].model, {}
    for run in unbroken:
        saved |= get_optimizer_state_dict(run.model, run.optimizer, options=options)
    weights, saved = through_file(unbroken[0].model.state_dict()), through_file(saved)
    model.load_state_dict(weights if model_first else model.state_dict())
    for run in resumed:
        set_optimizer_state_dict(model, run.optimizer, saved, options=options)
    model.load_state_dict(weights)
    assert_same(train(resumed, 12), train(unbroken, 12))
    assert resumed[0].stats == unbroken[0].stats and resumed[0].stats.jumps


def test_loading_onto_another_device_leaves_step_on_the_host():
    saved = Run(optimizer=adam, save_history=False).train(15).save()["optimizer"]
    optimizer = accelerate(adam(network().to("meta").parameters()), store_each_nth=2)
    optimizer.load_state_dict(saved)
    devices = {
        key: value.device.type for key, value in next(iter(optimizer.state.values())).items()
    }
    assert devices == {"step": "cpu", "exp_avg": "meta", "exp_avg_sq": "meta"}


def test_saving_in_inference_mode_does_not_spoil_training():
    run = Run(with_idle_parts(), with_model=True).train(15)
    with torch.inference_mode(), averaged_weights(run.optimizer):
        run.save()
    assert_same(run.train(9).weights, Run(with_idle_parts()).train(24).weights)


@pytest.mark.parametrize("change", ["freeze for good", "freeze while saving", "thaw"])
def test_resume_is_exact_when_requires_grad_has_just_changed(change):
    def build(trainable):
        model = network()
        model[0].requires_grad_(trainable)
        return Run(model, adam)

    unbroken = build(change != "thaw").train(21)
    unbroken.model[0].requires_grad_(change == "thaw")
    resumed = build(change == "thaw").load(unbroken.save())
    for run in (unbroken, resumed):
        run.model[0].requires_grad_(change != "freeze for good")
    assert_same(resumed.train(20).weights, unbroken.train(20).weights)


def test_plain_adam_loads_what_was_saved_after_a_return_to_step_0():
    run = Run(optimizer=adam)
    first = run.save()
    plain = Run(optimizer=adam, plain=True).load(run.train(9).load(first).save())
    assert_same(plain.train(3).weights, Run(optimizer=adam, plain=True).train(3).weights)


def test_resume_is_exact_when_a_hook_clears_the_gradients():
    unbroken, resumed = Run(optimizer=bare_sgd), Run(optimizer=bare_sgd)
    for run in (unbroken, resumed):
        run.optimizer.register_step_post_hook(lambda optimizer, *_: optimizer.zero_grad())
    resumed.load(unbroken.train(15).save())
    assert_same(resumed.train(9).weights, unbroken.train(9).weights)


class WithoutHooks(torch.optim.Adam):
    """As in bitsandbytes."""

    def state_dict(self):
        parameters = self.param_groups[0]["params"]
        state = {i: self.state[p] for i, p in enumerate(parameters) if p in self.state}
        return {"state": state, "param_groups": [{"params": list(range(len(parameters)))}]}

    def load_state_dict(self, saved):
        for index, entry in saved["state"].items():
            self.state[self.param_groups[0]["params"][index]] = dict(entry)


class Delegating(torch.optim.Adam):
    def state_dict(self):
        return super().state_dict()

    def load_state_dict(self, saved):
        super().load_state_dict(saved)


@pytest.mark.parametrize("cls", [WithoutHooks, Delegating])
def test_resume_is_exact_with_an_optimizers_own_state_dict_methods(cls):
    unbroken, resumed = (Run(optimizer=lambda p: cls(p, 0.002, (0.5, 0.999))) for _ in range(2))
    resumed.load(unbroken.train(15).save())
    assert_same(resumed.train(15).weights, unbroken.train(15).weights)
    assert resumed.stats == unbroken.stats and resumed.stats.jumps
    assert "aadl" not in str(remove_acceleration(resumed.optimizer).state_dict())


@pytest.mark.parametrize("kind", ["auto", "preconditioned", "quasi_newton"])
def test_resume_is_exact_when_the_loop_freezes_a_layer_after_the_load(kind):
    unbroken, resumed = (Run(optimizer=adam, acceleration_type=kind) for _ in range(2))
    unbroken.train(12).model[0].requires_grad_(False)
    resumed.load(unbroken.train(5).save()).model[0].requires_grad_(False)
    assert_same(resumed.train(12).weights, unbroken.train(12).weights)


class Stateless(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.02})

    @torch.no_grad()
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            if p.grad is not None:
                p.sub_(p.grad, alpha=0.02)


def test_resume_is_exact_for_a_stateless_optimizer_whose_layers_take_turns():
    def train(run, steps):
        for step in steps:
            run.closure()
            if step % 5 != 2:  # never at the first step or at a stored iterate
                run.model[0].zero_grad()
            run.optimizer.step()
        return run

    unbroken = train(Run(optimizer=Stateless, store_each_nth=5), range(33))
    resumed = Run(optimizer=Stateless, store_each_nth=5).load(unbroken.save())
    assert_same(train(resumed, range(33, 60)).weights, train(unbroken, range(33, 60)).weights)
    assert resumed.stats.jumps


@pytest.mark.parametrize("steps_since", [0, 5])
def test_a_parameter_that_moved_without_state_restarts_the_history(steps_since):
    run = Run(with_idle_parts(), adam).train(10)
    run.model.unused.detach().add_(1e-3)  # as local SGD's averaging would
    with pytest.warns(RuntimeWarning, match="moved without optimizer state"):
        Run(with_idle_parts(), adam).load(run.train(steps_since).save())


def test_a_lazy_model_saves_before_its_first_forward():
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(1))
        return Run(model, with_model=True)

    run = build()
    run.optimizer.load_state_dict(run.optimizer.state_dict())
    assert_same(run.train(12).weights, build().train(12).weights)
    assert run.stats.jumps


def test_a_pickled_state_dict_holds_the_history_once():
    run = Run(network(width=4000), adam, precondition=False).train(7)
    # Beside the history's 11 copies, Adam has 2 and the marks take an eighth.
    expected = pytest.approx(13.125 / 11 * run.stats.history_bytes, rel=0.02)
    assert len(pickle.dumps(run.optimizer.state_dict())) == expected


def test_a_dropped_state_dict_leaves_no_placeholder():
    def histories():
        gc.collect()
        return sum(type(item) is Vectors for item in gc.get_objects())

    run = Run(optimizer=adam, plain=True).train(1)
    before = accelerate(run.optimizer) and histories()
    state = run.optimizer.state_dict()
    assert histories() == before + 1
    del state
    assert histories() == before


def test_a_model_on_the_meta_device_has_a_state_dict():
    run = Run(network().to("meta"), torch.optim.Adagrad, history_device="cpu")
    assert run.optimizer.state_dict()["state"][0]["aadl_dist_anchor"].shape == (7, 5)


def test_a_refused_checkpoint_is_not_kept_alive():
    saved = Run(optimizer=adam).train(7).save()["optimizer"]
    row, run = weakref.ref(saved["state"][0]["aadl_dist_row0"]), Run(network()[:3], adam)
    with pytest.raises(ValueError, match="size of optimizer's group"):
        run.optimizer.load_state_dict(saved)
    del saved
    gc.collect()
    assert row() is None


def test_loading_another_checkpoint_leaves_an_earlier_state_dict_whole():
    run, other = Run(optimizer=adam).train(11), Run(optimizer=adam).train(16).save()
    weights, held = run.save()["model"], run.optimizer.state_dict()
    run.load(other).load({"model": weights, "optimizer": held})
    assert_same(run.train(9).weights, Run(optimizer=adam).train(20).weights)
