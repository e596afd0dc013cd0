"""A worker's line to the driver: messages and signs of life out, the order to stop in."""

import traceback
from collections import deque
from typing import Any

from models.errors import ModelError
from pipeline.errors import RunError, UserError
from pipeline.secrets import redact
from pipeline.store.fragments import DamagedCheckpointError

Message = dict[str, Any]
"""A journal record, or of the kind `hello`, `ready`, `part`, `end` or `error`."""

WAITING_FOR_DATA = "data"
WAITING_FOR_STORAGE = "storage"

# Faults in code, such as a user's own model. Another try would meet them again.
_BUGS = (AssertionError, AttributeError, ImportError, LookupError, NameError, TypeError, ValueError)


class DataLostError(Exception):
    """The data stopped coming, and another attempt may get it."""


class Link:
    """Nothing here blocks, and any thread may call it. Another thread carries the messages."""

    def __init__(self) -> None:
        self.outbox: deque[Message] = deque()
        self.stop_requested = False
        self.stage, self.ticks = "start", 0

    def at(self, stage: str) -> None:
        """Tells the watchdog that the worker has got further, and what it does next."""
        self.stage, self.ticks = stage, self.ticks + 1

    def send(self, kind: str, **fields: Any) -> None:
        self.outbox.append({"kind": kind, **fields})

    def end(self, ending: str, step: int, error: BaseException | None) -> None:
        """The worker's last word, after an orderly exit. The driver waits for every rank's."""
        self.send("end", ending=ending, step=step, error=error and _describe(error))

    def fail(self, error: BaseException) -> None:
        """Ends the attempt at once."""
        self.send("error", error=_describe(error))

    def take(self) -> list[Message]:
        return [self.outbox.popleft() for _ in range(len(self.outbox))]


def out_of_memory(detail: str) -> str:
    return (
        f"A worker ran out of memory: {detail}\nLower train.micro_batch, set "
        "cluster.activation_checkpointing=true, raise cluster.zero, or set cluster.offload=true."
    )


def _describe(error: BaseException) -> dict[str, str]:
    """The kind decides whether the driver tries again."""
    kind, text = _diagnose(error)
    details = "".join(traceback.format_exception(error))
    return {"kind": kind, "text": redact(text), "details": redact(details)}


def _diagnose(error: BaseException) -> tuple[str, str]:
    if isinstance(error, DamagedCheckpointError):
        return "damaged", str(error)
    if isinstance(error, UserError | ModelError):
        return "mistake", str(error)
    if isinstance(error, DataLostError):
        return "crash", f"The data stage failed: {error}"
    if isinstance(error, RunError):
        return "fatal", str(error)
    text = f"{type(error).__name__}: {redact(str(error)).strip()[:500]}"
    signs = ("out of memory", "OutOfMemoryError", "can't allocate memory", "RESOURCE_EXHAUSTED")
    if isinstance(error, MemoryError) or any(sign in text for sign in signs):
        return "fatal", out_of_memory(text.splitlines()[0])
    return "fatal" if isinstance(error, _BUGS) else "crash", text
