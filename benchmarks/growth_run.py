"""What a long run, many ranks and many sources cost, at one size and at ten times that. No Ray.

    python -m benchmarks.growth_run [--only steps ranks sources] [--scale 1]

The runs are written by Headrace's own writers, from made-up records. It needs 1 GB on disk.
"""

import argparse
import contextlib
import gzip
import random
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, cast

import psutil

from benchmarks._corpus import as_jsonl
from benchmarks.growth import in_new_process
from headrace.pipeline.config.load import load_recipe
from headrace.pipeline.data.inputs import Inputs, pin_inputs
from headrace.pipeline.data.stream import Stream, StreamSpec
from headrace.pipeline.data.tokenizers import load_tokenizer
from headrace.pipeline.store.checkpoints import Checkpoints, Manifest, file_name, folder_of
from headrace.pipeline.store.folder import FolderStorage
from headrace.pipeline.store.fragments import Span, allocate_files
from headrace.pipeline.store.journal import AttemptRecord, JournalWriter
from headrace.pipeline.store.lease import Launch, Lease
from headrace.pipeline.store.records import JournalRecord, event
from headrace.pipeline.store.run import RunFolder, RunInfo
from headrace.pipeline.store.status import run_status
from headrace.pipeline.tracking.exporter import MlflowExporter
from headrace.pipeline.tracking.metrics import STEP_REACHED
from headrace.pipeline.tracking.report import write_report
from headrace.pipeline.train.driver.resume import find_resume_point

_STEPS_A_FLUSH, _STEPS_A_SAVE, _STEPS_LOST = 32, 500, 100
_TENSORS, _SLOTS = 300, ("weight", "exp_avg", "exp_avg_sq")


@contextlib.contextmanager
def counting() -> Iterator[Counter[str]]:
    """The requests that a bucket would get, which lists 1,000 keys a page."""
    counts: Counter[str] = Counter()
    originals = {
        name: getattr(FolderStorage, name) for name in ("read", "exists", "sizes", "folders")
    }

    def counted(name: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            is_listing = name in ("sizes", "folders")
            counts["pages" if is_listing else "reads"] += 1
            result = originals[name](*arguments)
            counts["pages"] += len(result) // 1000 if is_listing else 0
            counts["bytes"] += len(result) if name == "read" else 0
            return result

        return call

    for name in originals:
        setattr(FolderStorage, name, counted(name))
    try:
        yield counts
    finally:
        for name, original in originals.items():
            setattr(FolderStorage, name, original)


def measure(name: str, call: Callable[[], object]) -> None:
    with counting() as counts:
        began = time.process_time()
        call()
        seconds = time.process_time() - began
    requests = (
        f"{counts['reads']:,} reads of {counts['bytes'] / 1e6:.2f} MB, {counts['pages']} pages"
    )
    print(f"  {name:28}{seconds:6.3f} CPU-s, {requests}", flush=True)


def write_run(url: str, steps: int, restarts: int) -> RunFolder:
    """Each restart is a launch, and repeats some steps."""
    run, tokenizer = RunFolder(url), load_tokenizer("bytes")
    recipe = load_recipe(
        {"data": {"sources": [{"synthetic": True}]}, "train": {"steps": 2 * steps}}
    )
    inputs = Inputs(tokenizer.name, tokenizer.fingerprint, [], []).to_json()
    run.create(
        RunInfo({"arch": "gpt", "options": {}, "vocab_size": 257, "context": 1024}),
        recipe,
        inputs,
        tokenizer.files(),
    )
    attempt, length = None, steps // restarts
    for number in range(1, restarts + 1):
        Lease(run.storage, Launch(number)).renew(state="stopped")
        first, parent, attempt = (number - 1) * length, attempt, f"{number:06d}.000001"
        writer = JournalWriter(run.storage, AttemptRecord(attempt, first, parent))
        writer.append(event(first, "resume", "Resumed."))
        for step in range(first + 1, first + length + _STEPS_LOST + 1):
            for record in _records_of(step, is_saved=step <= first + length):
                writer.append(record)
            if step % _STEPS_A_FLUSH == 0:
                writer.flush()
        writer.flush()
    state: Any = {"skipped_batches": []}
    run.checkpoints.commit(Manifest(steps, str(attempt), {}, {}, state))
    return run


def _records_of(step: int, is_saved: bool) -> Iterator[JournalRecord]:
    common = {"step": step, "time": 1e9 + step / 10}
    numbers = {"loss": 10 / step**0.1, "grad_norm": 0.7, "lr": 6e-4, "batch_hash": f"{step:016x}"}
    numbers |= {"rows": 512, "tokens": step << 19, "tokens_per_s": 5.2e6, "step_s": 0.1}
    numbers |= {"data_wait_s": 1e-4, "skipped": False, "skipped_updates": 0, "memory_gb": 4.2}
    records: list[dict[str, Any]] = [{"kind": "step", **common, **numbers}]
    if step % 100 == 0:
        records.append({"kind": "cursor", **common, "cursor": {}, "sources": []})
    if is_saved and step % _STEPS_A_SAVE == 0:
        records.append({"kind": "checkpoint", **common, "url": "", "save_s": 0.1})
    return iter(cast(list[JournalRecord], records))


def resume(url: str) -> None:
    """The driver's work on the run's folder before the first new step."""
    run = RunFolder.existing(url)
    checkpoint = find_resume_point(run, {}, {}).checkpoint
    assert checkpoint and not run.damage() and run.journal.latest("cursor")
    lease = Lease.acquire(run.storage)
    run.repair()
    attempt = f"{lease.launch.number:06d}.000001"
    JournalWriter(run.storage, AttemptRecord(attempt, checkpoint.step, checkpoint.manifest.attempt))
    lease.renew(state="stopped")


def mirror(url: str, uri: str) -> MlflowExporter:
    (exporter := MlflowExporter(RunFolder(url), uri, update_link=True)).sync()
    return exporter


def long_run(folder: Path, scale: float) -> None:
    steps, restarts = int(100_000 * scale), max(1, int(20 * scale))
    run, uri = write_run(f"{folder}/run", steps, restarts), f"sqlite:///{folder}/mlflow.db"
    print(f"{steps:,} steps, {restarts} restarts, {len(run.storage.sizes('journal')):,} files")
    measure("status", lambda: run_status(RunFolder.existing(run.url)))
    # MLflow is told that it has every step, since filling it would take an hour.
    filling = MlflowExporter(run, uri, update_link=True)
    filling._last_logged_step = _Everything()
    filling.sync()
    filling.client.log_metric(filling.run_id, STEP_REACHED, steps, step=2 * steps)
    measure("a fresh MLflow mirror", partial(mirror, run.url, uri))
    exporter = mirror(run.url, uri)
    exporter.sync("running")
    measure("an idle MLflow poll", partial(exporter.sync, "running"))
    measure("an update of the report", lambda: write_report(RunFolder(run.url)))
    measure("a resume", partial(resume, run.url))


class _Everything(dict[str, int]):
    def get(self, key: str, default: Any = None) -> int:
        return 10**18


def many_ranks(folder: Path, scale: float) -> None:
    """Each rank holds 8 elements of every tensor, so the time is all bookkeeping."""
    ranks, storage, entries = max(2, round(51.2 * scale)), FolderStorage(str(folder)), []
    names = [f"blocks.{n // 10}.part_{n % 10}.weight" for n in range(_TENSORS)]

    def spans(start: int, length: int) -> list[Span]:
        return [Span(slot, name, start, length) for slot in _SLOTS for name in names]

    for rank in range(ranks):
        (file,) = allocate_files(spans(8 * rank, 8))
        for number, view in enumerate(file.views):
            view[:] = rank * len(file.views) + number
        entries.append(file.manifest_entry(name := file_name("000001.000001", rank, "000")))
        storage.write(f"{folder_of(1)}/{name}", file.content)
    Checkpoints(storage).commit(Manifest(1, "000001.000001", {}, {}, cast(Any, {}), entries))
    size = storage.sizes()[f"{folder_of(1)}/manifest.json"]
    print(f"{ranks} ranks of {_TENSORS} tensors, a manifest of {size / 1e6:.3f} MB")

    def read(wanted: list[Span]) -> int:
        return sum(1 for _ in Checkpoints(storage).open(1).fragments.read(wanted))

    measure("a rank's own shard", partial(read, spans(8, 8)))
    measure("everything, as with zero: 0", partial(read, spans(0, 8 * ranks)))


def many_sources(folder: Path, scale: float) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    pages = [random.Random(n).randbytes(200).hex() for n in range(400)]
    for n in range(8):
        (folder / f"{n}.jsonl.gz").write_bytes(gzip.compress(as_jsonl(pages)))
    sources = [{"path": str(folder)}] * (count := max(1, int(20 * scale)))
    data = {"sources": sources, "seq_len": 64, "block_bytes": 20_000}
    recipe, tokenizer = load_recipe({"data": data}), load_tokenizer("bytes")
    stream = Stream(StreamSpec(recipe, pin_inputs(recipe, tokenizer), tokenizer))
    assert all(source["tokens"] for source in next(stream).sources)
    own = psutil.Process()
    print(f"{count} sources of 8 files: {own.num_threads()} threads, {own.num_fds()} descriptors")


def main() -> None:
    parts = {"steps": long_run, "ranks": many_ranks, "sources": many_sources}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--scale", type=float, default=1)
    arguments = parser.parse_args()
    for part in arguments.only:
        for scale in (arguments.scale, 10 * arguments.scale):
            with tempfile.TemporaryDirectory() as folder:
                in_new_process(parts[part], Path(folder), scale)


if __name__ == "__main__":
    main()
