"""The Ray Data side: one endless read task, and one actor pool for all the sources."""

import contextlib
import logging
import os
import pickle
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import ray.data
from ray.actor import ActorHandle
from ray.data.block import BlockMetadata

from headrace.pipeline.allocator import keep_freed_memory
from headrace.pipeline.data.batch_server.protocol import (
    MAX_TRIES,
    PoolResult,
    Seek,
    Setup,
    Stage,
    nodes_with_cpus,
    picklable,
)
from headrace.pipeline.data.block_reader import RawBlock
from headrace.pipeline.data.cursor import SourceCursor
from headrace.pipeline.data.spec import StreamSpec
from headrace.pipeline.data.state import SourceCursorState

_SERIAL_BLOCKS = 16
_REPORT_SECONDS = 0.5
_LARGE_ARRAY = 1 << 16


def run_dataset(
    server: ActorHandle,
    generation: int,
    starts: list[SourceCursorState],
    numbers: list[int],
    actors: int,
) -> Iterator[tuple[int, int, PoolResult]]:
    """Each requested block's source, number and rows, in no particular order."""
    _configure(ray.data.DataContext.get_current())
    read = partial(_read, server, generation, starts, numbers)
    # With a CPU of its own, the read task would be fused into the pool and run in one actor.
    # A retry would start from the first block again, so the server handles the task's death.
    dataset = ray.data.read_datasource(
        RawBlocks(read),
        override_num_blocks=1,
        num_cpus=0,
        label_selector=nodes_with_cpus(),
        ray_remote_args={"max_retries": 0},
    ).map_batches(
        TokenizeAndPack,
        fn_constructor_args=(server,),
        compute=ray.data.ActorPoolStrategy(size=actors),
        num_cpus=1,
        batch_size=None,
        batch_format="pyarrow",
    )
    # Private, because no public iterator gives the executor, whose operators keep statistics on
    # every block for ever. That is a leak in a Dataset that never ends.
    bundles, _, executor = dataset._execute_to_iterator()
    for bundle in bundles:
        for operator in executor._topology:
            getattr(operator, "_output_blocks_stats", []).clear()
        for table in ray.get(list(bundle.block_refs)):
            yield from _unwrap(table)


def _configure(context: ray.data.DataContext) -> None:
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    # It warns of any ray.get in an async actor, even in a thread that is not the event loop's.
    logging.getLogger("ray._private.worker").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # needed for max_retries
    context.enable_progress_bars = context.enable_operator_progress_bars = False
    context.print_on_execution_start = context.enable_auto_log_stats = False
    context.target_max_block_size = 1  # pass each block on at once, where Ray would gather 128 MB
    context.execution_no_progress_timeout_s = -1  # a trainer may pause for as long as it likes
    # The server's requests bound the blocks in flight. Ray's own budget only adds ways to stall.
    context.op_resource_reservation_enabled = False
    context.downstream_capacity_backpressure_ratio = None
    context.issue_detectors_config.detectors = []


def _wrap(value: Any) -> pa.Table:
    """One row. A large array is stored outside the pickle, so it is read without a copy."""
    beside: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if beside or buffer.raw().nbytes < _LARGE_ARRAY:
            return True
        beside.append(buffer.raw())
        return False

    pickled = pickle.dumps(value, 5, buffer_callback=stays_inside)
    return pa.table(
        {"pickle": _binary_array(pickled), "array": _binary_array(beside[0] if beside else b"")}
    )


def _binary_array(data: bytes | memoryview) -> pa.Array:
    offsets = pa.array([0, len(data)], pa.int64()).buffers()[1]
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(data)])


def _unwrap(table: pa.Table) -> list[Any]:
    rows = (
        zip(_binary_values(table["pickle"]), _binary_values(table["array"]), strict=True)
        if len(table)
        else ()
    )
    return [pickle.loads(body, buffers=[array]) for body, array in rows]


def _binary_values(column: pa.ChunkedArray) -> Iterator[pa.Buffer]:
    """Views of the values. Arrow's own scalars would be copies."""
    for chunk in column.chunks:
        _, offsets, data = chunk.buffers()
        bounds = np.frombuffer(offsets, np.int64, len(chunk) + 1, 8 * chunk.offset).tolist()
        for start, end in pairwise(bounds):
            yield data[start:end] if end > start else pa.py_buffer(b"")


def _register(server: ActorHandle, role: Stage) -> StreamSpec:
    context = ray.get_runtime_context()
    place = context.get_node_id(), context.get_actor_id() if role == "pool" else None
    setup: Setup = ray.get(server.register.remote(role, os.getpid(), *place))
    os.environ.update(setup.environment)
    keep_freed_memory()
    if role == "pool":  # the reader is a task, whose process Ray may use again
        with contextlib.suppress(OSError):
            os.chdir(setup.working_directory)
    return pickle.loads(setup.pickled_spec)


class RawBlocks(ray.data.Datasource):
    def __init__(self, read: partial[Iterator[pa.Table]]) -> None:
        super().__init__()
        self._read = read

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ray.data.ReadTask(self._read, unknown)]


def _read(
    server: ActorHandle, generation: int, starts: list[SourceCursorState], numbers: list[int]
) -> Iterator[pa.Table]:
    spec = _register(server, "reader")

    def jobs(source: int, number: int, start: SourceCursorState) -> Iterator[pa.Table]:
        state = SourceCursor.from_state_dict(start)

        def begin(file: int | None = None) -> int:
            return ray.get(server.begin.remote("reader", source, number, file))

        block_reader = spec.block_reader(source, state.seed)
        blocks = block_reader.blocks(state.position, spec.recipe.data.epochs)
        serial_until = number + _SERIAL_BLOCKS if generation else 0
        while begin() <= MAX_TRIES:
            # After the reader has died, read one file at a time, so another death names the file.
            block_reader.on_file = begin if number < serial_until else None
            raw: RawBlock | Exception | None
            try:
                raw = next(blocks, None)
            except Exception as error:
                raw = picklable(error)
            ray.get(server.has_read.remote(source, number))
            if raw is None:
                return
            yield _wrap((source, number, raw, state))
            number, state.earlier = number + 1, []

    readers = [jobs(source, number, starts[source]) for source, number in enumerate(numbers)]
    while (requests := ray.get(server.requests.remote(generation))) is not None:
        for request in requests:
            if isinstance(request, Seek):
                readers[request.source] = jobs(*request)
            elif (job := next(readers[request], None)) is not None:
                yield job


class TokenizeAndPack:
    def __init__(self, server: ActorHandle) -> None:
        self._server = server
        self._spec = _register(server, "pool")
        self._last_report = 0.0

    def _report_progress(self) -> None:
        """Slow transforms can take longer over one block than the watchdog would wait."""
        if (now := time.monotonic()) > self._last_report + _REPORT_SECONDS:
            self._last_report = now
            self._server.is_working.remote()

    def __call__(self, table: pa.Table) -> pa.Table:
        return pa.concat_tables([_wrap(self._work(*job)) for job in _unwrap(table)] or [table])

    def _work(
        self, source: int, number: int, raw: RawBlock | Exception, state: SourceCursor
    ) -> tuple[int, int, PoolResult]:
        def begin(file: int | None = None) -> int:
            return ray.get(self._server.begin.remote("pool", source, number, file))

        if isinstance(raw, Exception):
            return source, number, raw
        tries, packer = begin(), self._spec.packer(source, state.seed)
        packer.on_progress = self._report_progress
        if tries > MAX_TRIES:
            return source, number, RuntimeError("The batch server has given up on this block.")
        try:
            if tries > 1:
                # An actor died on this block. Packing one slice at a time shows which file is to
                # blame. The largest goes last, so it is named if only the whole block is too much.
                for file, slice_ in sorted(raw.slices, key=lambda entry: entry[1].size):
                    begin(file)
                    packer.blocks(replace(raw, slices=[(file, slice_)], repeats=1))
            return source, number, packer.blocks(raw, state.earlier)
        except Exception as error:
            return source, number, picklable(error)
