"""Groups of workers on real Ray nodes: where they are put, and how they come and go."""

import json
import os
import subprocess
import sys

from headrace.pipeline.store.run import RunFolder
from tests.clusters import RealCluster
from tests.commands import Project
from tests.recipes import tiny_recipe
from tests.reference import assert_follows_plain_loop
from tests.services import ROOT, kill_tree

_DRIVER = """
import json, sys, ray, ray.train
from ray.train.torch import TorchConfig, TorchTrainer
from headrace.pipeline.train.driver.placement import WorkerResources, assign_nodes

def note_node(folder=sys.argv[1]):
    with open(f"{folder}/rank-{ray.train.get_context().get_world_rank()}", "w") as file:
        file.write(ray.get_runtime_context().get_node_id())

ray.init()
gpus = {node["NodeID"]: int(node["Resources"].get("GPU", 0)) for node in ray.nodes()}
resources = WorkerResources({"GPU": 1, "CPU": 0}, assign_nodes(gpus, workers=4, together=2))
TorchTrainer(
    lambda: note_node(),
    torch_config=TorchConfig(backend="gloo"),
    scaling_config=resources.scaling_config(4),
    run_config=ray.train.RunConfig(storage_path=sys.argv[1]),
).fit()
print(json.dumps(sorted(gpus.values())))
"""


def test_pairs_stay_together_on_nodes_of_three_gpus(no_cluster, tmp_path):
    """The GPUs are only numbers."""
    cluster = RealCluster(head_cpus=1, forks="torch")
    try:
        cluster.environment["RAY_OVERRIDE_RESOURCES"] = json.dumps({"GPU": 3})
        for _ in range(2):
            cluster.add_node(1)
        environment = os.environ | cluster.environment | {"RAY_ADDRESS": cluster.address}
        command = [sys.executable, "-c", _DRIVER, tmp_path]
        output = subprocess.check_output(command, env=environment, cwd=ROOT, text=True)
    finally:
        cluster.close()
    assert "[0, 3, 3]" in output
    nodes = [(tmp_path / f"rank-{rank}").read_text() for rank in range(4)]
    assert nodes[0] == nodes[1] != nodes[2] == nodes[3]


_PACE = """
import os, time, headrace

class Pace(headrace.Callback):
    def before_step(self, context):
        time.sleep(max(0.2, context.step / 60) * os.path.exists("slow"))
"""


def test_elastic_workers_come_and_go_in_tensor_groups(no_cluster, tmp_path):
    cluster = RealCluster(head_cpus=3, forks="deepspeed")  # for a data actor and two workers
    project = Project(tmp_path, {**cluster.environment, "RAY_ADDRESS": cluster.address})
    (tmp_path / "pace.py").write_text(_PACE)
    (tmp_path / "slow").touch()
    keys = {"train.steps": 120, "optim.lr": 1e-3, "checkpoint.every": 5}
    try:
        launch = project.launch(
            *(f"{key}={value}" for key, value in keys.items()),
            *("cluster.workers=[1,5]", "cluster.tensor_parallel=2", "callbacks=[pace:Pace]"),
        )
        launch.wait_for_a_save()
        node = cluster.add_node(3)  # now for five, and four workers need both nodes
        launch.wait_for("Starting ", 2)
        launch.wait_for_a_save()
        kill_tree(node)
        launch.wait_for("Starting ", 3)
        (tmp_path / "slow").unlink()
        launch.ends_with(0)
    finally:
        project.close()
        cluster.close()
    run = RunFolder(str(tmp_path / "runs/run"))
    assert [attempt.layout["workers"] for attempt in run.journal.attempts()] == [2, 4, 2]
    assert_follows_plain_loop(run, tiny_recipe(tmp_path, **keys))
