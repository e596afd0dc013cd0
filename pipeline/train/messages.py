"""What the workers tell the driver, beside the journal's records."""

import re
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Self

from headrace.models.errors import ModelError
from headrace.pipeline.errors import RunError, UserError
from headrace.pipeline.secrets import redact
from headrace.pipeline.store.checkpoints import Manifest, RankStateEntry
from headrace.pipeline.store.fragments import DamagedCheckpointError, FileEntry
from headrace.pipeline.store.records import JournalRecord

WAITING_FOR_DATA = "data"
WAITING_FOR_STORAGE = "storage"
DATA_STAGE_FAILED = "The data stage failed"

# Faults in code, such as a user's own model or callback. Another attempt would meet them again.
_BUGS = (
    *(ArithmeticError, AssertionError, AttributeError, ImportError, LookupError, NameError),
    *(NotImplementedError, TypeError, ValueError),
)
_SIGNS_OF_NO_MEMORY = (
    "out of memory",
    "OutOfMemoryError",
    "can't allocate memory",
    "RESOURCE_EXHAUSTED",
)

# Ray passes on an error in starting a process only as the text of a traceback.
_ERROR_LINE = re.compile(r"^[\w.]*(?:Error|Exception)\b.*", re.MULTILINE)
_IMPORT_FAILURE = re.compile(r"\b(?:ImportError|ModuleNotFoundError|SyntaxError): .*")

ResultKind = Literal[
    "finished",
    "stopped",  # the run saved and should end: it reached `train.stop_at`, or a callback said so
    "interrupted",  # the workers saved and left because the driver asked
    "rollback",
    "user_error",
    "fatal",
    "damaged",
    "crash",
    "stall",
    "mismatch",  # ranks that should have the same weights do not
]
RETRIED = ("crash", "stall", "mismatch")


class DataLostError(Exception):
    """The data stopped coming, and another attempt may get it."""


class WeightsDifferError(RunError):
    def __init__(self, step: int, ranks: list[int]) -> None:
        super().__init__(
            f"After step {step}, ranks that should hold the same weights do not, so the run goes "
            "back to its last checkpoint. If the model changes a parameter in its forward pass, as "
            "nn.Embedding(max_norm=...) does, set cluster.verify_every=0."
        )
        self.ranks = tuple(ranks)


@dataclass(frozen=True)
class AttemptResult:
    """How an attempt ended. The kind decides whether the driver starts another."""

    kind: ResultKind
    text: str = ""
    details: str = ""
    """A traceback, for the run's log."""
    ranks: tuple[int, ...] = ()
    """Those that seem to be at fault."""

    @classmethod
    def of_error(cls, error: BaseException) -> Self:
        kind, text = _diagnose(error)
        notes = "".join(f"\n{note}" for note in getattr(error, "__notes__", []))
        details = redact("".join(traceback.format_exception(error)))
        ranks = error.ranks if isinstance(error, WeightsDifferError) else ()
        return cls(kind, redact(text + notes), details, ranks)

    @classmethod
    def of_lost_process(cls, what: str, details: str) -> Self:
        """For a process that failed outside the training loop. `details` are Ray's words."""
        details = redact(details)
        if failure := import_failure(details):
            return cls("fatal", failure, details)
        causes = _ERROR_LINE.findall(details) or details.strip().splitlines() or ["no cause given"]
        return cls("crash", f"{what}: {causes[-1][:500]}", details)


@dataclass(frozen=True)
class WorkerStarted:
    node: str
    host: str
    pid: int


@dataclass(frozen=True)
class Restored:
    """From the first rank, once every rank has loaded its weights."""

    micro_batch: int


@dataclass(frozen=True)
class FilesSaved:
    """From each rank, once its files of a checkpoint are in the storage."""

    step: int
    files: list[FileEntry]
    rank_states: list[RankStateEntry]
    stall_seconds: float
    manifest: Manifest | None
    """From the first rank: complete, but for the lists of files."""
    is_whole: bool = False
    """For an emergency save: the manifest lists every file already."""


@dataclass(frozen=True)
class EmergencyRequest:
    """From the driver, after a failure. With no step, it asks each rank what it holds."""

    step: int | None = None
    shares: Mapping[int, tuple[int, int]] = field(default_factory=dict)
    """For each rank that should save: which share of its part, and of how many."""


@dataclass(frozen=True)
class StateHeld:
    """The rank holds one of the `parts` that make up the state after `step`."""

    step: int
    part: int
    parts: int
    checksums: tuple[int, ...]
    needed_save: int
    """The last step whose checkpoint a later one cannot stand in for, such as a milestone."""


@dataclass(frozen=True)
class StateSaved:
    """The rank's share is in the storage. Only the lowest rank gives more than `files`."""

    files: list[FileEntry]
    rank_states: list[RankStateEntry]
    manifest: Manifest | None
    records: list[JournalRecord]
    """The latest, since the first rank may have died before it sent its own."""


@dataclass(frozen=True)
class StateRefused:
    reason: str


EmergencyReply = StateHeld | StateSaved | StateRefused


@dataclass(frozen=True)
class WorkerDied:
    """From Ray Train's controller, which then leaves the other workers alive for a while."""

    details: str


@dataclass(frozen=True)
class Pace:
    """From each rank every few steps: how long its forward passes have usually taken."""

    step: int
    seconds: float


@dataclass(frozen=True)
class WorkerExited:
    """After an orderly exit. The driver waits for every rank's."""

    step: int
    result: AttemptResult


@dataclass(frozen=True)
class WorkerFailed:
    """Ends the attempt at once."""

    result: AttemptResult


Message = (
    JournalRecord
    | WorkerStarted
    | Restored
    | FilesSaved
    | Pace
    | WorkerExited
    | WorkerFailed
    | WorkerDied
    | EmergencyReply
)


@dataclass(frozen=True)
class Heartbeat:
    stage: str
    ticks: int
    """Grows whenever the worker gets further."""
    stack: str = ""
    """Of the training thread, once it has stood still for a moment."""
    age: float = 0.0
    """Seconds since the relay received it."""


def out_of_memory(detail: str) -> str:
    return (
        f"A worker ran out of memory: {detail}\nLower train.micro_batch, set "
        "cluster.activation_checkpointing to selective or true, raise cluster.zero, or set "
        "cluster.offload=true."
    )


def import_failure(details: str, where: str = "A process of the cluster") -> str | None:
    """The message for an import that failed, as it would again in every attempt."""
    if not (found := _IMPORT_FAILURE.findall(details)):
        return None
    return (
        f"{where} cannot import what the run needs: {redact(found[-1])[:500]}\n"
        "Give every node the driver's packages. `headrace doctor` compares them."
    )


def _diagnose(error: BaseException) -> tuple[ResultKind, str]:
    if isinstance(error, DamagedCheckpointError):
        return "damaged", str(error)
    if isinstance(error, WeightsDifferError):
        return "mismatch", str(error)
    if isinstance(error, UserError | ModelError):
        return "user_error", str(error)
    if isinstance(error, DataLostError):
        if failure := import_failure(str(error.__cause__)):
            return "fatal", failure
        return "crash", f"{DATA_STAGE_FAILED}: {error}"
    if isinstance(error, RunError):
        return "fatal", str(error)
    text = f"{type(error).__name__}: {redact(str(error)).strip()[:500]}"
    if isinstance(error, MemoryError) or any(sign in text for sign in _SIGNS_OF_NO_MEMORY):
        return "fatal", out_of_memory(text.splitlines()[0])
    return "fatal" if isinstance(error, _BUGS) else "crash", text
