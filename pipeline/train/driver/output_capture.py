"""Sends all that Ray, DeepSpeed and the workers print to the run's log, with secrets masked."""

import contextlib
import itertools
import os
import sys
import threading
from collections import deque
from types import TracebackType
from typing import Self, TextIO

from headrace.pipeline.secrets import redact
from headrace.pipeline.terminal import visible
from headrace.pipeline.train.driver.exit_reporter import start_exit_reporter

_KEPT_LINES = 20_000
_LONGEST_LINE = 2_000
_LAST_LINE = "\0end of the log\n"


class OutputCapture:
    """Takes over the process's standard output and error, since much comes from C++."""

    def __init__(self, verbose: bool, to_stderr: bool = False) -> None:
        self._verbose, self._shown = verbose, 2 if to_stderr else 1
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self.terminal: TextIO
        """The real standard output, or with `to_stderr` the real standard error."""

    def __enter__(self) -> Self:
        self._flush()
        self._saved = os.dup(1), os.dup(2)
        self.terminal = os.fdopen(os.dup(self._shown), "w", buffering=1, errors="backslashreplace")
        source, self._sink = os.pipe()
        self._reporter = start_exit_reporter(source, self._saved[1])
        os.dup2(self._sink, 1)
        os.dup2(self._sink, 2)
        self._reader = threading.Thread(target=self._read, args=[source], daemon=True)
        self._reader.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self._flush()
        for saved, descriptor in zip(self._saved, (1, 2), strict=True):
            os.dup2(saved, descriptor)
        # Child processes may still hold the pipe, so its end would never come.
        os.write(self._sink, f"\n{_LAST_LINE}".encode())
        self._reader.join()
        self._reporter.kill()
        self._reporter.communicate()
        for descriptor in (self._sink, *self._saved):
            os.close(descriptor)

    def add(self, text: str) -> None:
        self._lines.append(redact(text))

    def content(self) -> bytes:
        return "".join(list(self._lines)).encode(errors="replace")

    def _read(self, source: int) -> None:
        assert self._reporter.stdout
        with (
            open(self._reporter.stdout.fileno(), errors="replace", closefd=False) as passed_on,
            open(source, errors="replace") as direct,  # for when the reporter has been killed
        ):
            for line in itertools.chain(passed_on, direct):
                if line == _LAST_LINE:
                    return
                line = redact(line)
                self.add(line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}...\n")
                if self._verbose:
                    with contextlib.suppress(OSError):  # the terminal may have been closed
                        os.write(self._saved[1], visible(line).encode())

    @staticmethod
    def _flush() -> None:
        sys.stdout.flush()
        sys.stderr.flush()
