"""Each patch still meets what it was written for. A failure means that the library has changed."""

import inspect
import json
import os
import signal
import subprocess
import sys

import pytest
import torch

from headrace.pipeline.train.gpu_settings import gpu_environment
from headrace.pipeline.train.patches import ray_core, sharded_linear, worker_launcher
from headrace.pipeline.train.patches.fork_server import fork_server
from headrace.pipeline.train.worker.entry import interface_with
from tests.commands import Project
from tests.services import ROOT, free_port

UNPATCHED_DEEPSPEED = """
import os, sys
os.environ["DS_ACCELERATOR"] = "cpu"

class Spy:  # notes the attempt, and spares the test the import
    asked = False
    def find_spec(self, name, *rest):
        if name == "mlflow":
            Spy.asked = True
            raise ImportError(name)

sys.meta_path.insert(0, Spy())
import inspect
import deepspeed
from deepspeed.runtime import compiler
from deepspeed.runtime.zero import partition_parameters, stage3
from deepspeed.runtime.zero.muon import original_muon
from deepspeed.utils import groups

assert Spy.asked
assert "@compiler.compile()" in inspect.getsource(original_muon) and compiler.dummy_decorator
assert "functional.linear = zero3_linear_wrap" in inspect.getsource(partition_parameters)
assert "mkldnn" in inspect.getsource(deepspeed.accelerator.get_accelerator().is_fp16_supported)
assert "deepspeed_shm_comm" in deepspeed.ops.__compatible_ops__
assert "register_full_backward_hook" in inspect.getsource(stage3)
epilogue = inspect.getsource(stage3).partition("def independent_gradient_partition_epilogue")[2]
assert "reduce_and_partition_stream.synchronize()" in epilogue.partition("def ")[0]
for handle in (partition_parameters.NoGatherHandle, partition_parameters.NoGatherCoalescedHandle):
    assert "resolves_data_dependency" in inspect.getsource(handle)
assert groups._WORLD_GROUP is None
assert "timeout" not in inspect.getsource(groups._clone_world_group)
"""


def test_deepspeed_still_needs_its_patches():
    done = subprocess.run(
        [sys.executable, "-c", UNPATCHED_DEEPSPEED], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def patched_deepspeed(rank, recipe):
    from deepspeed.utils import groups

    from headrace.models.zoo import resolve_spec
    from headrace.pipeline.train.engines.build import build_engine
    from headrace.pipeline.train.layout import Layout
    from headrace.pipeline.train.mesh import ParallelMesh

    layout = Layout.of(recipe, "cpu", 2, 1)
    spec = resolve_spec(recipe.model, vocab_size=257, context=16)
    engine = build_engine(spec, recipe, layout, mesh := ParallelMesh(layout), torch.device("cpu"))
    return {
        "group": groups._clone_world_group()
        is engine._zero.dp_process_group
        is mesh.shard.process_group,
        "linear": torch.nn.functional.linear is sharded_linear.linear,
        "no mlflow": "mlflow" not in sys.modules,
    }


def test_deepspeeds_patches_take_hold(ranks, recipe):
    ranks.close()  # an earlier test's sampling or tracking may have imported anything
    found = ranks.call(2, patched_deepspeed, recipe(cluster__zero=3))[0]
    assert found == dict.fromkeys(found, True)


def test_ray_still_starts_what_a_local_cluster_leaves_out():
    import ray._private.services
    from ray._private.node import Node

    source, original = inspect.getsource(Node.start_head_processes), Node.start_monitor
    assert "self.start_api_server(" in source
    assert "self.start_monitor(" in source
    assert "get_dashboard_dependency_error" in inspect.getsource(ray._private.services.start_raylet)
    with pytest.raises(KeyError), ray_core.lean_start():
        raise KeyError(Node.start_monitor())
    assert Node.start_monitor is original


def test_ray_train_still_has_the_callbacks_that_are_left_out():
    from ray.train.torch import TorchTrainer

    from headrace.pipeline.train.patches.ray_train import LeanTrainer

    def callbacks(trainer):
        return {type(callback).__name__ for callback in trainer._create_default_callbacks()}

    theirs = callbacks(TorchTrainer(print))
    ours = callbacks(LeanTrainer(print, set_up=print, group_name="group"))
    assert theirs - ours == {"DatasetsCallback", "PlacementGroupCleanerCallback"}


def test_ray_train_still_starts_its_controller_as_ours_is_started():
    from ray.train.torch import TorchTrainer

    assert "self._initialize_and_run_controller(" in inspect.getsource(TorchTrainer.fit)
    theirs = inspect.getsource(TorchTrainer._initialize_and_run_controller)
    for part in ("get_env_vars_to_propagate()", ")(TrainController)", "controller.run.remote()"):
        assert part in theirs


PRIVATE_STATE = """
import sys
import ray
from headrace.pipeline.train.patches import ray_core

ray.init(sys.argv[1])
assert ray_core.free_resources_by_node().keys() == {node["NodeID"] for node in ray.nodes()}
assert ray_core.draining_nodes() == set()
"""


def test_rays_private_state_reads_as_expected(cluster):
    command = [sys.executable, "-c", PRIVATE_STATE, cluster.address]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


BESIDE_ANOTHER_GROUP = """
import sys, threading, time
import ray
import headrace

def live_groups():
    return [g["name"] for g in ray.util.placement_group_table().values() if g["state"] != "REMOVED"]

def make_own_group():
    while not any(name.startswith("headrace-") for name in live_groups()):
        time.sleep(0.05)
    ray.util.placement_group([{"CPU": 1}], name="mine")

ray.init(sys.argv[1])
threading.Thread(target=make_own_group, daemon=True).start()
headrace.train("run.yaml", {"cluster.zero": 0})
assert live_groups() == ["mine"], live_groups()
"""


def test_a_run_removes_its_own_placement_group_and_no_other(cluster, tmp_path):
    command = [sys.executable, "-c", BESIDE_ANOTHER_GROUP, cluster.address]
    done = subprocess.run(command, cwd=Project(tmp_path, {}).folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_gloo_is_told_the_interface_of_the_nodes_address():
    assert interface_with("127.0.0.1") in ("lo", "lo0")
    assert interface_with("192.0.2.1") is None


WORKER = """
import os, sys, time
print(os.getpid(), "torch" in sys.modules, os.environ.get("GIVEN"), *sys.argv[1:], flush=True)
time.sleep(300)
"""


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """Runs the launcher as Ray does, on scripts that stand where Ray's would."""
    folder = tmp_path_factory.mktemp("workers")
    (folder / "default_worker.py").write_text(WORKER)
    (folder / "setup_worker.py").write_text("print('set up by Ray')")

    def launch(**context):
        command = [sys.executable, worker_launcher.__file__, folder / "default_worker.py", "--a=1"]
        command += ["--language=PYTHON", f"--serialized-runtime-env-context={json.dumps(context)}"]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    with fork_server(with_deepspeed=False):
        yield launch


@pytest.mark.parametrize("killed", ["launcher", "fork"])
def test_a_fork_has_the_imports_and_lives_as_long_as_its_launcher(launch, killed):
    launcher = launch(env_vars={"GIVEN": "yes"}, py_executable=sys.executable, command_prefix=[])
    pid, *seen = launcher.stdout.readline().split()
    assert seen == ["True", "yes", "--a=1"]
    os.kill(launcher.pid if killed == "launcher" else int(pid), signal.SIGKILL)
    assert launcher.communicate(timeout=60)[0] == ""  # the pipe closes once both are gone


@pytest.mark.parametrize(
    "context", [{"env_vars": gpu_environment()}, {"command_prefix": ["cd", "x"]}, "no server"]
)
def test_ray_starts_a_worker_that_cannot_be_a_fork(launch, monkeypatch, context):
    if context == "no server":
        monkeypatch.setenv(worker_launcher.SOCKET_VARIABLE, "/nowhere")
    assert launch(**{} if context == "no server" else context).communicate()[0] == "set up by Ray\n"


def test_a_clusters_workers_are_forks(cluster):
    check = "assert ray.get(ray.remote(lambda: 'ray.data' in __import__('sys').modules).remote())"
    command = [sys.executable, "-c", f"import ray; ray.init({cluster.address!r}); {check}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


_LISTENERS = """
import psutil, torch.distributed as dist
from headrace.pipeline.train.patches.tcp_store import keep_store_on_loopback
for port in PORTS:
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=0, world_size=1)
    own = psutil.Process().net_connections()
    print(*(c.laddr.ip for c in own if c.status == "LISTEN" and c.laddr.port == port))
    dist.destroy_process_group()
    keep_store_on_loopback()
"""


def test_the_ranks_store_listens_on_loopback_alone():
    code = _LISTENERS.replace("PORTS", str([free_port(), free_port()]))
    before, after = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[
        -2:
    ]
    assert before in ("::", "0.0.0.0")
    assert after == "127.0.0.1"
