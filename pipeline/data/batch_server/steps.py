"""One attempt's steps: mixed in a thread, and held until every rank has fetched them."""

import asyncio
import contextlib
import pickle
import threading
import time

import numpy as np

from headrace.pipeline.config.recipe import Recipe
from headrace.pipeline.data.batch_server.protocol import picklable
from headrace.pipeline.data.cursor import Cursor
from headrace.pipeline.data.mixer import Mixer, NextBlock
from headrace.pipeline.data.rows import FlaggedIds, concatenate_rows, share_of
from headrace.pipeline.data.spec import StreamSpec
from headrace.pipeline.data.state import CursorState

# A call costs the server about a millisecond, so one call returns many steps if they are ready.
_RANK_TOKENS_PER_CALL = 1 << 18
_MAX_TOKENS_PER_CALL = 1 << 25  # over all ranks; the server holds up to twice this
_MAX_STEPS_PER_CALL = 128
_MAX_TOKENS_TO_REWIND = 1 << 27
# When few steps are ready, a call waits for more: this long for each rank, which holds the calls to
# a fifth of a core at first and to a twentieth later.
_MIN_GATHER_SECONDS, _MAX_GATHER_SECONDS = 0.005, 0.02

Reply = tuple[FlaggedIds, list[int], list[bytes]]


def steps_per_call(recipe: Recipe, dp_size: int) -> int:
    tokens = min(_RANK_TOKENS_PER_CALL * dp_size, _MAX_TOKENS_PER_CALL)
    steps = tokens // (recipe.train.batch_size * recipe.data.seq_len)
    return min(_MAX_STEPS_PER_CALL, max(1, steps))


def rows_ahead(recipe: Recipe, dp_size: int) -> int:
    """How far mixing can be ahead of training: two calls here, three in a rank, and a few steps."""
    steps = 5 * steps_per_call(recipe, dp_size) + 10
    return min(steps * recipe.train.batch_size, _MAX_TOKENS_TO_REWIND // recipe.data.seq_len)


class StepQueue:
    """It belongs to the actor's event loop. The mixing thread posts to that."""

    def __init__(
        self,
        spec: StreamSpec,
        cursor: CursorState | None,
        next_block: NextBlock,
        dp_size: int,
        peers: int,
    ) -> None:
        self._spec, self._saved, self._next_block = spec, cursor, next_block
        recipe = spec.recipe
        self._last_step = min(recipe.total_steps, recipe.train.stop_at or recipe.total_steps)
        self._steps_per_call = steps_per_call(recipe, dp_size)
        self._loop = asyncio.get_event_loop()
        self._steps: dict[int, tuple[FlaggedIds, bytes]] = {}
        self._oldest = self._next = cursor_step(cursor) + 1
        self._dp_size, self._peers = dp_size, peers
        self._next_by_rank = [self._oldest] * (dp_size * peers)
        self._outcome: Exception | bool = False  # true once the data has ended
        self._first_step, self._first_step_time = self._next, 0.0
        self._awaited: dict[int, asyncio.Event] = {}  # by step
        self._free_slots = threading.Semaphore(2 * self._steps_per_call + 2)
        self._is_closed = False
        self._thread = threading.Thread(target=self._mix, name="headrace-mix", daemon=True)
        self._thread.start()

    @property
    def has_failed(self) -> bool:
        return isinstance(self._outcome, Exception)

    async def close(self) -> None:
        """Returns once the mixing has stopped. Interrupt `next_block` first."""
        self._is_closed = True
        self._free_slots.release()
        await asyncio.to_thread(self._thread.join)

    def _mix(self) -> None:
        outcome: Exception | bool = True
        try:
            cursor = Cursor.load(self._saved, self._spec.recipe)
            steps = Mixer(self._spec, cursor, self._next_block).steps()
            while cursor_step(self._saved) < self._last_step and (step := next(steps, None)):
                self._free_slots.acquire()
                if self._is_closed:
                    raise RuntimeError("The batch server has gone on to another attempt.")
                self._loop.call_soon_threadsafe(
                    self._add, step.flagged_ids, pickle.dumps(step.info)
                )
                self._saved = step.info["cursor"]
        except Exception as error:
            outcome = picklable(error)
        self._loop.call_soon_threadsafe(self._end, outcome)

    def _add(self, flagged_ids: FlaggedIds, info: bytes) -> None:
        self._steps[self._next] = flagged_ids, info
        if self._next == self._first_step:
            self._first_step_time = time.monotonic()
        if awaited := self._awaited.pop(self._next, None):
            awaited.set()
        self._next += 1

    def _end(self, outcome: Exception | bool) -> None:
        self._outcome = outcome
        for awaited in self._awaited.values():
            awaited.set()

    async def _wait_for(self, step: int, seconds: float | None = None) -> None:
        if step >= self._next and not self._outcome:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._awaited.setdefault(step, asyncio.Event()).wait()

    def _gather_seconds(self) -> float:
        """A quarter of the time since the first step. If the pool is a quarter faster than
        training, the ranks are by then that far ahead with their data, and do not wait."""
        ranks, elapsed = len(self._next_by_rank), time.monotonic() - self._first_step_time
        longest = min(_MAX_GATHER_SECONDS * ranks, self._spec.recipe.cluster.stall_seconds / 20)
        return max(_MIN_GATHER_SECONDS * ranks, min(elapsed / 4, longest))

    async def fetch(self, dp_rank: int, step: int, peer: int) -> Reply | Exception:
        """A rank's rows of the steps that are ready, from `step` on."""
        rank, dp_size = dp_rank * self._peers + peer, self._dp_size
        if step < self._next_by_rank[rank]:
            return RuntimeError(f"Rank {rank} has had step {step}. Rewind for each attempt.")
        await self._wait_for(step)
        if step > self._first_step:  # training starts on whatever is ready
            await self._wait_for(step + self._steps_per_call - 1, self._gather_seconds())
        if step >= self._next and isinstance(self._outcome, Exception):
            return self._outcome
        end = min(self._next, step + self._steps_per_call)
        steps = [self._steps[number] for number in range(step, end)]
        by_size = {size: share_of(size, dp_rank, dp_size) for size in {len(s[0]) for s in steps}}
        shares = [rows[by_size[len(rows)]] for rows, _ in steps]
        self._next_by_rank[rank] = end
        for number in range(self._oldest, min(self._next_by_rank)):
            del self._steps[number]
            self._oldest = number + 1
            self._free_slots.release()
        flagged_ids = concatenate_rows(shares) if shares else np.empty((0, 0), np.uint32)
        return flagged_ids, [len(share) for share in shares], [info for _, info in steps]

    def describe(self) -> str:
        behind = [rank for rank, step in enumerate(self._next_by_rank) if step == self._oldest]
        return (
            f"The batch server has mixed up to step {self._next - 1}. "
            f"Ranks {behind[:16]} have fetched least, up to step {self._oldest - 1}."
        )


def cursor_step(cursor: CursorState | None) -> int:
    return cursor["step"] if cursor else 0
