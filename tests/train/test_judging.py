"""Scores before and during training, of every checkpoint, and of a mean of checkpoints."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import headrace
from headrace.pipeline.errors import UserError
from headrace.pipeline.train.driver.existing_run import open_run
from headrace.pipeline.train.driver.preflight import prepare
from headrace.pipeline.train.driver.task_scorer import is_due, score
from tests.evaluate.runs import as_json
from tests.evaluate.runs import headrace as command
from tests.evaluate.test_eval import QUESTIONS, write_tasks
from tests.recipes import run_of, state_of, tiny_recipe, write_corpus
from tests.services import wait_until
from tests.train import gloo


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("judged")
    write_corpus(folder / "valid.jsonl", 5, seed=1)
    write_tasks(folder / "tasks", QUESTIONS)
    return folder


@pytest.fixture(scope="module")
def base(folder, ranks):
    return gloo.train(ranks, tiny_recipe(folder, name="base", checkpoint__every=4))


def held_out(folder):
    return {"eval.sources": [{"path": str(folder / "valid.jsonl")}], "eval.at_start": True}


def loss_of(model, folder):
    return as_json("eval", model, "--data", folder / "valid.jsonl", "--no-record")["loss"]


def jobs_that(work):
    """Runs each job in a thread, where the driver starts a Ray task."""

    class ThreadJob:
        def __init__(self, job, placement):
            self._future = ThreadPoolExecutor(1).submit(work, job)

        def wait(self, seconds):
            return self._future.result() if wait([self._future], seconds).done else None

        def should_move(self, placement):
            return False

        def cancel(self):
            pass

    return ThreadJob


@pytest.mark.parametrize("origin", ["init_from", "branch_from"])
def test_the_baseline_is_the_first_models_loss_once(folder, ranks, base, origin):
    keys = {"name": origin, origin: f"{base.url}@8", **held_out(folder)}
    gloo.train(ranks, tiny_recipe(folder, train__stop_at=10, **keys))
    first = 8 if origin == "branch_from" else 0
    assert headrace.status(run_of(tiny_recipe(folder, **keys)).url)["eval_step"] == first
    lines = list(gloo.train(ranks, tiny_recipe(folder, **keys)).metrics())
    assert [line["step"] for line in lines] == list(range(first, 13))
    assert lines[0]["eval_loss"] == pytest.approx(loss_of(f"{base.url}@8", folder), abs=1e-5)


def test_a_baseline_changes_no_update(folder, ranks):
    keys = {"cluster.workers": 2, "cluster.zero": 3, "train.steps": 4, "model.dropout": 0.1}
    plain = gloo.train(ranks, tiny_recipe(folder, name="plain", **keys))
    judged = gloo.train(ranks, tiny_recipe(folder, name="judged", **keys, **held_out(folder)))
    np.testing.assert_equal(state_of(judged), state_of(plain))


def test_tasks_never_hold_up_a_step_and_retention_waits_for_them(folder, ranks, base):
    task, released = str(folder / "tasks/cloze.yaml"), threading.Event()
    keys = {"eval.tasks": task, "eval.tasks_every": 5, "eval.at_start": True}
    keys |= {"checkpoint.every": 3, "checkpoint.keep": 1, "init_from": f"{base.url}@4"}
    recipe = tiny_recipe(folder, name="tasks", **keys)
    run, copy = run_of(recipe), folder / "copy"

    def slow(job):
        assert released.wait(120)
        return score(job, "cpu")

    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(gloo.train, ranks, recipe, jobs_that(slow))
        try:
            wait_until(lambda: training.done() or run.checkpoints.steps() == [5, 10, 12])
            assert (run.checkpoints.steps(), run.results()) == ([5, 10, 12], [])
            shutil.copytree(f"{run.url}/checkpoints", copy / "checkpoints")  # before retention
        finally:
            released.set()
        training.result()
    found = {r["step"]: r["metrics"]["eval/tasks/cloze/perplexity"] for r in run.results()}
    # Only now, since a command takes over standard output, where the run was printing.
    shutil.copytree(run.url, copy, dirs_exist_ok=True)
    models = {0: f"{base.url}@4"} | {step: f"{copy}@{step}" for step in (5, 10, 12)}
    for step, model in models.items():
        direct = as_json("eval", model, "--tasks", task, "--no-record")["tasks"]
        assert found[step] == direct["cloze"]["perplexity"]
    assert found.keys() == models.keys()
    assert len(set(found.values())) == 4
    assert run.checkpoints.steps() == [12]


def test_a_resume_scores_what_was_left_and_a_failing_task_stops_nothing(folder, ranks, capsys):
    keys = {"name": "resumed", "eval.tasks": str(folder / "tasks/quiz.yaml")}
    keys |= {"checkpoint.every": 2, "checkpoint.keep": 1}
    never, asked = threading.Event(), []

    def hangs_after_the_first(job):
        if job.step > 2:
            never.wait(60)
        return {"quiz": {"acc": 1.0}}

    def fails_at_eight(job):
        asked.append(job.step)
        if job.step == 8:
            raise OSError("no such data set")
        return {"quiz": {"acc": 0.5}}

    recipe = tiny_recipe(folder, train__stop_at=6, cluster__wait_seconds=2, **keys)
    run = gloo.train(ranks, recipe, jobs_that(hangs_after_the_first))
    never.set()
    assert run.checkpoints.steps() == [4, 6]
    gloo.train(ranks, tiny_recipe(folder, **keys), jobs_that(fails_at_eight))
    assert asked == [4, 6, 8, 10, 12]
    assert [result["step"] for result in run.results()] == [2, 4, 6, 10, 12]
    assert run.checkpoints.steps() == [12]
    log = capsys.readouterr().out
    assert "Step 4, 6 was not scored within 2 s" in log
    assert "eval.tasks failed for step 8: no such data set" in log


def test_a_save_that_an_upload_delayed_is_still_scored():
    due, previous = [], 0
    for step in (3, 7, 9, 10, 22, 24, 26):
        if is_due(step, previous, 5, final=step == 26):
            due.append(previous := step)
    assert due == [7, 10, 22, 26]


def test_a_task_that_does_not_exist_is_refused_before_training(folder):
    recipe = tiny_recipe(folder, name="wrong", eval__tasks=["missing.yaml"])
    with pytest.raises(UserError, match=r"eval\.tasks: there is no file missing\.yaml"):
        prepare(recipe, *open_run(recipe))


def test_all_scores_every_kept_checkpoint(folder, base):
    options = [
        "--data",
        folder / "valid.jsonl",
        "--tasks",
        folder / "tasks/cloze.yaml",
        "--shots=1",
    ]
    reports = as_json("eval", f"{base.url}@all", *options)
    assert reports == [
        as_json("eval", f"{base.url}@{step}", *options, "--no-record") for step in (4, 8, 12)
    ]
    assert [result["step"] for result in base.results()] == [4, 8, 12]
    shown = command("eval", f"{base.url}@all", *options[:2], "--no-record").stdout
    assert shown.splitlines()[2].split() == ["8", f"{reports[1]['loss']:.4f}"]


def test_several_steps_are_their_mean_wherever_a_model_is_taken(folder, ranks, base):
    mean = f"{base.url}@12,4"
    for name, value in headrace.load(mean)[0].named_parameters():
        expected = (base.checkpoint(4).tensor(name) + base.checkpoint(12).tensor(name)) / 2
        np.testing.assert_allclose(value.detach(), expected, rtol=1e-6)
    loss = as_json("eval", mean, "--data", folder / "valid.jsonl")["loss"]
    assert base.results()[-1]["metrics"]["eval/mean_4_12/data/valid/loss"] == loss
    command("export", mean, folder / "mean")
    card = (folder / "mean/README.md").read_text()
    assert ("mean of steps 4, 12" in card, "training loss" in card) == (True, False)
    assert loss_of(folder / "mean", folder) == pytest.approx(loss, abs=1e-5)
    keys = {"name": "from-mean", "init_from": mean, "train.steps": 1, **held_out(folder)}
    baseline = next(gloo.train(ranks, tiny_recipe(folder, **keys)).metrics())
    assert baseline["eval_loss"] == pytest.approx(loss, abs=1e-5)
    with pytest.raises(UserError, match="no checkpoint of step 5"):
        headrace.load(f"{base.url}@4,5")


def test_scoring_forks_nothing(folder, base, monkeypatch):
    """A Ray task's children inherit a SIGTERM handler with which they never end."""
    monkeypatch.delenv("DISABLE_MULTIPROC", raising=False)
    monkeypatch.setattr("os.fork", lambda: pytest.fail("it forked"))
    report = as_json("eval", base.url, "--tasks", folder / "tasks/cloze.yaml", "--no-record")
    assert report["tasks"]["cloze"]["perplexity_stderr"] > 0
