"""Runs the stream on Ray, and serves each step's rows to the data-parallel ranks.

read task  ->  actor pool          ->  batch server        ->  ranks
raw blocks     tokenizes and packs     mixes, holds steps      prefetch their rows
(pool.py)      (pool.py)               (actor.py, steps.py)    (client.py)
"""

from headrace.pipeline.data.batch_server.client import (
    BatchServerHandle,
    batch_server_stacks,
    data_actor_pids,
    data_footprint,
    data_idle_seconds,
    iter_batches,
    rewind_batch_server,
    start_batch_server,
    stop_batch_server,
)

__all__ = [
    "BatchServerHandle",
    "batch_server_stacks",
    "data_actor_pids",
    "data_footprint",
    "data_idle_seconds",
    "iter_batches",
    "rewind_batch_server",
    "start_batch_server",
    "stop_batch_server",
]
