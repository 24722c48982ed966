"""What the preconditioner does to a step, against a twin in NumPy, and on awkward input."""

from unittest import mock

import numpy as np
import pytest
import torch
from problems import Run, adam, assert_same, network
from test_behaviour import on_mini_batches
from torch import nn

from aadl_dist import accelerate, stats

KIND = {"acceleration_type": "preconditioned"}


def twin(steps):
    """Yield the moves that replace these steps of one matrix, before any relaxation."""
    shape, usual = steps[0].shape, None
    sums, roots = [np.zeros((n, n)) for n in shape], [np.eye(n) for n in shape]
    units = {number: step / np.linalg.norm(step) for number, step in enumerate(steps, 1)}
    lessons = {2: [2], 8: [4, 6, 8], 20: [11, 14, 17, 20], 40: [25, 30, 35, 40]}
    for number, step in enumerate(steps, 1):
        move = roots[0] @ step @ roots[1]
        if number > 2:
            norms = np.array([np.linalg.norm(step), np.linalg.norm(move)])
            usual = norms if usual is None else 0.9 * usual + 0.1 * norms
            move = move * min(usual[0] / usual[1], norms[0] / norms[1])
        yield move
        for change in (units[n] - units[n - 1] for n in lessons.get(number, ())):
            for side, sample in enumerate((change @ roots[1], change.T @ roots[0])):
                sums[side] = 0.85 * sums[side] + sample @ sample.T / np.sum(sample**2)
        for side in (0, 1) if number in lessons else ():
            values, vectors = np.linalg.eigh(sums[side])
            floor = 0.01 + 0.2 * shape[side] / shape[1 - side] / values.sum()
            roots[side] = vectors / np.sqrt(values / values.mean() + floor) @ vectors.T


def moves_of(weight, steps, **options):
    optimizer = accelerate(torch.optim.SGD([weight.requires_grad_()], 1.0), **KIND, **options)
    for step in steps:
        before, weight.grad = weight.detach().clone(), -step.to(weight)
        optimizer.step()
        yield weight.detach() - before


def test_it_equals_its_twin_without_an_eigendecomposition():
    torch.manual_seed(0)
    steps = torch.randn(45, 6, 9).double() * torch.logspace(-0.5, 0.5, 9)
    steps *= 0.5 + torch.rand(45, 1, 1)  # they vary, but none surges
    with mock.patch("torch.linalg.eigh", side_effect=AssertionError):
        weight = torch.zeros(6, 3, 3).double()
        moves = list(moves_of(weight, steps.view(45, 6, 3, 3), history_dtype=torch.float64))
    np.testing.assert_allclose(torch.stack(moves).flatten(2), list(twin(steps.numpy())), atol=0.03)


@pytest.mark.parametrize("kind", ["auto", "preconditioned"])
@pytest.mark.parametrize(
    "make", [lambda p: torch.optim.SGD(p, 0.02, 0.9), lambda p: torch.optim.AdamW(p, 0.003)]
)
def test_mini_batches_need_half_the_steps(make, kind):
    ours = on_mini_batches(make, steps=300, acceleration_type=kind)[0]
    assert ours < on_mini_batches(make, steps=600)[0]


def test_the_relaxation_rises_on_a_straight_path_and_a_surge_cuts_it_at_once():
    torch.manual_seed(0)
    weight, drift = torch.zeros(8, 8, requires_grad=True), torch.randn(8, 8)
    optimizer = accelerate(torch.optim.SGD([weight], 0.01), **KIND)

    def stretch(scale):
        before, weight.grad = weight.detach().clone(), scale * (drift + torch.randn(8, 8))
        optimizer.step()
        return (weight - before).norm() / (0.01 * weight.grad.norm())

    stretches = [stretch(1) for _ in range(85)]
    assert max(stretches[:60]) < 1.001 and min(stretches[80:]) > 3
    assert stats(optimizer).relaxation == 4
    assert [stretch(10**n) for n in range(1, 9)][-1] < 1.001


def test_the_relaxation_stays_down_while_the_weights_swing_round_a_drift():
    def relaxation(swing):
        torch.manual_seed(0)
        weight, (drift, axis) = torch.zeros(8, 8, requires_grad=True), torch.randn(2, 8, 8)
        optimizer = accelerate(torch.optim.SGD([weight], 0.01), **KIND)
        for step in range(400):
            weight.grad = drift + swing * np.sin(step * np.pi / 20) * axis + torch.randn(8, 8)
            optimizer.step()
        return stats(optimizer).relaxation

    assert (relaxation(0), relaxation(30)) == (4, 1)


def test_the_relaxation_returns_towards_1_in_a_long_run():
    torch.manual_seed(0)
    weight, drift = torch.zeros(8, 8, requires_grad=True), torch.randn(8, 8)
    optimizer = accelerate(torch.optim.SGD([weight], 0.01), **KIND)
    for _ in range(1440):
        weight.grad = drift + torch.randn(8, 8)
        optimizer.step()
    assert stats(optimizer).relaxation == pytest.approx(4 ** (700 / 1440))


def test_the_relaxation_rises_in_a_random_walk_and_not_round_a_minimum():
    def relaxation(curvature):
        torch.manual_seed(0)
        weights = torch.ones(8, 32, 32, requires_grad=True)
        optimizer = accelerate(torch.optim.SGD([weights], 0.02), **KIND)
        for _ in range(600):
            weights.grad = curvature * (weights.detach() - 1) + torch.randn(8, 32, 32)
            optimizer.step()
        return stats(optimizer).relaxation

    assert relaxation(0) > 1.5 and relaxation(1) < 1.1


AWKWARD = {
    "complex": lambda: torch.randn(6, 5, dtype=torch.complex64),
    "channels last": lambda: torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last),
    "blocks with padding": lambda: torch.randn(331, 40),
    "a vocabulary": lambda: torch.randn(50_000, 4),
    "leading ones": lambda: torch.randn(1, 7, 5),
    "experts": lambda: torch.randn(3, 8, 9),
    "tiny": lambda: 1e-12 * torch.randn(5, 5),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_a_move_goes_along_the_step_and_spares_what_the_step_spares(name):
    torch.manual_seed(0)
    weight = AWKWARD[name]()
    pruned, place = torch.rand(weight.shape) < 0.3, (weight.data_ptr(), weight.stride())
    steps = [AWKWARD[name]().masked_fill(pruned, 0) for _ in range(6)]
    for step, move in zip(steps, moves_of(weight, steps), strict=True):
        assert 0.5 < move.norm() / step.norm() < 1.001
        assert not move[pruned].any() and (move.conj() * step).real.sum() > 0
    assert (move - step).norm() > 1e-3 * step.norm()
    assert (weight.data_ptr(), weight.stride()) == place


def test_unused_rows_only_decay():
    def train(**options):
        torch.manual_seed(0)
        data = torch.arange(20), torch.randn(20, 8)
        return Run(nn.Embedding(30, 8), torch.optim.AdamW, data, **options).train(30).model.weight

    ours, plain = train(**KIND), train(plain=True)
    assert_same(ours[20:], plain[20:])
    assert not torch.allclose(ours[:20], plain[:20])


class Projecting(torch.optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


def clamp(run):
    for layer in run.model[:3:2]:
        layer.weight.data.clamp_(-0.2, 0.2)


@pytest.mark.parametrize(
    ("cause", "make", "period"),
    [
        ("exempt", lambda p: adam([{"params": p, "precondition": False}]), 0),
        ("unknown_optimizer", Projecting, 0),
        ("unknown_optimizer", torch.optim.Rprop, 0),
        ("written", adam, 1),
        ("written", adam, 2),  # at each stored iterate, where an outer step would be let be
    ],
)
def test_where_it_does_not_act_the_run_is_bitwise_plain_and_stats_say_why(cause, make, period):
    runs = [Run(optimizer=make, **options) for options in (KIND, {"plain": True})]
    for run in runs:
        for step in range(1, 25):
            run.train(1)
            if period and step % period == 0:
                clamp(run)
    assert_same(runs[0].weights, runs[1].weights)
    assert not runs[0].stats.preconditioned and runs[0].stats.not_preconditioned[cause] >= 2
    assert cause in str(runs[0].stats)


def test_a_group_may_vouch_for_an_unknown_optimizer():
    run = Run(optimizer=lambda p: Projecting([{"params": p, "precondition": True}]), **KIND)
    assert_same(run.train(12).weights, Run(optimizer=torch.optim.Adam, **KIND).train(12).weights)
    assert (run.stats.preconditioned, run.stats.not_preconditioned) == (2, {"no_matrix": 4})
    with pytest.raises(TypeError, match="'precondition' in a parameter group"):
        Run(optimizer=lambda p: adam([{"params": p, "precondition": "no"}]), **KIND)


def test_sparse_gradients_keep_their_own_steps():
    def train(**options):
        torch.manual_seed(0)
        table, data = nn.Embedding(50, 8, sparse=True), (torch.arange(20), torch.randn(20, 8))
        return Run(table, lambda p: torch.optim.SGD(p, 1.0), data, **options).train(22)

    assert_same((run := train(**KIND)).weights, train(plain=True).weights)
    assert run.stats.not_preconditioned == {"sparse": 1}


def test_a_low_rank_adapter_that_starts_at_zero_is_not_harmed():
    def train(**options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(96, 8, bias=False), nn.Linear(8, 96, bias=False))
        nn.init.zeros_(model[1].weight)
        truth = torch.randn(96, 6) @ torch.randn(6, 96) / 24
        run = Run(model, lambda p: torch.optim.Adam(p, 0.003), **options)
        for _ in range(200):
            run.data = (inputs := torch.randn(32, 96)), inputs @ truth + 0.1 * torch.randn(32, 96)
            run.train(1)
        return (truth.T - model[1].weight @ model[0].weight).square().sum()

    assert train(**KIND) < 1.5 * train(plain=True)


def test_rare_classes_in_tiny_batches_keep_their_frequency():
    torch.manual_seed(0)
    truth = torch.cat([torch.randn(7, 10) / 6, torch.tensor([[0.0] * 5 + [-3.5] * 5])])
    inputs, weight = torch.randn(4000, 8), torch.zeros(8, 10, requires_grad=True)
    inputs[:, -1] = 1
    labels = torch.multinomial((inputs @ truth).softmax(1), 1)[:, 0]
    optimizer = accelerate(torch.optim.SGD([weight], 0.1), **KIND)
    for step, rows in enumerate(torch.arange(4000).split(2)):
        optimizer.param_groups[0]["lr"], weight.grad = 0.1 * (1 - step / 2000), None
        nn.functional.cross_entropy(inputs[rows] @ weight, labels[rows]).backward()
        optimizer.step()
    assert 0.55 < (inputs @ weight).softmax(1)[:, 5:].sum() / (labels >= 5).sum() < 1.8


def test_bfloat16_weights_gain_too():
    def train(**options):
        return Run(network(torch.bfloat16), lambda p: torch.optim.SGD(p, 0.1), **options).train(200)

    assert train(**KIND).loss() < 0.9 * train(plain=True).loss()


def test_a_nan_stays_in_its_entry_and_out_of_the_factors():
    torch.manual_seed(0)
    steps = torch.randn(12, 4, 3)
    steps[7, 0, 0] = torch.nan
    moves = torch.stack(list(moves_of(torch.zeros(4, 3), steps))).flatten(1)[:, 1:]
    assert moves.isfinite().all() and not torch.allclose(moves[-1], steps[-1].flatten()[1:])


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_or_whose_learning_rate_is_0_moves_nothing(fused):
    run = Run(network(torch.float32), lambda p: torch.optim.AdamW(p, 0.01, fused=fused), **KIND)
    scaler, loss = torch.amp.GradScaler("cpu"), run.loss()
    for step in range(30):
        before, run.optimizer.param_groups[0]["lr"] = run.weights, 0.01 * (step != 7)
        run.optimizer.zero_grad()
        scaler.scale(run.loss() * (torch.inf if step in (0, 4, 11, 12) else 1)).backward()
        scaler.step(run.optimizer)
        scaler.update()
        assert torch.equal(run.weights, before) == (step in (0, 4, 7, 11, 12))
    assert run.loss() < 0.7 * loss


def test_a_closure_changes_nothing_and_a_wait_is_the_plain_run():
    assert_same(Run(**KIND).train(12, True).weights, Run(**KIND).train(12).weights)
    waiting = Run(wait_iterations=7, **KIND).train(9)
    assert_same(waiting.weights, Run(plain=True).train(9).weights)
    assert waiting.train(2).stats.jumps == 2


def test_the_option_adds_it_to_a_type_or_takes_it_off():
    added = Run(acceleration_type="identity", precondition=True).train(12)
    assert_same(added.weights, Run(**KIND).train(12).weights)
    removed = Run(precondition=False, **KIND).train(12)
    assert_same(removed.weights, Run(plain=True).train(12).weights)
    assert not torch.equal(added.weights, removed.weights)
    with pytest.raises(ValueError, match=r"^precondition must be .*quasi_newton"):
        Run(acceleration_type="quasi_newton", precondition=True)


@pytest.mark.parametrize(
    "option",
    [
        {"relaxation": 0.5},
        {"reg_acc": 1.0},
        {"average": True},
        {"safeguard": True},
        {"history_depth": 9},
    ],
    ids=str,
)
def test_options_without_effect_are_refused_by_name(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))} must be .*preconditioned"):
        Run(**KIND | option)
