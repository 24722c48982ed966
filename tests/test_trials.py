"""A jump that does not happen leaves no trace."""

import random

import numpy as np
import pytest
import torch
from problems import Run, adam, assert_same, flat, network, rising_loss
from torch import nn


def stochastic(**options):
    random.seed(0)
    np.random.seed(0)
    model = nn.Sequential(nn.BatchNorm1d(5), nn.Dropout(0.02), network()).double()
    return Run(model, adam, acceleration_type="anderson", **options)


def everything(run):
    state = [value for entry in run.optimizer.state.values() for value in entry.values()]
    gradients = [parameter.grad for parameter in run.model.parameters()]
    generators = torch.tensor([random.random(), np.random.rand(), torch.rand(())])
    return flat([run.weights, *gradients, *run.model.buffers(), *state, generators])


@pytest.mark.parametrize(("stride", "frequency"), [(1, 1), (2, 3), (3, 2), (2, 7)])
@pytest.mark.parametrize("by_closure", [False, True])
def test_a_rejected_trial_leaves_no_trace(stride, frequency, by_closure):
    rising = rising_loss()

    def safeguard():
        run.closure() if by_closure else run.loss()
        random.random(), np.random.rand()
        return rising()

    run = stochastic(store_each_nth=stride, frequency=frequency, safeguard=by_closure or safeguard)
    for _ in range(30):
        calls = iter([run.closure, safeguard, safeguard])
        run.optimizer.step(lambda calls=calls: next(calls)())
    assert run.stats.skipped["rejected"] >= 2
    assert_same(everything(run), everything(stochastic(plain=True).train(30)))


@pytest.mark.parametrize("failing_call", [1, 2])
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_trial_that_raises_rolls_back(failing_call, error):
    calls = []

    def safeguard():
        calls.append(run.loss())
        if len(calls) == failing_call:
            raise error
        return -len(calls)

    run = stochastic(safeguard=safeguard)
    with pytest.raises(error):
        run.train(6)
    assert_same(everything(run), everything(stochastic(plain=True).train(6)))
    assert run.train(20).stats.jumps


def test_both_evaluations_see_one_dropout_mask_and_no_gradient_mode():
    masks = []

    def safeguard():
        assert not torch.is_grad_enabled()
        masks.append(nn.functional.dropout(torch.ones(50)))
        return run.loss()

    run = Run(safeguard=safeguard)
    run.train(20)
    assert len(masks) == 14
    assert_same(masks[::2], masks[1::2])


@pytest.mark.parametrize("with_model", [False, True])
def test_a_safeguard_may_switch_to_eval_mode_and_back(with_model):
    def safeguard():
        run.model.eval()
        loss = run.loss()
        run.model.train()
        return loss

    run = stochastic(safeguard=safeguard, with_model=with_model)
    assert run.train(20).stats.jumps
    assert run.model[0].num_batches_tracked == 20


def test_model_covers_a_compiled_loss_and_another_optimizers_gradients():
    model = nn.Sequential(nn.BatchNorm1d(5), network()).double()
    run = Run(model, adam(model[1].parameters()), acceleration_type="anderson", with_model=True)
    loss = torch.compile(run.loss, backend="eager")

    def closure():
        model.zero_grad()
        value = loss()
        value.backward()
        return value

    for _ in range(20):
        run.optimizer.step(closure)
        assert model[0].weight.grad is not None
    assert run.stats.jumps
    assert model[0].num_batches_tracked == 20


def test_only_jumps_that_lower_the_loss_stay():
    run = Run(acceleration_type="anderson", safeguard="loss")
    plain_losses = []
    run.optimizer.register_step_post_hook(lambda *_: plain_losses.append(run.loss()))
    for _ in range(200):
        assert run.train(1).loss() <= plain_losses[-1]
    assert run.stats.jumps and run.stats.skipped["rejected"]


def test_a_nan_loss_rejects_and_a_vector_is_an_error():
    assert Run(safeguard=lambda: float("nan")).train(20).stats.skipped["rejected"] == 7
    with pytest.raises(TypeError, match="one number"):
        Run(safeguard=lambda: torch.ones(2)).train(20)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_trial_passes_over_sparse_buffers(layout):
    model = network()
    model.register_buffer("adjacency", torch.eye(4).to_sparse(layout=layout))
    assert_same(
        Run(model, safeguard="loss").train(20).weights, Run(safeguard="loss").train(20).weights
    )
    assert_same(model.adjacency.to_dense(), torch.eye(4))


def test_a_rejected_trial_restores_sparse_gradients_that_are_zeroed_in_place():
    def train(**options):
        torch.manual_seed(0)
        run, rising = Run(nn.Embedding(10, 3, sparse=True), **options), rising_loss()

        def closure():
            run.optimizer.zero_grad(set_to_none=False)
            run.model(torch.tensor([1, 2, 3])).square().sum().backward()
            return rising()

        for _ in range(6):
            run.optimizer.step(closure)
        return run

    tried, plain = train(acceleration_type="anderson"), train(plain=True)
    assert tried.stats.skipped["rejected"] == 1
    assert_same(tried.model.weight.grad.to_dense(), plain.model.weight.grad.to_dense())


@pytest.mark.parametrize("calls_backward", [False, True])
def test_a_safeguard_may_need_autograd(calls_backward):
    def safeguard():
        if calls_backward:
            return run.closure()
        loss = run.loss()
        return loss + 0 * torch.autograd.grad(loss, run.model[0].bias)[0].sum()

    run = stochastic(safeguard=safeguard)
    assert run.train(20).stats.jumps
    assert_same(everything(run), everything(stochastic(safeguard="loss").train(20)))
