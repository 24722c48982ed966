"""Whitening the steps of a batch of matrices of one shape. Nothing here waits for a device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from aadl_dist.methods.preconditioner import factor
from aadl_dist.methods.preconditioner.factor import Factor
from aadl_dist.options import Options
from aadl_dist.storage.checksums import bits_of
from aadl_dist.storage.containers import Container
from aadl_dist.storage.matrices import (
    COLUMNS,
    ROWS,
    STACK,
    Matrix,
    lengths,
    sample_of,
    scratch_container,
    unit,
)
from aadl_dist.storage.shards import Shard, real_view

CHANGES = 4  # that the factors learn from at a refresh
STEP_NAMES = [f"step{row}" for row in range(CHANGES)]
CONTAINER_NAMES = ["row_covariance", "column_covariance", "notes", *STEP_NAMES]
ITERATES, ENTRIES = 4, 1024  # that the relaxation samples of each weight
SAMPLES = ITERATES + 3  # with those at the last two refreshes, and at the newest stored iterate
# A loop that writes a weight may be projecting it, and a whitened step would then end at another
# point. So the optimizer's own steps stand, until this many have passed without a write.
PAUSE = 50
SURGE = 3  # a gradient this many times its usual size
# SGD's step grows with the gradient, and at the edge of stability it recovers only by its own
# steps. So it takes a few of those once a gradient is this many times its usual size.
SGD_SURGE, SGD_PAUSE = 2, 5
# Capping the length of rare steps biases the result, as with rare classes in tiny batches. So the
# whitening fades out as outliers grow from the first size to the second, and slowly comes back.
OUTLIERS, OUTLIER_DECAY = (3.0, 6.0), 0.998


class Notes(NamedTuple):
    """Running statistics on the device, each with one number per matrix. All start at 0."""

    checksum: Tensor  # of the weights as the last step left them
    pause: Tensor  # the plain steps that are left; see PAUSE and SGD_PAUSE
    usual_gradient: Tensor  # running means of norms
    usual_step: Tensor
    usual_whitened: Tensor
    outlier: Tensor  # the recent peak of a whitened step's norm, relative to the expected one
    cosine: Tensor  # of successive steps
    surges: Tensor  # steps since the last refresh with a surge, less any free ones


class Plan(NamedTuple):
    """The sizes and containers of one matrix's state. Equal `forms` can share a batch."""

    matrix: Matrix
    forms: tuple[factor.Form, factor.Form, int]  # of both sides, and the sampled entries
    containers: dict[str, Container]

    @classmethod
    def of(cls, matrix: Matrix) -> "Plan":
        """Return the plan for a matrix. Its `Batch` fills the containers."""
        (rows, of_rows), (columns, of_columns) = (factor.plan(matrix, s) for s in (ROWS, COLUMNS))
        notes = scratch_container(matrix, len(Notes._fields), SAMPLES, ENTRIES)
        room = notes.capacity // (matrix.shape[STACK] or 1) - len(Notes._fields)
        entries = max(min(room // SAMPLES, ENTRIES, matrix.shape[ROWS] * matrix.shape[COLUMNS]), 0)
        named = {"row_covariance": of_rows, "column_covariance": of_columns, "notes": notes}
        for name in STEP_NAMES:
            flat = matrix.shard.flat
            named[name] = matrix.container(matrix.shape) if flat else Container.like(matrix.shard)
        return cls(matrix, (rows, columns, entries), {k: c for k, c in named.items() if c})


class Batch:
    """Holds the factors and statistics of matrices of one shape, stacked along the first axis."""

    def __init__(self, plans: Sequence[Plan], options: Options) -> None:
        self.plans, self.matrices = plans, [plan.matrix for plan in plans]
        shard, (stack, *sides) = self.matrices[0][:2]
        self.group, self.sharding, self.size = shard.group, shard.sharding, self.matrices[0].size
        wide = torch.promote_types(shard.dtype, torch.float32)
        self._zero, count = torch.zeros((), dtype=wide, device=shard.device), len(plans) * stack
        *forms, entries = plans[0].forms
        self.rows, self.columns = (Factor(count, form, self._zero) for form in forms)  # type: ignore[arg-type]
        # The changes are kept as they are until the refresh, and not as covariances, because a
        # checkpoint can reshard them. bfloat16 is precise enough to estimate a covariance.
        self._changes = torch.zeros(
            (CHANGES, count, *sides),
            dtype=options.history_dtype or torch.bfloat16,
            device=options.history_device or shard.device,
        )
        numbers = self._zero.new_zeros(count, len(Notes._fields))
        self.notes = Notes(*numbers[:, :, None, None].unbind(1))
        samples = self._zero.new_zeros(count, SAMPLES, entries)
        self.iterates, self._recent = samples[:, :ITERATES], samples[:, ITERATES:-1]
        self._stored = samples[:, -1]
        self._start: Tensor | None = None
        self._kept: float | Tensor = 1.0  # the share of the weights that their decay leaves
        for index, plan in enumerate(plans):
            contents = {
                "row_covariance": [self.rows.covariance],
                "column_covariance": [self.columns.covariance],
                "notes": [numbers, samples],
                **{name: [change] for name, change in zip(STEP_NAMES, self._changes, strict=True)},
            }
            for name, container in plan.containers.items():
                container.contents.extend(t.narrow(0, index * stack, stack) for t in contents[name])

    def remember_start(self, decay: float | Tensor, follows_iterate: bool) -> Tensor:
        """Copy the weights before the optimizer steps, and return the norms of the gradients."""
        weights, gradients = self._weights(), self._stack(_dense_gradient)
        self._notice_writes(weights, follows_iterate)
        # 0 / 0 marks the entries without a gradient, which stay as the optimizer leaves them.
        self._start, self._kept = torch.addcdiv(weights, self._zero, gradients), 1 - decay
        return lengths(gradients)

    def notice_surges(self, size: Tensor, is_starting: bool, is_adaptive: bool) -> Tensor:
        """Return each matrix's vote: 1 if its gradient surges, -1 if not, and 0 if it has none.

        A surge hardly raises the usual size. But at the start growth is no surge: behind a layer
        that begins at 0, gradients grow a thousandfold.
        """
        usual, size = self.notes.usual_gradient, size.nan_to_num_(0.0, 0.0, 0.0)
        earlier = usual.maximum(size) if is_starting else torch.where(usual > 0, usual, size)
        torch.lerp(earlier, torch.minimum(size, 2 * earlier), 0.05 * size.sign(), out=usual)
        if not is_adaptive:
            self.notes.pause.clamp_(min=SGD_PAUSE * (size > SGD_SURGE * earlier))
        return (size - SURGE * earlier).sign_().mul_(size.sign())

    def _notice_writes(self, weights: Tensor, follows_iterate: bool) -> None:
        """Pause the matrices that the loop has written since the last step.

        A write after a stored iterate may be an outer step, as in a hand-written DiLoCo, which is
        harmless. Unlike a clamp, a mask or a cap on a norm, that makes some entries grow.
        """
        known = self.notes.checksum
        is_written = (_checksums(weights) != known) & (known != 0)
        if follows_iterate:
            growth = self._sample(weights).abs() - self._stored.abs()
            is_written &= ((growth < 0).any(1) & ~(growth > 0).any(1)).view_as(is_written)
        self.notes.pause.sub_(1).clamp_(min=0).masked_fill_(is_written, PAUSE)

    def note_weights(self, is_iterate: bool) -> None:
        """Record the checksums of the weights, and a sample of them if they are an iterate."""
        self._start, weights = None, self._weights()
        self.notes.checksum.copy_(_checksums(weights))
        if is_iterate:
            self._stored.copy_(self._sample(weights))

    def take_step(self, overflow: Tensor | None) -> Tensor | None:
        """Return the optimizer's step without its weight decay, or None if it had no gradients."""
        start, self._start = self._start, None
        if start is None:
            return None
        if isinstance(self._kept, Tensor):  # a learning rate that lives on the device
            start, self._kept = start.mul_(self._kept), 1.0
        step = torch.sub(self._weights(), start, alpha=self._kept, out=start)
        step.nan_to_num_(0.0, 0.0, 0.0)
        return step if overflow is None else step.mul_(overflow.to(step.device) == 0)

    def record(self, step: Tensor, row: int, is_second: bool) -> None:
        """Keep the first of two successive steps, and then the change between them.

        A change has no mean, so a steady direction is not whitened away.
        """
        direction = unit(step)
        if is_second:
            previous = self._changes[row].to(direction)
            cosine = torch.linalg.vecdot(direction.flatten(1), previous.flatten(1))
            self.notes.cosine.lerp_(cosine.view(-1, 1, 1), 0.4)
            direction.sub_(previous)
        self._changes[row].copy_(direction)

    def learn(self, changes: int) -> None:
        """Update both covariances from this many recorded changes.

        Each side sees the changes after whitening by the other. Otherwise a few directions of high
        variance would dominate both.
        """
        for row in reversed(range(changes)):  # the oldest first
            change = self._changes[row].to(self._zero)
            self.rows.learn(self.columns.whiten(change.mT).mT)
            self.columns.learn(self.rows.whiten(change).mT)

    def correct(self, step: Tensor, relaxation: Tensor) -> Tensor:
        """Replace the optimizer's step by the whitened one. Return the difference.

        Wherever the lengths are 0 or not finite, the optimizer's step stands.
        """
        whitened = self.rows.whiten(self.columns.whiten(step.mT).mT)
        whitened = step.sign().abs_().mul_(whitened)
        scale, trust = self._scale(lengths(step), lengths(whitened))
        scale.mul_(relaxation).mul_(trust).nan_to_num_(0.0, 0.0, 0.0)
        difference = whitened.mul_(scale).addcmul_(step, trust.mul_(scale.sign()), value=-1)
        targets = [matrix.target(real_view(matrix.shard.parameter)) for matrix in self.matrices]
        parts = zip(difference.chunk(len(targets)), targets, strict=True)
        torch._foreach_add_(targets, [part.reshape(target.shape) for part, target in parts])
        return difference

    def _scale(self, length: Tensor, whitened_length: Tensor) -> tuple[Tensor, Tensor]:
        """Return the factor on each whitened step, and the share of the step that it replaces."""
        notes, ratio = self.notes, length / whitened_length
        excess = (notes.usual_step / notes.usual_whitened).div_(ratio).nan_to_num_(0.0, 0.0)
        torch.maximum(notes.outlier * OUTLIER_DECAY, excess, out=notes.outlier)
        trust = (OUTLIERS[1] - notes.outlier).div_(OUTLIERS[1] - OUTLIERS[0]).clamp_(0, 1)
        weight = notes.usual_whitened.sign().mul_(-0.9).add_(1)  # 1 for the first, and then 0.1
        notes.usual_step.lerp_(length.nan_to_num_(0.0, 0.0), weight)
        notes.usual_whitened.lerp_(whitened_length.nan_to_num_(0.0, 0.0), weight)
        # The usual ratio, but never a longer step than the optimizer's: unsteady runs diverge.
        scale = torch.minimum(notes.usual_step / notes.usual_whitened, ratio)
        return scale, trust.masked_fill_(notes.pause > 0, 0)

    def sample_weights(self, is_iterate: bool) -> Tensor:
        """Sample the weights at a refresh, and return the samples of the last three refreshes.

        If `is_iterate`, the sample also displaces the oldest of the relaxation's iterates.
        """
        recent = torch.cat([self._recent, self._sample(self._weights())[:, None]], 1)
        self._recent.copy_(recent[:, 1:])
        if is_iterate:
            self.iterates.copy_(torch.cat([self.iterates[:, 1:], recent[:, -1:]], 1))
        return recent

    def _sample(self, weights: Tensor) -> Tensor:
        return sample_of(weights, self.iterates.shape[2])

    def _weights(self) -> Tensor:
        return self._stack(lambda shard: real_view(shard.parameter))

    def _stack(self, tensor_of: Callable[[Shard], Tensor]) -> Tensor:
        """Return one tensor per matrix, stacked and in float32 or wider. It may alias them."""
        parts = [matrix.view(tensor_of(matrix.shard)) for matrix in self.matrices]
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).to(self._zero.dtype)


def _checksums(weights: Tensor) -> Tensor:
    """Return a nonzero checksum of the bits of each matrix."""
    sums = bits_of(weights).view(len(weights), 1, -1).sum(2, keepdim=True, dtype=torch.int32)
    low, high = sums.view(torch.int16).float().split(1, 2)
    return torch.add(high, low, alpha=251).add_(0.5)  # exact in float32, and never 0


def can_be_saved(matrix: Matrix) -> bool:
    """Return whether its `Notes` fit a checkpoint, which may allow only one number per weight."""
    flat = matrix.shard.flat
    return not (flat and flat.is_rigid) or matrix.size >= len(Notes._fields)


def has_dense_gradient(shard: Shard) -> bool:
    """Return whether a shard has a gradient that is neither sparse nor a partial sum.

    Replicas must agree on which entries are 0, and the terms of a partial sum need not.
    """
    gradient = shard.parameter.grad
    if gradient is None:
        return shard.has_gradient
    return gradient.layout == torch.strided and not shard.has_partial_gradient


def _dense_gradient(shard: Shard) -> Tensor:
    if has_dense_gradient(shard):
        return shard.gradient()
    return torch.zeros(shard.shape, dtype=shard.dtype, device=shard.device)
