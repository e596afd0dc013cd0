"""A small actor between the workers and the driver. Ray Train's own `report` is a barrier."""

import time
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


class Relay:
    def __init__(self) -> None:
        self._messages: list[tuple[int, dict[str, Any]]] = []
        self._beats: dict[int, tuple[dict[str, Any], float]] = {}
        self._stop = False

    def exchange(self, rank: int, beat: dict[str, Any], messages: list[dict[str, Any]]) -> bool:
        """Called by a worker. Returns whether it should save and stop."""
        self._beats[rank] = beat, time.monotonic()
        self._messages += [(rank, message) for message in messages]
        return self._stop

    def collect(self, stop: bool) -> tuple[list[Any], dict[int, dict[str, Any]]]:
        """Called by the driver. Returns the new messages with their ranks, and each rank's beat."""
        self._stop, now = stop, time.monotonic()
        messages, self._messages = self._messages, []
        return messages, {r: {**beat, "age": now - at} for r, (beat, at) in self._beats.items()}


def start_relay() -> Any:
    """On the driver's node, so that it is lost only with the driver."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(num_cpus=0, scheduling_strategy=here)(Relay).remote()
