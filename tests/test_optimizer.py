"""It is still the user's optimizer: schedulers, hooks, closures, scalers, copies and compilers."""

import copy
import itertools
import pickle
import sys
import weakref
from contextlib import suppress

import pytest
import torch
from problems import Run, adam, assert_same, network, sgd
from torch.optim import lr_scheduler

from aadl_dist import accelerate, averaged_weights, remove_acceleration

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SCHEDULERS = {
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 400),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.005, total_steps=400),
}


def scheduled(run, scheduler, steps):
    for _ in range(steps):
        run.train(1)
        scheduler.step()
    return run


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_may_come_before_or_after_and_resumes(name):
    early = Run(plain=True)
    scheduler = SCHEDULERS[name](early.optimizer)
    accelerate(early.optimizer)
    scheduled(early, scheduler, 150)
    assert early.stats.jumps > 1

    late, resumed = Run(store_each_nth=None), Run(store_each_nth=None)
    first, second = (SCHEDULERS[name](run.optimizer) for run in (late, resumed))
    resumed.load(scheduled(late, first, 95).save())
    second.load_state_dict(first.state_dict())
    assert_same(scheduled(resumed, second, 55).weights, early.weights)


@pytest.mark.parametrize("scheduler_first", [True, False])
def test_removing_gives_the_plain_optimizer_back(scheduler_first):
    run = Run(plain=True)
    if scheduler_first:
        scheduler = SCHEDULERS["cosine"](run.optimizer)
    accelerate(run.optimizer, store_each_nth=2)
    if not scheduler_first:
        scheduler = SCHEDULERS["cosine"](run.optimizer)
    assert scheduled(run, scheduler, 20).stats.jumps
    assert remove_acceleration(remove_acceleration(run.optimizer)) is run.optimizer
    assert "aadl" not in str(run.optimizer.state_dict())
    assert_same(Run(plain=True).load(run.save()).train(20).weights, run.train(20).weights)
    accelerate(run.optimizer, store_each_nth=2)
    assert scheduled(run, scheduler, 20).stats.steps == 20


def test_hooks_fire_once_per_step_also_after_a_load():
    run, calls = Run(), []
    run.optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    run.optimizer.register_step_post_hook(lambda *_: calls.append("post"))
    run.train(10).load(run.save()).train(10)
    assert calls == ["pre", "post"] * 20
    assert type(run.optimizer) is torch.optim.SGD
    assert run.stats.jumps == 7


@pytest.mark.parametrize("style", ["unconditional", "guarded", "float", "none"])
@pytest.mark.parametrize("options", [{}, {"safeguard": True}, {"acceleration_type": "anderson"}])
def test_closures(style, options):
    run, returned = Run(**options), []

    def closure():
        loss = run.loss()
        if style != "guarded" or loss.requires_grad:
            run.optimizer.zero_grad()
            loss.backward()
        returned.append({"float": loss.item(), "none": None}.get(style, loss))
        return returned[-1]

    for _ in range(20):
        index = len(returned)
        assert run.optimizer.step(closure=closure) is returned[index]
    if not options:
        assert (len(returned), run.stats.jumps) == (20, 7)
    elif style == "none" and "safeguard" not in options:
        assert (len(returned), run.stats.jumps > 3) == (20, True)
    elif style == "none":
        assert run.stats.regime == "off"
        assert run.stats.skipped["no_loss"] >= 7
        assert_same(run.weights, Run(plain=True).train(20).weights)
    else:
        assert run.stats.jumps > 3
        assert len(returned) == 20 + 2 * (run.stats.jumps + run.stats.skipped["rejected"])


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_step_moves_nothing(fused):
    run = Run(
        network(torch.float32), lambda p: torch.optim.Adam(p, 1e-3, (0.5, 0.999), fused=fused)
    )
    scaler = torch.amp.GradScaler("cpu")
    for step in range(40):
        overflow = step in (9, 10, 11, 20, 25)
        weights, before = run.weights, run.stats
        run.optimizer.zero_grad()
        scaler.scale(run.loss() * (torch.inf if overflow else 1)).backward()
        scaler.step(run.optimizer)
        scaler.update()
        assert torch.equal(run.weights, weights) == overflow
        assert not overflow or run.stats.skipped == before.skipped
    assert run.stats.jumps > 10


def test_phases_show_by_name_in_the_profiler():
    runs = [
        Run(acceleration_type=kind).train(9) for kind in ("auto", "preconditioned", "quasi_newton")
    ]
    with torch.profiler.profile() as profile:
        for run in runs:
            run.train(2)
    names = {
        e.name.partition("::")[2] for e in profile.events() if e.name.startswith("aadl_dist::")
    }
    anderson = {"gradient check", "record", "sync", "solve", "jump", "average"}
    assert names == anderson | {"precondition", "quasi-Newton"}


def variants():
    for name in sorted(torch.optim.__all__):
        cls = getattr(torch.optim, name)
        if isinstance(cls, type) and name not in ("Optimizer", "LBFGS", "SparseAdam"):
            known = cls.__init__.__code__.co_varnames
            yield pytest.param(cls, {}, id=name)
            for flag in ("foreach", "fused"):
                if flag in known:
                    yield pytest.param(cls, {flag: True}, id=f"{name}-{flag}")


@pytest.mark.parametrize(("cls", "flags"), list(variants()))
def test_every_torch_optimizer_jumps_helps_and_resumes(cls, flags):
    def build(**options):
        rate = {"Adadelta": 0.02, "Rprop": 1e-6}.get(cls.__name__, 3e-4)
        extra = {"step_sizes": (1e-7, 3e-4)} if cls is torch.optim.Rprop else {}

        def make(parameters):
            return cls([p for p in parameters if p.ndim == 2], lr=rate, **flags, **extra)

        return Run(network(torch.float32), make, **options)

    run = build().train(45)  # past the start-up of Muon's momentum
    resumed = build().load(run.save())
    assert_same(resumed.train(15).weights, run.train(15).weights)
    assert run.stats.jumps >= 3
    assert run.loss() < build(plain=True).train(60).loss()


@pytest.mark.parametrize("what", ["model", "step"])
@pytest.mark.filterwarnings("default::UserWarning")
def test_compiled(what):
    torch.compiler.reset()
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    model = torch.compile(network(), backend=backend) if what == "model" else network()
    run = Run(model, adam, safeguard="loss")
    step = (
        torch.compile(run.optimizer.step, backend=backend) if what == "step" else run.optimizer.step
    )
    for index in range(30):
        run.closure()
        step()
        if index == 10:
            compilations = len(graphs)
    assert len(graphs) == compilations > 0
    assert run.stats.jumps > 5
    # Compiled Adam rounds its bias correction to float32.
    eager = Run(optimizer=adam, safeguard="loss").train(30)
    torch.testing.assert_close(run.weights, eager.weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("steps", [0, 11])
def test_a_copy_keeps_accelerating_on_its_own(duplicate, steps):
    run = Run(optimizer=adam, with_model=True).train(steps)
    run.model.optimizer = run.optimizer
    model, optimizer = duplicate((run.model, run.optimizer))
    assert model.optimizer is optimizer
    before = run.weights
    twin = Run(model, optimizer, plain=True).train(20)
    assert_same(run.weights, before)
    assert_same(twin.weights, run.train(20).weights)
    assert twin.stats == run.stats
    assert twin.stats.jumps >= 5


def test_copying_with_a_safeguard_callable_is_refused():
    with pytest.raises(TypeError, match="safeguard callable"):
        copy.deepcopy(Run(safeguard="loss").optimizer)


def test_dropping_the_optimizer_frees_the_history_without_the_collector():
    run = Run(optimizer=sgd).train(20)
    with averaged_weights(run.optimizer):
        ring = weakref.ref(run.optimizer._aadl_dist.run.memory.vectors.buckets[0]["row"])
    assert ring() is not None
    del run.optimizer
    assert ring() is None


def test_an_interrupt_at_any_line_of_a_step_leaves_autograd_on():
    def interrupt_at(line):
        lines = itertools.count()

        def trace(frame, event, _):
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return trace if "aadl_dist/engine" in frame.f_code.co_filename else None

        return trace

    for line in range(0, 400, 3):
        run = Run(acceleration_type="identity").train(1)
        run.closure()
        sys.settrace(interrupt_at(line))
        with suppress(KeyboardInterrupt):
            run.optimizer.step()
        sys.settrace(None)
        assert torch.is_grad_enabled(), line


def test_a_step_that_outlives_its_optimizer_says_so():
    step = Run().optimizer.step
    with pytest.raises(ReferenceError, match="keep a reference"):
        step()
