"""How the image examples read their launcher's variables. All connections stay on loopback."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from example_runner import VARIABLES
from launching import reserved_port

from benchmarks.ranks import run_on_ranks
from trainer import rendezvous
from trainer.errors import InputError
from trainer.launch import choose_device, launched


def variables(launcher, rank=0, world_size=2, **others):
    return dict(zip(VARIABLES[launcher], (str(rank), str(world_size), "0"), strict=True)) | others


def test_all_nodes_of_a_slurm_job_find_the_host_of_rank_0(tmp_path, monkeypatch):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text('#!/bin/sh\nIFS=,\nfor host in $3; do echo "$host"; done\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    job = {"SLURM_JOB_NODELIST": "a,b,c", "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}
    steps = [
        {},
        {"SLURM_STEP_NODELIST": "b", "SLURM_STEP_NUM_NODES": "1"},
        {"SLURM_STEP_NODELIST": "b,c", "SLURM_STEP_NUM_NODES": "2"},
    ]
    for launcher, hosts in {"mpi": ["a", "a", "a"], "slurm": ["a", "127.0.0.1", "b"]}.items():
        assert [rendezvous.first_host(variables(launcher, **job, **s)) for s in steps] == hosts
    assert rendezvous.first_host(variables("mpi", **job, MASTER_ADDR="mine")) == "mine"
    scontrol.unlink()
    for environment in (variables("mpi"), variables("mpi", **job)):
        with pytest.raises(InputError, match="set MASTER_ADDR"):
            rendezvous.first_host(environment)


def test_a_jobs_ranks_agree_on_a_port_that_other_jobs_do_not_get():
    def port(launcher, run="run", **others):
        return rendezvous.port_and_prefix(variables(launcher, **others), run)[0]

    ports = [
        *(port("slurm", SLURM_JOB_ID=job, SLURM_STEP_ID=step) for job in "78" for step in "01"),
        *(port("mpi", SLURM_JOB_ID="7", PMIX_NAMESPACE=name) for name in "ab"),
        *(port("mpi", run) for run in ("one", "other")),
    ]
    assert len(set(ports)) == len(ports)
    # Only the nodes that mpirun's daemons serve are in a Slurm step.
    assert port("mpi", "elsewhere", rank=1, PMIX_NAMESPACE="a", SLURM_STEP_ID="0") == ports[4]
    assert port("slurm", SLURM_JOB_ID="7", MASTER_PORT="1234") == "1234"


def test_two_jobs_share_a_node_without_being_given_ports(tmp_path, monkeypatch):
    with reserved_port() as first, reserved_port() as second:
        monkeypatch.setattr(rendezvous, "PORTS", [first, second])
        names = [tmp_path / str(number) for number in range(64)]
        outputs = list({rendezvous.port_and_prefix({}, str(n))[0]: n for n in names}.values())

        def job(process):
            dist.destroy_process_group()
            number, rank = divmod(process, 2)
            os.environ.update(variables("mpi", rank, OMPI_COMM_WORLD_LOCAL_SIZE="2"))
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            with launched(1, outputs[number]):
                dist.all_reduce(total := torch.tensor(process))
            return int(total)

        assert run_on_ranks(4, job) == [1, 1, 5, 5]


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = str(other.getsockname()[1])
        environment = variables("torchrun", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        with pytest.raises(InputError, match=f"{port}.*MASTER_PORT"):
            rendezvous.open_store(environment, "run", timedelta(seconds=5))


@pytest.mark.parametrize(
    ("visible", "ranks", "expected"),
    [("AB", 2, ["cuda:0", "cuda:1"]), ("AB", 10, ["cpu"] * 10), ("A", 2, ["cpu"] * 2)],
)
def test_ranks_that_would_share_a_gpu_all_use_the_cpu(
    visible, ranks, expected, monkeypatch, capsys
):
    store = dist.HashStore()
    pretend_gpus(monkeypatch, visible)
    with ThreadPoolExecutor(ranks) as pool:
        devices = pool.map(lambda rank: choose_device(store, rank, ranks, rank), range(ranks))
    assert list(map(str, devices)) == expected
    assert ("uses gloo on the CPU" in capsys.readouterr().out) == (expected[0] == "cpu")


@pytest.mark.parametrize(("visible", "expected"), [("B", "cuda:0"), ("", "cpu")])
def test_a_rank_that_sees_only_its_own_gpu_keeps_it(visible, expected, monkeypatch):
    store = dist.HashStore()
    store.set("gpu of 0", f"{socket.gethostname()} A")
    pretend_gpus(monkeypatch, visible)
    assert str(choose_device(store, rank=1, world_size=2, local_rank=1)) == expected


def pretend_gpus(monkeypatch, uuids):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(uuids))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(uuids))
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(uuid=uuids[gpu.index])
    )
