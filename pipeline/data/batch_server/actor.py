"""The server's actor. It outlives an attempt, and is rewound for the next."""

import asyncio
import os
import pickle
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import ray

from headrace.pipeline.allocator import keep_freed_memory
from headrace.pipeline.data.batch_server.prefetcher import BlockPrefetcher
from headrace.pipeline.data.batch_server.protocol import Footprint, Request, Setup, Stage
from headrace.pipeline.data.batch_server.steps import Reply, StepQueue, rows_ahead
from headrace.pipeline.data.state import CursorState


class BatchServer:
    def __init__(
        self,
        setup: Setup,
        cursor: CursorState | None,
        dp_size: int,
        actors: int,
        peers: int,
    ) -> None:
        os.environ.update(setup.environment)
        keep_freed_memory()
        self._setup, self._actors, self._rewinds = setup, actors, 0
        self._spec = spec = pickle.loads(setup.pickled_spec)
        context = ray.get_runtime_context()
        self._node, self._reader_node = context.get_node_id(), ""
        self._pool_nodes: dict[str, str] = {}  # by actor id, which a restarted actor keeps
        self._prefetcher = BlockPrefetcher(spec, cursor, actors, context.current_actor)
        self._prefetcher.rows_to_keep = rows_ahead(spec.recipe, dp_size)
        self._steps = StepQueue(spec, cursor, self._prefetcher.next_block, dp_size, peers)

    async def rewind(
        self, cursor: CursorState | None, skipped: Mapping[int, int], dp_size: int, peers: int
    ) -> None:
        """Serves another group of ranks, from any cursor. The reader and the pool go on."""
        self._rewinds += 1
        self._prefetcher.interrupt()
        await self._steps.close()
        spec = replace(self._spec, skipped_batches=skipped)
        self._prefetcher.rewind(cursor)
        self._prefetcher.rows_to_keep = rows_ahead(spec.recipe, dp_size)
        self._steps = StepQueue(spec, cursor, self._prefetcher.next_block, dp_size, peers)

    async def fetch(self, rewinds: int, dp_rank: int, step: int, peer: int) -> Reply | Exception:
        if rewinds != self._rewinds:  # a worker that was frozen, or has not been killed yet
            return RuntimeError("The batch server has gone on to another attempt.")
        return await self._steps.fetch(dp_rank, step, peer)

    async def footprint(self) -> Footprint | None:
        """None if the pipeline has failed, or if it is not known where all its actors are."""
        if self._steps.has_failed or len(self._pool_nodes) != self._actors:
            return None
        pool = Counter(self._pool_nodes.values())
        return Footprint({self._node, self._reader_node, *pool}, dict(pool))

    async def register(self, role: Stage, pid: int, node: str, actor: str | None) -> Setup:
        """The reader and each pool actor get their credentials here, and not through Ray Data,
        which logs and exports its operators' arguments."""
        self._prefetcher.pids.setdefault(role, []).append(pid)
        if role == "pool":
            self._pool_nodes[str(actor)] = node
        else:
            if self._reader_node:  # a new reader comes with a new pool
                self._pool_nodes = {}
            self._reader_node = node
        return self._setup

    async def requests(self, generation: int) -> list[Request] | None:
        return await asyncio.to_thread(self._prefetcher.take_requests, generation)

    async def begin(self, stage: Stage, source: int, number: int, file: int | None = None) -> int:
        return self._prefetcher.begin(stage, source, number, file)

    async def has_read(self, source: int, number: int) -> None:
        self._prefetcher.finish("reader", source, number)

    async def is_working(self) -> None:
        self._prefetcher.last_progress = time.monotonic()

    async def idle_seconds(self) -> float:
        return time.monotonic() - self._prefetcher.last_progress

    async def pids(self) -> dict[str, list[int]]:
        return {"server": [os.getpid()], "reader": [], "pool": []} | self._prefetcher.pids

    async def report(self) -> str:
        lines = [self._steps.describe(), self._prefetcher.describe()]
        frames = sys._current_frames()
        for thread in threading.enumerate():
            if thread.name.startswith("headrace") and thread.ident in frames:
                stack = "".join(traceback.format_stack(frames[thread.ident]))
                lines.append(f"{thread.name}:\n{stack}")
        return "\n".join(lines)
