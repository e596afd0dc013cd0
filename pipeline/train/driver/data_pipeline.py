"""Keeps the batch server and its Ray Data actors from one attempt to the next."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import ray

from headrace.pipeline.data.batch_server import (
    BatchServerHandle,
    data_footprint,
    rewind_batch_server,
    start_batch_server,
    stop_batch_server,
)
from headrace.pipeline.data.stream import StreamSpec
from headrace.pipeline.train.attempt_config import AttemptConfig
from headrace.pipeline.train.layout import Layout
from headrace.pipeline.train.patches.ray_core import draining_nodes


class DataPipeline:
    def __init__(self, log: Callable[[str], None] = lambda text: None) -> None:
        self._log = log
        self._server: BatchServerHandle | None = None
        self._actors = 0

    def check(self) -> dict[str, int]:
        """Stops a pipeline that has failed, or has a process on a node that is gone or draining.

        Returns the CPUs that it goes on holding, by node.
        """
        if self._server is None:
            return {}
        footprint = data_footprint(self._server)
        staying = {node["NodeID"] for node in ray.nodes() if node["Alive"]} - draining_nodes()
        if footprint and footprint.nodes <= staying:
            return footprint.cpus
        self.close()
        return {}

    def fit(self, layout: Layout) -> Layout:
        """Ray Data cannot resize a running pool. One that is larger than needed is kept."""
        if layout.actors > self._actors:
            self.close()
        return replace(layout, actors=self._actors) if self._server else layout

    def serve(
        self, stream: StreamSpec, config: AttemptConfig, environment: Mapping[str, str]
    ) -> BatchServerHandle:
        """A server for the attempt's ranks, at its cursor."""
        cursor, dp_size = config.cursor, config.layout.dp_size
        peers = config.layout.workers // dp_size
        self.check()
        if self._server and (
            rewound := rewind_batch_server(
                self._server, cursor, stream.skipped_batches, dp_size=dp_size, peers=peers
            )
        ):
            self._log(f"The data pipeline is kept, and goes on after step {config.step}.")
            self._server = rewound
            return rewound
        self.close()
        self._actors = actors = config.layout.actors
        self._server = start_batch_server(
            stream, cursor, dp_size=dp_size, peers=peers, actors=actors, environment=environment
        )
        return self._server

    def close(self) -> None:
        if self._server:
            stop_batch_server(self._server)
        self._server = None
