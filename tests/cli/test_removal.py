"""`rm`, `prune` and `train --fresh`."""

import shutil
from pathlib import Path

import pytest
import torch

import headrace
from headrace.pipeline.store.lease import Lease
from headrace.pipeline.store.own_files import is_own
from headrace.pipeline.store.removal import Pruning
from headrace.pipeline.store.run import RunFolder
from headrace.pipeline.store.storage import StorageError
from headrace.pipeline.tracking.exporter import MlflowExporter
from headrace.pipeline.tracking.location import stored_uri
from headrace.pipeline.train.driver.fresh import load_afresh
from tests.cli.stored import files
from tests.commands import Project
from tests.recipes import tiny_recipe
from tests.services import ROOT
from tests.train import gloo


@pytest.mark.parametrize("command", ["rm", "prune", "fresh"])
def test_nothing_goes_without_a_yes_or_from_a_live_run(runs, cli, command):
    arguments = [command, "runs/fast"]
    if command == "fresh":
        arguments = ["train", "run.yaml", "name=fast", "--fresh"]
    before = files(runs)
    shown = cli(*arguments, typed="n\n", status=1)
    assert "4, 8" in shown.out
    assert "--yes" in cli(*arguments, status=2).err
    assert files(runs) == before
    Lease.acquire(RunFolder("runs/fast").storage)
    before = files(runs)
    assert "headrace stop" in cli(*arguments, "--yes", status=2).err
    assert files(runs) == before


@pytest.mark.parametrize("command", ["rm", "prune"])
@pytest.mark.parametrize("target", ["runs", ".", "other", "runs/fast/checkpoints", "runs/fast@4"])
def test_only_a_run_is_deleted(runs, cli, tmp_path, command, target):
    (tmp_path / "other/results").mkdir(parents=True)
    (tmp_path / "other/results/a.json").write_text("1")
    (tmp_path / "other/run.json").write_text('{"status": "COMPLETED"}')
    before = files(tmp_path)
    assert "is not a run" in cli(command, "runs/slow", target, "--yes", status=2).err
    assert files(tmp_path) == before


def test_rm_leaves_the_users_own_files_and_keeps_mlflow_in_step(runs, cli):
    exporters = {}
    shutil.copytree(runs / "fast", runs / "copy")
    for name in ("fast", "slow"):
        run = RunFolder(str(runs / name))
        exporters[name] = MlflowExporter(run, stored_uri(run))
        exporters[name].sync()

    def in_mlflow(name):
        return exporters[name].client.get_run(exporters[name].run_id)

    cli("rm", "runs/copy", "--yes")
    assert in_mlflow("fast").info.lifecycle_stage == "active"
    (runs / "fast/notes.txt").write_text("mine")
    assert "stay: notes.txt" in cli("rm", "runs/fast", "runs/plain", typed="y\n").out
    assert list(files(runs / "fast")) == [runs / "fast/notes.txt"]
    assert not (runs / "plain").exists()
    assert in_mlflow("fast").info.lifecycle_stage == "deleted"
    cli("prune", "runs/slow", "--yes")
    assert in_mlflow("slow").data.tags["headrace.checkpoint_steps"] == "10"


USERS_FILES = [
    *("results/table.csv", "results/2024.json", "logs/old.txt", "journal/ideas.md"),
    *("checkpoints/old.pt", "checkpoints/hf/model.safetensors", "checkpoints/step-4/manifest.json"),
    *("checkpoints/step-00000004/0.txt", "checkpoints/step-00000012/hf/config.json"),
    *("tokenizer/train_bpe.py", "backup/thesis.tar", "launches/go.sh", "profiles/mine.json"),
]


@pytest.mark.parametrize("is_linked", [False, True])
def test_the_users_files_stay_inside_the_runs_own_folders(runs, cli, tmp_path, is_linked):
    run = RunFolder("runs/fast")
    if is_linked:
        (runs / "fast/checkpoints").symlink_to(
            (runs / "fast/checkpoints").rename(tmp_path / "disk")
        )
    run.add_result(12, {"score": 1.0})
    unfinished = "checkpoints/step-00000013/.000001.000001-rank00000-000.safetensors.0123abcd.part"
    for key in [*USERS_FILES, unfinished, "logs/000001.log", "launches/000001.stop"]:
        run.storage.write(key, b"x")
    assert "stay: checkpoints/hf/model.safetensors" in cli("prune", run.url, "--yes").out
    assert (run.checkpoints.steps(), run.storage.exists(unfinished)) == ([12], False)
    assert "stay: backup/thesis.tar, checkpoints/hf/" in cli("rm", run.url, "--yes").out
    assert {*run.storage.sizes(), *run.storage.sizes("checkpoints")} == set(USERS_FILES)


def test_rm_knows_every_file_of_the_released_formats():
    found = list(ROOT.glob("tests/release/**/run.json"))
    assert len(found) > 5
    for run in (file.parent for file in found if file.parent.name != "backup"):
        assert all(is_own(str(path.relative_to(run))) for path in files(run))


def test_fresh_deletes_the_old_run_only_for_a_recipe_that_can_train(runs, cli, ranks):
    before, arguments = files(runs), ["train", "run.yaml", "name=fast", "--fresh", "--yes"]
    assert "missing" in cli(*arguments, "data.sources.0.path=missing.txt", status=2).err
    for origin in ("init_from=runs/fast", "branch_from=runs/fast@4"):
        assert "starts from" in cli(*arguments, origin, "eval.holdout=0.2", status=2).err
    assert files(runs) == before
    keys = {"name": "fast", "train.steps": 2, "storage": str(runs)}
    keys["data.sources.0.path"] = str(Path("corpus.jsonl").absolute())
    recipe, old = load_afresh("run.yaml", keys, lambda removal: None)
    old.apply()
    run = gloo.train(ranks, recipe)
    assert ([line["step"] for line in run.metrics()], run.checkpoints.steps()) == ([1, 2], [2])


def test_fresh_deletes_nothing_that_the_recipe_reads(runs, cli):
    RunFolder("runs/fast").storage.write("logs/000001.log", b"a line of the log\n" * 500)
    Path("link").symlink_to("runs/fast/tokenizer")
    before, arguments = files(runs), ["train", "run.yaml", "name=fast", "--fresh", "--yes"]
    for key in (
        "data.tokenizer=runs/fast/tokenizer",
        "data.tokenizer=link",
        "data.sources=[{path: runs/fast/logs/000001.log, file_type: text}]",
    ):
        assert "which the recipe reads" in cli(*arguments, key, status=2).err
    assert files(runs) == before


def test_fresh_keeps_the_old_run_if_the_cluster_is_refused(runs, tmp_path):
    project = Project(tmp_path, {"RAY_ADDRESS": "http://127.0.0.1:8265"})  # refused by its form
    before = files(runs)
    refused = project.train("name=fast", "--fresh", "--yes", status=2)
    assert "where jobs are submitted" in refused.stderr
    assert files(runs) == before


def weights(model):
    return headrace.load(model)[0].state_dict()


def test_a_pruned_run_is_still_evaluated_exported_and_started_from(runs, cli, ranks, tmp_path):
    score = ["eval", "runs/fast", "--data=corpus.jsonl", "--json", "--no-record"]
    before = cli(*score).out, headrace.metrics("runs/fast")
    last, fourth, size = weights("runs/fast"), weights("runs/fast@4"), headrace.runs()[0]["bytes"]
    freed = Pruning.of("runs/fast", [4]).freed_bytes
    cli("prune", "runs/fast", "--keep=4", "--yes")
    assert size - headrace.runs()[0]["bytes"] == pytest.approx(freed, rel=0.05)
    torch.testing.assert_close(weights("runs/fast@4"), fourth, rtol=0, atol=0)
    headrace.prune("runs/fast")
    status = headrace.status("runs/fast")
    assert (status["state"], status["checkpoints"]) == ("finished", [12])
    stored = sum(path.stat().st_size for path in runs.glob("fast/checkpoints/*/*.safetensors"))
    assert stored // RunFolder("runs/fast").info().parameters == 4  # it was 12 bytes each
    torch.testing.assert_close(weights("runs/fast"), last, rtol=0, atol=0)
    assert (cli(*score).out, headrace.metrics("runs/fast")) == before
    cli("export", "runs/fast", "out")
    child = gloo.train(ranks, tiny_recipe(tmp_path, name="child", init_from=str(runs / "fast")))
    assert next(child.steps())["loss"] < before[1][0]["loss"] - 1
    branch = ["name=b", "branch_from=runs/fast", "train.steps=20"]
    assert "was pruned" in cli("train", "run.yaml", *branch, status=2).err


def test_a_pruned_run_of_the_first_release_is_never_continued_without_its_optimizer(cli, tmp_path):
    shutil.copytree(ROOT / "tests/release/0.1.0", tmp_path, dirs_exist_ok=True)
    before = weights("runs/own")
    assert "NOT finished" in cli("prune", "runs/own", "--yes").out
    torch.testing.assert_close(weights("runs/own"), before, rtol=0, atol=0)
    assert "init_from=" in cli("train", "own.yaml", "mlflow.enabled=false", status=2).err


def test_prune_keeps_every_checkpoint_if_the_last_is_damaged(runs, cli):
    for file in runs.glob("fast/checkpoints/*12/*.safetensors"):
        file.write_bytes(bytes(file.stat().st_size))
    assert "damaged" in cli("prune", "runs/fast", "--yes", status=1).err
    status = headrace.status("runs/fast")
    assert (status["state"], status["checkpoints"]) == ("finished", [4, 8, 12])


@pytest.mark.parametrize("action", [headrace.prune, headrace.remove])
def test_a_deletion_that_is_cut_short_anywhere_can_be_repeated(trained, tmp_path, action):
    expected, kind = weights(trained / "fast"), type(RunFolder(str(tmp_path)).storage)
    for allowed in range(99):
        run, calls = shutil.copytree(trained / "fast", tmp_path / str(allowed)), []

        def failing(method, calls=calls, allowed=allowed):
            def call(self, keys, *more):
                keys = keys if isinstance(keys, str) else list(keys)
                calls.append(keys)
                if len(calls) > allowed and "launches" not in str(keys):
                    if not more:
                        method(self, keys[: len(keys) // 2])
                    raise StorageError("down")
                return method(self, keys, *more)

            return call

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kind, "write", failing(kind.write))
            patch.setattr(kind, "delete", failing(kind.delete))
            try:
                action(run)
                break
            except StorageError:
                pass
        action(run)
        if action is headrace.prune:
            torch.testing.assert_close(weights(run), expected, rtol=0, atol=0)
            assert len(list(run.glob("checkpoints/*/*"))) == 2
        else:
            assert not run.exists()
    assert 3 < allowed < 98


def test_the_same_in_a_bucket(trained, cli, bucket):
    storage = RunFolder(f"{bucket}/runs").storage
    for path, content in files(trained).items():
        storage.write(str(path.relative_to(trained)), content)
        storage.write(str(path.relative_to(trained)).replace("fast", "faster", 1), content)
    fast, faster, *_ = listed = headrace.runs(storage.url)
    assert [run["name"] for run in listed] == ["fast", "faster", "plain", "slow"]
    assert fast["bytes"] == headrace.runs(trained)[0]["bytes"]
    assert "optim.lr" in cli("compare", fast["run"], trained / "slow").out
    storage.write("fast/logs/000009.log", b"first\nlast\n")
    assert cli("logs", fast["run"], "-n", 1, "--follow").out == "last\n"
    cli("prune", fast["run"], "--yes")
    torch.testing.assert_close(weights(fast["run"]), weights(trained / "fast"), rtol=0, atol=0)
    cli("rm", fast["run"], "--yes")
    assert (storage.sizes("fast"), headrace.runs(storage.url)[0]) == ({}, faster)


def test_a_sweep_goes_with_its_trials_but_no_trial_while_the_sweep_is_live(runs, cli):
    sweep = RunFolder(str(runs / "grid"))
    sweep.storage.write_json("sweep.json", {})
    lease = Lease.acquire(sweep.storage)
    trial = RunFolder(str((runs / "plain").rename(runs / "grid/lr-1")))
    exporter = MlflowExporter(trial, stored_uri(trial))
    parent = exporter.client.create_run(exporter.experiment_id).info.run_id
    exporter.client.set_tag(exporter.run_id, "mlflow.parentRunId", parent)
    for target in (sweep, trial):
        assert "headrace stop" in cli("rm", target.url, "--yes", status=2).err
    lease.renew(state="finished")
    assert "its trials: lr-1" in cli("rm", sweep.url, "--yes").out
    assert not (runs / "grid").exists()
    assert exporter.client.search_runs([exporter.experiment_id]) == []
