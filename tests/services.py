"""Small helpers for tests that start real processes."""

import contextlib
import os
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil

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


def kill_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


@contextlib.contextmanager
def serving(command, health_url, environment=None, cwd=None):
    """Runs a server from when it answers until the block ends."""
    server = subprocess.Popen(
        list(map(str, command)), env=os.environ | (environment or {}), cwd=cwd
    )
    try:
        wait_until(
            lambda: server.poll() is not None or urllib.request.urlopen(health_url), ignore=OSError
        )
        assert server.poll() is None, f"{command[0]} did not start"
        yield server
    finally:
        kill_tree(server)
