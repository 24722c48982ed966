"""DeepSpeed's ZeRO 1 and 2, which give their client optimizer one flat master shard per group."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from aadl_dist.distributed.layouts.base import Layout, Sharding, Update
from aadl_dist.storage.shards import Flat, Piece

NOT_THROUGH_THE_ENGINE = (
    "DeepSpeed has taken this optimizer over, so call engine.step() and not its own step(). If you "
    "did, do not replace its param_groups after accelerate()."
)


class Zero2Layout(Layout):
    """Joins DeepSpeed's calls of `step`, one for each master shard, into one update.

    For those calls, the layout is itself the `Update`, and passes them on to the engine's.
    """

    can_be_copied = False
    publishes_together = has_master_weights = True
    loads_past_hooks = True  # a universal checkpoint is written straight into the groups

    def __init__(self, plain: Layout, wrapper: Any) -> None:
        super().__init__(plain.optimizer, None)
        self._wrapper, self.groups = weakref.proxy(wrapper), plain.groups
        self._update: Update | None = None
        self._gradients: list[Tensor | None] = []

    @staticmethod
    def groups_of(wrapper: Any) -> list[Any]:
        """Return the process groups over which it shards."""
        return list(wrapper.real_dp_process_group)

    @staticmethod
    def obstacle(wrapper: Any) -> str | None:
        """Return the name of a mode of this stage that is not supported."""
        return None

    @property
    def masters(self) -> list[Tensor]:
        """The float32 master shards, in the order in which they are stepped."""
        return list(self._wrapper.single_partition_of_fp32_groups)

    @property
    def group(self) -> Any:
        return self._wrapper.dp_process_group

    def devices(self) -> set[torch.device]:
        """Return the model's devices. With offloading, the master shards are elsewhere."""
        return {flat.device for flat in self._wrapper.bit16_groups_flat}

    def shardings(self, tensors: list[Tensor]) -> dict[int, Sharding]:
        across = Sharding.across(self.group)
        masters = {id(m): replace(across, turn=turn) for turn, m in enumerate(self.masters)}
        return {key: masters.get(key, other) for key, other in super().shardings(tensors).items()}

    def flat(self, parameter: Tensor) -> Flat:
        pieces = []
        for weight in self._wrapper.bit16_groups[self._turn(parameter)]:
            if (fragment := weight._hp_mapping) is not None:
                inside, offset = fragment.lp_fragment_address, fragment.hp_fragment_address.start
                pieces.append(Piece(weight.shape, inside.start, inside.numel, offset))
        return Flat(pieces, self.group.size())

    def publish(self) -> None:
        self._wrapper.update_lp_params()

    def publish_from_step(self) -> None:
        """Copy the earlier master shards into the model's partitions again.

        DeepSpeed has copied them already. It goes on to copy the last one, and to gather them all.
        """
        partitions = self._wrapper.parallel_partitioned_bit16_groups
        for parts, master in zip(partitions, self.masters[:-1], strict=False):
            parts[self.group.rank()].data.copy_(master.data)

    def begin_step(self, begin: Callable[[], Update | None]) -> Update | None:
        master = self._shown()
        if not self._turn(master):
            with self._all_groups():
                self._update, self._gradients = begin(), []
        if self._update is None:
            return None
        self._gradients.append(master.grad)  # DeepSpeed drops it before it steps the next
        return self

    def before(self, loss: Any, turn: int | None = None, is_last: bool = True) -> None:
        assert self._update is not None
        with self._all_groups():
            done = len(self._gradients)
            self._update.before(loss, done - 1, done == len(self.masters))

    def after(self) -> None:
        """End the update after the last master shard, with all gradients back in place."""
        if self._update is None or len(self._gradients) < len(self.masters):
            return
        update, gradients = self._update, self._gradients
        self._update, self._gradients = None, []
        with self._all_groups(), ExitStack() as restore:
            restore.callback(update.clean_up)
            for master, gradient in zip(self.masters, gradients, strict=True):
                restore.callback(setattr, master, "grad", master.grad)
                master.grad = gradient
            update.after()

    def clean_up(self) -> None:
        if self._update is not None:
            self._update.clean_up()

    def _turn(self, master: Tensor) -> int:
        return next(turn for turn, each in enumerate(self.masters) if each is master)

    def _shown(self) -> Tensor:
        """Return the master shard that this call of `step` is for."""
        shown = self.optimizer.param_groups
        if shown is self.groups or not any(group is shown[0] for group in self.groups):
            raise RuntimeError(NOT_THROUGH_THE_ENGINE)
        return shown[0]["params"][0]

    @contextmanager
    def _all_groups(self) -> Iterator[None]:
        """Give the optimizer all its groups for the length of the block.

        After an exception it keeps them, because DeepSpeed would not put them back.
        """
        shown, self.optimizer.param_groups = self.optimizer.param_groups, self.groups
        yield
        self.optimizer.param_groups = shown
