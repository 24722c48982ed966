"""The public functions: `accelerate`, and those that act on an accelerated optimizer."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from aadl_dist import attach
from aadl_dist.checkpoint import transfer
from aadl_dist.engine.reporting import stats_of
from aadl_dist.methods.preconditioner.eligibility import choice_of
from aadl_dist.methods.presets import refuse_unused
from aadl_dist.options import Options, check_limits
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
    """Accelerate an optimizer in place, and return it.

    The training loop stays the same, and the optimizer keeps its class, hooks, schedulers and
    checkpoints. By default, the steps are preconditioned while the gradients are noisy, as on
    mini-batches. While the path is smooth, Anderson acceleration extrapolates from recent iterates
    instead; such a move is called a jump. Numerical trouble skips a jump, and is counted in
    :func:`stats`.

    If a process group exists, every rank must call this function with the same options, and all
    ranks must step together.

    Args:
        optimizer: Any ``torch.optim.Optimizer`` except LBFGS, sharded or not, or the wrapper that
            Accelerate, DeepSpeed or Lightning has put round one.
        acceleration_type: The method.

            - ``"auto"`` preconditions under noise, and makes safeguarded Anderson jumps on a
              smooth path. It tests the gradients from time to time to tell which applies.
            - ``"preconditioned"`` always preconditions: it whitens the optimizer's step on each
              weight matrix, and lengthens it while that helps. It is meant for mini-batches.
            - ``"quasi_newton"`` replaces the optimizer's steps by BFGS with a line search. It
              needs a deterministic loss.
            - ``"anderson"`` and ``"anderson_normal_equation"`` are classical Anderson
              acceleration, solved by QR factorization and by the normal equations.
            - ``"outer_nesterov"`` takes an outer step with Nesterov momentum at each sync. Under
              local SGD this is DiLoCo.
            - ``"identity"`` leaves the steps as they are, and only keeps the running average for
              :func:`averaged_weights`.

        relaxation: The mixing parameter β of classical Anderson acceleration. Under ``"auto"`` it
            scales the jumps, but not the preconditioned steps. It must be in (0, 100].
        wait_iterations: The number of initial steps that are left to the plain optimizer.
        history_depth: The number of iterates in the history, from 3 (4 under ``"auto"``) to 500.
            Each takes about two copies of this rank's weights.
        store_each_nth: The sampling interval: the number of steps between stored iterates. The
            default is 10, or ``1 / (1 - momentum)`` if that is larger.
        frequency: The number of steps between attempts to jump. By default there is an attempt at
            every stored iterate.
        reg_acc: The weight of the Tikhonov regularization in classical Anderson acceleration.
        average: Whether to use AADL's moving average, which overwrites noisy weights with their
            recent mean. :func:`averaged_weights` gives that gain without slowing the training.
        history_device: The device that holds the history. By default it is each parameter's own.
        compute_device: The device that computes the inner products of Anderson's history. By
            default it is the one that holds the history.
        distributed: With ``None``, the ranks cooperate if a process group exists. ``True`` does
            the same, and also switches local SGD on if the replicas turn out to differ. With
            ``False``, this optimizer never communicates.
        sync_frequency: The number of attempts between syncs, at which the ranks exchange their
            summaries and jump together. Under local SGD, a sync also averages the replicas.
        precondition: Whether to precondition the optimizer's steps. ``None`` leaves the choice to
            the method: ``"auto"`` and ``"preconditioned"`` do, and the others do not.
            ``"quasi_newton"`` refuses ``True``. Only the steps of known optimizers, such as SGD,
            Adam and RMSprop, are preconditioned. A parameter group may set its own key
            ``"precondition"``: ``False`` exempts the group, and ``True`` vouches that the step of
            an unknown optimizer is a direction plus a weight decay.
        safeguard: How to check that a jump lowers the loss; it is undone otherwise. A callable
            returns the loss, and runs under ``no_grad`` unless it needs autograd. ``True`` uses
            the closure that is passed to ``step``. With ``None``, only classical Anderson
            acceleration checks, and only if there is a closure. ``False`` disables both the check
            and the trust radius. Preconditioned steps are never checked.
        model: The module that is being trained. It lets :func:`averaged_weights`,
            :func:`check_replicas` and :func:`sync_replicas` cover buffers, such as the running
            statistics of BatchNorm.
        process_group: The ranks that train this model. The default is the optimizer's own group
            if it has one, and otherwise all ranks.
        local_sgd: Whether the replicas take their own steps and are averaged at each sync. By
            default this is so under ``PostLocalSGDOptimizer``; see also ``distributed``.
        history_dtype: The dtype of the stored differences: bfloat16, float32 or float64. The
            default is bfloat16 for the steps that the preconditioner keeps. For other history it
            is float32, or the weights' dtype if that is wider.
        save_history: Whether ``state_dict()`` includes the history. Without it, checkpoints are
            smaller, but the history restarts when one is loaded.
        outer_lr: The outer learning rate of ``"outer_nesterov"``, at most 100. The default is 0.7
            under local SGD, and otherwise 0.6.
        outer_momentum: The outer momentum, less than 1. The default is 0.9 under local SGD, and
            otherwise 0.5. If neither of the two is given, local SGD begins with plain averaging
            and warms up to these values.
        tolerance: The relative step tolerance of ``"quasi_newton"``, at most 1. The run has
            converged when no step larger than ``tolerance * (abs(w) + lr)`` lowers the loss. The
            default is twice the rounding error of the weights.
        dense_limit: The largest number of weights ``n`` for which ``"quasi_newton"`` keeps a dense
            inverse Hessian, which takes ``4 n²`` bytes of host memory on each rank. The default
            is 1500, and the maximum is 16,000.

    Returns:
        The same object that was passed as ``optimizer``.

    Raises:
        TypeError: An option has the wrong type, or the optimizer's class is not supported.
        ValueError: An option is out of range, the optimizer is already accelerated, or its
            configuration is not supported. It is also raised for an option that has no effect
            with the chosen method, except that ``"identity"`` accepts AADL's arguments. After
            either error, the optimizer is unchanged.

    Example:
        >>> import torch
        >>> from aadl_dist import accelerate
        >>> model = torch.nn.Linear(8, 4)
        >>> optimizer = accelerate(torch.optim.AdamW(model.parameters(), lr=1e-2))
        >>> for _ in range(100):
        ...     optimizer.zero_grad()
        ...     model(torch.randn(16, 8)).square().mean().backward()
        ...     optimizer.step()
    """
    arguments = dict(locals())
    inner, wrappers = attach.unwrap(arguments.pop("optimizer"))
    options = Options(**arguments)
    check_limits(options.as_dict())
    refuse_unused(options)
    for group in inner.param_groups:
        choice_of(group)
    if attach.attachment_of(inner) is not None:
        raise ValueError(
            "this optimizer is already accelerated: call remove_acceleration(optimizer) first"
        )
    attach.Attachment(inner, options, wrappers)
    attach.refresh_cached_step(optimizer)
    return optimizer


def distributed_accelerate(optimizer: OptimizerT, **options: Any) -> OptimizerT:
    """Accelerate an optimizer with ``distributed=True``, and return it.

    Replicas that turn out to differ are then trained by local SGD. Under DDP, FSDP or ZeRO,
    :func:`accelerate` is enough.

    Args:
        optimizer: The optimizer to accelerate in place.
        **options: The other options of :func:`accelerate`.

    Returns:
        The same object that was passed as ``optimizer``.

    Raises:
        TypeError: As for :func:`accelerate`.
        ValueError: As for :func:`accelerate`.

    Example:
        >>> optimizer = distributed_accelerate(torch.optim.SGD(model.parameters(), lr=0.1))
    """
    return accelerate(optimizer, distributed=True, **options)


def remove_acceleration(optimizer: OptimizerT) -> OptimizerT:
    """Undo :func:`accelerate` in place, free the history, and return the optimizer.

    Under ``"quasi_newton"``, the weights become the last accepted point. If that method runs with
    ZeRO, OSS or DeepSpeed, every rank must call this function.

    Args:
        optimizer: Any optimizer. One that is not accelerated is left as it is.

    Returns:
        The same object that was passed as ``optimizer``.

    Raises:
        TypeError: The argument is not an optimizer.

    Example:
        >>> optimizer = accelerate(remove_acceleration(optimizer), "identity")
    """
    inner, _ = attach.unwrap(optimizer)
    if (attachment := attach.attachment_of(inner)) is not None:
        attachment.run.finish()
        attachment.remove(inner)
        attach.refresh_cached_step(optimizer)
    return optimizer


def reset_history(optimizer: Optimizer) -> None:
    """Discard the stored iterates and their running average.

    Call it after overwriting the weights. A single process then behaves as if it had just been
    accelerated, except that :func:`stats` keeps counting. With several ranks, the schedule and the
    preconditioner are kept, so one rank may call it alone; the others follow at the next sync.

    Args:
        optimizer: An accelerated optimizer.

    Raises:
        ValueError: The optimizer is not accelerated.

    Example:
        >>> model.reset_parameters()
        >>> reset_history(optimizer)
    """
    _attachment(optimizer).run.reset()


def stats(optimizer: Optimizer) -> Stats:
    """Return what the acceleration has done so far on this rank. It does not communicate.

    Args:
        optimizer: An accelerated optimizer.

    Returns:
        A snapshot of the counters. Print it for an explanation, or pass the result of its
        ``as_metrics()`` to a logger.

    Raises:
        ValueError: The optimizer is not accelerated.

    Example:
        >>> summary = str(stats(optimizer))
        >>> metrics = stats(optimizer).as_metrics()
    """
    return stats_of(_attachment(optimizer).run)


def averaged_weights(optimizer: Optimizer) -> AbstractContextManager[None]:
    """Return a context manager in which the model holds the running average of its weights.

    Use it to evaluate or save the model. Under ``"quasi_newton"``, the model holds the last
    accepted point instead. A checkpoint that is saved inside the block has the averaged weights in
    the model's state dict, and still resumes training from the raw ones. Under ZeRO, OSS and
    DeepSpeed, every rank must enter the block.

    Args:
        optimizer: An accelerated optimizer.

    Returns:
        A context manager. Leaving it restores the weights bitwise, also after an exception.

    Raises:
        ValueError: The optimizer is not accelerated.
        RuntimeError: ``optimizer.step()`` is called inside the block.

    Example:
        >>> with averaged_weights(optimizer), torch.no_grad():
        ...     predictions = model(torch.randn(16, 8))
    """
    return _attachment(optimizer).run.averaged_weights()


def check_replicas(optimizer: Optimizer) -> None:
    """Check that all replicas have bitwise equal parameters, optimizer state and buffers.

    Every rank must call it. Buffers are compared only if :func:`accelerate` was given ``model``.

    Args:
        optimizer: An accelerated optimizer.

    Raises:
        ValueError: The optimizer is not accelerated.
        RuntimeError: The replicas differ. It is raised on every rank, and names the first
            difference. It is also raised under ``distributed=False``, and if the ranks did not
            start from equal weights, so that they are not known to be replicas.

    Example:
        >>> check_replicas(optimizer)
    """
    transfer.check(_attachment(optimizer).run)


def sync_replicas(optimizer: Optimizer, *, mean: bool = False) -> None:
    """Copy the first replica's parameters, optimizer state, buffers and history to the others.

    Every rank must call it. Buffers are copied only if :func:`accelerate` was given ``model``. In
    a single process it does nothing.

    Args:
        optimizer: An accelerated optimizer.
        mean: Whether to average the replicas' parameters and running statistics first. Use it to
            end a run of local SGD between two syncs.

    Raises:
        ValueError: The optimizer is not accelerated, or ``mean`` is set without local SGD.
        RuntimeError: The optimizer has ``distributed=False``, or the ranks did not start from
            equal weights, so that they may hold different parts of a model. Nothing is copied.

    Example:
        >>> sync_replicas(optimizer, mean=True)
    """
    attachment = _attachment(optimizer)
    transfer.sync(attachment.run, attachment.ledger, mean)


def _attachment(optimizer: Optimizer) -> attach.Attachment:
    attachment = attach.attachment_of(attach.unwrap(optimizer)[0])
    if attachment is None:
        raise ValueError("this optimizer is not accelerated: call accelerate(optimizer) first")
    return attachment
