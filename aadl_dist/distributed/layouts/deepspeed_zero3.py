"""DeepSpeed's ZeRO 3, whose master shards each join an equal slice of several parameters."""

from typing import Any

import torch
from torch import Tensor

from aadl_dist.distributed.layouts.base import Layout
from aadl_dist.distributed.layouts.deepspeed_zero2 import NOT_THROUGH_THE_ENGINE, Zero2Layout
from aadl_dist.optimizers import HIDDEN_PARAMETERS
from aadl_dist.storage.shards import Flat, Piece


class Zero3Layout(Zero2Layout):
    """The layout of ZeRO 3, where the optimizer's groups hold only the shard being stepped."""

    def __init__(self, plain: Layout, wrapper: Any) -> None:
        super().__init__(plain, wrapper)
        owners = wrapper.sub_group_to_group_id
        HIDDEN_PARAMETERS[self.optimizer] = [
            [master for turn, master in enumerate(self.masters) if owners[turn] == index]
            for index in range(len(self.groups))
        ]

    @staticmethod
    def groups_of(wrapper: Any) -> list[Any]:
        return [p.ds_process_group for group in wrapper.fp16_groups for p in group]

    @staticmethod
    def obstacle(wrapper: Any) -> str | None:
        """Return the name of a mode that bypasses the optimizer's `step` or swaps shards out."""
        if wrapper.swap_optimizer or wrapper.params_in_nvme_and_cpu:
            return "ZeRO 3 and offloading to NVMe"
        if wrapper.offload_optimizer and (
            wrapper.partial_offload != 1 or type(wrapper.optimizer).__name__ == "DeepSpeedCPUAdam"
        ):
            return "ZeRO 3 and offloading to DeepSpeedCPUAdam"
        return "ZenFlow" if getattr(wrapper, "zenflow", False) else None

    @property
    def masters(self) -> list[Tensor]:
        return list(self._wrapper.fp32_partitioned_groups_flat)

    def devices(self) -> set[torch.device]:
        return {p.device for group in self._wrapper.fp16_groups for p in group}

    def flat(self, parameter: Tensor) -> Flat:
        pieces, offset = [], 0
        for weight in self._wrapper.fp16_groups[self._turn(parameter)]:
            size = weight.partition_numel()
            start = min(self.group.rank() * size, weight.ds_numel)
            pieces.append(Piece(weight.ds_shape, start, min(size, weight.ds_numel - start), offset))
            offset += size
        return Flat(pieces, self.group.size(), group=self.group)

    def publish(self) -> None:
        wrapper = self._wrapper
        wrapper._partition_all_parameters()  # or a forward pass would use its gathered copies
        self.publish_from_step()
        # At the end of a step DeepSpeed gathers them, and would take earlier copies for current.
        if wrapper.persistent_parameters and not any(group["params"] for group in self.groups):
            wrapper.persistent_parameters[0].all_gather(wrapper.persistent_parameters)
        wrapper.invalidate_secondary_tensor()

    def publish_from_step(self) -> None:
        for turn in range(len(self.masters)):
            self._wrapper._reassign_or_swap_out_partitioned_parameters(turn)

    def _shown(self) -> Tensor:
        shown = [master for group in self.groups for master in group["params"]]
        if len(shown) != 1:
            raise RuntimeError(NOT_THROUGH_THE_ENGINE)
        return shown[0]
