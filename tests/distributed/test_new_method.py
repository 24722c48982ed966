"""A method needs no checkpoint code of its own."""

from dataclasses import dataclass

import torch
from layouts import build, load_with_dcp, save_with_dcp, whole_weights
from problems import assert_near, assert_same

from aadl_dist.methods.interface import Method
from aadl_dist.methods.presets import PRESETS, SAMPLING, Preset
from aadl_dist.storage.vectors import Vector
from benchmarks.ranks import run_on_ranks


@dataclass
class Progress:
    iterates: int = 0


class Onward(Method):
    """Goes on by a growing share of each stride."""

    name, State = "onward", Progress

    def __init__(self, options):
        super().__init__(options)
        self.needs = {"start": Vector("exact", is_position=True)}

    def at_iterate(self, step):
        buckets, share = step.vectors.filled, self.state.iterates / 20
        for bucket in buckets:
            torch._foreach_lerp_(bucket.weights(), bucket.views("start"), -share)
            bucket.store_weights("start")
        self.state.iterates += 1
        step.publish()
        step.count("jump", "outer steps")


def test_it_saves_reshards_from_2_ranks_to_3_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setitem(PRESETS, "onward", Preset(False, Onward, SAMPLING))

    def resumed(_):
        load_with_dcp(run := build("fsdp2", acceleration_type="onward"), tmp_path)
        return whole_weights(run.train(10))

    def unbroken(rank):
        save_with_dcp(run := build("fsdp2", acceleration_type="onward").train(11), tmp_path)
        assert_same(resumed(rank), expected := whole_weights(run.train(10)))
        return expected

    expected = run_on_ranks(2, unbroken)[0]
    assert_near(run_on_ranks(3, resumed)[0], expected)
    assert (expected - build(plain=True).train(21).weights).norm() > 0.01
