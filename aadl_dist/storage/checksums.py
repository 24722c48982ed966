"""Cheap hashes of tensors' bits, to tell whether two ranks or two moments hold equal values."""

from collections import deque
from collections.abc import Iterable
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from aadl_dist.storage.shards import local_tensor

# Digests travel as float64, which holds 48 bits exactly.
DIGEST_MODULUS = 1 << 48


def digest(*values: object) -> int:
    """Return a 48-bit hash of the values' `repr`. Unlike `hash`, it is equal in every process."""
    return int.from_bytes(blake2b(repr(values).encode(), digest_size=6).digest(), "little")


def bits_of(tensor: Tensor) -> Tensor:
    """Return a tensor's bits as flat integers, which every device sums exactly."""
    word = {1: torch.uint8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
    return _bytes(tensor).view(word)


def fingerprint(tensors: Iterable[Tensor]) -> int:
    """Return a fast hash of the tensors' shapes and bits, which changes with any one element."""
    shapes, sums = [], []
    for tensor in tensors:
        shapes.append(tuple(tensor.shape))
        bits = bits_of(tensor.to_dense())
        sums.append(bits.sum(dtype=bits.dtype).int())
    # One read from the device, however many tensors there are.
    return digest(shapes, sums and torch.stack([s.to(sums[0].device) for s in sums]).tolist())


def exact_digest(value: object) -> int:
    """Return a hash of a tensor or optimizer state. Unlike `fingerprint`, it depends on order."""
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple | deque):
        return digest(*map(exact_digest, value))
    if isinstance(value, np.ndarray):
        return digest(value.shape, value.tolist())
    if not isinstance(value, Tensor):
        return digest(value)
    if value.layout != torch.strided:
        sparse = value.to_sparse_coo().coalesce()
        return exact_digest([sparse.indices(), sparse.values()])
    local = local_tensor(value)
    return digest(tuple(local.shape), blake2b(_bytes(local).cpu().numpy().data).digest())


def element_checksums(tensor: Tensor) -> Tensor:
    """Return a one-byte checksum per element, in the tensor's shape so that it reshards alike."""
    sums = _bytes(tensor).view(-1, tensor.element_size()).sum(1, dtype=torch.uint8)
    return sums.view(tensor.shape)


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().resolve_conj().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)
