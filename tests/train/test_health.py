"""A rank whose weights go wrong, and one that lags."""

import random
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

from headrace import Callback
from headrace.models.parallel import Group
from headrace.models.zoo import resolve_spec
from headrace.pipeline.errors import RunError
from headrace.pipeline.train.driver.cluster import Cluster
from headrace.pipeline.train.driver.elastic import ElasticScheduler
from headrace.pipeline.train.driver.node_health import NodeStrikes, SlowRanks
from headrace.pipeline.train.engines import zero
from headrace.pipeline.train.engines.base import MicroBatch
from headrace.pipeline.train.engines.build import build_engine
from headrace.pipeline.train.layout import Layout
from headrace.pipeline.train.mesh import ParallelMesh
from headrace.pipeline.train.messages import Pace
from headrace.pipeline.train.optim.optimizer import Update
from headrace.pipeline.train.worker.consistency import may_round_apart, odd_ones_out
from tests.recipes import assert_same_run, events, resumed_from, run_of
from tests.train.test_zero3_compiled import as_if_large


class BitFlip(Callback):
    """In the last rank's weights after step 6, for as long as a file is there."""

    def __init__(self, file, once):
        self._file, self._once = Path(file), once

    def after_step(self, context):
        if (context.step, context.rank) == (6, context.world_size - 1) and self._file.exists():
            values = next(part for name, part in context.weights() if "norm" in name)
            if context.model.get_parameter("embedding.weight").numel():  # not under ZeRO-3
                values = next(p for n, p in context.model.named_parameters() if "norm" in n)
            values.detach().view(torch.int16)[0] ^= 1
            if self._once:
                self._file.unlink()


class Lag(Callback):
    def on_start(self, context):
        if context.rank == 1:
            context.model.blocks[0].register_forward_pre_hook(lambda *_: time.sleep(0.05))


def flipping(tmp_path, once):
    (tmp_path / "flip").touch()
    return [
        {"class": "tests.train.test_health:BitFlip", "file": str(tmp_path / "flip"), "once": once}
    ]


@pytest.mark.parametrize(
    ("cluster", "blamed"),
    [
        ({"workers": 3, "zero": 0}, "at rank 2."),
        ({"workers": 2, "zero": 1, "verify_every": 3}, "at rank 0, rank 1."),
        ({"workers": 2, "zero": 3, "replicas": 2}, "at rank 0, rank 1."),
        ({"workers": 2, "zero": 0, "tensor_parallel": 2}, "at rank 0, rank 1."),
    ],
)
def test_one_wrong_bit_is_found_and_undone(train, tmp_path, cluster, blamed):
    keys = {"cluster": cluster, "checkpoint.every": 4, "train.steps": 9}
    run = train(**keys, callbacks=flipping(tmp_path, once=True))
    (found,) = events(run, "mismatch")
    assert found["text"].endswith(blamed)
    assert resumed_from(run) == [4]
    assert_same_run(run, train(**keys, name="calm"))


def test_weights_that_always_differ_are_never_saved(train, tmp_path, recipe):
    keys = {"cluster": {"workers": 2, "zero": 0, "max_failures": 1}, "checkpoint.every": 4}
    with pytest.raises(RunError, match=r"same weights do not.*verify_every=0(.|\n)*max_failures"):
        train(**keys, callbacks=flipping(tmp_path, once=False))
    assert run_of(recipe()).checkpoints.steps() == [4]


def test_ranks_are_compared_only_where_they_hold_the_same_part():
    by_rank = [{"all": 1, rank % 2: 10 + rank % 2} for rank in range(6)]
    assert odd_ones_out(by_rank) == []
    by_rank[3][1], by_rank[4]["all"] = 0, 0
    assert odd_ones_out(by_rank) == [3, 4]


@pytest.mark.parametrize("keys", [{"zero": 1}, {"zero": 3, "activation_checkpointing": True}])
def test_a_slow_rank_is_named_once(train, monkeypatch, keys):
    monkeypatch.setattr("headrace.pipeline.train.driver.node_health._REPORTS_IN_A_ROW", 1)
    run = train(
        cluster={"workers": 2, **keys},
        train__steps=40,
        callbacks=["tests.train.test_health:Lag"],
    )
    (found,) = events(run, "slow")
    assert "which wait: rank 1. " in found["text"]


def forward_seconds(rank, recipe, lag):
    spec = resolve_spec(recipe.model, vocab_size=257, context=recipe.data.seq_len)
    layout = Layout.of(recipe, "cpu", 2, 1)
    with mock.patch.object(zero, "_settings", as_if_large):
        engine = build_engine(spec, recipe, layout, ParallelMesh(layout), torch.device("cpu"))
    engine.load_weights()
    engine.model.blocks[0].register_forward_pre_hook(lambda *_: time.sleep(lag * rank))
    tokens = torch.zeros(1, recipe.data.seq_len, dtype=torch.long)
    for _ in range(3):
        engine.forward_timer.is_armed = True
        engine.accumulate(MicroBatch(tokens, tokens), 1.0)
        engine.step(Update(1e-3))
    return engine.forward_timer.median()


def test_under_zero3_the_wait_for_a_slow_rank_is_not_counted(ranks, recipe):
    waiting, slow = ranks.call(2, forward_seconds, recipe(cluster__zero=3, model__layers=2), 0.5)
    assert slow >= 0.5 and waiting < slow / 2


def test_only_a_steady_lag_counts_and_a_node_gets_a_second_chance():
    chance, ranks, strikes, named_at = random.Random(0), SlowRanks(8), NodeStrikes(), []
    for report in range(1, 101):
        slow = {}
        for rank in range(8):
            lags = (rank == 2 and report % 3) or (rank == 5 and report > 90)
            slow |= ranks.add(rank, Pace(report, chance.gauss(1.5 if lags else 1, 0.03)))
        strikes.add(f"node {rank // 4}" for rank in slow)
        named_at += [(report, rank, strikes.suspects) for rank in slow]
    assert named_at == [(93, 5, []), (96, 5, ["node 1"]), (99, 5, ["node 1"])]


class Nodes(Cluster):
    """What the scheduler sees of a cluster whose nodes have four GPUs each."""

    device, _limits = "cuda", {}

    def __init__(self, names):
        self.names, self.busy = list(names), set()

    def nodes(self):
        resources = {"GPU": 4, "CPU": 4}
        return [{"NodeID": n, "NodeManagerAddress": n, "Resources": resources} for n in self.names]

    def draining(self):
        return set()

    def _free_by_node(self):
        return {name: {"GPU": 0 if name in self.busy else 4, "CPU": 4} for name in self.names}


@pytest.mark.parametrize("tensor", [1, 2])
def test_a_suspect_node_is_left_out_only_when_the_others_have_room(recipe, monkeypatch, tensor):
    monkeypatch.setattr("headrace.pipeline.train.driver.elastic._CHECK_SECONDS", 0)
    nodes, said = Nodes("ab"), []
    asked = recipe(cluster={"workers": 8, "tensor_parallel": tensor}, train__batch_size=8)
    scheduler = ElasticScheduler(nodes, asked, lambda: None, said.append)
    scheduler.strikes.add("a")
    scheduler.strikes.add("a")
    layout = scheduler.wait_for_resources(lambda: False)
    nodes.busy = {"a", "b"}
    assert (scheduler.worker_resources.avoided, said) == ((), [])
    assert not scheduler.wants_resize(layout, nodes.busy)
    nodes.names.append("c")
    assert scheduler.wants_resize(layout, nodes.busy)
    nodes.busy = set()
    assert scheduler.wait_for_resources(lambda: False).workers == 8
    assert (
        scheduler.worker_resources.avoided == ("a",) and "a" not in scheduler.worker_resources.nodes
    )
    nodes.busy = {"b", "c"}
    assert not scheduler.wants_resize(layout, nodes.busy)
    assert said == ["The node at a is left out: it keeps lagging or failing."]


def test_a_data_actor_that_leaves_a_lost_node_does_not_make_the_workers_wait(recipe):
    class LastNode(Nodes):
        device = "cpu"

        def nodes(self):
            return [{"NodeID": "a", "NodeManagerAddress": "a", "Resources": {"CPU": 2}}]

        def _free_by_node(self):
            return {"a": {"CPU": 1 + self.kept_cpus.get("a", 0)}}  # the actor has the other

    scheduler = ElasticScheduler(LastNode("a"), recipe(), lambda: None, print)
    scheduler.kept_cpus = iter([{"lost": 1}, {"a": 1}]).__next__
    assert scheduler.wait_for_resources(iter([False, False, True]).__next__).workers == 1


@pytest.mark.parametrize(
    ("sizes", "apart"),
    [((8,), []), ((8, 2), []), ((2, 8), ["a"]), ((4, 4, 2), ["a"]), ((2, 2, 4), ["a", "b"])],
)
def test_ranks_whose_sums_may_be_ordered_differently_are_not_compared(sizes, apart):
    groups = [Group(kind, 0, size) for kind, size in zip("abc", sizes, strict=False)]
    assert [group.kind for group in may_round_apart(groups)] == apart
