"""The XLA engine, on PJRT's CPU device. `make test-xla` runs this in an environment of its own."""

import pytest
import torch

from headrace.pipeline.errors import UserError
from headrace.pipeline.store.run import RunFolder
from tests.commands import Project
from tests.models.zoo import TINY
from tests.recipes import assert_same_run, column, resumed_from, tiny_recipe
from tests.reference import assert_follows_plain_loop
from tests.train import gloo
from tests.train.test_callbacks import named
from tests.train.test_extensions import EXTENSIONS, assert_weights_match
from tests.train.test_resume import in_two_halves

XLA = {
    "cluster.device": "xla",
    "cluster.zero": 0,
    "train.micro_batch": 2,
    "train.precision": "fp32",
}


@pytest.fixture
def train(ranks, tmp_path):
    return lambda **keys: gloo.train(ranks, tiny_recipe(tmp_path, **XLA | keys))


@pytest.mark.parametrize("arch", ["gpt", "llama", "hf-qwen2"])
def test_two_replicas_follow_the_plain_loop(train, tmp_path, arch):
    keys = {"model": TINY[arch], "optim.lr": 3e-3, "eval.holdout": 0.2}
    run = train(**keys, cluster__workers=2, sample__every=12, sample__max_tokens=3)
    assert_follows_plain_loop(run, tiny_recipe(tmp_path, **keys))
    assert column(run, "eval_loss")[-1] < column(run, "loss")[0]
    assert run.journal.latest("sample")


def test_gss_is_refused(train):
    with pytest.raises(UserError, match="gradients of gss"):
        train(model=TINY["gss"])


def test_bf16_stays_near(train, tmp_path):
    run = train(**{"train.precision": "bf16", "train.steps": 6})
    assert_follows_plain_loop(run, tiny_recipe(tmp_path, train__steps=6), 2e-2)


def test_it_resumes_exactly_and_its_checkpoint_loads_under_zero(train, tmp_path):
    train(train__stop_at=6, model__dropout=0.1)
    run = train(model__dropout=0.1)
    assert resumed_from(run) == [6]
    assert_same_run(run, train(name="whole", model__dropout=0.1))
    train(name="moved", train__stop_at=6)
    moved = train(**{"name": "moved", "cluster.device": "cpu", "cluster.zero": 1})
    assert_follows_plain_loop(moved, tiny_recipe(tmp_path))


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_each_extension_on_one_and_two_workers_and_across_a_resume(train, tmp_path, extension):
    keys, changes = EXTENSIONS[extension]
    alone, halves = train(**keys, name="alone"), in_two_halves(train, keys | {"cluster.workers": 2})
    for run in (alone, halves):
        model = assert_follows_plain_loop(run, tiny_recipe(tmp_path, **keys), **changes)
        assert_weights_match(run, model)
    assert_same_run(halves, train(**keys, cluster__workers=2, name="whole"))


@pytest.mark.parametrize("workers", [1, 2])
def test_a_callback_sees_the_gradients_and_weights_across_a_resume(train, tmp_path, workers):
    keys = {"callbacks": [named("Tracker", decay=0.5)], "cluster.workers": workers}
    run, average = in_two_halves(train, keys), 0
    model = assert_follows_plain_loop(run, tiny_recipe(tmp_path))
    assert column(run, "seen_norm") == pytest.approx(column(run, "grad_norm"), rel=1e-5)
    size = torch.nn.utils.get_total_norm(model.parameters()).item()
    assert column(run, "size")[-1] == pytest.approx(size, rel=1e-4)
    assert column(run, "mean") == [average := 0.5 * average + 0.5 * x for x in column(run, "loss")]


def test_each_ranks_buffers_resume_exactly(train):
    keys = {"cluster.workers": 2, "model.arch": "tests.train.odd_models:Buffered"}
    assert_same_run(in_two_halves(train, keys), train(**keys, name="whole"))


def compilations(rank):
    from torch_xla.debug import metrics

    count = metrics.metric_data("CompileTime")[0]
    return count, [name for name in metrics.counter_names() if name.startswith("aten::")]


def test_later_steps_compile_nothing_and_nothing_falls_back_to_the_host(train, ranks):
    ranks.close()
    train(name="short", model=TINY["llama"], train__steps=4)
    (before,) = ranks.call(1, compilations)
    train(name="long", model=TINY["llama"], train__steps=20)
    assert ranks.call(1, compilations) == [(before[0], [])]


def test_the_built_in_recipe_through_ray(no_cluster, tmp_path):
    keys = ["cluster.device=xla", "cluster.workers=2", "model.width=64", "model.mlp_width=128"]
    keys += ["data.seq_len=32", "train.steps=5", "train.precision=fp32", "mlflow.enabled=false"]
    project = Project(tmp_path, {})
    project.headrace("train", "decoder-synthetic", *keys)
    project.headrace("train", "decoder-synthetic", *keys, "name=cpu", "cluster.device=cpu")
    xla, cpu = (RunFolder(f"{tmp_path}/runs/{name}") for name in ("decoder-synthetic", "cpu"))
    assert column(xla, "loss") == pytest.approx(column(cpu, "loss"), abs=1e-4)
