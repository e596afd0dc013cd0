"""A small actor between the workers and the driver. Ray Train's own `report` is a barrier."""

import time
from dataclasses import replace
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from headrace.pipeline.train.messages import EmergencyRequest, Heartbeat, Message, WorkerDied


class Relay:
    def __init__(self) -> None:
        self._messages: list[tuple[int, Message]] = []
        self._heartbeats: dict[int, tuple[Heartbeat, float]] = {}
        self._stop = self._has_released = False
        self._request: EmergencyRequest | None = None

    def exchange(
        self, rank: int, heartbeat: Heartbeat, messages: list[Message]
    ) -> tuple[bool, EmergencyRequest | None]:
        """Called by a worker. Returns whether it should save and stop, and any request."""
        self._heartbeats[rank] = heartbeat, time.monotonic()
        self._messages += [(rank, message) for message in messages]
        return self._stop, self._request

    def report_deaths(self, ranks: list[int], details: str) -> bool:
        """Called by Ray Train's controller. Returns whether it may end the other workers."""
        self._messages += [(rank, WorkerDied(details)) for rank in ranks]
        return self._has_released

    def release_workers(self) -> None:
        self._has_released = True

    def collect(
        self, stop: bool, request: EmergencyRequest | None = None
    ) -> tuple[list[tuple[int, Message]], dict[int, Heartbeat]]:
        """Called by the driver. Returns the new messages and the last heartbeats, by rank."""
        self._stop, self._request, now = stop, request, time.monotonic()
        messages, self._messages = self._messages, []
        ages = {rank: replace(beat, age=now - at) for rank, (beat, at) in self._heartbeats.items()}
        return messages, ages


def start_relay() -> Any:
    """On the driver's node, so that it is lost only with the driver."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(num_cpus=0, scheduling_strategy=here)(Relay).remote()
