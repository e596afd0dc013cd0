"""The Ray cluster: joining or starting it, and seeing what resources it has."""

import logging
import os
import socket
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from headrace.pipeline import buckets
from headrace.pipeline.config.recipe import Recipe
from headrace.pipeline.errors import UserError
from headrace.pipeline.gpu_setup import GpuSetup, read_gpu_setup
from headrace.pipeline.offline import NO_TELEMETRY
from headrace.pipeline.train.driver.gpu_check import check_for_training, local_gpus
from headrace.pipeline.train.driver.local_cluster import start_local
from headrace.pipeline.train.layout import Resources, choose_device, local_cpus, refuse_too_large
from headrace.pipeline.train.messages import import_failure
from headrace.pipeline.train.patches import ray_core
from headrace.pipeline.train.patches.autoscaler import autoscaler_limits

log = logging.getLogger(__name__)
T = TypeVar("T")

_FORWARDED = (
    *("AWS_", "GOOGLE_", "HF_", "TIKTOKEN_", "HEADRACE_"),
    *("NCCL_", "GLOO_", "PYTORCH_", "TORCH_NCCL_", "TORCHINDUCTOR_", "TRITON_", "PJRT_", "XLA_"),
    *NO_TELEMETRY,
)
_RAY_SETTINGS = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # it would build the workers a new environment
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # the driver watches for drained nodes itself
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "600",
    "RAY_COLOR_PREFIX": "0",
}
_NODE_SECONDS = 300


def forwarded_environment() -> dict[str, str]:
    """The driver's credentials and settings, for every worker and actor."""
    own = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
    return buckets.from_profile | own


def configure_ray() -> None:
    """Call before Ray is imported."""
    for name, value in _RAY_SETTINGS.items():
        os.environ.setdefault(name, value)


class Cluster:
    """The one that this process is connected to, the one in RAY_ADDRESS, or else a new one."""

    def __init__(self, recipe: Recipe) -> None:
        import ray

        self._ray, self._disconnects = ray, not ray.is_initialized()
        address = os.environ.get("RAY_ADDRESS", "local") or "local"
        self._may_use_gpus = recipe.cluster.may_use_gpus
        self._gpus_checked: set[str] = set()
        self.kept_cpus: dict[str, int] = {}
        """By node: CPUs that count as free, since the run holds them and will use them again."""
        self._limits: dict[str, float] = {}
        self._own_setup: GpuSetup | None = None
        if self._disconnects and address == "local":
            self._own_setup = read_gpu_setup() if self._may_use_gpus else None
            start_local(local_cpus(recipe, os.cpu_count() or 1), local_gpus(self._own_setup))
        elif self._disconnects:
            join_cluster(address)
        try:
            if not (self._disconnects and address == "local"):
                self._limits = self._autoscaler_limits()
            self.check_gpus()  # first: it can say why Ray counts no GPU
            self.device = choose_device(recipe, self.max_resources())
            refuse_too_large(recipe, self.device, self.max_resources())
        except UserError:
            self.close()
            raise

    def close(self) -> None:
        if self._limits:
            self.request_resources([])
        if self._disconnects:
            self._ray.shutdown()

    def nodes(self) -> list[dict[str, Any]]:
        draining = self.draining()
        return [n for n in self._ray.nodes() if n["Alive"] and n["NodeID"] not in draining]

    def draining(self) -> set[str]:
        return ray_core.draining_nodes()

    def max_resources(self) -> Resources:
        """With all the nodes that an autoscaler may add."""
        present, limits = self.resources(), _total([self._limits])
        if limits.gpus > present.gpus:  # the limits do not say how large the new nodes are
            present = present._replace(gpus_by_node=())
        return present._replace(
            cpus=max(present.cpus, limits.cpus),
            gpus=max(present.gpus, limits.gpus),
            tpus=max(present.tpus, limits.tpus),
            cpus_beside_accelerators=max(
                present.cpus_beside_accelerators, limits.cpus_beside_accelerators
            ),
        )

    def resources(self, without: Collection[str] = ()) -> Resources:
        return _total(node["Resources"] for node in self.nodes() if node["NodeID"] not in without)

    def free_resources(self, without: Collection[str] = ()) -> Resources:
        return _total(free for node, free in self._free_by_node().items() if node not in without)

    def free_gpus_by_node(self) -> dict[str, int]:
        return {node: int(free.get("GPU", 0)) for node, free in self._free_by_node().items()}

    def request_resources(self, bundles: list[dict[str, int]]) -> None:
        """Tells an autoscaler, if there is one, what the run would use."""
        if self._limits:
            from ray.autoscaler.sdk import request_resources

            request_resources(bundles=bundles)

    def check_gpus(self) -> None:
        """Refuses a GPU that torch cannot use, on each node that has not been checked yet."""
        if not self._may_use_gpus:
            return
        nodes = [node for node in self.nodes() if node["NodeID"] not in self._gpus_checked]
        own = self._own_setup
        setups = [(node, own) for node in nodes] if own else self._run_on(nodes, read_gpu_setup)
        for node, setup in setups:
            name = "This machine" if own else f"The node at {node['NodeManagerAddress']}"
            counted, in_cluster = int(node["Resources"].get("GPU", 0)), self.max_resources().gpus
            if warning := check_for_training(name, setup, counted, in_cluster):
                log.warning(warning)
            self._gpus_checked.add(node["NodeID"])

    def find_missing_path(self, paths: list[str]) -> tuple[str, str] | None:
        """A path, and the address of a node that does not have it. Every node is asked."""

        def missing() -> list[str]:
            return [path for path in paths if not Path(path).exists()]

        here = self._ray.get_runtime_context().get_node_id()
        others = [node for node in self.nodes() if node["NodeID"] != here]
        for node, lacking in self._run_on(others, missing):
            if lacking:
                return lacking[0], node["NodeManagerAddress"]
        return None

    def _autoscaler_limits(self) -> dict[str, float]:
        context = self._ray.get_runtime_context()
        ask = partial(autoscaler_limits, context.gcs_address.rpartition(":")[2])

        def limits() -> dict[str, float] | str:
            try:
                return ask()
            except Exception as error:  # a file or an API that is not ours
                return f"{type(error).__name__}: {error}"

        heads = [node for node in self.nodes() if "node:__internal_head__" in node["Resources"]]
        is_here = any(node["NodeID"] == context.get_node_id() for node in heads)
        found = limits() if is_here else next((a for _, a in self._run_on(heads, limits)), {})
        if isinstance(found, str):
            log.warning(
                "The autoscaler's limits cannot be read, so no node is asked for: %s", found
            )
            return {}
        return found

    def _free_by_node(self) -> dict[str, dict[str, float]]:
        free, by_node = ray_core.free_resources_by_node(), {}
        for node in self.nodes():
            own, kept = free.get(node["NodeID"], {}), self.kept_cpus.get(node["NodeID"], 0)
            cpus = min(own.get("CPU", 0) + kept, node["Resources"].get("CPU", 0))
            by_node[node["NodeID"]] = own | {"CPU": cpus}
        return by_node

    def _run_on(
        self, nodes: list[dict[str, Any]], function: Callable[[], T]
    ) -> Iterator[tuple[dict[str, Any], T]]:
        """Runs a function on each of the nodes, all at once."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
        task = self._ray.remote(num_cpus=0)(function)
        answers = [task.options(scheduling_strategy=place).remote() for place in places]
        for node, answer in zip(nodes, answers, strict=True):
            try:
                yield node, self._ray.get(answer, timeout=_NODE_SECONDS)
            except self._ray.exceptions.RayError as error:
                # Any other node has just gone, and will hold no worker.
                if failure := import_failure(
                    str(error), f"The node at {node['NodeManagerAddress']}"
                ):
                    raise UserError(failure) from None


def _total(nodes: Iterable[dict[str, float]]) -> Resources:
    counts = [[int(node.get(name, 0)) for name in ("CPU", "GPU", "TPU")] for node in nodes]
    beside = sum(cpus for cpus, gpus, tpus in counts if gpus or tpus)
    cpus, gpus, tpus = map(sum, zip([0, 0, 0], *counts, strict=True))
    return Resources(cpus, gpus, tpus, beside, tuple(count[1] for count in counts if count[1]))


def join_cluster(address: str) -> None:
    import ray

    if "://" in address:
        raise UserError(
            f"RAY_ADDRESS is {address}, where jobs are submitted. Run `ray job submit "
            "--working-dir . jobs/pretrain.py ...`, or unset it to train on this machine."
        )
    try:
        host, _, port = address.rpartition(":")
        if port.isdecimal():  # Ray itself would go on trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address=address, logging_level=logging.WARNING)
    except (OSError, ray.exceptions.AuthenticationError) as error:
        raise UserError(
            f"RAY_ADDRESS: the cluster at {address} cannot be joined: {error}"
        ) from None
