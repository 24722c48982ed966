"""The inverse Hessian: limited for a large model, and dense for a small one."""

import numpy as np

from aadl_dist.distributed.collectives import Array
from aadl_dist.distributed.exchange import Exchange
from aadl_dist.methods.interface import Context
from aadl_dist.methods.quasi_newton import limited
from aadl_dist.methods.quasi_newton.constraints import Positives, units
from aadl_dist.methods.quasi_newton.dense import Dense, Numbering, scales_of
from aadl_dist.methods.quasi_newton.initial import InitialHessian, Strength
from aadl_dist.methods.quasi_newton.limited import Pairs
from aadl_dist.methods.quasi_newton.space import Part
from aadl_dist.options import Options
from aadl_dist.storage.containers import Containers
from aadl_dist.storage.vectors import Vectors, Workspace

DENSE_LIMIT = 1500  # weights, about where a dense step begins to cost more than a limited one
# A network's dense matrix starts from the whitening, once that has learnt from so many pairs. A fit
# is not whitened, which would drive the flat entries behind a softplus into saturation.
WHITENED_PAIRS = 60
FEW = 50  # weights. A fit with no more may have a unit of its own for each
USUAL_LEARNING_RATE = 1e-3  # for an optimizer that has none


class InverseHessian(Workspace):
    """Holds this rank's parts and factors. Its methods are given the numbers that are saved."""

    def __init__(self, vectors: Vectors, options: Options) -> None:
        every = [Part(bucket) for bucket in vectors.buckets]
        self.parts = [part for part in every if part.bucket.size]
        self.initial, self.positives = InitialHessian(every), Positives(every)
        self._every, self.capacity = every, options.history_depth - 1
        self.has_met: object = None  # the ranks' topology, once they have numbered the weights
        self._limit = DENSE_LIMIT if options.dense_limit is None else options.dense_limit

    def containers(self) -> Containers:
        flags = self.positives.containers()
        return {key: each | flags.get(key, {}) for key, each in self.initial.containers.items()}

    def meet(self, step: Context) -> None:
        """Number the weights. All ranks must call it together, before the first use."""
        self.has_met = (step.ranks.topology,)
        self.positives.review(step.ranks, afresh=False)
        self._numbering = numbering = Numbering(step.ranks, self._every)
        self.size, self._is_small = numbering.size, numbering.size <= self._limit
        self.is_network = numbering.matrices > 0 and (numbering.tensors > 1 or self.size > FEW)
        self._whitened_pairs = min(WHITENED_PAIRS, self.size // 3) * self.is_network

    def least_units(self, step: Context) -> list[float]:
        """Return each group's learning rate or, in a small fit, a nonzero start that is smaller."""
        rates = np.array(
            [abs(float(group.get("lr") or USUAL_LEARNING_RATE)) for group in step.groups]
        )
        if not self._is_small or self._whitened_pairs:
            return rates.tolist()
        least = rates.copy()
        for part in self.parts:
            least[part.bucket.group] = min(least[part.bucket.group], part.first.abs().min().item())
        least = step.ranks.all_gather(least).min(0)
        return np.where(least > 0, least, rates).tolist()

    def take_memory(self, dense: Dense) -> bool:
        """Allocate the dense matrix. Return whether one of another size was lost, as by a load."""
        size, was_in_use = self._numbering.size * self._is_small, dense.scale > 0
        if is_new := len(dense.triangle) != size * (size + 1) // 2:
            dense.triangle = np.zeros(size * (size + 1) // 2)
        return is_new and was_in_use

    @np.errstate(all="ignore")
    def learn(
        self, ranks: Exchange, pairs: Pairs, dense: Dense, rates: list[float], s_b_s: float | None
    ) -> None:
        """Update the inverse Hessian by the newest pair."""
        if dense.scale:
            s, y = self._pair(ranks, pairs.rows[-1])
            dense.learn(s, y, s_b_s, self.is_network)
        elif self._is_small and pairs.count > self._whitened_pairs:
            known = [self._pair(ranks, row) for row in pairs.rows]
            matrix, (s, y) = self._initial_matrix(ranks, pairs, rates), known[-1]
            dense.begin(matrix, float(s @ y / (y @ matrix @ y)))
            for s, y in known:
                dense.learn(s, y, None)
            pairs.columns = []
        else:
            limited.learn(ranks, self.parts, pairs, self.initial, self.capacity)

    def descend(self, ranks: Exchange, pairs: Pairs, dense: Dense) -> None:
        """Replace the gradient in `second` by -H times it."""
        if dense.scale:
            (gradient,) = self._numbering.gather(ranks, (part.second for part in self._every))
            self._numbering.scatter(ranks, -dense.times(gradient))
        else:
            limited.descend(
                ranks, self.parts, pairs, self.initial, self._strength(pairs), self.capacity
            )

    def _pair(self, ranks: Exchange, row: int) -> Array:
        moves = (part.move_rows[row] for part in self._every)
        return self._numbering.gather(ranks, moves, (part.change_rows[row] for part in self._every))

    def _initial_matrix(self, ranks: Exchange, pairs: Pairs, rates: list[float]) -> Array:
        if self._whitened_pairs:
            return self._numbering.assemble(ranks, self.initial.blocks(self._strength(pairs)))
        sizes = (units(part, rates[part.bucket.group]) for part in self._every)
        gradients = (part.gradient for part in self._every)
        return np.diag(scales_of(*self._numbering.gather(ranks, sizes, gradients)) ** 2)

    def _strength(self, pairs: Pairs) -> Strength:
        return Strength.after(pairs.count, self._numbering.size)
