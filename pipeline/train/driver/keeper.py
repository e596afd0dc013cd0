"""Keeps a launch's lease alive, and learns through it when to stop."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

from pipeline.errors import RunError
from pipeline.store.lease import RENEW_SECONDS, Lease
from pipeline.store.patience import persist
from pipeline.store.storage import StorageError

_LOG_SECONDS = 30.0
_LAST_WORD_SECONDS = 10.0


class Keeper(threading.Thread):
    def __init__(self, lease: Lease, store_log: Callable[[], None]) -> None:
        super().__init__(daemon=True)
        self.lease, self._store_log, self._done = lease, store_log, threading.Event()
        self.progress: dict[str, Any] = {}
        self.stop_requested = False
        self.failure: RunError | None = None

    def run(self) -> None:
        logged = time.monotonic()
        while not self._done.wait(RENEW_SECONDS):
            try:
                self.stop_requested = self.lease.check()
                self.lease.renew(progress=self.progress)
                if time.monotonic() - logged > _LOG_SECONDS:
                    logged = time.monotonic()
                    self._store_log()
            except StorageError:
                continue  # the scribe decides when an outage has lasted too long
            except RunError as error:
                self.failure = error
                return

    def release(self, state: str, error: str | None) -> None:
        """Says how the launch ended. If the storage is down, the lease runs out by itself."""
        self._done.set()
        self.join()
        with contextlib.suppress(StorageError):
            persist(lambda: self.lease.renew(state=state, error=error), _LAST_WORD_SECONDS)
            self._store_log()
