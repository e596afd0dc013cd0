"""Faults at random moments change nothing. `make chaos SEED=0 FAULTS=50` runs this."""

import collections
import contextlib
import os
import subprocess
import sys
import time

import psutil
import pytest

from headrace.pipeline.config.parsing import dump_yaml
from headrace.pipeline.store.run import RunFolder
from tests.chaos.faults import kill_driver, schedule
from tests.chaos.recipe import assert_has_every_feature, chaos_recipe
from tests.chaos.storages import ProxiedBucket, SmallDisk
from tests.chaos.victim import Victim
from tests.commands import Project
from tests.recipes import assert_same_run, column, resumed_from
from tests.services import ROOT, kill_tree

SEED, FAULTS = int(os.environ.get("SEED", "0")), int(os.environ.get("FAULTS", "50"))
# Any four seeds in a row have each engine on each storage.
ZERO, IN_A_BUCKET = 1 - SEED % 2, SEED // 2 % 2
STEPS = 15 * max(FAULTS, 30)
_SPARE_STEPS = 100  # the run goes on during a fault, and must not finish before the last


@pytest.fixture
def storage(request, tmp_path):
    if IN_A_BUCKET:
        endpoint = request.getfixturevalue("minio")["AWS_ENDPOINT_URL"]
        chosen = ProxiedBucket(request.getfixturevalue("bucket"), endpoint)
    else:
        chosen = SmallDisk(tmp_path / "disk")
    with contextlib.closing(chosen):
        yield chosen


@contextlib.contextmanager
def training_undisturbed(folder):
    command = [sys.executable, "-m", "tests.chaos.undisturbed", folder / "run.yaml"]
    command += [f"storage={folder}/undisturbed"]
    with (log := folder / "undisturbed.log").open("w") as output:
        process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output)
    try:
        yield
        assert process.wait() == 0, log.read_text()
    finally:
        kill_tree(process)


def wait_for_moment(victim, fault, moment, share, step, is_starting):
    """Returns the moment that came. That of a rollback is always taken."""
    if moment == "starting" and is_starting:
        begun = len(victim.steps)
        if fault.strike is not kill_driver:  # which may die before it has even read the run
            victim.wait_until(lambda: "Starting " in victim.launch.output)
        victim.sleep(share * (2 if "Starting " in victim.launch.output else 8))
        return "starting" if len(victim.steps) == begun else "training"
    rollbacks = victim.said("Rolling back")

    def rolls_back():
        return "starting" in fault.moments and victim.said("Rolling back") > rollbacks

    victim.hurry_to(step)
    victim.wait_until(lambda: rolls_back() or (victim.is_training() and victim.step >= step))
    if moment == "saving":
        victim.wait_until(lambda: rolls_back() or (victim.is_training() and victim.is_saving()))
    return "rolling back" if rolls_back() else "saving" if moment == "saving" else "training"


def strike_all(victim):
    """Returns the faults that hit, with their moments. One that misses is tried again."""
    hits, is_starting, began = [], True, time.monotonic()
    for fault, wanted, share in schedule(SEED, FAULTS, victim.storage.outages):
        step = (STEPS - _SPARE_STEPS) * (len(hits) + 1) // FAULTS
        for _ in range(5):
            moment = wait_for_moment(victim, fault, wanted, share, step, is_starting)
            victim.hurry_to(victim.step)
            where = f"while {moment}, at step {victim.step}, after {time.monotonic() - began:.0f} s"
            print(f"{len(hits) + 1}: {fault.name} {where}", flush=True)
            has_hit = fault.strike(victim, share)
            is_starting = not victim.is_training()
            if has_hit:
                break
            print("It missed.", flush=True)
        assert has_hit, victim.launch.output
        hits.append((fault, moment))
    return hits


@pytest.mark.timeout(900 + 120 * FAULTS)
def test_faults_change_nothing(cluster, storage, tmp_path):
    project, keys = Project(tmp_path, storage.environment), chaos_recipe(tmp_path, STEPS, ZERO)
    (tmp_path / "run.yaml").write_text(dump_yaml(keys | {"storage": storage.url}))
    print(f"\nSeed {SEED}: {FAULTS} faults in {STEPS} steps, cluster.zero={ZERO}, {storage.url}")
    run, undisturbed = RunFolder(f"{storage.url}/run"), RunFolder(f"{tmp_path}/undisturbed/run")
    with contextlib.closing(project), training_undisturbed(tmp_path):
        victim = Victim(project, cluster, run, storage)
        hits = strike_all(victim)
        victim.hurry_to(STEPS)
        victim.launch.ends_with(0)

    assert_same_run(run, undisturbed)
    assert column(run, "eval_loss") == column(undisturbed, "eval_loss")
    assert run.rollbacks() == undisturbed.rollbacks()
    assert_has_every_feature(run)
    # Nothing is left behind: no file of a failed save, and no frozen process.
    manifests = [run.checkpoint(step).manifest for step in run.checkpoints.steps()]
    listed = sum(1 + len(manifest.files) + len(manifest.rank_states) for manifest in manifests)
    assert len(run.storage.sizes("checkpoints")) == listed
    left = psutil.Process(cluster.process.pid).children(recursive=True)
    assert not [process for process in left if is_frozen(process)]

    print(dict(collections.Counter(fault.group for fault, _ in hits)))
    print(dict(collections.Counter(moment for _, moment in hits)))
    print(f"{len(resumed_from(run))} resumes and {len(run.rollbacks())} rollbacks changed nothing.")


def is_frozen(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_STOPPED
    return False
