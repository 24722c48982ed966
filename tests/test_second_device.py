"""A model on another device than the host, which `second_device` simulates."""

from functools import partial
from unittest.mock import patch

import layouts
import problems
import pytest
import second_device
import test_contract
import torch
import torch.distributed as dist
from problems import adam, assert_near, assert_same, flat, network, regression, rising_loss, sgd
from second_device import on_ranks, traffic
from test_contract import assert_goes_on_alike, shown
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from aadl_dist import accelerate, sync_replicas
from aadl_dist.methods.presets import PRESETS
from aadl_dist.storage import vectors
from aadl_dist.storage.shards import local_tensor

pytestmark = second_device.is_needed
STRIDED = [kind for kind in PRESETS if kind != "quasi_newton"]
# At a stored iterate, with one parameter group.
READS = {
    "auto": 4,
    "anderson": 4,
    "anderson_normal_equation": 3,
    "identity": 2,
    "outer_nesterov": 2,
    "preconditioned": 3,
}
# These look at the gradient after a jump, and at it and its weights before a stored iterate.
SECANT = ("auto", "anderson", "anderson_normal_equation")


class Run(problems.Run):
    def __init__(self, model=None, optimizer=sgd, **options):
        model = network() if model is None else model
        second_device.adopt([*model.parameters(), *model.buffers()])
        self._host_data = regression(next(model.parameters()).dtype)
        super().__init__(model, optimizer, [t.to("sim") for t in self._host_data], **options)

    def closure(self):
        if all(parameter.grad is None for parameter in self.model.parameters()):
            return super().closure()  # the first forward may have to put raw weights back
        inputs, targets = self._host_data
        return second_device.backward_on_the_host(
            self.model, lambda model: (model(inputs) - targets).abs().square().mean()
        )


def keep_contract(build, kind):
    """Each clause with the last of its parameters. It patches a module, so not under pytest."""
    test_contract.Run = build
    for name, clause in vars(test_contract).items():
        # The simulated device has no autocast.
        if name.startswith("test_") and ("autocast" not in name or torch.cuda.is_available()):
            marks = [m.args for m in getattr(clause, "pytestmark", []) if m.name == "parametrize"]
            clause(kind, **{option: values[-1] for option, values in marks})


def traffic_by_step(run, steps):
    """With whether the step before it made a jump."""
    found = []
    for _ in range(steps):
        run.closure()
        after_jump = run.stats.last_jump_step == run.stats.steps
        with traffic() as counts:
            run.optimizer.step()
        found.append((counts, after_jump))
    return found


def devices_in(state_dict):
    tensors = [t for entry in state_dict["state"].values() for t in entry.items() if t[1].dim()]
    return {(key.startswith("aadl_dist"), local_tensor(t).device.type) for key, t in tensors}


@on_ranks(1)
def test_the_device_is_as_strict_as_a_gpu():
    values = torch.ones(3, device="sim")
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(3)
    with pytest.raises(TypeError, match="numpy"):
        values.numpy()
    with traffic() as counts:
        values[1:].copy_(torch.zeros(2))
        assert values.sum() == 1 and values.tolist() == [1, 0, 0]
    assert counts == {"reads": 2, "down": 1, "bytes_down": 12, "up": 1, "bytes_up": 8}
    late = torch.zeros(3).copy_(values, non_blocking=True)
    assert late.sum() == 0 and values.cpu().sum() == late.sum() == 1


class BriefRun(Run):
    """The simulation is slow, so only the run that has to win is long. A stride's phase is kept."""

    def train(self, steps):
        return super().train(steps if steps >= 60 else min(steps, 8 + steps % 2))


@pytest.mark.parametrize("kind", PRESETS)
def test_the_contract(kind):
    def briefly():
        test_contract.assert_goes_on_alike = partial(assert_goes_on_alike, steps=2)
        keep_contract(BriefRun, kind)

    on_ranks(1)(briefly)()


@on_ranks(1, *STRIDED)
def test_only_a_stored_iterate_waits_for_the_device_and_only_for_a_few_numbers(kind):
    run = Run(network(width=40), acceleration_type=kind, store_each_nth=3).train(21)
    for number, (counts, after_jump) in enumerate(traffic_by_step(run, 14), 22):
        allowed = READS[kind] if number % 3 == 0 else int(after_jump and kind in SECANT)
        counts["bytes_down"] *= kind != "auto" or number % 15 > 0  # a sample, to test for noise
        assert max(counts["reads"] - counts["solves"], counts["up"]) <= allowed, (kind, number)
        assert counts["bytes_down"] + counts["bytes_up"] < 600 < run.weights.nbytes / 5
    assert run.stats.jumps or kind == "identity"


@on_ranks(1)
def test_limited_quasi_newton_reads_only_a_few_numbers():
    run = Run(network(width=100), acceleration_type="quasi_newton", dense_limit=0).train(17)
    for counts, _ in traffic_by_step(run, 6):
        assert counts["reads"] <= 8 + counts["solves"] and counts["up"] == 0
        assert counts["bytes_down"] < 1500 < run.weights.nbytes / 5
    assert run.stats.jumps > 5


@on_ranks(1, *PRESETS)
def test_a_history_on_the_host_gives_the_same_run(kind):
    vectors.CPU_CHUNK = 50  # several chunks
    run = Run(acceleration_type=kind, history_device="cpu").train(14)
    expected = problems.Run(acceleration_type=kind).train(14)
    assert run.stats.jumps == expected.stats.jumps
    assert_near(run.weights.cpu(), expected.weights)
    assert_near(flat(shown(run).values()).cpu(), flat(shown(expected).values()))


@on_ranks(1)
def test_on_noise_the_default_waits_for_the_device_only_at_a_sync():
    run, waits = Run(network(width=40), store_each_nth=None), []
    for number in range(1, 42):
        for parameter in run.model.parameters():
            parameter.grad = torch.randn_like(parameter)
        with traffic() as counts:
            run.optimizer.step()
        waits += [number] * bool(counts["reads"] or counts["up"])
    assert run.stats.regime == "preconditioning"
    assert waits == [2, 8, 9, 10, 20, 30, 40]


@on_ranks(1, ("cpu", "sim"), (None, "cpu"))
def test_products_may_be_taken_elsewhere(history, compute):
    for kind in "auto", "anderson":
        run = Run(acceleration_type=kind, history_device=history, compute_device=compute).train(12)
        assert run.stats.jumps
        assert_near(run.weights.cpu(), problems.Run(acceleration_type=kind).train(12).weights)


@on_ranks(1)
def test_a_model_on_the_host_may_keep_its_history_on_the_device():
    vectors.CPU_CHUNK = vectors.DEVICE_CHUNK = 50
    run = problems.Run(history_device="sim").train(12)
    assert run.stats.jumps
    assert_near(run.weights, problems.Run().train(12).weights)


@on_ranks(1, "auto", "outer_nesterov", "quasi_newton")
def test_the_history_follows_the_model_there_and_back(kind):
    def move(run, device):
        run.optimizer.zero_grad()
        run.model.to(device)
        run.data = [tensor.to(device) for tensor in run.data]
        assert devices_in(run.optimizer.state_dict()) == {(True, device)}

    run, staying = (
        problems.Run(optimizer=partial(torch.optim.SGD, lr=0.02), acceleration_type=kind).train(9)
        for _ in range(2)
    )
    move(run, "sim")
    run.train(4)
    move(run, "cpu")  # as Lightning does when `fit` ends
    assert_near(shown(run), shown(staying.train(4)))
    assert not torch.equal(flat(shown(run).values()), run.weights)
    assert_near(run.train(4).weights, staying.train(4).weights)
    assert run.stats.jumps == staying.stats.jumps > 0


@on_ranks(1)
def test_a_captured_step_reads_nothing_and_the_warm_ups_average_is_not_shown():
    run = Run(store_each_nth=1).train(3)
    capture = patch.multiple(
        torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True
    )
    with capture, traffic() as counts, pytest.warns(RuntimeWarning, match="CUDA graph"):
        run.optimizer.step()
    assert not counts
    assert_same(flat(shown(run).values()), run.weights)


@on_ranks(1, *[kind for kind in PRESETS if kind != "identity"])
def test_a_rate_of_zero_on_the_device_freezes(kind):
    model = network()
    groups = [{"params": layer.parameters()} for layer in model[::2]]
    run = Run(model, sgd(groups), acceleration_type=kind).train(8)
    run.optimizer.param_groups[0]["lr"] = torch.zeros((), device="sim")
    frozen, jumps = flat(model[0].parameters()), run.stats.jumps
    assert run.train(6).stats.jumps > jumps
    assert_same(flat(model[0].parameters()), frozen)


@on_ranks(1)
def test_a_float64_history_is_refused_by_name_where_there_is_none():
    torch.sim.has_float64 = False
    refusal = partial(pytest.raises, ValueError, match="history_dtype must be None on sim")
    plain = Run(network(torch.float32), plain=True)
    for places in {}, {"history_device": "cpu", "compute_device": "sim"}:
        with refusal():
            accelerate(plain.optimizer, history_dtype=torch.float64, **places)
    assert "step" not in vars(plain.optimizer)
    run = Run(network(torch.float32), history_dtype=torch.float64, history_device="cpu")
    assert run.train(12).stats.jumps

    for steps in 0, 5:
        plain_sgd = partial(torch.optim.SGD, lr=0.02)
        run = problems.Run(network(torch.float32), plain_sgd, history_dtype=torch.float64)
        run.train(steps).optimizer.zero_grad()
        run.model.to("sim")
        run.data, before = [tensor.to("sim") for tensor in run.data], run.weights
        assert bool(run.optimizer.state_dict()["state"]) == bool(steps)
        with refusal():
            run.train(1)
        assert steps or torch.equal(run.weights, before)


def sharded(offload, model=None, shape=(2,), **options):
    mesh = init_device_mesh("sim", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    policy = CPUOffloadPolicy(pin_memory=False) if offload else OffloadPolicy()
    model = fully_shard((model or network()).to("sim"), mesh=mesh, offload_policy=policy)
    return problems.Run(model, adam, [t.to("sim") for t in layouts.my_data()], **options)


HOST_HISTORIES = {
    "plain": lambda **options: Run(optimizer=adam, history_device="cpu", **options),
    "fsdp2": partial(sharded, False, history_device="cpu"),
    "offload": partial(sharded, True),
}


def is_saved_from_the_host_and_loads_from_a_full_state(setup, kind):
    build = partial(HOST_HISTORIES[setup], acceleration_type=kind)
    run = build().train(7)
    with traffic() as counts:
        state_dict = run.optimizer.state_dict()
    assert not counts["up"]
    assert devices_in(state_dict) == {
        (True, "cpu"),
        (False, "cpu" if setup == "offload" else "sim"),
    }

    saved = problems.through_file(layouts.state_of(run, full_state_dict=True))
    resumed = build()
    layouts.load_into(resumed, saved, full_state_dict=True)
    assert_same(resumed.train(1).loss(), run.train(1).loss())
    assert resumed.stats.jumps == run.stats.jumps > 0


def a_rejected_trial_leaves_the_devices_random_state(setup):
    def build(**options):
        model = nn.Sequential(nn.Dropout(0.1), network())
        if setup == "offload":
            return sharded(True, model, **options)
        data = [tensor.to("sim") for tensor in regression()]
        return problems.Run(model.to("sim"), adam, data, history_device="cpu", **options)

    rising = rising_loss()
    run = build(acceleration_type="anderson", safeguard=lambda: (run.loss(), rising())[1])
    assert run.train(7).stats.skipped["rejected"] == 1
    plain = build(plain=True).train(7)
    assert_same(*([local_tensor(p) for p in r.model.parameters()] for r in (run, plain)))


def sync_replicas_leaves_offloaded_state_on_the_host():
    run = sharded(True, shape=(2, 1)).train(2)
    moments = [entry["exp_avg"] for entry in run.optimizer.state.values()]
    expected = [local_tensor(moment).clone() for moment in moments]
    local_tensor(moments[0]).add_(dist.get_rank())
    sync_replicas(run.optimizer)
    assert_same(
        [local_tensor(entry["exp_avg"]) for entry in run.optimizer.state.values()], expected
    )
    assert devices_in(run.train(1).optimizer.state_dict()) == {(True, "cpu"), (False, "cpu")}


@on_ranks(
    2,
    (is_saved_from_the_host_and_loads_from_a_full_state, "plain", "quasi_newton"),
    (is_saved_from_the_host_and_loads_from_a_full_state, "fsdp2", "auto"),
    (is_saved_from_the_host_and_loads_from_a_full_state, "offload", "auto"),
    (a_rejected_trial_leaves_the_devices_random_state, "plain"),
    (a_rejected_trial_leaves_the_devices_random_state, "offload"),
    (sync_replicas_leaves_offloaded_state_on_the_host,),
)
def test_an_offloaded_history(check, *arguments):
    """In one pair of ranks, because FSDP2's first steps take seconds."""
    check(*arguments)
