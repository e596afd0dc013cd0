"""Runs that released versions stored partway. Never change their files: add a folder.

`format-N` holds a run in each stored format. `0.1.0` holds what `record_runs.py` made with it.
"""

import json
import shutil
from pathlib import Path

import pytest

import headrace
from headrace.models.zoo import ModelSpec
from headrace.pipeline.config.parsing import dump_yaml, parse_file
from headrace.pipeline.data.trace import trace_rows
from headrace.pipeline.errors import UserError
from headrace.pipeline.store.formats import FORMAT_VERSION
from headrace.pipeline.store.run import RunFolder
from headrace.pipeline.tracking.exporter import MlflowExporter
from headrace.pipeline.train.driver.existing_run import load_for_run, open_run
from headrace.pipeline.train.replay import stream_near
from tests.commands import headrace as run_headrace
from tests.recipes import resumed_from
from tests.release.record_runs import train_arguments
from tests.train import gloo

RELEASE = Path(__file__).with_name("0.1.0")
CASES = json.loads((RELEASE / "commands.json").read_text())


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A user's folder as 0.1.0 left it, and ranks that were started in it."""
    folder, ranks = tmp_path_factory.mktemp("project"), gloo.Ranks()
    shutil.copytree(RELEASE, folder, dirs_exist_ok=True)
    yield folder, ranks
    ranks.close()


def only(fields, expected):
    """`fields` without what later versions have added, at any depth."""
    if isinstance(expected, dict):
        return {key: only(fields[key], expected[key]) for key in expected}
    if isinstance(expected, list) and len(fields) == len(expected):
        return list(map(only, fields, expected))
    return fields


def assert_status(run, moment):
    expected = json.loads((RELEASE / f"expected/{run.name}.json").read_text())[moment]
    assert only(headrace.status(run), expected) == expected


def assert_as_released(run):
    """The same batches and learning rates, and the same losses but for another CPU's rounding."""
    assert_status(run, "continued")
    lines = (RELEASE / f"expected/{run.name}.jsonl").read_text().splitlines()
    tolerance = 2e-2 if "fp16" in CASES[run.name]["command"] else 2e-4
    for found, expected in zip(headrace.metrics(run), map(json.loads, lines), strict=True):
        for key in filter(expected.get, ("loss", "grad_norm", "eval_loss")):
            expected[key] = pytest.approx(expected[key], rel=tolerance)
        expected["lr"] = pytest.approx(expected["lr"], rel=1e-12)
        assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize("name", CASES)
def test_the_command_that_began_a_run_continues_it(name, project, monkeypatch):
    folder, ranks = project
    monkeypatch.chdir(folder)
    assert_status(folder / "runs" / name, "stored")
    recipe, *overrides = train_arguments(CASES[name], CASES[name]["ends_at"])
    gloo.train(ranks, load_for_run(recipe, overrides))
    assert_as_released(folder / "runs" / name)


@pytest.mark.parametrize("key", ["branch_from", "init_from"])
def test_what_starts_from_an_old_speedrun_keeps_its_model(key, project, monkeypatch):
    folder, ranks = project
    monkeypatch.chdir(folder)
    recipe, *overrides = train_arguments(CASES["speedrun"], CASES["speedrun"]["ends_at"])
    parent = RunFolder(str(folder / "runs/speedrun"))
    step = parent.checkpoints.steps()[0]
    overrides += [f"name={key}", f"{key}=runs/speedrun@{step}"]
    child = gloo.train(ranks, load_for_run(recipe, overrides))
    models = [ModelSpec.model_validate(run.info().model).config() for run in (child, parent)]
    assert models[0] == models[1]
    assert child.recipe().optim == parent.recipe().optim


@pytest.mark.parametrize("name", ["speedrun", "own"])
def test_the_same_from_the_command_line_on_ray(name, cluster, tmp_path):
    """These two depend on the command itself: on its built-in recipes, and on its import path."""
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True)
    arguments = train_arguments(CASES[name], CASES[name]["ends_at"])
    run_headrace("train", *arguments, cwd=tmp_path, environment={"RAY_ADDRESS": cluster.address})
    assert_as_released(tmp_path / "runs" / name)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_opens_and_goes_on_as_it_would_have(version, ranks, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name(f"format-{version}"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    wanted = [json.loads(line) for line in Path("steps.jsonl").read_text().splitlines()]
    status = headrace.status("runs/run")
    assert [status[key] for key in ("state", "step", "checkpoints")] == ["stopped", 6, [6]]
    assert headrace.load("runs/run")[1].name == "bytes"
    rows = trace_rows(*stream_near("runs/run", [], 5), 5, 1)
    assert sum(sum(row["trained"]) for row in rows) == wanted[4]["tokens"] - wanted[3]["tokens"]

    ranks.close()  # new processes start in this folder, which the recipe's paths start from
    run = gloo.train(ranks, load_for_run("run.yaml", ["cluster.workers=1"]))
    ranks.close()
    assert resumed_from(run) == [3, 6]
    for found, expected in zip(run.metrics(), wanted, strict=True):
        assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-4)
    exporter = MlflowExporter(run, f"sqlite:///{tmp_path}/mlflow.db")
    exporter.sync()
    assert len(exporter.client.get_metric_history(exporter.run_id, "train/loss")) == 12


def test_values_past_a_newer_limit_keep_a_run_going(tmp_path, monkeypatch):
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    huge = {"cluster.stall_seconds": 1e18, "checkpoint.outage_seconds": 1e300}
    huge |= {"guard.window": 10**7, "checkpoint.keep": 10**20}
    keys = parse_file((file := Path("runs/chat/recipe.yaml")).read_bytes(), "recipe.yaml")
    for key, value in huge.items():
        section, name = key.split(".")
        keys[section][name] = value
    file.write_text(dump_yaml(keys))
    recipe = load_for_run("chat.yaml", huge)
    assert (recipe.guard.window, recipe.cluster.stall_seconds) == (10**7, 1e9)
    assert not open_run(recipe)[0].documents.from_backup
    with pytest.raises(UserError, match=r"checkpoint\.keep: should be at most"):
        load_for_run("chat.yaml", huge | {"checkpoint.keep": 10**21})


def test_weights_are_compared_by_default_only_in_new_runs(tmp_path, monkeypatch):
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    changes = ([], ["cluster.verify_every=5"], ["name=new"])
    found = [load_for_run("chat.yaml", keys).cluster.verify_every for keys in changes]
    assert found == [0, 5, 1000]
