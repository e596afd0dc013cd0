"""A process that tells the user when the driver has died without a word.

Ray's C++ ends a process that has lost its cluster, and gives the reason on standard error. But
`OutputCapture` holds that, and dies too. So the output passes through here on its way.
"""

import contextlib
import os
import re
import select
import subprocess
import sys
from collections import deque
from pathlib import Path

from headrace.pipeline.secrets import redact
from headrace.pipeline.terminal import visible

_CODE = f"import sys; sys.path.insert(0, sys.argv[1]); from {__name__} import main; main()"
# As in "[2026-01-01 12:00:00,000 E 123 456] file.cc:78: text", where C is for a failed check.
_RAY_ERROR = re.compile(rb"\[[\d :,-]+ [EC] \d+ \d+\] \S+:\d+: .*")
_SHOWN_LINES = 3
_PIPE_BYTES = 1 << 16


def start_exit_reporter(source: int, stderr: int) -> subprocess.Popen[bytes]:
    """It copies `source` to its standard output. Kill it before an orderly exit."""
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _CODE, str(Path(__file__).parents[4]), str(source)],
        stdin=subprocess.PIPE,  # closes when this process dies
        stdout=subprocess.PIPE,
        stderr=stderr,
        pass_fds=[source],
        start_new_session=True,  # Ctrl-C is for the driver alone
    )


def main() -> None:
    source = os.dup(int(sys.argv[2]))  # the lowest free number: `select` takes none over 1,023
    errors: deque[bytes] = deque(maxlen=_SHOWN_LINES)
    unfinished, is_alive = b"", True
    while is_alive:
        ready = select.select([source, sys.stdin], [], [])[0]
        chunk = os.read(source, _PIPE_BYTES) if source in ready else b""
        is_alive = bool(chunk) and sys.stdin not in ready
        lines, _, unfinished = (unfinished[-_PIPE_BYTES:] + chunk).rpartition(b"\n")
        errors.extend(_RAY_ERROR.findall(lines))
        with contextlib.suppress(OSError):
            while chunk:
                chunk = chunk[os.write(1, chunk) :]
    text = (
        "Error: Headrace ended abruptly: it was killed, or Ray ended it after losing the cluster. "
        "Run the same command again.\n"
    )
    text += "".join(f"Ray logged: {line.decode(errors='replace')}\n" for line in errors)
    with contextlib.suppress(OSError):  # the terminal may have gone too
        os.write(2, visible(redact(text)).encode())
