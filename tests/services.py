"""Small helpers for tests that start real processes."""

import socket
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=120, ignore=()):
    """Polls until the condition is true, and returns its value."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if value := condition():
                return value
        except ignore:
            pass
        time.sleep(0.05)
    raise TimeoutError(f"the condition was still false after {seconds} s")
