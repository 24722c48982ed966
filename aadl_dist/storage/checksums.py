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
    """Unlike `hash`, the same in every process."""
    return int.from_bytes(blake2b(repr(values).encode(), digest_size=6).digest(), "little")


def bits_of(tensor: Tensor) -> Tensor:
    """Flat integers, whose sum every device gets exactly."""
    word = {1: torch.uint8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
    return _bytes(tensor).view(word)


def fingerprint(tensors: Iterable[Tensor]) -> int:
    """Of shapes, and of a wrapping sum of bits, which any change to one element changes."""
    shapes, sums = [], []
    for tensor in tensors:
        shapes.append(tuple(tensor.shape))
        bits = bits_of(tensor.to_dense())
        sums.append(bits.sum(dtype=bits.dtype).int())
    # One read from the device, however many tensors there are.
    return digest(shapes, sums and torch.stack([s.to(sums[0].device) for s in sums]).tolist())


def exact_digest(value: object) -> int:
    """Of a tensor or of optimizer state. Slower than `fingerprint`, but it also sees order."""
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
    """One byte per element, in the tensor's shape, so that it reshards with the tensor."""
    sums = _bytes(tensor).view(-1, tensor.element_size()).sum(1, dtype=torch.uint8)
    return sums.view(tensor.shape)


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().resolve_conj().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)
