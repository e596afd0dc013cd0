"""Real Ray clusters for the end-to-end tests."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import psutil

from tests.services import BIN, ROOT, free_port, kill_tree, wait_until

CPUS = 6
_SERVE = f"""
import sys
from headrace.pipeline.train.driver.local_cluster import start_local
from headrace.pipeline.train.patches.fork_server import fork_server
from headrace.pipeline.train.driver.launch import prepare_process
prepare_process()
with fork_server(with_deepspeed=True):
    print("address", start_local({CPUS}), flush=True)
    sys.stdin.read()
"""
# `ray` itself, but the node's processes are forks, which makes a start several times quicker.
_FORKING_RAY = """
import ray._private.node, ray.scripts.scripts
from headrace.pipeline.train.patches.fork_server import fork_server
from headrace.pipeline.train.patches.ray_core import lean_start
ray._private.node.Node.start_ray_client_server = lambda node: None  # only a worker can be a fork
with fork_server(with_deepspeed={}), lean_start():
    ray.scripts.scripts.main()
"""


class SharedCluster:
    """Lives until its standard input closes, so it cannot outlive the tests."""

    process = None
    address = None

    def start(self):
        if self.process is None:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _SERVE],
                cwd=ROOT,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            lines = (line.split() for line in self.process.stdout)
            self.address = next(words[1] for words in lines if words[:1] == ["address"])

    def stop(self):
        if self.process is not None:
            self.process.communicate(timeout=60)
            self.process = None

    def pids(self, title):
        return titled(self.process.pid, title)


def titled(ancestor, title):
    """The processes below one whose Ray title starts so, oldest first."""
    found = []
    for process in psutil.Process(ancestor).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith(f"ray::{title}"):
                found.append(process.pid)
    return sorted(found)


class RealCluster:
    """Nodes from `ray start`, with token authentication and a home folder of their own."""

    def __init__(
        self,
        head_cpus,
        dashboard=False,
        head_environment=None,
        install=None,
        cwd=None,
        autoscaling=None,
        forks=None,
    ):
        """`install` is another `Environment` for Ray to run in, and `cwd` where nodes start.

        `forks` is `torch` or `deepspeed`: each node imports that once, and has no dashboard.
        """
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.home, self.nodes = Path(self._folder.name), []
        # Without this file, a head asks the cloud providers' metadata addresses where it is.
        (self.home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        # A joining node would take 127.0.0.1 to mean the machine's outer address.
        self.address = f"127.0.0.2:{free_port()}"
        self.dashboard = f"http://127.0.0.1:{free_port()}"
        self.environment = {
            "HOME": str(self.home),
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": uuid.uuid4().hex,
            **(install.variables if install else {}),
        }
        self._ray, self._cwd = (install.bin if install else BIN) / "ray", cwd or self.home
        forking = [sys.executable, "-P", "-c", _FORKING_RAY.format(forks == "deepspeed")]
        self._node_command = forking if forks else [self._ray]
        options = [
            "--head",
            "--node-ip-address=127.0.0.2",
            f"--port={self.address.rpartition(':')[2]}",
        ]
        options += [f"--temp-dir={self.home}/ray", f"--include-dashboard={dashboard}"]
        options += [f"--dashboard-port={self.dashboard.rpartition(':')[2]}"]
        if autoscaling:
            autoscaling["provider"]["gcs_address"] = self.address
            (self.home / "autoscaling.json").write_text(json.dumps(autoscaling))
            options += [f"--autoscaling-config={self.home}/autoscaling.json"]
        self._start(head_cpus, [*options, "--disable-usage-stats"], [], head_environment or {})

    def add_node(self, cpus, hidden=None, environment=None):
        """A node at an address of its own. It sees an empty folder in place of `hidden`."""
        options = [f"--address={self.address}", f"--node-ip-address=127.0.0.{len(self.nodes) + 2}"]
        wrapper = []
        if hidden:
            script = 'mount -t tmpfs none "$0" && exec "$@"'
            wrapper = ["unshare", "--mount", "--map-root-user", "sh", "-c", script, str(hidden)]
        environment = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", **(environment or {})}
        return self._start(cpus, options, wrapper, environment)

    def ray(self, *arguments, **options):
        environment = os.environ | self.environment | options.pop("environment", {})
        command = [self._ray, *map(str, arguments)]
        return subprocess.run(command, env=environment, capture_output=True, text=True, **options)

    def close(self):
        for node in self.nodes:
            kill_tree(node)
        self._folder.cleanup()

    def _start(self, cpus, options, wrapper, environment):
        log = self.home / f"node-{len(self.nodes)}.log"
        command = [*self._node_command, "start", "--block", f"--num-cpus={cpus}", *options]
        command += ["--object-store-memory=200000000", "--min-worker-port=0", "--max-worker-port=0"]
        command += [f"--dashboard-agent-listen-port={free_port()}"]
        # A node has no credentials of its own: they must come from the driver.
        own = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
        with log.open("w") as output:
            node = subprocess.Popen(
                [*wrapper, *command],
                cwd=self._cwd,
                env=own | self.environment | {"PYTHONUNBUFFERED": "1", **environment},
                stdout=output,
                stderr=output,
            )
        self.nodes.append(node)
        wait_until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        return node
