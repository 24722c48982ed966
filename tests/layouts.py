"""One way to build the test problem per layout. All should train as one process does."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fairscale.nn import ShardedDataParallel
from fairscale.optim import OSS
from problems import Run, flat, network, regression
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

ADAM = {"lr": 0.002, "betas": (0.5, 0.999)}
STEPS = 16


def adam(parameters):
    return torch.optim.Adam(parameters, **ADAM)


def my_data(group=None):
    return regression(part=dist.get_rank(group), parts=dist.get_world_size(group))


def grid(*names):
    return init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=names)


def ddp(model):
    return DistributedDataParallel(model), adam, my_data()


def zero(model):
    def make(parameters):
        return ZeroRedundancyOptimizer(parameters, torch.optim.Adam, **ADAM)

    return DistributedDataParallel(model), make, my_data()


def oss(model):
    optimizer = OSS(model.parameters(), torch.optim.Adam, **ADAM)
    return ShardedDataParallel(model, optimizer, reduce_buffer_size=0), optimizer, my_data()


def fsdp2(model, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh, reshard_after_forward=False)
    return fully_shard(model, mesh=mesh), adam, my_data()


def hsdp(model):
    return fsdp2(model, grid("replicate", "shard"))


def split_layers(model, mesh):
    """The last layer stays a plain tensor beside the DTensors."""
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def tensor_parallel(model):
    """Pairs of ranks split the layers. Further pairs are replicas that no mesh declares."""
    return split_layers(model, grid("copies", "tp")["tp"]), adam, regression()


def fsdp2_tensor_parallel(model):
    mesh = grid("dp", "tp")
    model = fully_shard(split_layers(model, mesh["tp"]), mesh=mesh["dp"])
    return model, adam, my_data(mesh["dp"].get_group())


def fsdp1(strategy, use_orig_params):
    def build(model):
        groups = None
        if strategy == "HYBRID_SHARD":
            mesh = grid("replicate", "shard")
            groups = mesh.get_group("shard"), mesh.get_group("replicate")
        settings = {"use_orig_params": use_orig_params, "device_id": torch.device("cpu")}
        arguments = groups, ShardingStrategy[strategy]
        model[0] = FullyShardedDataParallel(model[0], *arguments, **settings)
        return FullyShardedDataParallel(model, *arguments, **settings), adam, my_data()

    return build


FSDP1 = {
    f"fsdp1_{strategy.lower()}{'_orig' * orig}": fsdp1(strategy, orig)
    for strategy in ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD")
    for orig in (False, True)
}
BUILDERS = [ddp, zero, oss, fsdp2, hsdp, tensor_parallel, fsdp2_tensor_parallel]
LAYOUTS = {builder.__name__: builder for builder in BUILDERS} | FSDP1


def problem():
    model = network(width=8)
    # Shards that begin equal must not be taken for replicas.
    nn.init.zeros_(model[0].bias)
    return model


def build(layout=None, model=None, **options):
    """Without a layout, the one-process run."""
    model = problem() if model is None else model
    return Run(*(LAYOUTS[layout](model) if layout else (model, adam, None)), **options)


@torch.no_grad()
def outputs(run):
    """What the next forward sees, which is what users care about."""
    return run.model(regression()[0]).flatten()


def whole_weights(run):
    if isinstance(run.model, FullyShardedDataParallel):
        return flat(run.model.state_dict().values())
    for module in run.model.modules():
        getattr(module, "reshard", lambda: None)()
    return run.weights


def state_of(run, **options):
    for rank in range(dist.get_world_size()) if hasattr(run.optimizer, "optim") else ():
        run.optimizer.consolidate_state_dict(rank)
    model, optimizer = get_state_dict(run.model, run.optimizer, options=StateDictOptions(**options))
    return {"model": model, "optimizer": optimizer}


def load_into(run, state, **options):
    set_state_dict(
        run.model,
        run.optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=StateDictOptions(**options),
    )


def save_with_dcp(run, folder):
    dcp.save(state_of(run), checkpoint_id=folder)


def load_with_dcp(run, folder, **settings):
    state = state_of(run)
    # With the default, torch cannot load an FSDP1 tensor of which some rank holds no row.
    planner = dcp.DefaultLoadPlanner(flatten_sharded_tensors=False, **settings)
    dcp.load(state, checkpoint_id=folder, planner=planner)
    load_into(run, state)
