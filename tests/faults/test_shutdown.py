"""Nothing is left waiting in Ray when a command disconnects, which could crash it."""

import os
import subprocess
import sys

import pytest

_STOP_A_DEAF_GROUP = """
import threading, time, ray
from headrace.pipeline.train.driver import worker_group

class Controller:
    def run(self):
        time.sleep(10**6)

class Trainer:
    def start(self):
        return ray.remote(num_cpus=0)(Controller).remote()

ray.init()
worker_group._KILL_SECONDS = 10**6
group, threads = worker_group.WorkerGroup(None, None, None), set(threading.enumerate())
group._trainer = lambda scratch: Trainer()
placed = ray.util.placement_group([{"CPU": 1}], name=group._group_name)
group.start()
assert not group.has_ended(SECONDS)
group.stop(gently=False, has_started=False)
assert ray.util.placement_group_table(placed)["state"] == "REMOVED"
assert group.has_ended() and isinstance(group.error(), ray.exceptions.RayActorError)
assert set(threading.enumerate()) == threads
"""

_LEAVE_A_DEAF_NODE = """
import threading, time, ray
from headrace.pipeline.doctor.cluster import open_nodes

def shutdown(real=ray.shutdown):
    assert set(threading.enumerate()) <= threads
    real()

with open_nodes(reserve_gpus=False) as nodes:
    threads, ray.shutdown = set(threading.enumerate()), shutdown
    assert nodes.call({nodes.live[0]: lambda agent: time.sleep(10**6)}, timeout=1) == {}
assert not ray.is_initialized()
"""


def run_on(cluster, code):
    environment = os.environ | {"RAY_ADDRESS": cluster.address}
    subprocess.run([sys.executable, "-c", code], env=environment, timeout=120, check=True)


@pytest.mark.parametrize("seconds", [0, 3], ids=["starting", "running"])
def test_workers_that_never_came_are_not_waited_for(cluster, seconds):
    """Ray Train misses the removal of their placement group only if that comes at a bad moment."""
    run_on(cluster, _STOP_A_DEAF_GROUP.replace("SECONDS)", f"{seconds})"))


def test_doctor_gives_up_its_calls_before_it_disconnects(cluster):
    run_on(cluster, _LEAVE_A_DEAF_NODE)
