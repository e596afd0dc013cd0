"""Times work on a device without making the host wait for it."""

import contextlib
import statistics
import time
from collections.abc import Iterable, Iterator

import torch
from torch import nn


class DeviceTime:
    """The time at which the device finishes the work that it has been given so far."""

    def __init__(self, device: torch.device) -> None:
        self._host, self._event = time.perf_counter(), None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()

    @property
    def has_passed(self) -> bool:
        return self._event is None or bool(self._event.query())

    def seconds_since(self, earlier: "DeviceTime") -> float:
        """Waits until it has passed."""
        if self._event is None or earlier._event is None:
            return self._host - earlier._host
        self._event.synchronize()
        return float(earlier._event.elapsed_time(self._event)) / 1000


class ForwardTimer:
    """Times the first forward pass of a step.

    The rest of a step takes as long on every rank, since each waits for the slowest's gradients.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._passes: list[list[DeviceTime]] = []
        self._marks: list[DeviceTime] | None = None  # of the timed pass: start, end, start, ...
        self._times_whole_pass = True
        self.is_armed = False

    def time_only(self, blocks: Iterable[nn.Module]) -> None:
        """For ZeRO-3, where all ranks wait for the slowest between blocks.

        Call it after DeepSpeed has added its hooks, so that its gathers are left out.
        """
        self._times_whole_pass = False
        for block in blocks:
            block.register_forward_pre_hook(self._mark)
            block.register_forward_hook(self._mark, prepend=True)

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        self._marks, self.is_armed = [] if self.is_armed else None, False
        if self._times_whole_pass:
            self._mark()
        yield
        if self._times_whole_pass:
            self._mark()
        if self._marks:
            self._passes.append(self._marks)
        self._marks = None

    def median(self) -> float | None:
        """Of the passes since the last call that the device has finished."""
        passes, self._passes = self._passes, []
        seconds = [
            sum(map(DeviceTime.seconds_since, marks[1::2], marks[::2]))
            for marks in passes
            if marks[-1].has_passed
        ]
        return statistics.median(seconds) if seconds else None

    def _mark(self, *hook_arguments: object) -> None:
        if self._marks is not None:
            self._marks.append(DeviceTime(self._device))
