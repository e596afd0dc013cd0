"""MLflow as a view of the journal."""

import random

import pytest

from headrace.pipeline.errors import UserError
from headrace.pipeline.store.status import MLFLOW_LINK, run_status
from headrace.pipeline.tracking.exporter import MlflowExporter
from headrace.pipeline.tracking.location import stored_uri
from headrace.pipeline.tracking.metrics import safe_key
from headrace.pipeline.tracking.registry import register_model
from headrace.pipeline.tracking.summary import Curve, RunSummary
from tests.tracking.conftest import step_record


def history(exporter, key):
    return sorted(
        (p.step, p.value) for p in exporter.client.get_metric_history(exporter.run_id, key)
    )


def test_one_run_across_restarts_with_each_step_once(stored):
    stored.write_attempt(0, 8)
    live = MlflowExporter(stored.run, stored_uri(stored.run))
    live.sync()
    assert live.client.get_run(live.run_id).info.status == "RUNNING"
    source = {"name": "a, <b>@[c]", "tokens": 9, "share": 1.0, "epochs": 0.5, "skipped": 2}
    stored.write_attempt(5, 12, {"kind": "cursor", "step": 12, "time": 2e9, "sources": [source]})
    stored.run.add_result(5, {"eval/tasks/x/acc,none": 0.5})
    live.sync()
    stored.lease.renew(state="finished")
    recipe = stored.prepared.recipe
    changed = recipe.model_copy(update={"cluster": recipe.cluster.model_copy(update={"zero": 3})})
    stored.run.update(changed, stored.run.inputs())
    again = MlflowExporter(stored.run, stored_uri(stored.run))
    again.sync()

    assert again.run_id == live.run_id == run_status(stored.run)["mlflow_run_id"]
    assert [at for at, _ in history(again, "train/loss")] == list(range(1, 13))
    assert history(again, "eval/tasks/x/acc_none") == [(5, 0.5)]
    assert history(again, "data/a_ _b___c_/skipped") == [(12, 2)]
    mlflow_run = again.client.get_run(again.run_id)
    assert mlflow_run.info.status == "FINISHED"
    assert (mlflow_run.data.params["cluster.zero"], mlflow_run.data.tags["now.cluster.zero"]) == (
        "1",
        "3",
    )
    assert mlflow_run.data.tags["headrace.restarts"] == "1"
    assert len(mlflow_run.inputs.dataset_inputs) == 1
    names = {artifact.path for artifact in again.client.list_artifacts(again.run_id)}
    assert names == {"recipe.yaml", "inputs.json", "report.html", "timeline.txt"}

    # A store that is filled afterwards shows the surviving history, and leaves the link alone.
    late = MlflowExporter(stored.run, f"sqlite:///{stored.run.url}/../elsewhere.db")
    late.sync()
    assert history(late, "train/loss") == [(s["step"], s["loss"]) for s in stored.run.metrics()]
    assert run_status(stored.run)["mlflow_run_id"] == live.run_id

    assert [register_model(stored.run, 12, "s3://b/out", "m") for _ in range(2)] == ["1", "2"]
    version = again.client.get_model_version("m", "2")
    assert (version.source, version.run_id) == ("s3://b/out", live.run_id)


def test_every_logged_metric_arrives_at_every_step_that_has_it(stored):
    keys = {
        "z_loss": "train/z_loss",
        "router/entropy": "router/entropy",
        "acc@1": "train/acc_1",
        "acc#1": "train/acc_1_2",  # MLflow takes neither sign
        "batch_size": "train/batch_size_2",  # Headrace's own key for `rows`
        "train/loss": "train/loss_2",
    }

    def record(step):
        extras = {name: step + index / 8 for index, name in enumerate(keys)}
        rare = {"rare": 1} if step % 50 == 7 else {}
        return step_record(step, 1.0) | extras | rare | {"time": 1e9, "nan": float("nan")}

    exporter = None
    for after, last in ((0, 120), (110, 160)):
        stored.write_attempt(after, after, *map(record, range(after + 1, last + 1)))
        exporter = MlflowExporter(stored.run, stored_uri(stored.run))
        exporter.sync()
    steps = range(1, 161)
    for index, key in enumerate(keys.values()):
        assert history(exporter, key) == [(step, step + index / 8) for step in steps]
    assert history(exporter, "train/rare") == [(7, 1), (57, 1), (107, 1), (157, 1)]
    assert history(exporter, "train/loss") == [(step, 1.0) for step in steps]
    # All in one second, so Headrace's lesser metrics stop after the first hundred steps.
    assert len(history(exporter, "train/tokens")) == 100


def test_each_experts_load_arrives_though_there_are_more_than_a_batch_takes(stored):
    loads = [[layer + expert / 64 for expert in range(64)] for layer in range(16)]
    stored.write_attempt(0, 0, step_record(1, 1.0) | {"expert_loads": loads, "dead_experts": 3})
    exporter = MlflowExporter(stored.run, stored_uri(stored.run))
    exporter.sync()
    assert history(exporter, "expert_load/layer_0/1") == [(1, 1 / 64)]
    assert history(exporter, "expert_load/layer_15/63") == [(1, 15 + 63 / 64)]
    assert history(exporter, "train/dead_experts") == [(1, 3)]


def test_the_recipes_tags_follow_it_across_resumes(stored):
    def launch(tags):
        stored.run.update(
            stored.prepared.recipe.model_copy(update={"tags": tags}), stored.run.inputs()
        )
        exporter = MlflowExporter(stored.run, stored_uri(stored.run))
        data = exporter.client.get_run(exporter.run_id).data
        assert not [key for key in data.params if key.startswith("tags")]
        own = ("headrace.", "mlflow.")
        return exporter, {key: value for key, value in data.tags.items() if not key.startswith(own)}

    first, tags = launch({"team": "nlp", "try": "1", "a:b": "x", "a;b": "y", "headrace.id": "mine"})
    assert tags == {"team": "nlp", "try": "1", "a_b": "x", "a_b_2": "y", "tags.headrace.id": "mine"}
    first.client.set_tag(first.run_id, "verdict", "added in the UI")
    second, tags = launch({"try": "2"})
    assert (second.run_id, tags) == (first.run_id, {"try": "2", "verdict": "added in the UI"})
    assert launch({})[1] == {"verdict": "added in the UI"}


def test_mlflow_accepts_any_name_that_was_made_safe():
    from mlflow.utils.validation import _validate_metric

    chance = random.Random(0)
    for _ in range(2000):
        length = chance.choice([0, 1, 3, 8, 249, 250, 251, 300])
        name = "".join(chance.choices("/. _-a:é@\n", k=length))
        _validate_metric(safe_key(name), 1.0, 0, 0)


def test_a_model_from_no_run_needs_a_tracking_uri():
    with pytest.raises(UserError, match="MLFLOW_TRACKING_URI"):
        register_model(None, None, "out", "m")


def test_a_long_curve_stays_small_and_true():
    curve = Curve()
    for step in range(1, 50_000):
        curve.add(step, 3 * step)
    assert 500 <= len(curve.points) <= 1000
    assert all(value == pytest.approx(3 * step) for step, value in curve.points)


def test_the_report_forgets_steps_that_were_undone(stored):
    summary, position = RunSummary(), {}
    for after, last in ((0, 8), (5, 7)):
        stored.write_attempt(after, last)
        for record in stored.run.journal.follow(position):
            summary.add(record)
    assert summary.loss.points == [(s["step"], s["loss"]) for s in stored.run.metrics()]


def test_a_store_with_a_password_is_never_swapped_for_a_local_one(stored, monkeypatch):
    stored.run.storage.write_json(MLFLOW_LINK, {"run_id": "1", "uri": "https://***@host"})
    with pytest.raises(UserError, match="Set MLFLOW_TRACKING_URI"):
        stored_uri(stored.run)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "https://me:secret@host")
    assert stored_uri(stored.run) == "https://me:secret@host"


def test_a_live_runs_description_keeps_up_with_its_progress(stored):
    exporter = MlflowExporter(stored.run, stored_uri(stored.run))
    for after, last in ((0, 3), (3, 7)):
        stored.write_attempt(after, last)
        exporter.sync()
        tags = exporter.client.get_run(exporter.run_id).data.tags
        assert tags["headrace.progress"] == f"{last} / 12"
        assert tags["mlflow.note.content"].startswith(f"**Step {last} of 12")


@pytest.mark.parametrize("folder", ["/data/crawl", "s3://bucket/crawl"])
def test_the_list_gives_a_bad_files_name_and_the_page_its_folder(stored, folder):
    stored.write_attempt(0, 3)
    stored.lease.renew(state="failed", error=f"{folder}/a.jsonl, line 4: no meta/text.")
    exporter = MlflowExporter(stored.run, stored_uri(stored.run))
    exporter.sync()
    tags = exporter.client.get_run(exporter.run_id).data.tags
    assert tags["headrace.status"] == "Failed: a.jsonl, line 4: no meta/text."
    assert f"{folder}/a.jsonl" in tags["mlflow.note.content"]
