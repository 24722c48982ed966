"""What "quasi_newton" makes of the optimizer's options, parameters and checkpoints."""

import json
from unittest import mock

import pytest
import torch
from problems import Run, adam, assert_near, assert_same, network, regression
from test_quasi_newton import OPTIONS, Fit
from torch.optim import SGD, Adam, AdamW

from aadl_dist import accelerate, averaged_weights, stats

pytestmark = pytest.mark.filterwarnings("ignore:.*deterministic loss")
STEPS = 20


@pytest.mark.parametrize(
    "option",
    [
        {"local_sgd": True},
        {"store_each_nth": 10},
        {"frequency": 5},
        {"sync_frequency": 2},
        {"average": True},
        {"relaxation": 0.5},
        {"reg_acc": 1e-3},
        {"safeguard": True},
        {"compute_device": "cpu"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_makes_no_sense_is_refused_by_name(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))} must be .*quasi_newton"):
        Run(**OPTIONS | option)


def test_weight_decay_and_maximize_belong_to_the_loss():
    run = Run(optimizer=lambda p: SGD(p, 0.05, weight_decay=0.02, maximize=True), **OPTIONS)
    twin = Run(optimizer=lambda p: SGD(p, 0.05), **OPTIONS)
    gain, loss = run.loss, twin.loss
    run.loss = lambda: -gain()
    twin.loss = lambda: loss() + 0.01 * sum(p.square().sum() for p in twin.model.parameters())
    assert_near(run.train(STEPS, with_closure=True).weights, twin.train(STEPS, True).weights)


@pytest.mark.parametrize("with_closure", [False, True])
@pytest.mark.parametrize("amsgrad", [False, True])
def test_decoupled_decay_acts_as_the_penalty_with_the_optimizers_fixed_point(amsgrad, with_closure):
    """Without the decay the weights of separable classes grow without limit."""

    def train(steps, **options):
        torch.manual_seed(0)
        model, inputs = torch.nn.Linear(10, 1, bias=False).double(), torch.randn(60, 10).double()
        signs = (inputs @ torch.randn(10, 1).double()).sign()
        run = Run(model, lambda p: AdamW(p, 0.002, weight_decay=1, amsgrad=amsgrad), **options)
        run.loss = lambda: torch.nn.functional.softplus(-signs * model(inputs)).mean()
        return run.train(steps, with_closure)

    run = train(100, **OPTIONS)
    with averaged_weights(run.optimizer):
        run.closure()
        weight, (state,) = run.model.weight.detach().clone(), run.optimizer.state.values()
        gradient = run.model.weight.grad
    moment = state["max_exp_avg_sq" if amsgrad else "exp_avg_sq"] / (1 - 0.999 ** state["step"])
    assert (gradient / moment.sqrt() + weight).norm() < 0.05 * weight.norm()
    assert weight.abs().max() < 1 and run.loss() < train(100, plain=True).loss() / 1.3


def test_a_run_with_decoupled_decay_is_far_ahead_and_resumes_exactly():
    def make(**options):
        return Run(optimizer=lambda p: AdamW(p, 0.002, weight_decay=0.01), **options)

    run = make(**OPTIONS).train(40)
    resumed = make(**OPTIONS).load(run.save())
    assert_same(resumed.train(STEPS).weights, run.train(STEPS).weights)
    assert run.loss() < make(plain=True).train(200).loss() / 4


def test_other_decoupled_decay_falls_back_at_once():
    def make(**options):
        return Run(optimizer=lambda p: torch.optim.Adafactor(p, weight_decay=0.1), **options)

    with pytest.warns(RuntimeWarning, match="decoupled weight decay") as caught:
        run = make(**OPTIONS).train(1)
    plain = make(plain=True).load(run.save())
    assert_same(run.train(STEPS).weights, plain.train(STEPS).weights)
    assert (len(caught), run.stats.regime) == (1, "handed over")


def test_groups_do_not_change_the_moves():
    grouped = Run(optimizer=lambda ps: adam([{"params": [p]} for p in ps]), **OPTIONS)
    assert_near(grouped.train(STEPS).weights, Run(optimizer=adam, **OPTIONS).train(STEPS).weights)


def test_gradients_are_read_before_the_optimizer_overwrites_them():
    def train(foreach):
        run = Run(optimizer=lambda p: SGD(p, 0.02, 0.5, nesterov=True, foreach=foreach), **OPTIONS)
        return run.train(STEPS).weights

    assert_near(train(True), train(False))


@pytest.mark.parametrize("fused", [False, True])
def test_accumulation_under_a_grad_scaler(fused):
    def make():
        return Run(network(torch.float32), lambda p: Adam(p, 0.01, fused=fused), **OPTIONS)

    run, scaler = make(), torch.amp.GradScaler("cpu", growth_interval=3)
    for step in range(15):
        run.optimizer.zero_grad()
        for part in range(2):
            run.data = regression(torch.float32, part, 2)
            scaler.scale(run.loss() * (torch.inf if step == 0 else 0.5)).backward()
        scaler.step(run.optimizer)
        scaler.update()
    torch.testing.assert_close(run.weights, make().train(14).weights, rtol=0, atol=1e-3)


def test_given_the_loss_clipping_slows_the_descent_but_does_not_stop_it():
    run = Run(**OPTIONS)
    for _ in range(80):
        loss = run.closure()
        torch.nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
        run.optimizer.step(loss.item)
    assert run.loss() < Run(plain=True).train(300).loss() / 2


@pytest.mark.parametrize("how", ["requires_grad", "rate", "gradient"])
def test_a_parameter_that_is_frozen_on_the_way_stays(how):
    run = Run(optimizer=lambda ps: adam([{"params": [p]} for p in ps]), **OPTIONS).train(15)
    frozen = run.model[0].weight
    frozen.requires_grad_(how != "requires_grad")
    run.optimizer.param_groups[0]["lr"] *= how != "rate"
    before, loss = frozen.detach().clone(), run.loss()
    for _ in range(40):
        run.closure()
        frozen.grad = None if how == "gradient" else frozen.grad
        run.optimizer.step()
    assert_same(frozen.detach(), before)
    assert run.loss() < 0.7 * loss


def test_an_added_parameter_is_taken_in():
    model = network()
    run = Run(model, adam(model[4].parameters()), **OPTIONS).train(20)
    run.optimizer.add_param_group({"params": model[:4].parameters()})
    assert run.loss() / 10 > run.train(60).loss()


def test_tensors_of_every_kind():
    torch.manual_seed(0)
    shapes = [(), (0,), (3, 0), (1, 1), (5,), (90,), (2, 3, 4), (131, 17), (2, 300)]
    targets = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    targets += [torch.randn(shape, dtype=torch.complex64) for shape in [(), (3, 4)]]
    targets += [torch.randn(4, 3).T, torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last)]
    weights = [torch.zeros_like(target, requires_grad=True) for target in targets]
    table = torch.nn.Embedding(5, 2, sparse=True)
    curvatures = [0.1 + torch.rand(target.shape) for target in targets]
    optimizer = accelerate(SGD([*weights, table.weight], 0.01), "quasi_newton")
    for _ in range(60):
        optimizer.zero_grad()
        errors = (
            c * (w - t).abs() ** 2 for c, w, t in zip(curvatures, weights, targets, strict=True)
        )
        (sum(map(torch.sum, errors)) + table(torch.arange(4)).square().sum()).backward()
        optimizer.step()
    torch.testing.assert_close(weights, targets, rtol=0, atol=1e-3, check_stride=True)
    assert table.weight[:4].abs().max() < 1e-3


@pytest.mark.parametrize("dtypes", [(torch.bfloat16, None), (torch.float32, torch.bfloat16)])
def test_narrow_weights_and_a_narrow_history(dtypes):
    run = Run(network(dtypes[0]), history_dtype=dtypes[1], **OPTIONS).train(60)
    assert run.loss() < Run(network(dtypes[0]), plain=True).train(60).loss() / 3


def test_memory_is_taken_at_the_first_step():
    model = torch.nn.Linear(512, 512, bias=False)
    run = Run(model, data=(torch.randn(8, 512), torch.randn(8, 512)), **OPTIONS)
    taken = run.train(1).stats.history_bytes
    assert run.train(8).stats.history_bytes == taken < 15.1 * model.weight.nbytes


def test_a_failed_eigendecomposition_is_no_exception():
    with mock.patch("torch.linalg.eigh", side_effect=torch.linalg.LinAlgError):
        assert Run(**OPTIONS).train(60).loss() < Run(plain=True).train(300).loss()


def test_resume_is_exact_at_every_step_of_every_phase():
    def step(fit, number):
        fit.targets = targets + max(0, number - 100)
        return fit.train(1)

    unbroken, resumed, regimes = Fit(), Fit(), set()
    targets = unbroken.targets
    for number in range(106):
        state, weights = step(resumed, number).optimizer.state_dict(), resumed.weights
        assert_same(weights, step(unbroken, number).weights)
        resumed = Fit()
        resumed.weights.detach().copy_(weights)
        resumed.optimizer.load_state_dict(state)
        assert stats(resumed.optimizer) == stats(unbroken.optimizer)
        regimes.add(stats(resumed.optimizer).regime)
    assert regimes == {"descending", "converged", "handed over"}


def test_a_parameter_that_was_not_saved_moves_once_it_has_a_gradient():
    run = Run(**OPTIONS, optimizer=adam)
    for _ in range(10):
        run.closure()
        run.model[0].weight.grad = None
        run.optimizer.step()
    resumed = Run(**OPTIONS, optimizer=adam).load(run.save())
    assert_same(resumed.train(STEPS).weights, run.train(STEPS).weights)


@pytest.mark.parametrize(
    "damage", [{"rows": [7]}, {"columns": [[1.0]] * 4}, {"change": 0.0}, {"spare": 9}]
)
def test_damaged_pairs_restart_the_history(damage):
    checkpoint = Run(**OPTIONS).train(9).save()
    group = checkpoint["optimizer"]["param_groups"][0]
    header = json.loads(group["aadl_dist"])
    header["history"]["methods"]["quasi_newton"]["pairs"] |= damage
    group["aadl_dist"] = json.dumps(header)
    with pytest.warns(RuntimeWarning, match="history restarts"):
        run = Run(**OPTIONS).load(checkpoint)
    assert run.loss() / 2 > run.train(STEPS).loss()
