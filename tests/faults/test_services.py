"""Object storage and MLflow that go away."""

from headrace.pipeline.store.run import RunFolder
from headrace.pipeline.tracking.client import open_client
from tests.faults.conftest import STEPS
from tests.recipes import assert_same_run, column, events
from tests.services import wait_until


def test_a_lasting_outage_ends_the_run_and_a_short_one_only_delays_saves(
    project, bucket, minio, proxy_to, undisturbed
):
    proxy, run = proxy_to(minio["AWS_ENDPOINT_URL"]), RunFolder(f"{bucket}/run")
    project.environment["AWS_ENDPOINT_URL"] = proxy.url
    quick_exit = {"train.driver.lease_renewer._RELEASE_SECONDS": 2}
    launch = project.launch(f"storage={bucket}", "checkpoint.outage_seconds=2", limits=quick_exit)
    launch.wait_for_a_save()
    proxy.set("drop")
    assert "checkpoint.outage_seconds" in launch.ends_with(1)
    last = run.checkpoint()
    last.verify()
    proxy.set("pass")
    assert project.status(run.url)["state"] == "failed"

    launch = project.launch(f"storage={bucket}")
    launch.wait_for_a_save()
    proxy.set("drop")
    launch.wait_for("The storage is down")
    saved = run.checkpoints.steps()[-1]
    project.wait_for_steps(25)  # in which two saves fall due
    assert run.checkpoints.steps()[-1] == saved
    proxy.set("pass")
    launch.wait_for_a_save()
    project.hurry()
    launch.ends_with(0)
    assert project.status(run.url)["resumed_from"] == [last.step]
    assert events(run, "outage")
    assert_same_run(run, undisturbed(1))


def test_mlflow_that_hangs_is_refilled_once(project, mlflow_server, proxy_to, undisturbed):
    proxy, run = proxy_to(mlflow_server), RunFolder(f"{project.folder}/runs/run")
    keys = ["mlflow.enabled=true", f"mlflow.uri={proxy.url}", "checkpoint.every=0"]
    keys += ["checkpoint.keep_at=[10]"]  # the steps after it are trained, and sent, twice
    client = open_client(mlflow_server)

    launch = project.launch(*keys)
    launch.wait_for_a_save()
    run_id = wait_until(lambda: project.status()["mlflow_run_id"])
    wait_until(lambda: len(client.get_metric_history(run_id, "train/loss")) > 15)
    launch.process.kill()
    wait_until(lambda: client.get_run(run_id).info.status == "FAILED")
    assert project.status()["state"] == "failed"

    proxy.set("hang")
    project.hurry()
    short_wait = {"tracking.mlflow_process.LAST_SYNC_SECONDS": 3}
    assert "MLflow is behind" in project.launch(*keys, limits=short_wait).ends_with(0)
    assert project.status()["resumed_from"] == [10]
    assert_same_run(run, undisturbed(1))

    proxy.set("pass")
    assert "Already finished" in project.launch(*keys).ends_with(0)
    points = sorted((p.step, p.value) for p in client.get_metric_history(run_id, "train/loss"))
    assert points == list(zip(range(1, STEPS + 1), column(run, "loss"), strict=True))
    assert client.get_run(run_id).info.status == "FINISHED"
    assert project.status()["mlflow_run_id"] == run_id
