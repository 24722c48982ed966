"""What "quasi_newton" does for a loss: descend, refuse, converge, follow changes, fall back."""

import json
import warnings

import pytest
import torch
from problems import Run, assert_same, network, regression

from aadl_dist import accelerate, averaged_weights, stats

OPTIONS = {"acceleration_type": "quasi_newton", "store_each_nth": None}


def accepted(run):
    with averaged_weights(run.optimizer):
        return run.weights


class Fit:
    """Ill-conditioned least squares in float32."""

    def __init__(self):
        torch.manual_seed(0)
        self.inputs = torch.randn(60, 6) * torch.logspace(-1.5, 0, 6)
        self.targets = self.inputs @ torch.randn(6, 3) + 0.01 * torch.randn(60, 3)
        self.weights = torch.zeros(6, 3, requires_grad=True)
        self.optimizer = accelerate(torch.optim.Adam([self.weights], 0.01), "quasi_newton")

    def train(self, steps):
        for _ in range(steps):
            with torch.no_grad():
                self.weights.grad = self.inputs.T @ (self.inputs @ self.weights - self.targets)
            self.optimizer.step()
        return self

    def method_state(self):
        state = self.optimizer.state_dict()
        tensors = {k: v.tolist() for k, v in state["state"][0].items() if k.startswith("aadl")}
        return tensors, json.loads(state["param_groups"][0]["aadl_dist"])["history"]["methods"]

    def assert_solved(self):
        solution = torch.linalg.lstsq(self.inputs, self.targets).solution
        torch.testing.assert_close(self.weights.detach(), solution, rtol=0, atol=1e-3)


@pytest.mark.parametrize("with_closure", [False, True])
def test_it_is_far_ahead_of_the_optimizer(with_closure):
    run = Run(**OPTIONS).train(60, with_closure)
    assert run.loss() < Run(plain=True).train(300).loss() / 4


def test_a_tiny_rate_does_not_hold_a_network_back():
    def loss_at(rate, steps):
        run = Run(network(width=64), lambda weights: torch.optim.Adam(weights, rate), **OPTIONS)
        return run.train(steps, with_closure=True).loss()

    assert loss_at(1e-6, 100) < 3 * loss_at(0.01, 80)


def test_the_wait_is_the_plain_run():
    run = Run(wait_iterations=12, **OPTIONS).train(12)
    assert run.stats.regime == "warming up"
    assert_same(run.weights, Run(plain=True).train(12).weights)
    assert run.train(2).stats.regime == "descending" and run.stats.jumps == 1


def test_the_rate_no_longer_applies():
    run, slowed = Run(**OPTIONS).train(25), Run(**OPTIONS).train(6)
    slowed.optimizer.param_groups[0]["lr"] /= 1000
    assert_same(slowed.train(19).weights, run.weights)


def test_it_rests_after_convergence_and_wakes_when_the_loss_changes():
    fit = Fit().train(120)
    assert stats(fit.optimizer).regime == "converged"
    fit.assert_solved()
    # Nothing that decides a step changes, so what holds for these holds for any number.
    resting = fit.weights.detach().clone(), fit.method_state()
    assert_same(fit.train(100).weights.detach(), resting[0])
    assert fit.method_state() == resting[1]
    fit.targets = fit.targets + fit.inputs[:, :3]
    assert stats(fit.train(5).optimizer).regime == "descending"
    fit.train(100).assert_solved()


def test_rounding_that_does_not_repeat_is_not_taken_for_noise():
    fit = Fit().train(120)
    for _ in range(20):
        order = torch.randperm(60)
        fit.inputs, fit.targets = fit.inputs[order], fit.targets[order]
        assert stats(fit.train(1).optimizer).regime == "converged"


@pytest.mark.parametrize("change", ["points", "weight"])
def test_a_loss_that_changes_now_and_then_is_followed(change):
    def train(**options):
        run, generator = Run(**options), torch.Generator().manual_seed(0)
        (inputs, targets), loss = run.data, run.loss
        for weight in (1, 30, 0.1, 3, 1):
            chosen = torch.randperm(120, generator=generator)[:90]
            if change == "points":
                run.data = inputs[chosen], targets[chosen]
            else:
                run.loss = lambda weight=weight: weight * loss()
            run.train(20)
        run.data = inputs, targets
        return run

    run = train(**OPTIONS)
    assert run.stats.regime == "descending"
    assert run.loss() < train(plain=True).loss() / 4


@pytest.mark.parametrize("noise", ["batches", "dropout"])
def test_noise_gets_one_warning_and_the_plain_optimizer(noise):
    def train(run, steps):
        torch.manual_seed(1)
        for step in range(steps):
            run.data = regression(part=step % 4, parts=4) if noise == "batches" else run.data
            run.train(1)
        return run

    def model():
        return network().insert(2, torch.nn.Dropout(0.2 * (noise == "dropout")))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = train(Run(model(), **OPTIONS), 20)
    assert ["'auto'" in str(warning.message) for warning in caught] == [True]
    assert run.stats.regime == "handed over" and run.stats.jumps == 0
    plain = Run(model(), plain=True).load(run.save())
    assert_same(train(run, 8).weights, train(plain, 8).weights)
    assert_same(accepted(run), run.weights)


@pytest.mark.parametrize("fault", ["nan gradient", "infinite gradient", "nan loss", "higher loss"])
def test_a_bad_move_is_refused_and_undone(fault):
    def faulty():
        distances.append((run.weights - before).norm())
        loss = run.closure()
        if "gradient" in fault:
            run.model[0].bias.grad[0] = torch.nan if "nan" in fault else torch.inf
        return loss * {"nan loss": torch.nan, "higher loss": 100}.get(fault, 1)

    run = Run(optimizer=lambda parameters: torch.optim.Adam(parameters, 0.01), **OPTIONS)
    before, distances = run.train(12, with_closure=True).weights, []
    for _ in range(3):  # it may evaluate a point twice, in case the loss has changed
        run.optimizer.step(faulty)
        assert_same(run.weights, before)
    assert distances[0] > distances[-1]
    assert all(entry["exp_avg"].isfinite().all() for entry in run.optimizer.state.values())
    assert run.loss() / 2 > run.train(30, with_closure=True).loss()


@pytest.mark.parametrize("seed", range(3))
def test_raw_variances_stay_positive(seed):
    """Beyond zero the gradient is finite, and there is no closure to show the loss."""
    torch.manual_seed(seed)
    spreads = torch.tensor([3.0, 2.0, 1.0, 0.1])
    samples = 1 + spreads * torch.randn(100, 4)
    mean, variance = torch.zeros(4, requires_grad=True), torch.ones(4, requires_grad=True)
    optimizer = accelerate(torch.optim.Adam([mean, variance], 0.01), "quasi_newton")
    for _ in range(120):
        optimizer.zero_grad()
        ((samples - mean).square() / variance + variance.log()).mean().backward()
        optimizer.step()
        assert variance.min() > 0
    torch.testing.assert_close(variance.detach(), samples.var(0, correction=0), rtol=0.02, atol=0)


def test_a_positive_tensor_can_still_cross_zero():
    weights, target = torch.ones(3, requires_grad=True), torch.tensor([-2.0, 1.0, -0.5])
    optimizer = accelerate(torch.optim.Adam([weights], 0.01), "quasi_newton")
    for _ in range(50):
        weights.grad = weights.detach() - target
        optimizer.step()
    torch.testing.assert_close(weights.detach(), target)


def test_weights_that_the_user_sets_are_kept():
    run, other = Run(**OPTIONS).train(30), Run(network(seed=5), plain=True)
    run.model.load_state_dict(other.model.state_dict())
    assert_same(run.train(1).weights, other.weights)
    assert run.train(50).loss() < other.loss() / 10


def test_a_start_at_the_minimum_stays_there():
    weights = torch.zeros(3, 2, requires_grad=True)
    optimizer = accelerate(torch.optim.SGD([weights], 0.1), "quasi_newton")
    for target in (0.0, 1.0):
        for _ in range(30):
            weights.grad = weights.detach() - target
            optimizer.step()
        torch.testing.assert_close(weights.detach(), torch.full((3, 2), target))
