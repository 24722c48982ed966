"""What "preconditioned" does to a step, against a twin in NumPy, and on awkward input."""

import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from problems import Run, adam, assert_same, network
from test_behaviour import on_mini_batches
from torch import nn

from aadl_dist import accelerate, stats

KIND = {"acceleration_type": "preconditioned"}


def inverse_root(covariance, floor=0.01):
    values, vectors = np.linalg.eigh(covariance)
    return vectors / np.sqrt(values / (values.mean() or 1) + floor) @ vectors.T


def twin(steps):
    """The moves that replace these steps of one matrix, on a path that is taken for straight."""
    sums = [np.zeros((length, length)) for length in steps[0].shape]
    (left, right), previous = map(inverse_root, sums), 0
    for count, step in enumerate(steps, 1):
        change, previous = step / np.linalg.norm(step) - previous, step / np.linalg.norm(step)
        if count < 20 or count % 4 == 0:
            for total, sample in zip(sums, (change @ right, change.T @ left), strict=True):
                total += 0.15 * (sample @ sample.T / np.sum(sample**2) - total)
        if count in (1, 2, 4, 8) or count % 20 == 0:
            left, right = map(inverse_root, sums)
        move = left @ step @ right
        # As far along the step as the step goes, but at most twice as long.
        yield move * min(
            np.sum(step**2) / np.sum(move * step), 2 * np.linalg.norm(step) / np.linalg.norm(move)
        )


def moves_of(weight, steps, stride=1000):
    optimizer = torch.optim.SGD([weight.requires_grad_()], 1.0)
    accelerate(optimizer, store_each_nth=stride, **KIND)
    for step in steps:
        before, weight.grad = weight.detach().clone(), -step.to(weight)
        optimizer.step()
        yield weight.detach() - before


def test_it_equals_its_twin():
    torch.manual_seed(0)
    steps = torch.randn(45, 6, 9).double() * torch.logspace(-1, 1, 9) * torch.rand(45, 1, 1)
    found = torch.stack(list(moves_of(torch.zeros(6, 3, 3).double(), steps.view(45, 6, 3, 3))))
    np.testing.assert_allclose(found.flatten(2), list(twin(steps.numpy())), atol=1e-9)


def test_on_a_crooked_path_a_move_has_the_steps_length():
    torch.manual_seed(0)
    steps = torch.randn(60, 6, 9) * torch.logspace(-1, 1, 9)
    moves = torch.stack(list(moves_of(torch.zeros(6, 9), steps, stride=10)))
    torch.testing.assert_close(moves[40:].norm(dim=(1, 2)), steps[40:].norm(dim=(1, 2)))
    assert moves[40:, :, -1].norm() < 0.7 * steps[40:, :, -1].norm()


@pytest.mark.parametrize(
    "make", [lambda p: torch.optim.SGD(p, 0.02, 0.9), lambda p: torch.optim.AdamW(p, 0.003)]
)
def test_mini_batches_need_half_the_steps(make):
    assert on_mini_batches(make, steps=300, **KIND)[0] < on_mini_batches(make, steps=600)[0]


def test_a_rate_far_too_low_is_not_slowed_further():
    def make(parameters):
        return torch.optim.SGD(parameters, 0.02)

    assert on_mini_batches(make, steps=200, **KIND)[0] < on_mini_batches(make, steps=200)[0]


AWKWARD = {
    "complex": lambda: torch.randn(6, 5, dtype=torch.complex64),
    "channels last": lambda: torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last),
    "blocks with padding": lambda: torch.randn(131, 40),
    "a vocabulary": lambda: torch.randn(50_000, 4),
    "leading ones": lambda: torch.randn(1, 7, 5),
    "tiny": lambda: 1e-12 * torch.randn(5, 5),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_a_move_goes_along_the_step_and_spares_what_the_step_spares(name):
    torch.manual_seed(0)
    weight = AWKWARD[name]()
    pruned, place = torch.rand(weight.shape) < 0.3, (weight.data_ptr(), weight.stride())
    steps = [AWKWARD[name]().masked_fill(pruned, 0) for _ in range(6)]
    for step, move in zip(steps, moves_of(weight, steps), strict=True):
        assert 0.999 < move.norm() / step.norm() < 2.001
        assert not move[pruned].any() and (move.conj() * step).real.sum() > 0
    assert (move - step).norm() > 1e-3 * step.norm()
    assert (weight.data_ptr(), weight.stride()) == place


def test_an_embedding_keeps_factors_for_its_short_side_alone():
    torch.manual_seed(0)
    table, data = nn.Embedding(50_000, 8, sparse=True), (torch.arange(20), torch.randn(20, 8))
    unused = table.weight[20:].clone()
    run = Run(table, lambda p: torch.optim.SparseAdam(list(p), 0.1), data, **KIND)
    assert run.loss() / 5 > run.train(20).loss()
    assert_same(table.weight[20:], unused)
    assert run.stats.history_bytes < 3.01 * table.weight.nbytes


def test_an_adapter_that_starts_at_zero_learns():
    def train(**options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 3, bias=False), nn.Linear(3, 5, bias=False))
        nn.init.zeros_(model[1].weight)
        inputs = torch.randn(50, 5) * torch.logspace(-1, 0, 5)
        return Run(model, adam, (inputs, inputs), **options).train(60).loss()

    assert train(**KIND) < train(plain=True)


def test_bfloat16_weights_gain_too():
    def train(**options):
        return Run(network(torch.bfloat16), lambda p: torch.optim.SGD(p, 0.1), **options).train(200)

    assert train(**KIND).loss() < 0.9 * train(plain=True).loss()


@pytest.mark.parametrize(("value", "cause"), [(0.0, "stalled"), (torch.nan, "non_finite")])
def test_where_it_cannot_help_the_optimizers_step_stands_and_is_counted(value, cause):
    weight = torch.zeros(4, 3, requires_grad=True)
    optimizer = accelerate(torch.optim.SGD([weight], 1.0), **KIND)
    for step in range(4):
        before, weight.grad = weight.detach().clone(), torch.randn(4, 3) * (step < 3 or value != 0)
        weight.grad[0, 0] = value if step == 3 else 1
        optimizer.step()
    torch.testing.assert_close(
        weight.detach(), before - weight.grad, rtol=0, atol=0, equal_nan=True
    )
    assert (stats(optimizer).jumps, stats(optimizer).skipped[cause]) == (3, 1)
    assert optimizer.state_dict()["state"][0]["aadl_dist_rows"].isfinite().all()


@pytest.mark.parametrize("fault", ["raises", "gives NaN"])
def test_a_failed_eigendecomposition_leaves_the_plain_run(fault):
    def eigh(matrices):
        if fault == "raises":
            raise torch.linalg.LinAlgError
        return matrices[:, 0] * torch.nan, matrices

    with mock.patch("torch.linalg.eigh", eigh):
        run = Run(**KIND).train(10)
    assert_same(run.weights, Run(plain=True).train(10).weights)
    assert (run.stats.jumps, run.stats.skipped["no_basis"]) == (0, 4)
    assert run.train(12).stats.jumps == 3


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_or_whose_rate_is_0_moves_nothing(fused):
    run = Run(network(torch.float32), lambda p: torch.optim.Adam(p, 0.01, fused=fused), **KIND)
    scaler, loss = torch.amp.GradScaler("cpu"), run.loss()
    for step in range(30):
        before, run.optimizer.param_groups[0]["lr"] = run.weights, 0.01 * (step != 7)
        run.optimizer.zero_grad()
        scaler.scale(run.loss() * (torch.inf if step in (0, 11, 12) else 1)).backward()
        scaler.step(run.optimizer)
        scaler.update()
        assert torch.equal(run.weights, before) == (step in (0, 7, 11, 12))
    assert run.loss() < 0.7 * loss


def test_a_closure_changes_nothing_and_a_wait_is_the_plain_run():
    assert_same(Run(**KIND).train(12, True).weights, Run(**KIND).train(12).weights)
    waiting = Run(wait_iterations=7, **KIND).train(7)
    assert_same(waiting.weights, Run(plain=True).train(7).weights)
    assert waiting.train(2).stats.jumps == 2


def test_without_a_matrix_it_says_so():
    def make(parameters):
        return adam([parameter for parameter in parameters if parameter.ndim == 1])

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = Run(optimizer=make, **KIND).train(9)
    assert ["two or more dimensions" in str(warning.message) for warning in caught] == [True]
    assert_same(run.weights, Run(optimizer=make, plain=True).train(9).weights)
    assert run.stats.skipped["no_matrix"] == 9


@pytest.mark.parametrize(
    "option",
    [{"relaxation": 0.5}, {"reg_acc": 1.0}, {"average": True}, {"safeguard": True}],
    ids=str,
)
def test_options_that_make_no_sense_are_refused_by_name(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))} must be .*preconditioned"):
        Run(**KIND | option)
