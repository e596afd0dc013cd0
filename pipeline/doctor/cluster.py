"""Calls the `NodeAgent` of many nodes at once, and never waits on one without a limit."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from headrace.pipeline.doctor.node import NodeAgent
from headrace.pipeline.train.driver.cluster import (
    configure_ray,
    forwarded_environment,
    join_cluster,
)
from headrace.pipeline.train.patches.ray_core import free_resources_by_node

T = TypeVar("T")
Call = Callable[[NodeAgent], T]


@dataclass(frozen=True)
class Node:
    name: str
    address: str
    takes_workers: bool = True
    """False for a node with no CPUs or GPUs in Ray, such as a head that only drives."""
    gpus: int | None = None
    """How many Ray counts. None on this machine, where Ray is not started."""
    free_gpus: int | None = None


class Nodes:
    """This machine, or a cluster's nodes with the driver's first."""

    def __init__(self, runners: Mapping[Node, Callable[[Call[Any]], Any]]) -> None:
        self._runners = dict(runners)
        self._threads: list[threading.Thread] = []
        self.lost: dict[Node, str] = {}
        """The nodes that failed to answer, and how. They are not called again."""

    @property
    def live(self) -> list[Node]:
        return [node for node in self._runners if node not in self.lost]

    def call(self, calls: Mapping[Node, Call[T]], timeout: float) -> dict[Node, T]:
        """The results of the nodes that answer in time."""
        outcomes: dict[Node, tuple[bool, Any]] = {}

        def run(node: Node) -> None:
            try:
                outcomes[node] = True, self._runners[node](calls[node])
            except Exception as error:
                outcomes[node] = False, str(error).strip().splitlines()[-1:] or [repr(error)]

        # Daemon threads, so that a call that never returns cannot keep the command from ending.
        nodes = [node for node in self.live if node in calls]
        threads = [threading.Thread(target=run, args=[node], daemon=True) for node in nodes]
        self._threads += threads
        deadline = time.monotonic() + timeout
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
        results = {}
        for node in nodes:
            answered, value = outcomes.get(node, (False, [f"No answer in {timeout:.0f} s"]))
            if answered:
                results[node] = value
            else:
                self.lost[node] = value[0][:400]
        return results

    def wait_for_calls(self) -> None:
        for thread in self._threads:
            if thread.is_alive():
                thread.join()


@contextlib.contextmanager
def open_nodes(reserve_gpus: bool) -> Iterator[Nodes]:
    """The cluster in RAY_ADDRESS, as for `train`, or else this machine."""
    address = os.environ.get("RAY_ADDRESS") or "local"
    if address == "local":
        agent = NodeAgent({})
        yield Nodes({Node(socket.gethostname(), "127.0.0.1"): lambda call: call(agent)})
        return
    configure_ray()
    import ray

    join_cluster(address)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(ray.shutdown)  # which ends the agents
        give_up = threading.Event()
        nodes = Nodes(dict(_start_agents(reserve_gpus, give_up)))
        # First, since `ray.shutdown` can crash a process that has a thread inside Ray.
        cleanup.callback(nodes.wait_for_calls)
        cleanup.callback(give_up.set)
        yield nodes


class _RemoteAgent(NodeAgent):
    def run(self, call: Call[T]) -> T:
        return call(self)


def _call_agent(agent: Any, give_up: threading.Event, call: Call[Any]) -> Any:
    import ray

    answer = agent.run.remote(call)
    while not ray.wait([answer], timeout=0.2)[0]:
        if give_up.is_set():
            raise TimeoutError
    return ray.get(answer)


def _start_agents(
    reserve_gpus: bool, give_up: threading.Event
) -> Iterator[tuple[Node, Callable[[Call[Any]], Any]]]:
    """Each agent reserves its node's free GPUs, so that it disturbs no run and none disturbs it."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here, free = ray.get_runtime_context().get_node_id(), free_resources_by_node()
    alive = [info for info in ray.nodes() if info["Alive"]]
    alive.sort(key=lambda info: (info["NodeID"] != here, info["NodeManagerAddress"]))
    addresses = [info["NodeManagerAddress"] for info in alive]
    for info, address in zip(alive, addresses, strict=True):
        resources, node_id = info["Resources"], info["NodeID"]
        node = Node(
            name=address if addresses.count(address) == 1 else f"{address}/{node_id[:6]}",
            address=address,
            takes_workers=bool(resources.get("CPU") or resources.get("GPU")),
            gpus=int(resources.get("GPU", 0)),
            free_gpus=int(free.get(node_id, {}).get("GPU", 0)),
        )
        actor = ray.remote(
            num_cpus=0,
            num_gpus=node.free_gpus if reserve_gpus else 0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
        )(_RemoteAgent).remote(forwarded_environment())
        yield node, partial(_call_agent, actor, give_up)
