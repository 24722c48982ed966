"""Parameters of every kind, and numbers at their limits."""

import pytest
import torch
from problems import Run, adam, assert_near, assert_same, flat, network, regression, sgd
from torch import nn

from aadl_dist import accelerate, averaged_weights, stats

KINDS = ["auto", "anderson", "anderson_normal_equation"]


def shrink(weights, steps, rate=0.03, **options):
    """Gradient descent towards 0, with curvatures from 0.1 to 1."""
    optimizer = torch.optim.SGD([weight.requires_grad_() for weight in weights], rate)
    if options:
        accelerate(optimizer, **{"store_each_nth": 2, **options})
    for _ in range(steps):
        for weight in weights:
            curvature = torch.linspace(0.1, 1, weight.numel()).view(weight.shape)
            weight.grad = (weight.detach() * curvature).to(weight.dtype)
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "dtypes",
    [
        [torch.bfloat16],
        [torch.float16],
        [torch.complex64],
        [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex128],
    ],
    ids=str,
)
def test_dtypes(kind, dtypes):
    def final(**options):
        torch.manual_seed(0)
        weights = [torch.randn(200, dtype=dtype) for dtype in dtypes]
        shrink(weights, 40, rate=0.1, **options)
        assert [weight.dtype for weight in weights] == dtypes
        return torch.stack([weight.detach().abs().double().norm() for weight in weights])

    assert (final(acceleration_type=kind) < 0.6 * final()).all()


def test_strides_and_storage_are_kept_and_do_not_change_the_result():
    torch.manual_seed(0)
    odd = [
        torch.randn(3, 4).double().T,
        torch.randn(2, 3, 2, 2).double().to(memory_format=torch.channels_last),
        torch.randn(4, 6).double()[:, ::2],
        torch.zeros(0, 3).double(),
        torch.tensor(2.0).double(),
    ]
    dense = [weight.clone(memory_format=torch.contiguous_format) for weight in odd]
    places = [(weight.data_ptr(), weight.stride()) for weight in odd]
    optimizer = shrink(odd, 21, acceleration_type="auto")
    shrink(dense, 21, acceleration_type="auto")
    with averaged_weights(optimizer):
        assert [(weight.data_ptr(), weight.stride()) for weight in odd] == places
    assert_same(flat(odd), flat(dense))
    assert stats(optimizer).jumps == 7


@pytest.mark.parametrize("how", ["requires_grad", "no gradient", "zero rate"])
def test_a_parameter_frozen_mid_stride_never_moves_and_thaws(how):
    model = network()
    groups = [{"params": model[0].parameters()}, {"params": []}, {"params": model[2:].parameters()}]
    run = Run(model, sgd(groups)).train(11)
    frozen, jumps = flat(model[0].parameters()), run.stats.jumps
    if how == "zero rate":
        run.optimizer.param_groups[0]["lr"] = 0.0
    model[0].requires_grad_(how != "requires_grad")
    with averaged_weights(run.optimizer):
        assert torch.equal(flat(model[0].parameters()), frozen) == (how == "requires_grad")
    for _ in range(20):
        run.closure()
        if how == "no gradient":
            model[0].zero_grad()
        run.optimizer.step()
    assert_same(flat(model[0].parameters()), frozen)
    assert run.stats.jumps > jumps + 3
    model.requires_grad_()
    run.optimizer.param_groups[0]["lr"], jumps = 0.02, run.stats.jumps
    assert run.train(20).stats.jumps > jumps
    assert not torch.equal(flat(model[0].parameters()), frozen)


def test_a_group_added_mid_run_joins_the_history():
    model = network()
    run = Run(model, adam(model[2:].parameters()), precondition=False).train(11)
    run.optimizer.add_param_group({"params": model[0].parameters()})
    assert run.train(20).stats.jumps > 2 + 4
    assert run.stats.history_bytes == 11 * run.weights.nbytes


def test_a_model_may_be_moved_after_wrapping():
    run = Run(network(torch.float32), lambda p: torch.optim.SGD(p, 0.02)).train(11)
    run.model.to(torch.float64)
    run.data = regression()
    with averaged_weights(run.optimizer):
        assert run.weights.dtype == torch.float64
    assert run.train(20).stats.jumps > 2 + 4


def test_tied_weights_jump_once():
    def run(tied):
        torch.manual_seed(0)
        layer, twin = nn.Linear(5, 5), nn.Linear(5, 5)
        twin.weight, twin.bias = layer.weight, layer.bias
        return Run(nn.Sequential(layer, nn.Tanh(), twin if tied else layer).double()).train(20)

    assert_same(run(True).weights, run(False).weights)
    assert run(True).stats.jumps == 7


@pytest.mark.parametrize("cls", [torch.optim.SGD, torch.optim.SparseAdam])
def test_sparse_gradients(cls):
    def build(**options):
        torch.manual_seed(0)
        data = torch.arange(6), torch.ones(6, 4)
        return Run(nn.Embedding(10, 4, sparse=True), lambda p: cls(list(p), 0.01), data, **options)

    run, plain = build().train(30), build(plain=True).train(30)
    assert run.loss() < 0.99 * plain.loss()
    assert_same(run.model.weight[6:], plain.model.weight[6:])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scale", [1e-20, 1e18])
def test_the_scale_of_the_weights_does_not_matter(kind, scale):
    small, unit = torch.linspace(1, 2, 1000) * scale, torch.linspace(1, 2, 1000)
    optimizer = shrink([small], 8, rate=0.3, acceleration_type=kind)
    shrink([unit], 8, rate=0.3, acceleration_type=kind)
    torch.testing.assert_close(small.detach() / scale, unit.detach(), atol=1e-3, rtol=0)
    assert stats(optimizer).jumps


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("safeguard", [None, False])
def test_stays_put_long_after_convergence_with_more_history_than_weights(kind, safeguard):
    weight = torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    accelerate(optimizer, kind, history_depth=10, store_each_nth=2, safeguard=safeguard)
    for _ in range(700):
        weight.grad = (weight.detach() - 3) * torch.tensor([1, 0.02])
        optimizer.step()
    torch.testing.assert_close(weight.detach(), torch.full((2,), 3.0), atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("residuals", ["zero", "constant", "collinear"])
def test_degenerate_residuals(kind, residuals):
    weight = torch.ones(20, dtype=torch.float64, requires_grad=True)
    optimizer = accelerate(torch.optim.SGD([weight], 0.125), kind, store_each_nth=1)
    for _ in range(30):
        ones = torch.ones_like(weight)
        weight.grad = {"zero": 0 * ones, "constant": ones, "collinear": weight.detach().clone()}[
            residuals
        ]
        optimizer.step()
    assert weight.isfinite().all()
    if residuals == "zero":
        assert (stats(optimizer).jumps, stats(optimizer).regime) == (0, "stalled")
    elif residuals == "constant":
        assert (weight <= 1 - 30 * 0.125).all()
    else:
        assert_near(weight.detach(), torch.zeros_like(weight))


def test_a_jump_cannot_overflow_float16():
    weight = torch.full((4,), 6e4, dtype=torch.float16, requires_grad=True)
    optimizer = accelerate(torch.optim.SGD([weight], 1.0), store_each_nth=1)
    for _ in range(4):
        weight.grad = torch.full_like(weight, -1024)
        optimizer.step()
    assert weight.tolist() == [65504] * 4


@pytest.mark.parametrize("kind", ["auto", "anderson", "quasi_newton"])
@pytest.mark.parametrize("with_closure", [False, True])
def test_a_tensor_that_is_given_a_gradient_without_requiring_one_is_accelerated(kind, with_closure):
    weight, slopes = torch.zeros(3, dtype=torch.float64), torch.linspace(0.01, 0.05, 3)
    optimizer = accelerate(torch.optim.SGD([weight], 1.0), kind, store_each_nth=1)

    def closure():
        weight.grad = slopes * (weight - 1)

    for _ in range(40):
        optimizer.step(closure) if with_closure else (closure(), optimizer.step())
        optimizer.zero_grad()
    assert (weight - 1).abs().max() < 0.05  # the plain run is 0.67 away


def test_quasi_newton_refuses_a_sparse_parameter_by_name():
    weight = nn.Parameter(torch.eye(3).to_sparse())
    with pytest.raises(ValueError, match=r"quasi_newton.*sparse layout"):
        accelerate(torch.optim.SGD([weight], 0.1), "quasi_newton")
