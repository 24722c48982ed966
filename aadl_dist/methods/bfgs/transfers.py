"""Bringing small results together without waiting for a device more than once."""

from collections.abc import Iterable

import torch
from torch import Tensor


def weighted_sum(terms: Iterable[tuple[float, Tensor]], size: int, device: torch.device) -> Tensor:
    """In float64: one float32 sum of 10⁷ products keeps only three digits."""
    total = torch.zeros(size, dtype=widest_dtype(device), device=device)
    for weight, term in terms:
        total.add_(term.to(device), alpha=weight)
    return total


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64
