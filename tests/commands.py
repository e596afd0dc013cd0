"""Runs Headrace's commands as a user does."""

import json
import os
import subprocess
import uuid

from headrace.pipeline.config.parsing import dump_yaml
from tests.recipes import TINY, write_corpus
from tests.services import BIN, kill_tree, wait_until

_WITH_LIMITS = """
import pkgutil, sys
from headrace.pipeline.cli.app import main
for name, seconds in {}.items():
    module, _, constant = f"headrace.pipeline.{{name}}".rpartition(".")
    assert seconds < getattr(pkgutil.resolve_name(module), constant)
    setattr(sys.modules[module], constant, seconds)
sys.exit(main())
"""


def _command(limits):
    """`limits` shortens waits that no key can, as in `{"store.lease.EXPIRY_SECONDS": 5}`."""
    if not limits:
        return [BIN / "headrace"]
    return [BIN / "python", "-P", "-c", _WITH_LIMITS.format(limits)]


def headrace(*arguments, status=0, cwd=None, environment=None, limits=None):
    done = subprocess.run(
        [*_command(limits), *map(str, arguments)],
        cwd=cwd,
        env=os.environ | (environment or {}),
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def json_lines(*arguments, **options):
    return [json.loads(line) for line in headrace(*arguments, **options).stdout.splitlines()]


class Project:
    """A user's folder, with a corpus and the tiny recipe."""

    def __init__(self, folder, environment):
        self.folder, self.environment, self._launches = folder, environment, []
        write_corpus(folder / "corpus.jsonl")
        data = {**TINY["data"], "sources": [{"path": "corpus.jsonl"}]}
        (folder / "run.yaml").write_text(dump_yaml({**TINY, "data": data}))

    def headrace(self, *arguments, status=0):
        return headrace(*arguments, status=status, cwd=self.folder, environment=self.environment)

    def train(self, *overrides, status=0):
        return self.headrace("train", "run.yaml", *overrides, status=status)

    def status(self, run="runs/run"):
        return json.loads(self.headrace("status", run, "--json").stdout)

    def launch(self, *overrides, limits=None):
        self._launches.append(Launch(self, overrides, limits))
        return self._launches[-1]

    def close(self):
        for launch in self._launches:
            kill_tree(launch.process)


class Launch:
    """`headrace train` in the background."""

    def __init__(self, project, overrides, limits=None):
        self._log = project.folder / f"launch-{uuid.uuid4().hex[:6]}.log"
        with self._log.open("w") as output:
            self.process = subprocess.Popen(
                [*_command(limits), "train", "run.yaml", *overrides],
                cwd=project.folder,
                env=os.environ | project.environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, text, times=1):
        def is_there():
            return self.process.poll() is not None or self.output.count(text) >= times

        try:
            wait_until(is_there, 240)
        finally:
            assert self.output.count(text) >= times, self.output

    def wait_for_a_save(self):
        self.wait_for("Saved step", self.output.count("Saved step") + 1)

    def ends_with(self, status):
        try:
            self.process.wait(400)
        finally:
            assert self.process.returncode == status, self.output
        return self.output
