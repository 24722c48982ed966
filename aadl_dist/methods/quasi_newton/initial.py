"""The initial inverse Hessian: each tensor whitened by the moments of the gradient's changes.

Those changes have length 1 over the whole model.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aadl_dist.distributed.exchange import Exchange
from aadl_dist.methods.quasi_newton.kronecker import Kronecker, Plan
from aadl_dist.methods.quasi_newton.space import Part
from aadl_dist.storage.containers import Container, Containers
from aadl_dist.storage.matrices import Matrix, in_batches
from aadl_dist.storage.shards import Shard, whole_shape

DECAY = 0.93  # of the moments, with each pair
REFRESH = 16  # pairs between eigendecompositions, once the moments have settled
# The whitening grows stronger with the pairs, from the first value to the second: bold early moves
# end in poor minima, and only an ill-conditioned problem is still running late.
EXPONENTS = (0.42, 0.72)
FLOORS = (0.12, 0.006)  # no direction counts as flatter than this share of the typical one
HALFWAY = 60


class Strength(NamedTuple):
    """A direction of variance v is scaled by (v + floor) ** -exponent."""

    floor: float
    exponent: float

    @classmethod
    def after(cls, pairs: int, size: int) -> "Strength":
        progress = pairs / (pairs + HALFWAY)
        floor = FLOORS[0] * (FLOORS[1] / FLOORS[0]) ** progress
        return cls(floor**2 / size, EXPONENTS[0] + (EXPONENTS[1] - EXPONENTS[0]) * progress)

    def scales(self, variances: Tensor) -> Tensor:
        """Return the scales. Inside the power, the floor hides the eigenvalues' rounding."""
        return (variances + self.floor).log_().mul_(-self.exponent).exp_()  # 4x as fast as pow


class InitialHessian:
    """Kronecker factors for matrices, and a variance per entry for long vectors and flat shards."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.containers: Containers = {}
        self._shapeless: list[Any] = []
        shaped: list[Any] = []
        for part in parts:
            for shard, *views in zip(part.bucket.shards, part.firsts, part.seconds, strict=True):
                # FSDP1 gathers a checkpoint by its keys, so an empty flat shard shows them too.
                if not (shard.flat or whole_shape(shard).numel()):
                    continue
                if not shard.flat and (plan := Plan.of(Matrix.of(shard, finds_experts=False))):
                    shaped.append((plan, *views))
                    self.containers[id(shard.parameter)] = plan.containers
                else:
                    self._shapeless.append((shard, variances := torch.zeros_like(views[0]), *views))
                    container = Container.like(shard, variances)
                    self.containers[id(shard.parameter)] = {"variances": container}
        self._batches: list[tuple[Kronecker, Any, Any]] = []
        for batch in in_batches(shaped, lambda item: item[0].matrix, lambda item: item[0].blocks):
            plans, changes, targets = zip(*batch, strict=True)
            self._batches.append((Kronecker(plans, changes[0]), changes, targets))

    def derive(self) -> None:
        for factors, *_ in self._batches:
            factors.derive()

    def learn(self, ranks: Exchange, count: int) -> None:
        """Learn from the `count`-th change, which is in `first`."""
        weight = (1 - DECAY) / (1 - DECAY**count)
        for _, variances, change, _ in self._shapeless:
            variances.lerp_(change.square(), weight)
        waiting, terms = [], []
        for factors, changes, _ in self._batches:
            if count == 1:
                factors.reset()
            moments = factors.moments_of(factors.rotate(changes))
            if shared := factors.shared(moments):
                waiting.append((factors, moments))
                terms += shared
            else:
                factors.learn(moments, weight)
        ranks.add_up(term[1:] for term in sorted(terms, key=lambda term: term[0]))
        for factors, moments in waiting:
            factors.learn(moments, weight)
        if count % min(REFRESH, max(count // 4, 1)) == 0:
            for factors, *_ in self._batches:
                factors.refresh()

    def multiply(self, ranks: Exchange, strength: Strength) -> float:
        """Apply it to `second`. Return this rank's share of y · H y, for the y in `first`."""
        terms = []
        for factors, changes, targets in self._batches:
            scales = strength.scales(factors.variances())
            share = ranks.share(factors.plans[0].matrix.shard.sharding)
            terms.append((factors.rotate(changes).square() * scales).sum() * share)
            factors.rotate_back(factors.rotate(targets) * scales, targets)
        for shard, variances, change, target in self._shapeless:
            scales = strength.scales(variances)
            target.mul_(scales)
            terms.append(scales.mul_(change).mul_(change).sum() * ranks.share(shard.sharding))
        return sum(torch.stack([term.to(terms[0]) for term in terms]).tolist()) if terms else 0.0

    def blocks(self, strength: Strength) -> Iterator[tuple[Shard, Tensor]]:
        """Yield its block for each of this rank's shards, as a matrix or as its diagonal."""
        for shard, variances, *_ in self._shapeless:
            yield shard, strength.scales(variances).flatten()
        for factors, changes, _ in self._batches:
            for place, scales in enumerate(strength.scales(factors.variances())):
                if changes[place].numel():
                    yield factors.plans[place].matrix.shard, factors.as_matrix(place, scales)
