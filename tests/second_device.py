"""A second device, "sim", whose tensors keep their values in host memory.

They are plain tensors with storages of their own, so views, autograd, pickles and DTensors treat
them as they treat a GPU's. Every kernel runs the CPU's. As on a GPU, mixing devices raises, NumPy
cannot read them, and random numbers come from another generator. A copy to the host that does not
block arrives only when the host next waits. Streams are not simulated otherwise.
"""

import gc
from collections import Counter
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import Tensor, UntypedStorage
from torch._C import DispatchKey, DispatchKeySet
from torch.utils import backend_registration

from benchmarks.ranks import run_on_ranks

is_needed = pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot take a backend written in Python",
)
# The host waits for these, to learn a value or a result's size.
READING = {"_local_scalar_dense", "equal", "nonzero", "masked_select"}
# For these it waits too, to learn whether they converged.
SOLVING = {"_linalg_eigh", "_linalg_svd"}
# These may be given indices from the host.
INDEXING = {"index", "_index_put_impl_"}
CPU, CPU_KERNEL = torch.device("cpu"), DispatchKeySet(DispatchKey.CPU)

_traffic = Counter()
_libraries = []
_in_flight = []


class Backend:
    """What torch finds as `torch.sim`. Streams and events are the CPU's, which do nothing."""

    has_float64 = True
    random_state = torch.Generator().manual_seed(1).get_state()

    class Stream(torch.cpu.Stream):
        def record_event(self):
            return torch.cpu.Event()

    def __getattr__(self, name):
        return getattr(torch.cpu, name)

    def current_stream(self, device=None):
        return self.Stream()

    def current_device(self):
        return 0

    def _is_in_bad_fork(self):
        return False

    def manual_seed_all(self, seed):
        self.random_state = torch.Generator().manual_seed(seed + 1).get_state()

    def get_rng_state(self, device=None):
        return self.random_state

    def set_rng_state(self, state, device=None):
        self.random_state = state

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


def on_ranks(count, *cases):
    """Runs a test, or each case of it, in new processes: the device cannot be taken away again."""

    def decorate(test):
        def job(_):
            install()
            for case in cases or [()]:
                print("case", case, flush=True)  # pytest shows it on a failure
                test(*case) if isinstance(case, tuple) else test(case)

        def in_own_processes():
            run_on_ranks(count, job)

        return in_own_processes

    return decorate


def install():
    backend_registration._setup_privateuseone_for_python_backend("sim", Backend())
    # The device's autograd thread would call into Python while the process exits.
    torch.autograd.set_multithreading_enabled(False)
    # `Module.to` then keeps the parameters, as it does for a GPU.
    torch.__future__.set_swap_module_params_on_conversion(True)
    _register_kernels()
    _teach_storages()
    gc.freeze()  # or each collection would copy the pages of the process that forked us


@contextmanager
def traffic():
    """Counts blocking copies "down" and "up", all bytes, "reads" of any kind, and "solves"."""
    counts, before = Counter(), _traffic.copy()
    yield counts
    counts.update(_traffic - before)


def adopt(tensors):
    """Move tensors to the device in place. Unlike `to`, it keeps what memory they share."""
    storages = {}
    for tensor in tensors:
        if tensor.is_cpu:
            moved = _on_device(tensor.detach(), storages)
            if isinstance(tensor, torch.nn.Parameter):
                moved = torch.nn.Parameter(moved, tensor.requires_grad)
            torch.utils.swap_tensors(tensor, moved)


def backward_on_the_host(model, loss_of):
    """What a forward and a backward on the device would do, in a quarter of the time."""
    tensors = dict([*model.named_parameters(), *model.named_buffers()])
    aliases = {name: _on_host(t, {}).requires_grad_(t.requires_grad) for name, t in tensors.items()}
    loss = loss_of(partial(torch.func.functional_call, model, aliases))
    loss.backward()
    for name, parameter in model.named_parameters():
        gradient = aliases[name].grad
        parameter.grad = None if gradient is None else _on_device(gradient, {})
    return _on_device(loss.detach(), {})


def _register_kernels():
    libraries = {space: torch.library.Library(space, "IMPL") for space in ("aten", "c10d")}
    _libraries.extend(libraries.values())
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, name = qualified.partition("::")
        # torch would build the others from these, but at the price of several calls into Python.
        is_basic = torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CPU")
        if space in libraries and (is_basic or _is_worth_a_kernel(qualified)):
            libraries[space].impl(name, _kernel(space, *name.split(".")), "PrivateUse1")
    libraries["aten"].impl("_copy_from", _copy, "PrivateUse1")


def _is_worth_a_kernel(qualified):
    if qualified.startswith("aten::_foreach_"):
        return "_copy" not in qualified  # which may cross devices
    return qualified in ("aten::stack", "aten::clone", "aten::sum", "aten::zeros")


def _kernel(space, name, overload="default"):
    operator = getattr(getattr(getattr(torch.ops, space), name), overload)
    if name in ("set_", "view", "as_strided", "_reshape_alias"):  # they touch no values
        return partial(operator.redispatch, CPU_KERNEL)
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    compute = partial(_with_own_generator, operator) if is_random else operator

    def kernel(*args, **kwargs):
        _traffic["reads"] += name in READING
        _traffic["solves"] += name in SOLVING
        call = _Call(name)
        kwargs = {key: call.to_host(value) for key, value in kwargs.items()}
        return call.to_device(compute(*map(call.to_host, args), **kwargs))

    return kernel


class _Call:
    """A result that is an argument, or a view of one, must be so on the device too."""

    def __init__(self, name):
        self._name, self._arguments, self._storages = name, {}, {}

    def to_host(self, value):
        if isinstance(value, Tensor):
            if not value.is_cpu:
                host = _on_host(value, self._storages)
                self._arguments[id(host)] = host, value
                return host
            if value.dim() and self._name not in INDEXING:
                raise RuntimeError(f"{self._name} expected all tensors to be on the same device")
        elif type(value) is list:
            return list(map(self.to_host, value))
        return CPU if type(value) is torch.device else value

    def to_device(self, value):
        if not isinstance(value, Tensor):
            is_sequence = isinstance(value, list | tuple)
            return type(value)(map(self.to_device, value)) if is_sequence else value
        if id(value) not in self._arguments:
            return _on_device(value, self._storages)
        argument = self._arguments[id(value)][1]
        was_resized = argument.shape != value.shape
        return _on_device(value, {}, argument) if was_resized else argument


def _with_own_generator(operator, *args, **kwargs):
    with torch.random.fork_rng([], device_type="cpu"):
        torch.set_rng_state(torch.sim.random_state)
        result = operator(*args, **kwargs)
        torch.sim.random_state = torch.get_rng_state()
    return result


def _copy(source, target, non_blocking=False):
    hosts = [tensor if tensor.is_cpu else _on_host(tensor, {}) for tensor in (target, source)]
    waits = int(not non_blocking)
    if target.is_cpu:
        _traffic.update(reads=waits, down=waits, bytes_down=source.nbytes)
        _in_flight.append((target, hosts[1].clone()))
    else:
        _traffic.update(up=waits * source.is_cpu, bytes_up=source.nbytes * source.is_cpu)
        hosts[0].copy_(hosts[1])
    while waits and (target.is_cpu or source.is_cpu) and _in_flight:
        Tensor.copy_(*_in_flight.pop(0))
    return target


def _on_host(tensor, storages):
    storage = tensor.untyped_storage()
    storages[storage.host._cdata] = storage
    host = torch.empty(0, dtype=tensor.dtype)
    return host.set_(storage.host, tensor.storage_offset(), tensor.shape, tensor.stride())


def _on_device(host, storages, tensor=None):
    if host.dtype == torch.float64 and not torch.sim.has_float64:
        raise TypeError("this device has no float64")
    memory = host.untyped_storage()
    if memory._cdata not in storages:
        storages[memory._cdata] = _storage_on(memory)
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor
    place = storages[memory._cdata], host.storage_offset(), host.shape, host.stride()
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, tensor, *place)
    return tensor


def _storage_on(memory):
    device = torch.device("sim", 0)
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), device, memory.nbytes()
    )
    storage.host = memory
    return storage


def _teach_storages():
    """A backend in Python has no allocator, which copies, loads and FSDP would ask for."""
    clone, resize = UntypedStorage.clone, UntypedStorage.resize_
    UntypedStorage.clone = lambda s: _storage_on(clone(s.host)) if hasattr(s, "host") else clone(s)
    UntypedStorage.resize_ = lambda s, size: s if hasattr(s, "host") else resize(s, size)
    torch.serialization.register_package(
        0,
        lambda storage: "sim:0" if hasattr(storage, "host") else None,
        lambda storage, place: _storage_on(storage) if place.startswith("sim") else None,
    )
