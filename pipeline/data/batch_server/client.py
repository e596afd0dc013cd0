"""Starts and stops the batch server, and fetches a rank's batches from it."""

import contextlib
import math
import pickle
import queue
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import ray
from ray.actor import ActorHandle

from headrace.pipeline.data.batch_server.actor import BatchServer
from headrace.pipeline.data.batch_server.protocol import Footprint, Setup, nodes_with_cpus
from headrace.pipeline.data.batch_server.steps import cursor_step
from headrace.pipeline.data.rows import Batch
from headrace.pipeline.data.spec import StreamSpec
from headrace.pipeline.data.state import CursorState

# Every rank, pool actor and the reader may be waiting in a call at once, and ranks may be added.
_MAX_CALLS = 100_000


@dataclass(frozen=True)
class BatchServerHandle:
    actor: ActorHandle
    first_step: int
    masks_attention: bool
    rewinds: int = 0


def start_batch_server(
    spec: StreamSpec,
    cursor: CursorState | None,
    *,
    dp_size: int,
    actors: int,
    environment: Mapping[str, str],
    peers: int = 1,
) -> BatchServerHandle:
    """Returns at once. Every rank must then call `iter_batches` once.

    A batch is cut into `dp_size` shares, and each share goes to `peers` ranks: those that divide
    the same rows among them by tensor or context parallelism.
    """
    options = {"max_concurrency": _MAX_CALLS, "label_selector": nodes_with_cpus()}
    server = ray.remote(num_cpus=0, **options)(BatchServer)
    # Pickled once: the batch server hands the same bytes to the reader and the pool.
    setup = Setup(dict(environment), str(Path.cwd()), pickle.dumps(spec))
    actor = server.remote(setup, cursor, dp_size, actors, peers)
    return BatchServerHandle(actor, cursor_step(cursor) + 1, spec.recipe.data.masks_attention)


def rewind_batch_server(
    handle: BatchServerHandle,
    cursor: CursorState | None,
    skipped_batches: Mapping[int, int],
    *,
    dp_size: int,
    peers: int = 1,
    timeout: float = 10.0,
) -> BatchServerHandle | None:
    """As `start_batch_server`, with the processes that are running. None if it does not answer."""
    try:
        rewound = handle.actor.rewind.remote(cursor, dict(skipped_batches), dp_size, peers)
        ray.get(rewound, timeout=timeout)
    except ray.exceptions.RayError:
        return None
    return replace(handle, first_step=cursor_step(cursor) + 1, rewinds=handle.rewinds + 1)


def data_footprint(handle: BatchServerHandle, timeout: float = 5.0) -> Footprint | None:
    """Where the pipeline runs. None unless it is whole and in good order."""
    try:
        return ray.get(handle.actor.footprint.remote(), timeout=timeout)
    except ray.exceptions.RayError:
        return None


def iter_batches(handle: BatchServerHandle, dp_rank: int, peer: int = 0) -> Iterator[Batch]:
    """A rank's share of each step. A thread starts prefetching at once."""
    fetched: queue.Queue[list[Batch] | BaseException] = queue.Queue(maxsize=1)
    is_closed = threading.Event()

    def fetch() -> None:
        step = handle.first_step
        while not is_closed.is_set():
            try:
                batches = fetch_batches(handle, dp_rank, step, peer)
            except BaseException as error:
                fetched.put(error)
                return
            fetched.put(batches)
            if not batches:
                return
            step += len(batches)

    def batches() -> Iterator[Batch]:
        try:
            while some := fetched.get():
                if isinstance(some, BaseException):
                    raise some
                yield from some
        finally:
            is_closed.set()
            with contextlib.suppress(queue.Empty):
                fetched.get_nowait()

    threading.Thread(target=fetch, name="headrace-prefetch", daemon=True).start()
    return batches()


def fetch_batches(handle: BatchServerHandle, dp_rank: int, step: int, peer: int) -> list[Batch]:
    """One call to the batch server. No batches means that there are no more."""
    reply = ray.get(handle.actor.fetch.remote(handle.rewinds, dp_rank, step, peer))
    if isinstance(reply, Exception):  # returned, as Ray would wrap a raised one in a traceback
        raise reply
    flagged_ids, counts, info = reply
    batches, start = [], 0
    for count, pickled in zip(counts, info, strict=True):
        rows = flagged_ids[start : start + count]
        batches.append(Batch.from_flagged_ids(rows, pickle.loads(pickled), handle.masks_attention))
        start += count
    return batches


def stop_batch_server(handle: BatchServerHandle) -> None:
    """Kills the server. Ray then ends the read task and the pool, which the server owns."""
    ray.kill(handle.actor)


def batch_server_stacks(handle: BatchServerHandle, timeout: float) -> str:
    """What the server, the reader and the pool are doing, for the report of a stall."""
    try:
        return ray.get(handle.actor.report.remote(), timeout=timeout)
    except ray.exceptions.GetTimeoutError:
        return f"The batch server did not answer within {timeout:g} s."
    except ray.exceptions.RayError:
        return "The batch server is dead."


def data_idle_seconds(handle: BatchServerHandle, timeout: float = 5.0) -> float:
    """How long ago a record was last transformed or a block was last finished."""
    try:
        return ray.get(handle.actor.idle_seconds.remote(), timeout=timeout)
    except ray.exceptions.RayError:
        return math.inf


def data_actor_pids(handle: BatchServerHandle) -> dict[str, list[int]]:
    """The process ids of the `server`, the `reader` and the `pool`, so far as they have started."""
    return ray.get(handle.actor.pids.remote())
