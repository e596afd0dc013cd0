"""Does an attempt's writes to the run's folder on one thread, so that training never waits."""

import math
import queue
import threading
import time
from collections.abc import Callable
from functools import partial

from headrace.pipeline.config.recipe import Recipe
from headrace.pipeline.errors import RunError
from headrace.pipeline.store.checkpoints import Manifest, folder_of
from headrace.pipeline.store.journal import AttemptRecord, JournalWriter
from headrace.pipeline.store.lease import Lease
from headrace.pipeline.store.outage import HANG_SECONDS, retry_on_outage
from headrace.pipeline.store.records import CheckpointRecord, JournalRecord, event
from headrace.pipeline.store.run import RunFolder
from headrace.pipeline.store.storage import StorageError
from headrace.pipeline.train.driver.committer import CheckpointCommitter
from headrace.pipeline.train.driver.task_scorer import TaskScorer
from headrace.pipeline.train.messages import FilesSaved

_FLUSH_SECONDS = 3.0
_SHORTEST_OUTAGE_SECONDS = 2.0


class RunWriter(threading.Thread):
    """Start it once the workers have restored: it removes the checkpoints beyond their step."""

    def __init__(
        self,
        run: RunFolder,
        lease: Lease,
        recipe: Recipe,
        attempt: AttemptRecord,
        show: Callable[[JournalRecord], None],
        scorer: TaskScorer | None = None,
    ) -> None:
        super().__init__(daemon=True)
        self._run, self._lease, self._attempt, self._show = run, lease, attempt, show
        self._outage_seconds = recipe.checkpoint.outage_seconds
        self._committer = CheckpointCommitter(run, recipe, attempt.layout["workers"])
        self._inbox: queue.SimpleQueue[JournalRecord | FilesSaved | None] = queue.SimpleQueue()
        self._journal: JournalWriter
        self._step = attempt.step
        self._failure: Exception | None = None
        self._busy_since = math.inf
        self._scorer = scorer
        self.has_saved = self.has_saved_in_emergency = False

    def add(self, message: JournalRecord | FilesSaved) -> None:
        self._inbox.put(message)

    def check(self) -> None:
        """Raises if the run can no longer be written."""
        if self._failure:
            raise self._failure
        limit = self._outage_seconds + HANG_SECONDS
        if time.monotonic() - self._busy_since > limit:
            raise RunError(f"A write to {self._run.url} has hung for {limit:.0f} s.")

    def close(self) -> None:
        """Returns when all is written."""
        self._inbox.put(None)
        while self.is_alive():
            self.check()
            self.join(1)
        self.check()

    def run(self) -> None:
        try:
            self._retry(self._begin)
            due = time.monotonic()
            while self._handle_until(due):
                self._retry(self._flush)
                due = time.monotonic() + _FLUSH_SECONDS
            self._retry(self._flush)
        except Exception as error:
            self._failure = error

    def _begin(self) -> None:
        self._lease.check()
        self._journal = JournalWriter(self._run.storage, self._attempt, self._lease.launch.started)
        for step, how in self._committer.clean_up(self._attempt.id, self._attempt.step).items():
            self._record(event(step, "damaged", f"Checkpoint {step} is damaged: {how}."))

    def _flush(self) -> None:
        self._lease.check_run()
        self._journal.flush()

    def _handle_until(self, due: float) -> bool:
        """Handles messages until the time is `due` and none is waiting. False once closed."""
        try:
            while message := self._inbox.get(timeout=max(0, due - time.monotonic())):
                if isinstance(message, FilesSaved):
                    self._on_files_saved(message)
                else:
                    self._step = max(self._step, message["step"])
                    self._journal.append(message)
        except queue.Empty:
            return True
        return False

    def _on_files_saved(self, saved: FilesSaved) -> None:
        if complete := self._committer.add(saved):
            (manifest, stall), step = complete, saved.step
            self._retry(partial(self._commit, manifest))
            self.has_saved |= not saved.is_whole
            self.has_saved_in_emergency |= saved.is_whole
            now, url = time.time(), f"{self._run.url}/{folder_of(step)}"
            self._record(
                CheckpointRecord(kind="checkpoint", step=step, time=now, url=url, save_s=stall)
            )
            if self._scorer:
                self._scorer.on_saved(step, manifest.attempt, manifest.final)
            self._retry(self.prune)

    def prune(self) -> None:
        """Deletes the checkpoints that are neither kept nor waiting for their scores."""
        self._committer.prune(self._scorer.waiting() if self._scorer else ())

    def _commit(self, manifest: Manifest) -> None:
        self._flush()  # so that every step up to a checkpoint has its record
        self._lease.check()
        self._committer.commit(manifest)

    def _record(self, record: JournalRecord) -> None:
        self._journal.append(record)
        self._show(record)

    def _retry(self, write: Callable[[], None]) -> None:
        """Waits out an outage of the storage, and tells the user of it."""
        began = self._busy_since = time.monotonic()
        errors: list[StorageError] = []

        def on_error(error: StorageError) -> None:
            if not errors:
                text = f"The storage is down, so saves wait and training goes on: {error}"
                self._show(event(self._step, "outage", text))
            errors.append(error)

        retry_on_outage(write, self._outage_seconds, on_error)
        self._busy_since = math.inf
        if errors and (seconds := time.monotonic() - began) > _SHORTEST_OUTAGE_SECONDS:
            self._record(event(self._step, "outage", f"The storage is back after {seconds:.0f} s."))
