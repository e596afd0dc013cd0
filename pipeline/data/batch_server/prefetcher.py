"""Requests blocks from the reader and the pool ahead of need, and puts the results in order."""

import logging
import math
import threading
import time
from collections import Counter, deque

from ray.actor import ActorHandle

from headrace.pipeline.data.batch_server.protocol import (
    MAX_TRIES,
    PoolResult,
    Request,
    Seek,
    Stage,
    picklable,
)
from headrace.pipeline.data.blocks import Block
from headrace.pipeline.data.corpus import a_few
from headrace.pipeline.data.cursor import Cursor, SourceCursor
from headrace.pipeline.data.spec import StreamSpec
from headrace.pipeline.data.state import CursorState
from headrace.pipeline.errors import UserError

log = logging.getLogger(__name__)


class BlockPrefetcher:
    def __init__(
        self, spec: StreamSpec, saved: CursorState | None, actors: int, server: ActorHandle
    ) -> None:
        self._spec, self._actors, self._server = spec, actors, server
        cursor = Cursor.load(saved, spec.recipe)
        self._weights = spec.recipe.data.weights_at(cursor.step + 1)
        self._lock = threading.Condition()
        self.pids: dict[str, list[int]] = {}
        self.last_progress = -math.inf  # by `time.monotonic`
        # By source: where its next result starts, and that result's number.
        self._starts = cursor.sources
        self._taken = [0] * len(cursor.sources)
        self._requested = [0] * len(cursor.sources)
        self._unpacked: list[deque[Block]] = [deque() for _ in cursor.sources]
        # By source: the blocks that a rewind may need again, each with the count of rows before it.
        self._used: list[deque[tuple[Block, int]]] = [deque() for _ in cursor.sources]
        self._rows = 0
        self.rows_to_keep = 0
        """How far back a rewind should find its blocks in memory."""
        self._is_interrupted = False
        self._results: dict[tuple[int, int], PoolResult] = {}
        self._requests: list[Request] = []
        self._recent: deque[int] = deque(maxlen=8 * actors + 8)
        self._tries: Counter[tuple[Stage, int, int]] = Counter()
        self._working_on: dict[tuple[Stage, int, int], int | None] = {}
        self._generation = 0
        self._failure: Exception | None = None
        self._waiting_for: int | None = None
        self._thread: threading.Thread | None = None

    def next_block(self, source: int) -> Block:
        if not self._unpacked[source]:
            self._unpacked[source].extend(self._next_result(source))
        block = self._unpacked[source].popleft()
        self._used[source].append((block, self._rows))
        self._rows += len(block.targets)
        self._forget_old()
        return block

    def _forget_old(self) -> None:
        """A block was in use until its source's next one was taken. Since then, the mixer has
        drawn all the rows that it took, but for those of each source's newest block."""
        drawn = self._rows - sum(len(used[-1][0].targets) for used in self._used if used)
        for used in self._used:
            while len(used) > 1 and drawn - used[1][1] > self.rows_to_keep:
                used.popleft()

    def interrupt(self) -> None:
        """Until `rewind`, `next_block` raises rather than wait."""
        with self._lock:
            self._is_interrupted = True
            self._lock.notify_all()

    def rewind(self, saved: CursorState | None) -> None:
        """The next blocks are the cursor's. Those that are no longer in memory are read again."""
        with self._lock:
            self._is_interrupted, self._waiting_for = False, None
            cursor = Cursor.load(saved, self._spec.recipe)
            self._weights = self._spec.recipe.data.weights_at(cursor.step + 1)
            for source, start in enumerate(cursor.sources):
                blocks = deque(
                    [*(block for block, _ in self._used[source]), *self._unpacked[source]]
                )
                while blocks and blocks[0].position != start.position:
                    blocks.popleft()
                self._used[source], self._unpacked[source] = deque(), blocks
                if not blocks and self._starts[source].position != start.position:
                    self._seek(source, start)

    def _seek(self, source: int, start: SourceCursor) -> None:
        # Past any block that is on its way, which `_receive` then drops.
        number = self._requested[source] + 4 * self._actors + 2
        self._starts[source], self._taken[source], self._requested[source] = start, number, number
        self._results = {key: each for key, each in self._results.items() if key[0] != source}
        self._requests = [request for request in self._requests if request != source]
        self._requests.append(Seek(source, number, start.state_dict()))
        self._request(source, 1 if self._weights[source] else 0)

    def _next_result(self, source: int) -> list[Block]:
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="headrace-pool", daemon=True)
                self._thread.start()
                for other, weight in enumerate(self._weights):
                    self._request(other, 1 if weight else 0)
            self._request(source, 1)
            key, self._waiting_for = (source, self._taken[source]), source
            self._lock.wait_for(
                lambda: key in self._results or self._failure or self._is_interrupted
            )
            if self._is_interrupted:
                raise InterruptedError("The batch server has gone on to another attempt.")
            result = self._failure or self._results[key]
            if isinstance(result, Exception):
                raise result
            assert result
            del self._results[key]
            self._taken[source] += 1
            self._starts[source].position, self._starts[source].earlier = result[-1].next, []
            self._waiting_for = None
            # Ray Data moves blocks on only ten times a second, so it takes about four for each
            # actor to keep the pool busy. Sources share them by recent use.
            self._recent.append(source)
            share = self._recent.count(source) / len(self._recent)
            self._request(
                source, min(self._taken[source], math.ceil((4 * self._actors + 1) * share))
            )
            return result

    def _request(self, source: int, ahead: int) -> None:
        missing = self._taken[source] + ahead - self._requested[source]
        if missing > 0:
            self._requests += [source] * missing
            self._requested[source] += missing
            self._lock.notify_all()

    def take_requests(self, generation: int) -> list[Request] | None:
        """The sources whose next block is wanted. None tells the reader to end."""
        with self._lock:
            self._lock.wait_for(
                lambda: self._requests or generation != self._generation, timeout=10
            )
            if generation != self._generation:
                return None
            requests, self._requests = self._requests, []
            return requests

    def _run(self) -> None:
        """Ray Data replaces a dead pool actor itself. A dead reader ends the Dataset, so another
        is started after the last block that the mixer has taken."""
        from headrace.pipeline.data.batch_server.pool import run_dataset

        failures_in_a_row = 0
        while True:
            with self._lock:
                generation, taken = self._generation, list(self._taken)
                starts = [state.state_dict() for state in self._starts]
            try:
                for source, number, result in run_dataset(
                    self._server, generation, starts, taken, self._actors
                ):
                    self._receive(source, number, result)
                return
            except Exception as error:
                log.warning("The data pipeline failed, and is started again: %s", picklable(error))
                with self._lock:
                    failures_in_a_row = failures_in_a_row + 1 if taken == self._taken else 1
                    if failures_in_a_row > MAX_TRIES + 1:
                        self._fail(picklable(error))
                    if self._failure:
                        return
                    self._start_over()

    def _receive(self, source: int, number: int, result: PoolResult) -> None:
        with self._lock:
            self.finish("pool", source, number)
            self.last_progress = time.monotonic()
            if number >= self._taken[source]:
                self._results[source, number] = result
                self._lock.notify_all()

    def finish(self, stage: Stage, source: int, number: int) -> None:
        with self._lock:
            self._tries.pop((stage, source, number), None)
            self._working_on.pop((stage, source, number), None)

    def _start_over(self) -> None:
        self._generation += 1
        for key in [key for key in self._tries if key[0] == "pool"]:
            self.finish(*key)  # those actors did not die of their input
        ahead = [
            requested - taken for requested, taken in zip(self._requested, self._taken, strict=True)
        ]
        self._requests = [s for turn in range(max(ahead)) for s, n in enumerate(ahead) if turn < n]
        self._lock.notify_all()

    def begin(self, stage: Stage, source: int, number: int, file: int | None) -> int:
        """Notes that work on a block starts, or has reached a file. Returns which try this is."""
        key = stage, source, number
        with self._lock:
            if file is None:
                self._tries[key] += 1
            if self._tries[key] > MAX_TRIES:
                self._fail(self._blame(key))
            else:
                self._working_on[key] = file
            return self._tries[key]

    def _blame(self, key: tuple[Stage, int, int]) -> UserError:
        corpus, file = self._spec.inputs.sources[key[1]], self._working_on.get(key)
        files = range(len(corpus.names)) if file is None else [file]
        named = a_few([str(corpus.file(n)) for n in files]) or corpus.name
        return UserError(
            f"A data actor died {MAX_TRIES} times on {named}, most likely for want of memory. "
            "Split its largest records, remove it, or give the node more memory."
        )

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        self._lock.notify_all()

    def describe(self) -> str:
        with self._lock:
            names = [corpus.name for corpus in self._spec.inputs.sources]
            waiting = "nothing" if self._waiting_for is None else names[self._waiting_for]
            work = [f"the {stage} has block {n} of {names[s]}" for stage, s, n in self._working_on]
            started = len(self.pids.get("pool", []))
            return (
                f"It waits for {waiting}; {'; '.join(work) or 'no block is being worked on'}. "
                f"{started} of {self._actors} pool actors have started. Processes: {self.pids}."
            )
