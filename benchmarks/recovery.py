"""Memory over 5,000 steps on two workers, then the time from killing one to the next step."""

import argparse
import contextlib
import tempfile
import time
from collections.abc import Callable

import psutil

from benchmarks._jobs import TINY_SHAKESPEARE, print_table, start_job
from headrace.pipeline.config.load import load_recipe
from headrace.pipeline.store.run import RunFolder

MARKS, KILLS = (500, 2000, 3500, 5000), 3
PARTS = {
    "Workers": "ray::RayTrainWorker",
    "BatchServer": "ray::BatchServer",
    "MLflow exporter": "sync_loop",
}


def members(driver: psutil.Process, title: str) -> list[psutil.Process]:
    found = []
    for process in driver.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] * (title in " ".join(process.cmdline()))
    return found


def step_of(run: RunFolder) -> int:
    return last["step"] if (last := run.journal.latest("step")) else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zero", type=int, default=1, help="with 0, the survivor saves first")
    zero = parser.parse_args().zero
    with tempfile.TemporaryDirectory() as folder:
        keys = {"name": "job", "storage": folder, "cluster.workers": 2, "train.steps": 10**6}
        keys |= {"model.layers": 1, "model.width": 32, "checkpoint.every": 100}
        keys |= {"cluster.zero": zero}
        job, run = start_job(load_recipe(TINY_SHAKESPEARE, keys))
        driver, memory, recoveries = psutil.Process(job.pid), [], []

        def wait_until(condition: Callable[[], object]) -> None:
            while not condition():
                assert job.poll() is None, "the job has ended"
                time.sleep(1)

        for mark in MARKS:
            wait_until(lambda: step_of(run) >= mark)  # noqa: B023
            groups = [[driver], *(members(driver, title) for title in PARTS.values())]
            sizes = [" + ".join(f"{p.memory_info().rss / 1e6:.0f}" for p in g) for g in groups]
            memory.append([str(step_of(run)), *sizes])
        for kill in range(1, KILLS + 1):
            killed = time.time()
            members(driver, PARTS["Workers"])[-1].kill()
            wait_until(lambda: len(run.journal.attempts()) > kill)  # noqa: B023
            start = run.journal.attempts()[-1].step
            wait_until(lambda: run.checkpoints.steps()[-1] > start)  # noqa: B023
            first = run.journal.latest("step", start + 1)
            assert first is not None
            recoveries.append(f"{first['time'] - killed:.1f}")
        job.terminate()
        job.wait()
        texts = (record["text"] for record in run.journal.follow({}) if record["kind"] == "event")
        saves = sum(text.startswith("Emergency save") for text in texts)
    print_table(["Step", "Driver MB", *(f"{part} MB" for part in PARTS)], memory)
    print(f"Seconds from a killed worker to the next step: {', '.join(recoveries)}")
    print(f"Emergency saves: {saves} of {KILLS}")


if __name__ == "__main__":
    main()
