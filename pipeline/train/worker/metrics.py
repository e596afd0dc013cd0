"""Turns each step into a journal record, without making the host wait for the device."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import psutil
import torch
from torch import Tensor

from headrace.models.errors import ModelError
from headrace.pipeline.data.rows import Batch
from headrace.pipeline.data.state import CursorState, SourceStats
from headrace.pipeline.store.records import (
    STEP_FIELDS,
    CursorRecord,
    JournalRecord,
    StepRecord,
    event,
)
from headrace.pipeline.store.trainer_state import SkippedUpdatesState
from headrace.pipeline.train.attempt_config import AttemptConfig
from headrace.pipeline.train.engines.base import Engine, StepLosses
from headrace.pipeline.train.engines.timing import DeviceTime
from headrace.pipeline.train.hardware import peak_flops
from headrace.pipeline.train.worker.channel import DriverChannel
from headrace.pipeline.train.worker.expert_load import ExpertLoad
from headrace.pipeline.train.worker.loss_scaler import LossScaler
from headrace.pipeline.train.worker.spikes import SkippedUpdates

_CURSOR_EVERY = 100  # steps; `inspect` replays at most this many
_RECENT_RECORDS = 1000  # far more than the first rank can have unsent

History = Callable[[], tuple[list[JournalRecord], SkippedUpdatesState]]


@dataclass
class _PendingStep:
    batch: Batch
    values: Tensor
    """The gradient's norm, the loss and the extras. They reach the host by `finished`."""
    extra_names: Sequence[str]
    finished: DeviceTime
    is_spike: bool
    lr: float
    tokens: int
    flops: float
    data_wait: float
    expert_counts: Tensor | None
    added: dict[str, object] = field(default_factory=dict)
    """Fields from callbacks."""
    record: StepRecord | None = None
    skipped_updates: SkippedUpdatesState | None = None
    """The counts with this step, once it has been read in full."""


class MetricsRecorder:
    """Runs on every rank, since loss scaling needs each step's norm. The first rank reports."""

    def __init__(
        self,
        engine: Engine,
        config: AttemptConfig,
        channel: DriverChannel,
        scaler: LossScaler,
        skipped: SkippedUpdates,
    ) -> None:
        self._channel, self._scaler, self._skipped = channel, scaler, skipped
        self._device, self._reports = engine.device, engine.mesh.rank == 0
        self._pending: deque[_PendingStep] = deque()
        self._process, self._seq_len = psutil.Process(), config.recipe.data.seq_len
        peak = peak_flops(engine.device) * engine.mesh.world_size
        self.flops_per_token = engine.model.flops_per_token(self._seq_len)
        self._seconds_a_token = self.flops_per_token / peak if peak else None
        self._expert_load = ExpertLoad(config.recipe.total_steps)
        self._recent: deque[JournalRecord] = deque(maxlen=_RECENT_RECORDS)
        self._reading = threading.Lock()
        self.tokens, self.flops = 0, 0.0
        self.restart_clock()

    def restart_clock(self) -> None:
        """Leaves the time since the last step out of the next one's speed."""
        self._clock = DeviceTime(self._device)

    @contextlib.contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """For work between steps that is not training."""
        self._read_all()
        yield
        self.restart_clock()

    def add_step(
        self, batch: Batch, losses: StepLosses, norm: Tensor, is_spike: bool, lr: float, wait: float
    ) -> None:
        if reserved := STEP_FIELDS.intersection(losses.extra_names):
            raise ModelError(f"model.arch: Headrace itself logs {min(reserved)}. Use another name.")
        self.tokens += batch.targets
        self.flops += batch.size * self._seq_len * self.flops_per_token  # padding costs them too
        values = torch.cat([norm.reshape(1), losses.values / batch.targets])
        values = values.to("cpu", non_blocking=values.is_cuda)
        counts = losses.expert_counts
        counts = None if counts is None else counts.to("cpu", non_blocking=counts.is_cuda)
        finished = DeviceTime(self._device)
        self._pending.append(
            _PendingStep(
                batch,
                values,
                losses.extra_names,
                finished,
                is_spike,
                lr,
                self.tokens,
                self.flops,
                wait,
                counts,
            )
        )

    def add_fields(self, fields: Mapping[str, object]) -> None:
        """Adds to the record of the latest step."""
        step = self._pending[-1]
        if taken := fields.keys() & step.extra_names:
            raise ValueError(f"The model logs {min(taken)} too. Use another name in the callback.")
        step.added.update(fields)

    def latest(self) -> StepRecord:
        """The record of the latest step so far. It waits for the device."""
        self._read_all()
        step = self._pending[-1]
        return cast(StepRecord, {**(step.record or {}), **step.added})

    def history(self) -> History:
        """Call it before `flush`. Its result gives the records and the counts up to the latest
        step, to any thread, once the device has finished that step."""
        step = self._pending[-1]

        def up_to_step() -> tuple[list[JournalRecord], SkippedUpdatesState]:
            self._read(step)
            assert step.record and step.skipped_updates
            batch, own = step.batch, cast(StepRecord, {**step.record, **step.added})
            earlier = [
                record
                for record in list(self._recent)
                if record["step"] < batch.step
                or (record["step"] == batch.step and record["kind"] not in ("step", "cursor"))
            ]
            return [
                *earlier,
                own,
                _cursor_record(batch.cursor, batch.sources),
            ], step.skipped_updates

        return up_to_step

    def flush(self, wait: bool) -> None:
        """Reports the steps that the device has finished, or with `wait` all of them.

        The host never gets more than one step ahead.
        """
        pending = self._pending
        while pending and (wait or len(pending) > 1 or pending[0].finished.has_passed):
            self._read(pending[0])
            self._report_step(pending.popleft())

    def report(self, record: JournalRecord) -> None:
        self._recent.append(record)
        if self._reports:
            self._channel.send(record)

    def report_cursor(self, cursor: CursorState, sources: list[SourceStats]) -> None:
        self.report(_cursor_record(cursor, sources))

    def _read_all(self) -> None:
        for step in list(self._pending):
            self._read(step)

    def _read(self, step: _PendingStep) -> None:
        if step.skipped_updates is None:
            with self._reading:  # an emergency save reads from a thread of its own
                if not step.record:
                    self._make_record(step)
                    step.skipped_updates = self._skipped.state_dict()

    def _make_record(self, step: _PendingStep) -> None:
        seconds, self._clock = step.finished.seconds_since(self._clock), step.finished
        batch, (norm, loss, *extras) = step.batch, step.values.tolist()
        overflowed = not math.isfinite(norm)
        if self._scaler.enabled:
            self._scaler.update(overflowed)
        self._skipped.count(skipped := step.is_spike or overflowed)
        step.record = {
            "kind": "step",
            "step": batch.step,
            "time": time.time(),
            "loss": loss,
            "grad_norm": norm,
            "batch_hash": batch.hash,
            "rows": batch.size,
            "tokens_per_s": batch.targets / seconds,
            "step_s": seconds,
            "skipped": skipped,
            "skipped_updates": self._skipped.total,
            "lr": step.lr,
            "data_wait_s": step.data_wait,
            "tokens": step.tokens,
            "flops": step.flops,
            "memory_gb": self._process.memory_info().rss / 1e9,
        }
        if self._device.type == "cuda":
            step.record["gpu_memory_gb"] = torch.cuda.max_memory_allocated() / 1e9
        if self._seconds_a_token:
            step.record["mfu"] = batch.size * self._seq_len * self._seconds_a_token / seconds
        step.added.update(zip(step.extra_names, extras, strict=True))
        if step.expert_counts is not None:
            fields, collapse = self._expert_load.measure(batch.step, step.expert_counts.numpy())
            step.added = fields | step.added
            if collapse:
                self.report(event(batch.step, "warning", collapse))
        if skipped:
            self._on_skipped_update(step)

    def _on_skipped_update(self, step: _PendingStep) -> None:
        number = step.batch.step
        reason = "a loss spike" if step.is_spike else "a gradient that is not finite"
        self.report(event(number, "skip", f"Skipped the update of step {number} for {reason}."))
        if error := self._skipped.error_if_too_many(number, reason):
            for read in self._pending:
                self._report_step(read)
            raise error

    def _report_step(self, step: _PendingStep) -> None:
        if step.record:
            self.report(cast(StepRecord, {**step.record, **step.added}))
            if step.batch.step % _CURSOR_EVERY == 0:
                self.report_cursor(step.batch.cursor, step.batch.sources)


def _cursor_record(cursor: CursorState, sources: list[SourceStats]) -> CursorRecord:
    step, now = cursor["step"], time.time()
    return CursorRecord(kind="cursor", step=step, time=now, cursor=cursor, sources=sources)
