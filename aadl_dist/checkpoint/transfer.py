"""Implements `check_replicas` and `sync_replicas`, which sends the history as a checkpoint."""

import json

import torch

from aadl_dist.checkpoint.buffers import as_text
from aadl_dist.checkpoint.ledger import Ledger
from aadl_dist.checkpoint.loading import load
from aadl_dist.checkpoint.saving import save_everything
from aadl_dist.distributed import repair
from aadl_dist.distributed.topology import Topology
from aadl_dist.engine.buffers import statistics_of
from aadl_dist.engine.local_sgd import average_replicas
from aadl_dist.engine.run import Phase, Run
from aadl_dist.optimizers import parameters_of


@torch.no_grad()
def check(run: Run) -> None:
    """Raise RuntimeError on every rank if the replicas differ."""
    topology = _meet_replicas(run, "check_replicas")
    repair.check(run.layout, topology, run.options.model)


@torch.no_grad()
def sync(run: Run, ledger: Ledger, takes_mean: bool) -> None:
    """Make all replicas equal to the first, after averaging them if `takes_mean` is set."""
    topology = _meet_replicas(run, "sync_replicas")
    collectives = topology.collectives
    if collectives.alone:
        return
    run.finish_resuming()
    if takes_mean:
        _take_mean(run)
    repair.copy_from_first(run.layout, topology, run.options.model)
    text, entries = save_everything(run, ledger)
    entries = list(repair.entries_from_first(run.layout, topology, entries))
    # The counters are one run's, while the buffers' averages belong to a pipeline stage.
    statistics = repair.from_first(
        collectives, as_text(run.average.statistics), [topology.plain_replicas]
    )
    header = json.loads(repair.from_first(collectives, text, [collectives.ranks]))
    if header["history"]:
        header["history"]["statistics"] = statistics
    load(run, ledger, json.dumps(header), entries)


def _take_mean(run: Run) -> None:
    """Replace the weights and running statistics by their means over the replicas."""
    if not run.replicas.is_local_sgd:
        raise ValueError("mean must be False unless the replicas use local SGD (local_sgd=True)")
    run.memory.note_frozen(run.layout)
    vectors, mean = run.open_vectors(run.clock.steps), run.replicas.topology.counterparts.mean
    run.monitor.watch(parameters_of(run.layout.local_optimizer))  # this write is our own
    average_replicas(vectors, run.layout, run.replicas.topology)
    run.layout.publish()
    for _, statistic in sorted(statistics_of(run.options.model).items()):
        statistic.copy_(mean(statistic))
    run.average.update(vectors, run.average.weight(run.learning_rate_share()), None)


def _meet_replicas(run: Run, caller: str) -> Topology:
    """Wait until all ranks have called `caller`, and return their topology."""
    if run.options.distributed is False:
        raise RuntimeError(f"{caller} must communicate, but the optimizer has distributed=False")
    if run.phase is Phase.STARTING:
        run.notice_takeover()
    topology = run.shake_hands()
    if topology.lone_ranks and not topology.collectives.alone:
        if run.phase is Phase.STARTING:
            run.replicas.forget_handshake()  # the user may still put it right
        raise RuntimeError(
            f"{caller} cannot tell that ranks {topology.lone_ranks} are replicas of any other: "
            "their initial weights differed from all others, as those of pipeline stages do. Start "
            "replicas from equal weights, as DDP does, or pass local_sgd=True."
        )
    topology.collectives.announce(caller)
    topology.collectives.all_gather([])
    return topology
