"""Bad input, and the calls of AADL's users."""

import pytest
import torch
from problems import Run, assert_same, network, sgd

import aadl_dist as AADL


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("acceleration_type", "andersen", ValueError),
        ("acceleration_type", 1, TypeError),
        ("relaxation", 0, ValueError),
        ("relaxation", float("nan"), ValueError),
        ("relaxation", "1", TypeError),
        ("wait_iterations", -1, ValueError),
        ("history_depth", 3, ValueError),
        ("history_depth", 6.0, TypeError),
        ("store_each_nth", 0, ValueError),
        ("frequency", True, TypeError),
        ("reg_acc", -1.0, ValueError),
        ("reg_acc", 1e-8, ValueError),
        ("average", "no", TypeError),
        ("history_device", "gpu", ValueError),
        ("compute_device", "cuda:99", ValueError),
        ("compute_device", 1.5, TypeError),
        ("distributed", 1, TypeError),
        ("sync_frequency", 0, ValueError),
        ("safeguard", "yes", TypeError),
        ("model", "resnet", TypeError),
        ("process_group", -100, TypeError),
        ("local_sgd", "on", TypeError),
        ("history_dtype", torch.int8, ValueError),
        ("save_history", None, TypeError),
        ("outer_lr", 0.7, ValueError),
    ],
)
def test_a_bad_option_is_named_and_changes_nothing(name, value, error):
    optimizer = sgd(network().parameters())
    attributes = set(vars(optimizer))
    with pytest.raises(error, match=f"{name} must be") as caught:
        AADL.accelerate(optimizer, **{name: value})
    assert repr(value) in str(caught.value)
    assert set(vars(optimizer)) == attributes


def test_misuse_is_explained():
    with pytest.raises(TypeError, match="Optimizer, got Sequential"):
        AADL.accelerate(network())
    with pytest.raises(TypeError, match="LBFGS"):
        AADL.accelerate(torch.optim.LBFGS(network().parameters()))
    with pytest.raises(ValueError, match="already accelerated"):
        AADL.accelerate(Run().optimizer)
    with pytest.raises(ValueError, match="not accelerated"):
        AADL.stats(Run(plain=True).optimizer)
    with pytest.raises(ValueError, match="local_sgd must be"):
        Run(distributed=False, local_sgd=True)
    with pytest.raises(ValueError, match="safeguard=True"):
        Run(safeguard=True).train(1)


@pytest.mark.parametrize("kind", ["anderson", "anderson_normal_equation"])
def test_aadls_positional_call_accelerates(kind):
    run = Run(plain=True)
    arguments = (kind, 0.5, 1, 15, 5, 5, 1e-8, False, "cpu", "cpu", False, 1)
    assert AADL.accelerate(run.optimizer, *arguments) is run.optimizer
    assert run.train(100, with_closure=True).loss() < Run(plain=True).train(100).loss()
    assert run.stats.jumps > 2


def test_aadls_identity_with_average_calms_noise():
    weight = torch.ones(200, requires_grad=True)
    optimizer = AADL.accelerate(
        torch.optim.SGD([weight], 1.0), "identity", 0.1, 1, 5, 1, 1, 0.0, True
    )
    torch.manual_seed(0)
    for _ in range(50):
        weight.grad = weight.detach() + torch.randn(200)
        optimizer.step()
    assert weight.std() < 0.7


def test_safeguard_in_tenth_place_is_explained():
    with pytest.raises(TypeError, match="safeguard as the tenth"):
        AADL.accelerate(Run(plain=True).optimizer, "anderson", 1.0, 1, 5, 1, 1, 0.0, False, True)


def test_distributed_accelerate_works_without_a_process_group():
    run = Run(plain=True)
    AADL.distributed_accelerate(run.optimizer, store_each_nth=2)
    assert_same(run.train(20).weights, Run().train(20).weights)
    assert run.stats.jumps
