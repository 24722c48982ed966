"""`accelerate` and its companions."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from aadl_dist import attach
from aadl_dist.checkpoint import transfer
from aadl_dist.engine.reporting import stats_of
from aadl_dist.methods.presets import refuse_unused
from aadl_dist.options import Options
from aadl_dist.report import Stats

OptimizerT = TypeVar("OptimizerT", bound=Optimizer)


def accelerate(
    optimizer: OptimizerT,
    acceleration_type: str = "auto",
    relaxation: float = 1.0,
    wait_iterations: int = 0,
    history_depth: int = 6,
    store_each_nth: int | None = None,
    frequency: int | None = None,
    reg_acc: float = 0.0,
    average: bool = False,
    history_device: torch.device | str | int | None = None,
    compute_device: torch.device | str | int | None = None,
    distributed: bool | None = None,
    sync_frequency: int = 1,
    *,
    precondition: bool | None = None,
    safeguard: bool | Callable[[], Any] | None = None,
    model: torch.nn.Module | None = None,
    process_group: "torch.distributed.ProcessGroup | None" = None,
    local_sgd: bool | None = None,
    history_dtype: torch.dtype | None = None,
    save_history: bool = True,
    outer_lr: float | None = None,
    outer_momentum: float | None = None,
    tolerance: float | None = None,
    dense_limit: int | None = None,
) -> OptimizerT:
    """Add Anderson acceleration to `optimizer`, in place, and return it.

    Numerical trouble skips a jump and is counted in `stats`. If a process group exists, every rank
    must call this with the same options, and step together.

    Args:
        optimizer: Any optimizer but LBFGS, sharded or not.
        acceleration_type: "auto" jumps only where that is likely to pay. "anderson" and
            "anderson_normal_equation" always take the textbook step, by QR or by the Gram matrix.
            "preconditioned" gives each step a better direction, on mini-batches. "quasi_newton"
            takes every step itself, on a deterministic loss. "outer_nesterov" takes an outer step
            at each sync. "identity" never jumps, and keeps only the average.
        relaxation: The textbook step's β. Under "auto" it scales the jump. At most 100.
        wait_iterations: No jump until more steps than this have been taken.
        history_depth: Iterates kept, at most 500. Each takes two copies of the local shard.
        store_each_nth: The stride, in steps. None: 10, or 1 / (1 - momentum) if that is more.
        frequency: Steps between attempts to jump. None: every stride.
        reg_acc: The textbook step's Tikhonov weight.
        average: AADL's moving average, which replaces noisy weights by their recent mean.
            `averaged_weights` gives the gain without slowing the run.
        history_device: Where the history is kept. None: beside each parameter.
        compute_device: Where its inner products run. None: where it is kept.
        distributed: None: cooperate if a process group exists. False: never communicate.
            True: as None, and replicas found to train apart switch `local_sgd` on.
        sync_frequency: Ranks exchange summaries, and jump, at every k-th attempt.
        safeguard: Keep a jump only if the loss falls. A callable returns the loss, under
            no_grad unless it needs autograd; True uses the closure of `step`. None: no trial, but
            the textbook types use a closure if there is one. False: no trial and no trust radius.
        model: Lets `averaged_weights`, `check_replicas` and `sync_replicas` cover buffers.
        process_group: The ranks that train this model. None: the optimizer's group, or all.
        local_sgd: Ranks hold copies that train apart, and each sync averages them.
        history_dtype: The dtype of stored differences. None: float32 or wider.
        save_history: False keeps the history out of `state_dict`; it then restarts on resume.
        outer_lr: The rate of "outer_nesterov". None: 0.7 under local SGD, and otherwise 0.6.
        outer_momentum: Its momentum. None: 0.9 under local SGD, after a warm-up, and else 0.5.
        tolerance: "quasi_newton" has converged when no move of more than this share of an entry's
            size plus its group's rate helps. None: the weights' rounding.
        dense_limit: "quasi_newton" keeps a whole inverse Hessian, of 4 n² bytes on each rank's
            host, for up to this many weights. None: 1500.

    Raises:
        TypeError, ValueError: An option is bad, or the optimizer is unsupported or already
            accelerated. The optimizer is then unchanged.
    """
    arguments = dict(locals())
    inner, wrappers = attach.unwrap(arguments.pop("optimizer"))
    options = Options(**arguments)
    options.check_limits()
    refuse_unused(options)
    if attach.attachment_of(inner) is not None:
        raise ValueError(
            "this optimizer is already accelerated: call remove_acceleration(optimizer) first"
        )
    attach.Attachment(inner, options, wrappers)
    attach.refresh_cached_step(optimizer)
    return optimizer


def distributed_accelerate(optimizer: OptimizerT, **options: Any) -> OptimizerT:
    """`accelerate(optimizer, distributed=True, **options)`."""
    return accelerate(optimizer, distributed=True, **options)


def remove_acceleration(optimizer: OptimizerT) -> OptimizerT:
    """Free the history and return the plain optimizer. One that is plain already is left alone.

    Under "quasi_newton" the weights become the last accepted point. With ZeRO, OSS or DeepSpeed,
    every rank must then call it.
    """
    inner, _ = attach.unwrap(optimizer)
    if (attachment := attach.attachment_of(inner)) is not None:
        attachment.run.finish()
        attachment.remove(inner)
        attach.refresh_cached_step(optimizer)
    return optimizer


def reset_history(optimizer: Optimizer) -> None:
    """Forget the stored iterates and their average, as after rewriting the weights.

    One process then behaves as if newly accelerated. Across ranks the schedule stays, so that one
    of them may call it alone.
    """
    _attachment(optimizer).run.reset()


def stats(optimizer: Optimizer) -> Stats:
    """This rank's counters; print them for a verdict. It does not communicate."""
    return stats_of(_attachment(optimizer).run)


def averaged_weights(optimizer: Optimizer) -> AbstractContextManager[None]:
    """A block in which the model holds the running average of its weights, up to the last step.

    Leaving it restores the weights bitwise, also on an exception, and stepping inside it is an
    error. Under ZeRO, OSS and DeepSpeed, every rank must enter it. A checkpoint saved inside it
    has the averaged weights in the model's part, and resumes from the raw ones.
    """
    return _attachment(optimizer).run.averaged_weights()


def check_replicas(optimizer: Optimizer) -> None:
    """Compare the replicas' parameters, optimizer state and buffers. Every rank must call it.

    Raises:
        RuntimeError: On every rank, naming the first that differs.
    """
    transfer.check(_attachment(optimizer).run)


def sync_replicas(optimizer: Optimizer, *, mean: bool = False) -> None:
    """Copy parameters, optimizer state, buffers and history from each first replica to the rest.

    Every rank must call it.

    Args:
        mean: Under local SGD, take the replicas' mean of the parameters and of the running
            statistics, as a sync would. That is how a run ends between two syncs.

    Raises:
        ValueError: `mean` is asked for, but the ranks do not train apart.
        RuntimeError: The ranks did not begin equal, so they may hold distinct parts. Nothing is
            copied.
    """
    attachment = _attachment(optimizer)
    transfer.sync(attachment.run, attachment.ledger, mean)


def _attachment(optimizer: Optimizer) -> attach.Attachment:
    attachment = attach.attachment_of(attach.unwrap(optimizer)[0])
    if attachment is None:
        raise ValueError("this optimizer is not accelerated: call accelerate(optimizer) first")
    return attachment
