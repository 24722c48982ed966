"""Bringing small results together without waiting for a device more than once."""

from collections.abc import Iterable

import torch
from torch import Tensor


def weighted_sum(terms: Iterable[tuple[float, Tensor]], size: int, device: torch.device) -> Tensor:
    """In float64: one float32 sum of 10⁷ products keeps only three digits."""
    dtype = widest_dtype(device)
    parts = [
        term.to(device) if weight == 1 else weight * term.to(device, dtype)
        for weight, term in terms
    ]
    if not parts:
        return torch.zeros(size, dtype=dtype, device=device)
    total = parts[0].to(dtype) if len(parts) == 1 else torch.stack(parts).sum(0, dtype=dtype)
    return total if total.ndim else total.view(size)


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64
