"""For mini-batches: the optimizer's own step, at about its own length, in a whitened direction.

    r       what the optimizer just did to a matrix of weights, decay included
    L, R    running covariances of the rows and the columns of the change in r / ‖r‖
    r  ->   L^-½ r R^-½, scaled back to ‖r‖

Directions in which steps scatter are damped, and the rest of the length goes to the quiet ones.
While the path runs straight, the move is stretched so that it loses nothing along r.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from aadl_dist.distributed.exchange import is_flat, whole_shape
from aadl_dist.engine.step import Step
from aadl_dist.methods.identity import Identity
from aadl_dist.methods.kronecker.factors import Form, Kronecker, even_block, lengths, matrix_shape
from aadl_dist.methods.kronecker.owners import Owners
from aadl_dist.options import Options
from aadl_dist.storage.shards import Shard
from aadl_dist.storage.vectors import Vector, Vectors

# Larger blocks gain a little more, which only small matrices can afford.
BLOCK, SMALL_MATRIX, ITS_BLOCK = 128, 100_000, 288
# A side this much longer than the other, such as a vocabulary, has too few samples to learn from.
ASPECT = 16
FLOOR = 0.01  # no direction counts as quieter than this share of the mean variance
# After the first period, learning at every step gains nothing. Half as often loses 1% in the loss.
LEARN_EVERY, REFRESH_EVERY, NEW_SHARE = 4, 20, 0.15

# On a straight path the rate is too low to meet any curvature, so all that counts is how far a move
# goes along the step. There it is stretched until that is the step's whole length, within a limit.
# Always stretching costs 2% in the loss at the best rate, and never doing so 12% at a third of it.
CROOKED, STRAIGHT, LONGEST = 0.4, 0.8, 2.0

NO_MATRIX_WARNING = (
    "aadl_dist: 'preconditioned' acts on weights of two or more dimensions, and this optimizer "
    "trains none, so its own steps stand."
)


@dataclass
class Progress:
    steps: int = 0  # since the factors were last blank
    straightness: float = 1.0  # of the recent path: its displacement over its length
    path: float = 0.0  # the length by which the average lags behind


class Preconditioned(Identity):
    saved_as, State = "preconditioned", Progress
    reads_gradients, needs_shapes = False, True

    def __init__(self, options: Options) -> None:
        options.refuse("relaxation", 1.0, "whose moves follow the optimizer's rate")
        options.refuse("reg_acc", 0, "which solves no least squares")
        options.refuse("average", False, "which keeps no iterates: use averaged_weights")
        options.refuse("compute_device", None, "which computes where its history is kept")
        if options.safeguard:
            options.refuse("safeguard", None, "which makes no jump that a trial could judge")
        super().__init__(options)
        # Both hold minus a step, which spares a pass and changes no covariance.
        self.needs |= {"step": Vector("wide", is_saved=False), "previous": Vector("compact")}

    def allocate_extras(self, vectors: Vectors) -> Owners:
        return Owners(vectors.shards, _form_of, FLOOR, self.options)

    def resume(self, vectors: Vectors) -> None:
        vectors.extras.dismiss()

    def before(self, step: Step) -> None:
        super().before(step)
        for bucket in step.buckets:
            bucket.store_weights("step")

    def after(self, step: Step) -> None:
        owners: Owners = step.vectors.extras
        if (ready := step.sync(step.ranks, [owners.serve(step.ranks)], reads=False)) is not None:
            if not ready.all():
                owners.appoint(step.ranks, step.warn_once if self.state.steps else None)
            if step.number <= self.options.wait_iterations:
                step.count("waiting", "starting")
            elif not owners.exist:
                step.warn_once(NO_MATRIX_WARNING)
                step.count("no_matrix", "off")
            else:
                with step.phase("precondition"):
                    self._precondition(step, owners)
        if self.stores(step):
            step.run.tally.read()
            self.average_in(step)

    def _precondition(self, step: Step, owners: Owners) -> None:
        vectors, count = step.vectors, self.state.steps + 1
        self.state.steps = count
        views = vectors.weights(), vectors.views("step"), vectors.views("previous")
        _each(torch._foreach_sub_, views[1], views[0])
        if self.stores(step) and step.run.average.count:
            self._measure_straightness(step)
        weights, steps, previous = map(owners.pick, views)
        size = _length(steps)  # which tells whether they are finite
        if count == 1:
            owners.reset()
            _each(torch._foreach_zero_, previous)
        if _learns(count):
            owners.apply(step.ranks, _learn, steps, previous, writes=False)
            # The first lessons change the covariances most.
            if (count % REFRESH_EVERY == 0 or count in (1, 2, 4, 8)) and not owners.refresh():
                step.count("no_basis", "preconditioning")
            owners.back_up(step.ranks)
        if _learns(count + 1):
            _each(torch._foreach_copy_, previous, steps)
        stretch = min(max((self.state.straightness - CROOKED) / (STRAIGHT - CROOKED), 0), 1)
        owners.apply(step.ranks, partial(_correction, stretch), steps)
        _each(torch._foreach_sub_, weights, steps)
        step.publish()
        if size is None or (length := _length(steps)) is None:  # other ranks hold the matrices
            step.count("jump", "preconditioning")
        else:
            step.run.tally.count_later("preconditioning", size.mul_(0).add_(length))

    def _measure_straightness(self, step: Step) -> None:
        """From how far the weights have left their average, and how far they went to get there."""
        squares = np.zeros(2)
        for bucket in step.vectors.filled:
            average, chunks = bucket["average"], bucket.chunks_of_weights()
            norms = [torch.dist(weights.to(average), average[span]) for span, weights in chunks]
            *distances, length = torch.stack([*norms, bucket["step"].norm()]).tolist()
            squares += (
                step.ranks.share(bucket.sharding) * np.array([math.hypot(*distances), length]) ** 2
            )
        distance, length = np.sqrt(step.ranks.all_gather(squares).sum(0)).tolist()
        if 0 < length < math.inf and distance < math.inf:
            path = self.state.path + self.stride * length
            self.state.straightness = distance / path
            self.state.path = path * (1 - step.run.average.weight())


def _learn(factors: Kronecker, steps: Tensor, previous: Tensor) -> None:
    """From steps of length 1, so that no schedule matters."""
    change = _unit(_unit(steps).sub_(_unit(previous)))
    factors.learn(factors.rotate(change), NEW_SHARE)


def _correction(stretch: float, factors: Kronecker, steps: Tensor) -> Tensor:
    """What is added to the steps: 0 for one that is 0 or not finite, or if nothing is known."""
    moves = factors.whiten(steps)
    moves.mul_(steps.sign().abs_())  # what the optimizer holds still stays still
    sizes, whitened = lengths(steps), lengths(moves)
    scales = sizes.div(whitened).mul_(factors.has_learnt)
    if stretch:
        cosines = (moves * steps).sum((1, 2), keepdim=True).div_(sizes).div_(whitened)
        scales.mul_(cosines.clamp_(1 / LONGEST, 1).pow_(-stretch))
    scales.masked_fill_(scales == 0, torch.nan)
    return moves.mul_(scales).sub_(steps).nan_to_num_(0.0, 0.0, 0.0)


def _learns(count: int) -> bool:
    return count < REFRESH_EVERY or count % LEARN_EVERY == 0


def _form_of(shard: Shard) -> Form | None:
    # A straight line in another direction would leave a manifold.
    is_free = getattr(shard.parameter, "manifold", None) is None
    if not is_free or is_flat(shard) or matrix_shape(shard.parameter.shape)[1] == 1:
        return None
    rows, columns = matrix_shape(whole_shape(shard))
    block = partial(even_block, largest=ITS_BLOCK if rows * columns <= SMALL_MATRIX else BLOCK)
    sides = ((rows, columns), (columns, rows))
    return Form(rows, columns, *(block(n) if n <= ASPECT * max(m, 8) else 0 for n, m in sides))


def _unit(matrices: Tensor) -> Tensor:
    return (matrices / lengths(matrices)).nan_to_num_(0.0, 0.0, 0.0)


def _length(tensors: list[Tensor]) -> Tensor | None:
    filled = [tensor for tensor in tensors if tensor.numel()]
    if not filled:
        return None
    return torch.stack([norm.to(filled[0].device) for norm in torch._foreach_norm(filled)]).norm()


def _each(operation: object, *lists: list[Tensor]) -> None:
    """torch's foreach operations refuse empty lists."""
    if lists[0]:
        operation(*lists)  # type: ignore[operator]
