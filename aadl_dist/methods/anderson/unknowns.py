"""The argument of `fixed_point` as one flat, real vector on each rank."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from aadl_dist.distributed.collectives import Array
from aadl_dist.methods.anderson.window import merge_triangles
from aadl_dist.storage.vectors import chunk_limit


class Unknowns:
    """Converts between the user's tensors and a flat vector of this rank's entries.

    The vector is in the widest of their dtypes, and at least float32, on the first one's device.
    Beside DTensors, a plain tensor counts as replicated on their mesh.
    """

    def __init__(self, x0: Any) -> None:
        self._x0 = _map(x0, _checked)
        self._leaves = list(_leaves_like(self._x0, self._x0, "x0"))
        if not any(leaf.numel() for leaf in self._leaves):
            raise ValueError("x0 must have at least one entry, but it is empty")
        meshes = {leaf.device_mesh for leaf in self._leaves if isinstance(leaf, DTensor)}
        if len(meshes) > 1:
            raise ValueError(f"the DTensors of x0 must share one device mesh, got {meshes}")
        self._mesh = meshes.pop() if meshes else None
        self._locals = [_local(leaf, leaf) for leaf in self._leaves]
        self._sizes = [local.numel() for local in self._locals]
        dtypes = [local.dtype for local in self._locals]
        self._dtype = reduce(torch.promote_types, dtypes, torch.float32)
        self._device = self._locals[0].device
        self._is_narrow = any(dtype != self._dtype for dtype in dtypes)
        self.precision = max(torch.finfo(dtype).eps for dtype in dtypes)
        self.start = self.flatten(self._x0).clone()
        self._scale = None  # of each entry, so that a sum of squares over ranks counts it once
        if self._mesh is not None:
            scales = self.start.new_tensor([self._copies(leaf) ** -0.5 for leaf in self._leaves])
            self._scale = scales.repeat_interleave(torch.tensor(self._sizes, device=self._device))

    def flatten(self, value: Any) -> Tensor:
        """Return a result of `g` as a vector, which may alias it."""
        pairs = zip(_leaves_like(value, self._x0, "g(x)"), self._leaves, strict=True)
        parts = [_local(*pair).to(self._device, self._dtype).reshape(-1) for pair in pairs]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def unflatten(self, vector: Tensor) -> Any:
        """Return a copy of the vector in the structure of `x0`."""
        parts = [vector] if len(self._sizes) == 1 else vector.split_with_sizes(self._sizes)
        pairs = zip(parts, self._locals, strict=True)

        def rebuild(leaf: Tensor) -> Tensor:
            part, like = next(pairs)
            local = part.view(like.shape).to(like.device, like.dtype, copy=True)
            local = torch.view_as_complex(local) if leaf.is_complex() else local
            if not isinstance(leaf, DTensor):
                return local
            stride = torch.empty(leaf.shape, device="meta").stride()
            return DTensor.from_local(
                local, leaf.device_mesh, leaf.placements, shape=leaf.shape, stride=stride
            )

        return _map(self._x0, rebuild)

    def rounded(self, vector: Tensor) -> Tensor:
        """Return the nearest vector that the dtypes of `x0` can hold."""
        return self.flatten(self.unflatten(vector)) if self._is_narrow else vector

    def rounding(self, vector: Tensor) -> float:
        """Return the norm of the error that rounding the whole vector may make."""
        return self.precision * abs(self.r_factor(vector[None]).item())

    def r_factor(self, rows: Tensor) -> Array:
        """Return the R factor of the matrix whose columns are these vectors, over all ranks."""
        count, limit = rows.shape[0], chunk_limit(self._device) // 16
        rows = rows if self._scale is None else rows * self._scale
        if rows.shape[1] <= limit:
            factor = _r_factor(rows)
        else:
            factor = merge_triangles(map(_r_factor, rows.split(limit, 1)))
        if self._mesh is None:
            return factor
        padded = np.vstack([factor, np.zeros((count - len(factor), count))])
        return self._from_first(merge_triangles(self._all_gather(padded)))

    def subtract(self, vector: Tensor, weights: Array, rows: Tensor) -> Tensor:
        """Return the vector minus a combination of rows, with the same bits on all replicas."""
        if self._mesh is None:  # with `out`, the product ignores an enclosing autocast
            factors = torch.from_numpy(weights).to(self._dtype).to(self._device)
            return torch.addmv(vector, rows.T, factors, alpha=-1, out=torch.empty_like(vector))
        jump = torch.zeros_like(vector)
        for row, weight in zip(rows, self._from_first(weights).tolist(), strict=True):
            jump.add_(row, alpha=weight)
        return vector - jump

    def _all_gather(self, numbers: Array) -> Array:
        assert self._mesh is not None
        mine = torch.from_numpy(numbers[None]).to(self._mesh.device_type)
        sharded = DTensor.from_local(mine, self._mesh, [Shard(0)] * self._mesh.ndim)
        return sharded.full_tensor().numpy(force=True)

    def _from_first(self, numbers: Array) -> Array:
        """Return the first rank's result, since hosts may round a factorization differently."""
        return np.array(self._all_gather(numbers)[0])

    def _copies(self, leaf: Tensor) -> int:
        assert self._mesh is not None
        if not isinstance(leaf, DTensor):
            return self._mesh.size()
        axes = zip(self._mesh.shape, leaf.placements, strict=True)
        return math.prod(size for size, placement in axes if placement.is_replicate())


def _r_factor(rows: Tensor) -> Array:
    rows = rows.cpu() if rows.is_mps else rows  # which has no QR factorization
    return torch.linalg.qr(rows.T, mode="r").R.numpy(force=True).astype(float)


def _checked(leaf: Any) -> Tensor:
    if not isinstance(leaf, Tensor):
        raise TypeError(
            "x0 must be a tensor, or a tuple, list or dict of tensors, but it holds a "
            f"{type(leaf).__name__}. Convert that with torch.as_tensor."
        )
    if not (leaf.is_floating_point() or leaf.is_complex()):
        raise TypeError(f"x0 must be floating-point or complex, got {leaf.dtype}")
    if leaf.layout != torch.strided or leaf.is_meta:
        raise TypeError(f"x0 must be dense and hold values, got {leaf.layout} on {leaf.device}")
    if isinstance(leaf, DTensor):
        whole = [Replicate() if each.is_partial() else each for each in leaf.placements]
        return leaf.redistribute(placements=whole).detach()
    return leaf.detach()


def _local(tensor: Tensor, like: Tensor) -> Tensor:
    """Return this rank's real entries of a tensor that is distributed as `like` is."""
    if isinstance(tensor, DTensor) and isinstance(like, DTensor):
        tensor = tensor.redistribute(like.device_mesh, like.placements).to_local()
    if like.is_complex():
        return torch.view_as_real(tensor.to(like.dtype).resolve_conj())
    return tensor


def _map(tree: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(tree, Mapping):
        return {key: _map(item, function) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        items = [_map(item, function) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(tree)


def _leaves_like(tree: Any, like: Any, name: str) -> Iterator[Tensor]:
    """Yield the tensors of `tree` in the order of `like`, and raise where the two differ."""
    if isinstance(like, Tensor):
        kind = DTensor if isinstance(like, DTensor) else Tensor
        if not isinstance(tree, kind) or (kind is Tensor and isinstance(tree, DTensor)):
            raise TypeError(f"{name} must be a {kind.__name__} as in x0, got {type(tree).__name__}")
        if tree.shape != like.shape:
            raise ValueError(
                f"{name} must have shape {tuple(like.shape)} as in x0, got {tuple(tree.shape)}"
            )
        if tree.is_complex() and not like.is_complex():
            raise TypeError(f"{name} must be real as in x0, got {tree.dtype}. Make x0 complex.")
        yield tree
        return
    is_dict = isinstance(like, dict)
    if not isinstance(tree, Mapping if is_dict else tuple | list):
        raise TypeError(
            f"{name} must be a {type(like).__name__} as in x0, got {type(tree).__name__}"
        )
    keys, found = (list(each) if is_dict else list(range(len(each))) for each in (like, tree))
    if set(keys) != set(found):
        raise ValueError(f"{name} must have the items {keys} as in x0, got {found}")
    for key in keys:
        yield from _leaves_like(tree[key], like[key], f"{name}[{key!r}]")
