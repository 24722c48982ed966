"""`fixed_point` on one process, and on DTensors."""

import doctest
import math
from collections import namedtuple
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from problems import assert_near, assert_same
from test_textbook import walker_and_ni
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from aadl_dist import fixed_point
from aadl_dist.storage import vectors
from benchmarks import fixed_point as benchmark
from benchmarks import fixed_point_tasks as tasks
from benchmarks.ranks import run_on_ranks

SLOPES = torch.linspace(0.5, 0.99, 7, dtype=torch.float64)
ZEROS, SOLUTION = torch.zeros_like(SLOPES), 1 / (1 - SLOPES)


def slow(x):
    """The plain iteration takes 1,700 evaluations."""
    return SLOPES.to(x.dtype) * x + 1


@pytest.mark.parametrize(
    ("build", "most"), [(tasks.h_equation, 15), (tasks.expanding, 70), (tasks.sinkhorn, 100)]
)
def test_it_meets_the_tolerance_in_few_evaluations(build, most):
    torch.manual_seed(0)
    g, start = build(torch.float64)
    counted = mock.Mock(side_effect=g)
    result = fixed_point(counted, start, tolerance=1e-8)
    assert result.converged and result.evaluations == counted.call_count <= most
    ends = [(g(x) - x).norm().item() for x in (start, result.x)]
    assert result.residual_norms[:: result.evaluations - 1] == pytest.approx(ends)
    assert ends[1] <= 1e-8 * ends[0]


@pytest.mark.parametrize("chunk", [64, 1 << 18])
def test_its_points_are_walker_and_nis(chunk):
    g = mock.Mock(side_effect=slow)
    with mock.patch.object(vectors, "CPU_CHUNK", chunk):
        fixed_point(g, ZEROS, history_depth=4, max_evaluations=10)
    expected = walker_and_ni(lambda x: SLOPES.numpy() * x + 1, np.zeros(7), 8, 2)
    for call, (x, *_) in zip(g.call_args_list[2:], expected, strict=True):
        np.testing.assert_allclose(call.args[0], x, rtol=1e-7)


def test_it_needs_fewer_evaluations_than_scipy():
    row = benchmark.compare(tasks.value_iteration, torch.float32)
    assert 1.5 * row["ours"] < row["SciPy"] < row["plain"]


def test_the_docstrings_example_runs():
    (example,) = doctest.DocTestFinder().find(
        fixed_point, globs={"torch": torch, "fixed_point": fixed_point}
    )
    assert doctest.DocTestRunner().run(example) == (0, 2)


def test_nested_unknowns_keep_their_structure_and_dtypes():
    pair = namedtuple("pair", "left right")
    start = {"a": pair(ZEROS, torch.tensor(0.0)), "b": [torch.zeros(2, 3, dtype=torch.cdouble).T]}

    def g(x):
        assert x["a"].right.dtype == torch.float32
        return {"b": [0.99j * x["b"][0].conj() + 1], "a": (slow(x["a"].left), x["a"].right.cos())}

    result = fixed_point(g, start, tolerance=1e-7, max_evaluations=100)
    assert result.converged and isinstance(result.x["a"], pair)
    torch.testing.assert_close(g(result.x)["b"], result.x["b"], atol=1e-5, rtol=0)
    torch.testing.assert_close(result.x["a"].left, SOLUTION, atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_default_tolerance_suits_the_dtype(dtype):
    result = fixed_point(torch.cos, torch.zeros(3, dtype=dtype), max_evaluations=7)
    assert result.converged and result.x.dtype == dtype


def test_g_may_work_in_place_or_reuse_a_buffer_and_sees_no_autograd():
    start, buffer = ZEROS.clone().requires_grad_(), ZEROS.clone()

    def g(x):
        assert not torch.is_grad_enabled()
        return buffer.copy_(x.mul_(SLOPES).add_(1))

    result = fixed_point(g, start)
    assert_same(result.x, fixed_point(slow, ZEROS).x)
    assert not (start.any() or result.x.requires_grad)


def test_inference_mode_and_autocast_change_nothing():
    expected = fixed_point(slow, ZEROS.float())
    with torch.inference_mode(), torch.autocast("cpu"):
        assert fixed_point(slow, ZEROS.float()).residual_norms == expected.residual_norms


@pytest.mark.parametrize("raises", [False, True])
def test_it_backs_off_where_even_the_plain_step_leaves_the_domain(raises):
    def g(x):
        if raises and (x <= 0).any():
            raise ValueError("not positive")
        return x - 20 * x.log()

    result = fixed_point(g, torch.tensor([3.0, 9.0], dtype=torch.float64), max_evaluations=100)
    assert result.converged and math.inf in result.residual_norms
    assert_near(result.x, torch.ones(2, dtype=torch.float64))


@pytest.mark.parametrize(
    ("g", "options", "words"),
    [
        (slow, {"max_evaluations": 4}, "max_evaluations=4"),
        (lambda x: x + 1 + x * x, {"max_evaluations": 50}, "max_evaluations=50"),
        (lambda x: slow(x) + 1e-14 * (1e15 * x).sin(), {"tolerance": 0}, "Rounding"),
        (lambda x: x + 1 / (0 if x.any() else 1), {}, "ZeroDivisionError"),
    ],
)
def test_a_failure_gives_the_best_point_and_the_reason(g, options, words):
    result = fixed_point(g, ZEROS, **options)
    assert not result.converged and words in result.message and "best point" in result.message
    assert (g(result.x) - result.x).norm() == pytest.approx(
        min(result.residual_norms), rel=1e-9, abs=0
    )


def test_the_start_may_be_a_solution_or_outside_the_domain():
    solved, outside = fixed_point(torch.sin, ZEROS), fixed_point(torch.log, ZEROS)
    assert (solved.converged, solved.evaluations) == (True, 1)
    assert (outside.converged, outside.evaluations) == (False, 1) and "x0" in outside.message
    with pytest.raises(ZeroDivisionError):
        fixed_point(lambda _: 1 / 0, ZEROS)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"g": 3}, TypeError, "g must be a function"),
        ({"x0": np.zeros(7)}, TypeError, "ndarray"),
        ({"x0": ZEROS.long()}, TypeError, "floating-point"),
        ({"x0": ZEROS.to_sparse()}, TypeError, "dense"),
        ({"x0": ()}, ValueError, "empty"),
        ({"tolerance": math.nan}, ValueError, "tolerance"),
        ({"max_evaluations": 1e3}, TypeError, "max_evaluations"),
        ({"history_depth": 2}, ValueError, "history_depth must be an integer >= 3"),
        ({"history_depth": 501}, ValueError, "history_depth must be at most 500"),
        ({"relaxation": 0}, ValueError, "relaxation"),
        ({"g": lambda x: None}, TypeError, "NoneType"),
        ({"g": lambda x: x[:1]}, ValueError, r"shape \(7,\)"),
        ({"g": lambda x: 1j * x}, TypeError, "real"),
        ({"g": lambda x: x[0], "x0": (ZEROS,)}, TypeError, "tuple"),
        ({"g": lambda x: {"b": ZEROS}, "x0": {"a": ZEROS}}, ValueError, r"\['a'\]"),
    ],
)
def test_bad_input_is_refused_by_name(arguments, error, words):
    with pytest.raises(error, match=words):
        fixed_point(**{"g": slow, "x0": ZEROS} | arguments)


@pytest.mark.parametrize("shape", [(3,), (2, 2)])
def test_dtensors_give_the_result_of_one_process(shape):
    """One rank of three holds no entry of `short`, and `plain` counts as replicated."""

    def solve(place):
        slopes = place(SLOPES)
        start = {"long": place(ZEROS), "short": place(ZEROS[:2]), "plain": ZEROS[:1]}

        def g(x):
            mean = whole(x["long"].mean())
            return {"long": slopes * x["long"] + 1, "short": x["short"].cos(), "plain": mean[None]}

        result = fixed_point(g, start, max_evaluations=100)
        assert result.converged and type(result.x["long"]) is type(start["long"])
        return {key: whole(x) for key, x in result.x.items()}, result.residual_norms[:6]

    def whole(tensor):
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def job(_):
        mesh, placements = init_device_mesh("cpu", shape), [Replicate(), Shard(0)][-len(shape) :]
        return solve(lambda tensor: distribute_tensor(tensor, mesh, placements))

    first, *others = run_on_ranks(math.prod(shape), job)
    assert_same(others, [first] * len(others))
    torch.testing.assert_close(first, solve(lambda tensor: tensor), atol=1e-5, rtol=0)


def test_all_ranks_back_off_if_g_raises_on_one():
    def job(rank):
        mesh, calls = init_device_mesh("cpu", (2,)), iter(range(99))
        slopes = distribute_tensor(SLOPES, mesh, [Shard(0)])

        def g(x):
            if next(calls) == 3 and rank == 1:
                raise ValueError
            return slopes * x + 1

        result = fixed_point(g, 0 * slopes, max_evaluations=50)
        return result.converged, result.residual_norms[3]

    assert run_on_ranks(2, job) == [(True, math.inf)] * 2


def test_plain_tensors_never_communicate():
    def job(rank):
        converged = rank or fixed_point(slow, ZEROS, max_evaluations=30).converged
        dist.barrier()
        return converged

    assert run_on_ranks(2, job) == [True, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_warm_start_converges_under_the_default_tolerance(dtype):
    torch.manual_seed(0)
    transitions = (5 * torch.randn(40, 3, 40, dtype=dtype)).softmax(-1)
    rewards = torch.rand(40, 3, dtype=dtype)

    def bellman(values):
        return (rewards + 0.98 * transitions @ values).amax(1)

    values = torch.zeros(40, dtype=dtype)
    for _ in range(3):
        result = fixed_point(bellman, values)
        assert result.converged, result.message
        values = result.x
    assert (bellman(values) - values).norm() < 16 * torch.finfo(dtype).eps * values.norm()
