"""`eval.tasks` may borrow a free GPU, and must give it back before the workers need it."""

import json
import os
import subprocess
import sys

from tests.clusters import RealCluster
from tests.services import ROOT

_DRIVER = """
import sys, ray
from headrace.pipeline.config.load import load_recipe
from headrace.pipeline.train.driver.task_scorer import Placement, RayJob, ScoreJob
from tests.services import wait_until

ray.init()
is_free = lambda: ray.available_resources().get("GPU", 0) == 1
job = ScoreJob(sys.argv[1], load_recipe("demo"), 1, "attempt")
training, regrouping = Placement(spare_gpus=True), Placement()

wait_until(is_free)
on_cpu = RayJob(job, regrouping)
assert on_cpu.should_move(training) and not on_cpu.should_move(regrouping)
on_cpu.cancel()

on_gpu = RayJob(job, training)
wait_until(lambda: not is_free())
assert on_gpu.wait(1) is None
assert on_gpu.should_move(regrouping) and not on_gpu.should_move(training)
on_gpu.cancel()
wait_until(is_free)
"""


def test_scoring_takes_a_free_gpu_and_gives_it_back(no_cluster, tmp_path):
    """The GPU is only a number, and the job is held up by an import that never ends."""
    (tmp_path / "torch.py").write_text("import time; time.sleep(3600)")
    on_node = {"RAY_OVERRIDE_RESOURCES": json.dumps({"GPU": 1}), "PYTHONPATH": str(tmp_path)}
    cluster = RealCluster(head_cpus=1, head_environment=on_node)
    try:
        environment = os.environ | cluster.environment | {"RAY_ADDRESS": cluster.address}
        subprocess.check_call([sys.executable, "-c", _DRIVER, tmp_path], env=environment, cwd=ROOT)
    finally:
        cluster.close()
