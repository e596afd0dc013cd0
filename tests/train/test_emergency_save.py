"""After a rank fails, the others save the last step, but only if that is sure to be right."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import headrace
from headrace.pipeline.errors import RunError
from headrace.pipeline.loading.rank_state import RankState
from headrace.pipeline.train.driver import attempt, emergency_save
from headrace.pipeline.train.gpu_settings import NCCL_NEVER_ABORTS, nccl_may_abort
from tests.recipes import assert_same_run, column, events, resumed_from, state_of
from tests.train import gloo
from tests.train.failing import Fault, run_with
from tests.train.layouts import LLAMA
from tests.train.mixtures import BIAS
from tests.train.test_guard import marked_at, spiky  # noqa: F401

PLAIN = {"cluster.workers": 2, "cluster.zero": 0, "checkpoint.every": 4, "checkpoint.keep": 9}
REPLICAS = {"cluster.workers": 4, "cluster.replicas": 2}
UPLOAD = "worker.checkpoint_writer:CheckpointWriter._write"
SEND = "worker.channel:DriverChannel.drain"


class Counts(headrace.Callback):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Shrinks(headrace.Callback):
    def before_step(self, context):
        with torch.no_grad():
            context.model.norm.weight.data.mul_(0.99)


@pytest.fixture
def survive(ranks, recipe):
    """Trains with the faults and without, compares the two, and gives the first and its event."""

    def survive(faults, keys):
        keys = PLAIN | keys
        run = gloo.train(ranks, recipe(**keys), first_attempt=partial(run_with, faults))
        calm = gloo.train(ranks, recipe(**keys, name="calm"))
        assert_same_run(run, calm)
        for field in ("skipped", "skipped_updates", "eval_loss", "flops"):
            assert column(run, field) == column(calm, field), field
        assert run.checkpoint().manifest.state == calm.checkpoint().manifest.state
        assert [e["step"] for e in events(run, "skip")] == [e["step"] for e in events(calm, "skip")]
        return run, " ".join(event["text"] for event in events(run, "emergency"))

    return survive


@pytest.mark.parametrize(
    ("faults", "keys"),
    [
        ([Fault(1, 8)], {"model.dropout": 0.1, "train.micro_batch": 1}),
        ([Fault(0, 5, SEND, "mute"), Fault(0, 8)], {"cluster.workers": 3, "optim.name": "muon"}),
        ([Fault(1, 8, "engines.gradients:AccumulatingReducer._launch")], {"model": BIAS}),
        ([Fault(1, 8, action="raise")], {}),
        ([Fault(1, 8, action="hang")], {}),
        ([Fault(1, 8, action="freeze")], {}),
        ([Fault(1, 8)], {"model": LLAMA, "cluster.context_parallel": 2}),
        ([Fault(3, 8)], {"model": BIAS, "cluster.workers": 4, "cluster.expert_parallel": 2}),
        ([Fault(0, 8), Fault(1, 8)], REPLICAS | {"cluster.zero": 1, "optim.name": "muon"}),
        ([Fault(2, 8)], REPLICAS | {"cluster.zero": 3, "train.precision": "bf16"}),
        ([Fault(1, 8)], REPLICAS | {"optim.groups": [{"match": "embedding.*", "lr_scale": 0}]}),
    ],
)
def test_the_survivors_save_the_step_before(survive, faults, keys):
    run, said = survive(faults, keys)
    assert resumed_from(run) == [7]
    assert said.startswith("Emergency save of step 7, by rank")


def test_the_checkpoint_is_the_one_that_all_ranks_would_have_saved(survive, train, ranks, tmp_path):
    ranks.close()  # ZeRO-3 leaves its own `linear` in a process, and in fp16 that rounds otherwise
    keys = marked_at(tmp_path, "!", 6, 7) | {"train.precision": "fp16", "guard.spike": "skip"}
    run, _ = survive([Fault(0, 5, SEND, "mute"), Fault(0, 8)], keys)
    usual = train(**PLAIN | keys, name="usual", train__stop_at=7)
    assert usual.checkpoint(7).manifest.state["skipped_updates"] == {"total": 2, "in_a_row": 2}
    assert run.checkpoint(7).manifest.state == usual.checkpoint(7).manifest.state
    assert run.checkpoint(7).manifest.shapes == usual.checkpoint(7).manifest.shapes
    assert RankState.read(run.checkpoint(7)) == RankState.read(usual.checkpoint(7))
    np.testing.assert_equal(state_of(run, 7), state_of(usual, 7))
    elements = sum(values.size for values in state_of(run, 7).values())
    assert sum(span.length for span in run.checkpoint(7).fragments.spans()) == elements


def test_a_step_that_the_host_has_not_read_yet_is_saved_with_its_record(survive, tmp_path):
    """As on a GPU, where the host reads each step's result one step late."""
    unread = Fault(1, 7, "worker.metrics:MetricsRecorder.flush", "mute")
    faults = [unread, Fault(0, 5, SEND, "mute"), Fault(0, 8)]
    run, _ = survive(faults, marked_at(tmp_path, "!", 7, 7))
    assert resumed_from(run) == [7]
    assert run.checkpoint(7).manifest.state["skipped_updates"] == {"total": 1, "in_a_row": 1}


def test_after_an_update_that_zero_3_left_out(survive, tmp_path):
    keys = marked_at(tmp_path, "!", 6, 6) | {"cluster.zero": 3, "train.precision": "bf16"}
    run, _ = survive([Fault(1, 8)], keys | {"cluster.replicas": 2})
    assert resumed_from(run) == [7]


def test_a_spike_in_the_step_that_failed_is_still_rolled_back(survive, spiky):  # noqa: F811
    keys, spike = spiky
    run, _ = survive([Fault(1, spike)], keys | {"guard.spike": "rollback", "checkpoint.every": 10})
    assert resumed_from(run) == [spike - 1, (spike - 3) // 10 * 10]


@pytest.mark.parametrize(
    ("dies_at", "keep_at", "resumes_after"), [(9, [8], 8), (11, [], 10), (11, [8], 4)]
)
def test_an_upload_that_the_dead_rank_never_finished(survive, dies_at, keep_at, resumes_after):
    faults = [Fault(1, 8, UPLOAD, "hang"), Fault(1, dies_at)]
    run, _ = survive(faults, {"checkpoint.keep_at": keep_at})
    assert resumed_from(run) == [resumes_after]
    assert all(run.checkpoint(step).manifest.milestone for step in keep_at)
    listed = sum(len(run.checkpoint(step).manifest.sizes) + 1 for step in run.checkpoints.steps())
    assert len(run.storage.sizes("checkpoints")) == listed


@pytest.mark.parametrize(
    ("faults", "keys", "reason"),
    [
        ([Fault(1, 8, "optim.muon:Muon._orthogonalize")], {"optim.name": "muon"}, "an update"),
        ([Fault(1, 8, "worker.trainer:Trainer.next_batch")], {}, "before its step had ended"),
        ([Fault(1, 8)], {"model.arch": "tests.train.odd_models:Buffered"}, "the buffer count"),
        ([Fault(1, 8)], {"callbacks": [f"{__name__}:Counts"]}, "state of its own"),
        ([Fault(1, 8)], {"callbacks": [f"{__name__}:Shrinks"]}, "has changed the weights"),
        ([Fault(1, 8)], {"optim.name": "torch.optim:NAdam"}, "an optimizer of your own"),
        ([Fault(1, 8), Fault(3, 8)], REPLICAS | {"cluster.zero": 2}, "lack a part"),
        ([Fault(1, 6, action="drift"), Fault(2, 8)], {"cluster.workers": 3}, "the same weights"),
        ([Fault(0, 8, UPLOAD), Fault(1, 8)], {}, "another worker died"),
        ([Fault(0, 8, UPLOAD, "raise"), Fault(1, 8)], {}, "fell over"),
    ],
)
def test_what_is_not_sure_to_be_right_is_not_saved(survive, faults, keys, reason):
    run, said = survive(faults, keys)
    assert resumed_from(run) == [4]
    assert said.startswith("No emergency save")
    assert reason in said


def test_a_save_that_hangs_is_given_up(survive, monkeypatch):
    monkeypatch.setattr(emergency_save, "SAVE_SECONDS", 1)
    run, said = survive([Fault(0, 8, UPLOAD, "hang"), Fault(1, 8)], {})
    assert resumed_from(run) == [4]
    assert "more than 1 s" in said


def test_workers_that_fail_after_every_step_are_given_up(ranks, recipe, monkeypatch):
    def fail_twice(step):
        first, second = (partial(run_with, [Fault(1, at)]) for at in (step, step + 1))
        keys = PLAIN | {"cluster.max_failures": 1, "checkpoint.every": 0}
        return gloo.train(ranks, recipe(**keys), first_attempt=first, second_attempt=second)

    with pytest.raises(RunError, match=r"emergency saves soon after a start \(cluster.max_fail"):
        fail_twice(2)
    monkeypatch.setattr(attempt, "_USEFUL_SHARE", 0)
    assert resumed_from(fail_twice(4)) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("steps_at", "ends_at", "is_useful"),
    [([100, 1300], 1310, True), ([100, 103], 110, False), ([10, 100], 700, False), ([], 9, False)],
)
def test_starting_and_hanging_are_not_training(monkeypatch, steps_at, ends_at, is_useful):
    clock = SimpleNamespace(monotonic=iter([1, *steps_at, ends_at]).__next__)
    monkeypatch.setattr(attempt, "time", clock)
    watched = attempt.Attempt(SimpleNamespace(step=0, layout=SimpleNamespace(workers=2)), id)
    for step, _ in enumerate(steps_at, 1):
        watched.handle(0, {"kind": "step", "step": step})
    assert watched.has_mostly_trained() == is_useful


def test_a_gpu_saves_only_where_nccl_never_aborts():
    assert not nccl_may_abort(NCCL_NEVER_ABORTS)
    assert nccl_may_abort(dict.fromkeys(NCCL_NEVER_ABORTS, "1"))
    assert nccl_may_abort(NCCL_NEVER_ABORTS | {"TORCH_NCCL_BLOCKING_WAIT": "1"})
