"""The launcher that every distributed test rests on."""

import socket
import time

import pytest
import torch.distributed as dist
from launching import reserved_port

from benchmarks.ranks import run_on_ranks


def test_no_job_starts_while_a_rank_is_still_joining(tmp_path, monkeypatch):
    join = dist.init_process_group

    def join_slowly(*arguments, rank, **options):
        join(*arguments, rank=rank, **options)
        time.sleep(0.3 * rank)
        (tmp_path / str(rank)).touch()

    monkeypatch.setattr(dist, "init_process_group", join_slowly)
    assert run_on_ranks(2, lambda _: len(list(tmp_path.iterdir()))) == [2, 2]


def test_a_reserved_port_is_taken_until_a_store_opens_it():
    with reserved_port() as port:
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", port))
        assert dist.TCPStore("127.0.0.1", port, 1, is_master=True).port == port
