"""`averaged_weights` can be trusted: with any buffers, any modules, and any misuse."""

import copy

import pytest
import torch
from problems import Run, adam, assert_near, assert_same, network, with_idle_parts
from torch import nn

from aadl_dist import accelerate, averaged_weights


def averaging(model=None, **options):
    return Run(model, with_model=True, acceleration_type="identity", **options)


def averaged(run):
    with averaged_weights(run.optimizer):
        return run.weights


def test_identity_keeps_one_copy():
    run = averaging().train(9)
    assert run.stats.history_bytes == run.weights.nbytes
    with averaged_weights(run.optimizer):
        keys = set(run.save()["optimizer"]["state"][0])
    assert keys == {"momentum_buffer", "aadl_dist_average", "aadl_dist_marks", "aadl_dist_shown"}


def test_only_statistics_are_averaged_and_they_go_by_name():
    model = nn.Sequential(nn.BatchNorm1d(5), network()).double()
    nn.utils.parametrizations.spectral_norm(model[1][0])
    model.register_buffer("mask", torch.zeros(5, dtype=torch.float64))
    model.register_forward_pre_hook(lambda *_: model.mask.add_(1) is None or None)
    run = averaging(model).train(21)
    with averaged_weights(run.optimizer):
        expected = copy.deepcopy(dict(model.named_buffers()))
    raw = copy.deepcopy(dict(model.named_buffers()))
    differing = {name for name in raw if not torch.equal(raw[name], expected[name])}
    assert differing == {"0.running_mean", "0.running_var"}

    model[0].register_buffer("running_mean", model[0]._buffers.pop("running_mean"))
    model.register_buffer("running_total", torch.ones(3))
    with averaged_weights(run.optimizer):
        assert_same(dict(model.named_buffers()), expected | {"running_total": torch.ones(3)})


def test_a_cache_filled_inside_the_block_is_gone_after_it():
    run = averaging().train(9)
    layer = run.model[0]
    layer.register_buffer("table", None)
    layer.length = 0
    with averaged_weights(run.optimizer):
        layer.table, layer.length = layer.weight.detach() * 2, 7
        layer.register_buffer("extra", torch.ones(1))
    assert (layer.table, layer.length, hasattr(layer, "extra")) == (None, 0, False)


class Adapted(nn.Linear):
    """A frozen weight and a trained correction, which eval mode merges into it."""

    def __init__(self):
        super().__init__(5, 1, dtype=torch.float64)
        self.requires_grad_(False)
        self.correction = nn.Parameter(torch.zeros(1, 5, dtype=torch.float64))

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -self.correction.data if mode else self.correction.data
        return super().train(mode)

    def forward(self, inputs):
        return super().forward(inputs) + self.training * inputs @ self.correction.T


@pytest.mark.parametrize("outside", [True, False])
@pytest.mark.parametrize("inside", [True, False])
def test_a_module_that_merges_weights_in_eval_mode(outside, inside):
    run = averaging(nn.Sequential(Adapted())).train(15)
    raw, base = run.loss(), run.model[0].weight.clone()
    with averaged_weights(run.optimizer):
        expected = run.loss()
    before = copy.deepcopy(run.model.train(outside).state_dict())
    with averaged_weights(run.optimizer):
        run.model.train(inside)
        assert_near(run.loss(), expected)
    assert_near(run.loss(), raw)
    if inside == outside:
        assert_same(run.model.state_dict(), before)
    assert_near(run.model.train()[0].weight, base)
    assert abs(raw - expected) > 1e-4


@pytest.mark.parametrize("kind", ["auto", "identity", "outer_nesterov"])
def test_the_average_forgets_weights_that_a_load_replaced(kind):
    run = Run(acceleration_type=kind).train(201)
    run.model.load_state_dict(network(seed=4).state_dict())
    with pytest.warns(RuntimeWarning, match="other weights were loaded"):
        assert_same(averaged(run), run.weights)
    fresh = Run(network(seed=4), plain=True).train(5)
    assert (averaged(run.train(5)) - fresh.weights).norm() < 0.05 * fresh.weights.norm()


@pytest.mark.parametrize("own_steps", [0, 9])
@pytest.mark.parametrize("how", ["replaced", "bypassed"])
def test_training_without_our_step_gets_one_warning(how, own_steps):
    run = averaging().train(own_steps)
    other = adam(run.model.parameters()) if how == "replaced" else run.optimizer
    for _ in range(20):
        run.closure()
        type(other).step(other)
    with pytest.warns(RuntimeWarning, match="without this optimizer's step") as caught:
        assert_same([averaged(run), averaged(run)], [run.weights] * 2)
    assert len(caught) == 1


@pytest.mark.parametrize("shape", [(), (10**5,), (1, 1, 300, 300), (10**4, 3, 3)])
def test_watching_for_other_writers_copies_little_of_any_shape(shape):
    weight = torch.ones(shape, requires_grad=True)
    weight.grad = torch.ones(shape)
    optimizer = accelerate(torch.optim.SGD([weight], 0.1), "identity")
    optimizer.step()
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert max(event.cpu_memory_usage for event in profile.events()) <= 1024
    weight.data.zero_()
    with pytest.warns(RuntimeWarning, match="without this"), averaged_weights(optimizer):
        assert not weight.any()


def test_a_step_captured_in_a_graph_is_not_trusted(monkeypatch):
    run = averaging().train(9)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.warns(RuntimeWarning, match="CUDA graph"):
        run.train(1)
    assert_same(averaged(run), run.weights)


def test_projections_loads_before_training_and_evaluations_are_no_cause_for_a_warning():
    run = averaging()
    run.model.load_state_dict(network(seed=2).state_dict())
    assert_same(averaged(run), run.weights)
    for _ in range(15):
        run.train(1).model[0].weight.detach().clamp_(-0.3, 0.3)
    assert not any(torch.equal(averaged(run), run.weights) for _ in range(12))


def test_saving_inside_without_the_history_warns():
    run = averaging(save_history=False).train(9)
    with averaged_weights(run.optimizer), pytest.warns(RuntimeWarning, match="lacks the raw"):
        run.save()


def test_16_bit_weights_saved_inside_resume_exactly_with_a_rounded_average():
    def build():
        return averaging(with_idle_parts(torch.bfloat16))

    run = build().train(15)
    with averaged_weights(run.optimizer):
        resumed = build().load(run.save())
    assert_same(averaged(resumed), averaged(run))
    assert_same(resumed.train(9).model.state_dict(), run.train(9).model.state_dict())


def test_a_copy_made_inside_keeps_the_averaged_weights_until_it_trains():
    run = averaging().train(15)
    with averaged_weights(run.optimizer):
        twin = Run(*copy.deepcopy((run.model, run.optimizer)), plain=True)
    expected = averaged(run)
    run.train(5)
    assert_same(twin.weights, expected)
    assert_same(twin.train(5).weights, run.weights)


def test_steps_at_a_rate_of_0_and_forwards_that_write_are_no_cause_for_a_warning():
    torch.manual_seed(0)
    data = torch.arange(6), torch.ones(6, 4)
    run = averaging(nn.Embedding(6, 4, max_norm=1.0), data=data).train(21)
    for _ in range(10):
        run.loss()
    assert not torch.equal(averaged(run), run.weights)
    run.optimizer.param_groups[0]["lr"] = 0
    assert_same(averaged(run.train(10)), run.weights)  # the window follows the learning rate


def test_weights_loaded_past_the_version_counter_are_noticed_too():
    run = averaging(store_each_nth=10).train(200)
    nn.utils.vector_to_parameters(Run(network(seed=4)).weights, run.model.parameters())
    with pytest.warns(RuntimeWarning, match="other weights were loaded"):
        assert_same(averaged(run), run.weights)
    assert_same(averaged(run.train(3)), run.weights)


@pytest.mark.parametrize("kind", ["auto", "outer_nesterov", "quasi_newton"])
def test_one_layer_that_is_initialised_anew_is_kept_and_not_extrapolated(kind):
    run = Run(acceleration_type=kind).train(41)
    restarts = run.stats.skipped["short_history"]
    run.model[2].weight.data.normal_()
    expected = Run(plain=True).load(run.save()).train(kind != "quasi_newton").weights
    assert_same(run.train(1).weights, expected)
    assert run.stats.skipped["short_history"] == restarts + 1 or kind == "quasi_newton"


def test_buffers_resume_exactly_from_two_blocks_with_a_training_pass_inside():
    def build():
        model = nn.Sequential(nn.BatchNorm1d(5, momentum=None), network()).double()
        return [averaging(model, optimizer=adam(part.parameters())) for part in model]

    def train(runs):
        for run in runs * 9:
            run.train(1)
        return runs[0].model.state_dict()

    unbroken, resumed = build(), build()
    train(unbroken)
    with averaged_weights(unbroken[0].optimizer), averaged_weights(unbroken[1].optimizer):
        unbroken[0].loss()
        saved = [run.save() for run in unbroken]
    resumed[0].model.load_state_dict(saved[0]["model"])
    for run, checkpoint in zip(resumed, saved, strict=True):
        run.optimizer.load_state_dict(checkpoint["optimizer"])
    assert_same(train(resumed), train(unbroken))
