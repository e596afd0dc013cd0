"""The run that the faults hit: its command, its processes and how far it has got."""

import contextlib
import shutil
import time
from pathlib import Path

import psutil

from tests.services import wait_until

TITLES = {
    "worker": "RayTrainWorker",
    "batch server": "BatchServer",
    "data actor": "MapWorker",
    "reader": "ReadRawBlocks",
    "relay": "Relay",
    "controller": "TrainController",
    "helper of Ray's": ("SynchronizationActor", "_StatsActor", "_Autoscaling", "ActorLocation"),
}
DAEMONS = ("raylet", "gcs_server")


class Victim:
    def __init__(self, project, cluster, run, storage):
        self.project, self.cluster, self.run, self.storage = project, cluster, run, storage
        shutil.copy(Path(__file__).with_name("pace.py"), project.folder)
        (project.folder / "steps").touch()
        self._earlier_output = ""
        self.launch = None
        self._last_start = 0, 0  # its number, and how many steps had been begun when it was seen
        self.hurry_to(0)
        self.relaunch()

    def relaunch(self):
        """Gives the same command again, as a person or a job's retry would."""
        self._earlier_output += self.launch.output if self.launch else ""
        self.project.environment["RAY_ADDRESS"] = self.cluster.address
        self.launch = self.project.launch("callbacks=[pace:Pace]")

    def said(self, text):
        """How often, over all launches."""
        return (self._earlier_output + self.launch.output).count(text)

    @property
    def steps(self):
        """Every step that was begun, repeats too."""
        return [int(step) for step in (self.project.folder / "steps").read_text().split()]

    @property
    def step(self):
        return (self.steps or [0])[-1]

    def hurry_to(self, step):
        """The run is at full speed up to that step, and slow after it."""
        staged = self.project.folder / "limit.new"
        staged.write_text(str(step))
        staged.replace(self.project.folder / "limit")

    def processes(self, kind):
        if kind == "driver":
            return [psutil.Process(self.launch.process.pid)]
        if kind in DAEMONS:
            children = psutil.Process(self.cluster.process.pid).children()
            return [child for child in children if child.name() == kind]
        titles = TITLES[kind] if isinstance(TITLES[kind], tuple) else [TITLES[kind]]
        found = []
        for pid in (pid for title in titles for pid in self.cluster.pids(title)):
            with contextlib.suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(pid))
        return found

    def is_training(self):
        """Whether the workers that this launch started last have made a few steps."""
        starts, begun = self.said("Starting "), len(self.steps)
        if starts != self._last_start[0]:
            self._last_start = starts, begun
        return "Starting " in self.launch.output and begun > self._last_start[1] + 3

    def is_saving(self):
        """A checkpoint newer than any that exists has files, and no manifest yet."""
        keys = list(self.run.storage.sizes("checkpoints"))
        return bool(keys) and f"{keys[-1].rpartition('/')[0]}/manifest.json" not in keys

    def wait_until(self, condition):
        """Fails if the command ends first."""
        try:
            value = wait_until(lambda: condition() or self.launch.process.poll() is not None, 180)
            assert self.launch.process.poll() is None, "the command has ended"
        except (AssertionError, TimeoutError) as error:
            error.add_note(self.launch.output)
            raise
        return value

    def sleep(self, seconds):
        deadline = time.monotonic() + seconds
        self.wait_until(lambda: time.monotonic() >= deadline)

    def restarts(self, starts, within_steps):
        """Whether the workers are started again within so many steps. They had `starts` so far."""
        last = len(self.steps) + within_steps
        self.hurry_to(self.step + within_steps)
        self.wait_until(lambda: self.said("Starting ") > starts or len(self.steps) > last)
        self.hurry_to(self.step)
        return self.said("Starting ") > starts
