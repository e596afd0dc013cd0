"""What a restart keeps: the steps that the survivors hold, and the data pipeline."""

from headrace.pipeline.store.run import RunFolder
from tests.faults.conftest import RUN
from tests.recipes import assert_same_run, events, resumed_from, tiny_recipe
from tests.services import wait_until
from tests.train import gloo

KEYS = {"cluster.workers": 2, "cluster.zero": 0, "checkpoint.every": 0, "train.steps": 200}


def test_a_killed_and_a_stuck_worker_cost_no_step_and_no_data_actor(project, cluster, tmp_path):
    launch = project.launch(*(f"{k}={v}" for k, v in KEYS.items()), "cluster.stall_seconds=8")
    run = RunFolder(f"{project.folder}/runs/run")

    def wait_for_steps(attempts):
        launch.wait_for("Starting ", attempts)
        assert launch.output.count("Emergency save") == attempts - 1, launch.output
        saved = max(run.checkpoints.steps(), default=0)
        wait_until(lambda: (run.journal.latest("step") or {"step": 0})["step"] > saved + 2, 240)

    def data_processes():
        return [cluster.pids(title) for title in ("BatchServer", "MapWorker")]

    wait_for_steps(1)
    first = data_processes()
    assert all(first)
    # Both come in a forward pass: a kill during an update would leave no whole step to save.
    for attempts, fault in ((2, "die"), (3, "hang")):
        (project.folder / fault).touch()
        wait_for_steps(attempts)
    assert "died or lost its node" in launch.output
    assert data_processes() == first
    project.hurry()
    launch.ends_with(0)
    saved = [e["step"] for e in events(run, "emergency") if e["text"].startswith("Emergency save")]
    assert saved == resumed_from(run), launch.output
    assert saved == [events(run, "crash")[0]["step"], events(run, "stall")[0]["step"]]
    wait_until(lambda: not any(data_processes()))
    ranks = gloo.Ranks()
    try:
        assert_same_run(run, gloo.train(ranks, tiny_recipe(tmp_path, **RUN | KEYS, name="calm")))
    finally:
        ranks.close()
