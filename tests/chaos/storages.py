"""Where the run is stored, and how that fails. `broken` gives a test of whether it was felt."""

import contextlib
import errno
import subprocess

from tests.faults.proxy import Proxy


class SmallDisk:
    outages = ("a full disk",)

    def __init__(self, folder):
        folder.mkdir()
        mount = ["mount", "-t", "tmpfs", "-o", "size=32m", "none", folder]
        done = subprocess.run(mount, capture_output=True, text=True)
        assert not done.returncode, f"{done.stderr}`make chaos` gives the test a mount namespace."
        self._folder, self.url, self.environment = folder, f"{folder}/runs", {}

    @contextlib.contextmanager
    def broken(self, how, victim):
        filler, told = self._folder / "filler", victim.said("No space left on device")

        def has_hit():
            self._fill(filler)  # again, since the run deletes its old checkpoints
            return victim.said("No space left on device") > told

        try:
            yield has_hit
        finally:
            filler.unlink(missing_ok=True)

    def close(self):
        subprocess.run(["umount", "--lazy", self._folder], check=True)

    @staticmethod
    def _fill(filler):
        try:
            with filler.open("ab", buffering=0) as file:
                while True:
                    file.write(bytes(1 << 20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise


class ProxiedBucket:
    _MODES = {
        "503 from the bucket": "refuse",
        "the bucket's replies are lost": "lose",
        "the bucket hangs": "hang",
        "the bucket drops connections": "drop",
    }
    outages = tuple(_MODES)

    def __init__(self, url, endpoint):
        self._proxy = Proxy(endpoint)
        self.url, self.environment = url, {"AWS_ENDPOINT_URL": self._proxy.url}

    @contextlib.contextmanager
    def broken(self, how, victim):
        before = self._proxy.spoiled
        self._proxy.set(self._MODES[how])
        try:
            yield lambda: self._proxy.spoiled >= before + 3
        finally:
            self._proxy.set("pass")

    def close(self):
        self._proxy.close()
