"""Loops without a closure, where "quasi_newton" sees no loss and the model holds a trial point."""

import pickle
import warnings

import pytest
import torch
from problems import Run, assert_same, through_file
from test_quasi_newton import OPTIONS, accepted
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import SGD, Adam

from aadl_dist import accelerate, averaged_weights, remove_acceleration, stats
from benchmarks import smooth


def train(optimizer, loss, steps, after_backward=lambda: None):
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        after_backward()
        optimizer.step()


def square_root_law():
    """Both the loss and its gradient are NaN once the threshold passes the least input."""
    x, fit = torch.linspace(2, 6, 40), nn.Parameter(torch.tensor([1.0, 0.5]))
    return fit, lambda: mse_loss(fit[0] * (x - fit[1]).sqrt(), 3 * (x - 1.9).sqrt())


@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("kind", [Adam, SGD])
@pytest.mark.parametrize("fused", [False, True])
def test_it_recovers_from_a_move_after_which_the_scaler_skips_the_step(kind, fused, unscales):
    (fit, loss), frozen = square_root_law(), nn.Parameter(torch.ones(()))
    groups = [{"params": [fit]}, {"params": [frozen], "lr": 0.0}]
    optimizer = accelerate(kind(groups, 0.01, fused=fused), "quasi_newton")
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for _ in range(80):
        optimizer.zero_grad()
        scaler.scale(frozen * loss()).backward()
        if unscales:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    remove_acceleration(optimizer)
    assert scaler.get_scale() < 1024 and frozen == 1
    torch.testing.assert_close(fit.detach(), torch.tensor([3, 1.9]), rtol=0, atol=1e-3)


def test_frameworks_and_copies_do_not_take_it_for_a_fused_optimizer():
    optimizer = Run(**OPTIONS).train(5).optimizer
    for each in (optimizer, pickle.loads(pickle.dumps(optimizer))):
        assert not each._step_supports_amp_scaling
        assert not hasattr(remove_acceleration(each), "_step_supports_amp_scaling")


def shifted_gamma():
    x = 20 + torch.distributions.Gamma(4.0, 1.5).sample((100,))
    fit = nn.Parameter(torch.tensor([16, -0.5]))
    return fit, lambda: (fit[1].exp() * (x - fit[0]) - 4 * fit[1] - 3 * (x - fit[0]).log()).mean()


def polytope():
    normals, cost, point = torch.randn(20, 4), torch.randn(4), nn.Parameter(torch.zeros(4))
    return point, lambda: cost @ point - 0.1 * (2 - normals @ point).log().sum()


def proportions():
    shares, counts = nn.Parameter(torch.full((4,), 0.05)), 0.5 + 5 * torch.rand(4)
    return shares, lambda: -counts @ shares.log() - (1 - shares.sum()).log()


@pytest.mark.parametrize("problem", [shifted_gamma, polytope, proportions])
def test_it_ends_inside_a_barrier_beyond_which_only_the_loss_is_nan(problem):
    for seed in range(6):
        torch.manual_seed(seed)
        fit, loss = problem()
        optimizer = accelerate(Adam([fit], 0.01), "quasi_newton")
        train(optimizer, loss, 120)
        remove_acceleration(optimizer).zero_grad()
        (value := loss()).backward()
        assert value.isfinite() and fit.grad.norm() < 1e-2


def steep_network(seed):
    torch.manual_seed(seed)
    net, x = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1)), 2 * torch.rand(64, 1) - 1
    return [*net.parameters()], lambda: 1e3 * mse_loss(net(x), torch.sin(4 * x))


@pytest.mark.parametrize("clip", [clip_grad_value_, clip_grad_norm_])
@pytest.mark.parametrize("seed", range(3))
def test_clipped_gradients_never_lead_above_the_start(seed, clip):
    weights, loss = steep_network(seed)
    optimizer, start = accelerate(Adam(weights, 0.01), "quasi_newton"), loss()
    with pytest.warns(RuntimeWarning, match="is clipped") as caught:
        for _ in range(40):
            train(optimizer, loss, 1, lambda: clip(weights, 5))
            with averaged_weights(optimizer):
                assert loss() <= start
    assert (len(caught), stats(optimizer).regime) == (1, "handed over")


@pytest.mark.parametrize(("clip", "limit"), [(clip_grad_value_, 100), (clip_grad_norm_, 500)])
def test_it_takes_over_again_once_the_gradient_is_below_the_limit(clip, limit):
    def final_loss(kind):
        weights, loss = steep_network(0)
        optimizer = accelerate(Adam(weights, 0.01), kind)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train(optimizer, loss, 350, lambda: clip(weights, limit))
        assert len(caught) == (kind == "quasi_newton")
        remove_acceleration(optimizer)
        return loss()

    assert final_loss("quasi_newton") < final_loss("identity") / 10


@pytest.mark.parametrize("model_first", [False, True])
def test_a_resume_without_the_history_goes_on_from_the_accepted_point(model_first):
    run, resumed = (Run(save_history=False, **OPTIONS) for _ in range(2))
    saved = run.train(9).save()
    assert not torch.equal(run.weights, accepted(run))
    if model_first:
        resumed.model.load_state_dict(saved["model"])
        resumed.optimizer.load_state_dict(saved["optimizer"])
    else:
        resumed.load(saved)
    assert_same(resumed.train(1).weights, accepted(run))
    assert resumed.train(40).loss() < Run(plain=True).train(300).loss() / 2


def test_a_resume_without_the_history_leaves_other_weights_alone():
    saved, resumed = Run(save_history=False, **OPTIONS).train(9).save(), Run(**OPTIONS)
    resumed.optimizer.load_state_dict(saved["optimizer"])
    with pytest.warns(RuntimeWarning, match="history restarts"):
        assert_same(resumed.train(1).weights, Run(plain=True).weights)


def test_a_fit_may_be_resumed_without_the_history_at_a_point_outside_its_domain():
    (fit, loss), (other, other_loss) = square_root_law(), square_root_law()
    optimizer = accelerate(Adam([fit], 0.01), "quasi_newton", save_history=False)
    for _ in range(30):
        train(optimizer, loss, int(loss().isfinite()))
    assert loss().isnan()
    other.detach().copy_(fit)
    resumed = accelerate(Adam([other], 0.01), "quasi_newton", save_history=False)
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    train(resumed, other_loss, 60)
    remove_acceleration(resumed)
    assert other_loss() < 1e-6


def test_weights_that_pass_through_zero_do_not_hold_the_others_back():
    plain = smooth.train(("scaling", "adam", 0.3), "plain", 0, 300)
    ours = smooth.train(("scaling", "adam", 0.3), "quasi_newton, no closure", 0, 300, plain.target)
    assert smooth.speed_up(plain, ours) > 1.2


@pytest.mark.parametrize("kind", ["quasi_newton", "auto"])
def test_a_whole_run_under_inference_mode(kind):
    def solve(kind):
        curvatures, weights = torch.logspace(-2, 0, 20), nn.Parameter(torch.ones(20))
        optimizer = accelerate(SGD([weights], 0.5), kind)
        for _ in range(100):
            weights.grad = curvatures * weights.detach()
            optimizer.step()
        with averaged_weights(optimizer):
            optimizer.state_dict()
        remove_acceleration(optimizer)
        return weights.norm()

    with torch.inference_mode():
        assert solve(kind) < solve("identity") / 2
