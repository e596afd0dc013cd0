"""Processes that are killed, frozen or told to stop."""

import os
import re
import signal

from headrace.pipeline.store.run import RunFolder
from tests.faults.conftest import STEPS
from tests.recipes import assert_same_run, events
from tests.services import wait_until


def run_in(project):
    return RunFolder(f"{project.folder}/runs/run")


def saved_steps(output):
    return [int(step) for step in re.findall(r"Saved step (\d+)", output)]


def last_saves_before_restarts(output):
    return [saved_steps(part)[-1] for part in output.split("Starting ")[1:-1]]


def test_a_killed_worker_data_actor_and_batch_server(project, cluster, undisturbed):
    launch = project.launch("cluster.workers=2", "cluster.max_failures=1")
    for title, starts in (("RayTrainWorker", 2), ("MapWorker", 2), ("BatchServer", 3)):
        launch.wait_for_a_save()
        os.kill(cluster.pids(title)[-1], signal.SIGKILL)
        launch.wait_for("Starting ", starts)
    project.hurry()
    output = launch.ends_with(0)
    assert "died or lost its node" in output
    restarts = project.status()["resumed_from"]
    assert restarts == last_saves_before_restarts(output)
    assert 0 < restarts[0] < restarts[1] < STEPS
    assert_same_run(run_in(project), undisturbed(2))


def test_the_watchdog_names_a_stuck_rank_a_frozen_one_and_frozen_data(
    project, cluster, undisturbed
):
    launch = project.launch("cluster.workers=2", "cluster.stall_seconds=8")
    launch.wait_for_a_save()
    (project.folder / "hang").touch()
    launch.wait_for("rank 1 is stuck in the stage 'step'")
    launch.wait_for("stuck_for_good")
    launch.wait_for_a_save()
    frozen = cluster.pids("RayTrainWorker")[0]
    os.kill(frozen, signal.SIGSTOP)
    launch.wait_for("does not answer")
    launch.wait_for_a_save()
    server = cluster.pids("BatchServer")[0]
    os.kill(server, signal.SIGSTOP)
    project.hurry()
    output = launch.ends_with(0)
    assert re.search(r"the data stage has sent rank \d nothing", output)
    assert project.status()["resumed_from"] == last_saves_before_restarts(output)
    assert len(events(run_in(project), "stall")) == 3
    assert frozen not in cluster.pids("RayTrainWorker")
    wait_until(lambda: server not in cluster.pids("BatchServer"))
    assert_same_run(run_in(project), undisturbed(2))


def test_every_way_to_stop_saves_first_and_the_same_command_goes_on(project, undisturbed):
    run, stops = run_in(project), []
    for how in ("stop", signal.SIGTERM, signal.SIGINT):
        launch = project.launch("checkpoint.every=0")
        launch.wait_for("tok/s")
        if how == "stop":
            wait_until(lambda: project.status()["step"] > 0)
            assert project.status()["state"] == "running"
            assert "is being trained by process" in project.launch().ends_with(2)
            assert "stopped" in project.headrace("stop", "runs/run", "--wait").stdout
        else:
            os.killpg(launch.process.pid, how)
        launch.ends_with(0 if how == "stop" else 1)
        status = project.status()
        assert (status["state"], status["checkpoints"][-1]) == ("stopped", status["step"])
        stops.append(status["step"])
    project.hurry()
    project.launch().ends_with(0)
    assert project.status()["resumed_from"] == stops == sorted(set(stops))
    assert_same_run(run, undisturbed(1))


def test_a_signal_during_a_start_stops_the_run(project):
    launch = project.launch("cluster.workers=2")
    launch.wait_for("Starting ")
    launch.process.terminate()
    assert "SIGTERM stopped the run" in launch.ends_with(1)


def test_a_frozen_driver_loses_its_lease_and_cannot_commit(project, undisturbed):
    first, run = project.launch(), run_in(project)
    first.wait_for_a_save()
    first.process.send_signal(signal.SIGSTOP)
    saved = run.checkpoints.steps()[-1]
    second = project.launch(limits={"store.lease.EXPIRY_SECONDS": 5})
    second.wait_for("Waiting up to 5 s")
    second.wait_for_a_save()
    first.process.send_signal(signal.SIGCONT)
    assert "has taken over" in first.ends_with(1)
    newest = run.checkpoint().manifest
    assert newest.attempt.startswith("000002")
    assert project.status()["state"] == "running"
    project.hurry()
    second.ends_with(0)
    assert project.status()["resumed_from"] == [saved]
    assert_same_run(run, undisturbed(1))


def test_running_out_of_memory_is_not_retried(project):
    (project.folder / "greedy").touch()
    output = project.launch().ends_with(1)
    assert "Lower train.micro_batch" in output
    assert output.count("Starting ") == 1
    assert "Traceback" not in output
    assert project.status()["state"] == "failed"


def test_failures_without_progress_end_the_run(project):
    (project.folder / "flaky").touch()
    output = project.launch("cluster.max_failures=1").ends_with(1)
    assert "the device fell over" in project.status()["error"]
    assert output.count("Starting ") == 2


def test_a_bad_record_met_in_an_actor_is_a_mistake_and_is_not_retried(project):
    with (project.folder / "corpus.jsonl").open("a") as corpus:
        corpus.write("{not json\n")
    project.hurry()
    output = project.launch("data.block_bytes=500", "data.open_files=1").ends_with(2)
    assert re.search(r"corpus\.jsonl.*121", output)
    assert "Traceback" not in output
    assert output.count("Starting ") == 1
    status = project.status()
    assert status["checkpoints"][-1] == status["step"] > 0
