"""Real Ray clusters for the end-to-end tests."""

import subprocess
import sys

from tests.services import ROOT

CPUS = 6
_SERVE = f"""
import sys
from pipeline.train.driver.local_cluster import start_local
print("address", start_local({CPUS}), flush=True)
sys.stdin.read()
"""


class SharedCluster:
    """Lives until its standard input closes, so it cannot outlive the tests."""

    process = None
    address = None

    def start(self):
        if self.process is None:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _SERVE],
                cwd=ROOT,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            lines = (line.split() for line in self.process.stdout)
            self.address = next(words[1] for words in lines if words[:1] == ["address"])

    def stop(self):
        if self.process is not None:
            self.process.communicate(timeout=60)
            self.process = None
