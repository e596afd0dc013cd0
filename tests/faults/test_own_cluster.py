"""Failures of a command that starts its own Ray, and of a cluster that lacks a package."""

import json
import os
import pty
import re
import subprocess

import psutil
import yaml

from tests.clusters import RealCluster
from tests.commands import Project
from tests.faults.conftest import PacedProject
from tests.services import BIN, ROOT, free_port, kill_tree, wait_until


def test_a_closed_terminal_saves_first(no_cluster, tmp_path):
    project, (terminal, inside) = PacedProject(tmp_path, {}), pty.openpty()
    keys = ["model.arch=paced:Paced", "train.steps=5000", "checkpoint.every=0", "cluster.zero=0"]
    # A shell leads the terminal's session, and passes the hang-up on to its whole job.
    script = '"$@" & trap : HUP; wait; trap "" HUP; kill -HUP 0; wait $!; echo $? > status'
    command = ["setsid", "--ctty", "bash", "-c", script, "-"]
    shell = subprocess.Popen(
        [*command, BIN / "headrace", "train", "run.yaml", *keys],
        cwd=tmp_path,
        env=os.environ | {"TERM": "xterm"},
        **dict.fromkeys(("stdin", "stdout", "stderr"), inside),
    )
    try:
        os.close(inside)
        shown = b""
        while b"tok/s" not in shown:
            shown += os.read(terminal, 4096)
        os.close(terminal)
        wait_until(lambda: shell.poll() is not None)
    finally:
        kill_tree(shell)
    status = project.status()
    assert (status["state"], status["checkpoints"]) == ("stopped", [status["step"]])
    assert (tmp_path / "status").read_text() != "0\n"


def test_a_driver_that_ray_ends_says_why(no_cluster, tmp_path):
    project = PacedProject(tmp_path, {"RAY_gcs_rpc_server_reconnect_timeout_s": "2"})
    try:
        launch = project.launch("cluster.zero=0", "mlflow.enabled=false")
        launch.wait_for("tok/s")
        started = psutil.Process(launch.process.pid).children(recursive=True)
        next(process for process in started if process.name() == "gcs_server").kill()
        launch.ends_with(1)
        wait_until(lambda: "Error: Headrace ended abruptly" in launch.output, 30)
    finally:
        project.close()
    assert re.search(r"Ray logged: .*Failed to connect to GCS", launch.output), launch.output
    assert project.status()["state"] == "failed"


def test_an_import_that_fails_on_the_cluster_is_named_and_not_retried(no_cluster, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/xxhash.py").write_text("raise ImportError('no xxhash on this node')")
    path = f"{tmp_path}/broken:{os.environ.get('PYTHONPATH', '')}"
    cluster = RealCluster(2, head_environment={"PYTHONPATH": path})
    try:
        project = Project(tmp_path, cluster.environment | {"RAY_ADDRESS": cluster.address})
        done = project.train("cluster.zero=0", status=1)
    finally:
        cluster.close()
    assert "ImportError: no xxhash on this node" in done.stderr
    assert done.stdout.count("Starting ") == 1


def test_a_mistake_stops_its_job_and_an_outage_fails_it(no_cluster):
    """KubeRay tries a job that has failed again, and not one that was stopped."""
    manifest = yaml.safe_load((ROOT / "k8s/job/rayjob.yaml").read_text())
    settings = json.dumps(yaml.safe_load(manifest["spec"]["runtimeEnvYAML"]))
    down = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"}
    down |= {"AWS_ACCESS_KEY_ID": "none", "AWS_SECRET_ACCESS_KEY": "none"}
    cluster = RealCluster(1, dashboard=True, head_environment=down)

    def submit(override):
        options = f"--address={cluster.dashboard}", f"--runtime-env-json={settings}"
        command = BIN / "python", ROOT / "jobs/pretrain.py", "demo", override
        return cluster.ray("job", "submit", *options, "--", *command).stdout

    try:
        mistake, outage = submit("optim.rl=1"), submit("storage=s3://bucket/runs")
    finally:
        cluster.close()
    assert "optim.rl: unknown key" in mistake and "was stopped" in mistake
    assert "cannot be read" in outage and "' failed" in outage
