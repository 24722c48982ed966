"""`check_replicas` and `sync_replicas`. A history travels between replicas as a checkpoint."""

import json

import torch

from aadl_dist.checkpoint.ledger import Ledger
from aadl_dist.checkpoint.loading import load
from aadl_dist.checkpoint.saving import save_everything
from aadl_dist.distributed import repair
from aadl_dist.distributed.topology import Topology
from aadl_dist.engine.cycle import Cycle, Phase


@torch.no_grad()
def check(cycle: Cycle) -> None:
    topology = _meet_replicas(cycle, "check_replicas")
    repair.check(cycle.layout, topology, cycle.options.model)


@torch.no_grad()
def sync(cycle: Cycle, ledger: Ledger) -> None:
    topology = _meet_replicas(cycle, "sync_replicas")
    collectives = topology.collectives
    if collectives.alone:
        return
    cycle.check_loaded_history()
    repair.copy_from_first(cycle.layout, topology, cycle.options.model)
    text, entries = save_everything(cycle, ledger)
    entries = list(repair.entries_from_first(cycle.layout, topology, entries))
    # The counters are one run's, while the buffers' averages belong to a pipeline stage.
    average = repair.from_first(collectives, cycle.average.save(), [topology.plain_replicas])
    header = json.loads(repair.from_first(collectives, text, [collectives.ranks]))
    if header["history"]:
        header["history"]["average"]["buffers"] = average["buffers"]
    load(cycle, ledger, json.dumps(header), entries)


def _meet_replicas(cycle: Cycle, caller: str) -> Topology:
    if cycle.options.distributed is False:
        raise RuntimeError(f"{caller} must communicate, but the optimizer has distributed=False")
    if cycle.phase is Phase.STARTING:
        cycle.notice_deepspeed()
    topology = cycle.shake_hands()
    if topology.lone_ranks and not topology.collectives.alone:
        if cycle.phase is Phase.STARTING:
            cycle.replicas.forget_handshake()  # the user may still put it right
        raise RuntimeError(
            f"{caller} cannot tell that ranks {topology.lone_ranks} are replicas of any other: "
            "their weights began unlike all others, as pipeline stages are. Start "
            "replicas from equal weights, as DDP does, or pass local_sgd=True."
        )
    return topology
