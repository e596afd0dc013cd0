"""The batch server under load, on a local Ray cluster.

    python -m benchmarks.growth_batch_server {ranks,archive} FOLDER_OF_TXT_FILES...

`ranks` gives its rate with many ranks, and `archive` its memory on a 2 GB `.jsonl.zst` file.
"""

import argparse
import tempfile
from itertools import islice
from pathlib import Path

import ray

from benchmarks._corpus import (
    BATCH,
    SEQ_LEN,
    cpu_seconds,
    cpu_seconds_since,
    local_ray,
    read_texts,
    spec_for,
)
from benchmarks.growth import peak_megabytes, write_archive, write_corpus
from headrace.pipeline.data.batch_server import (
    BatchServerHandle,
    data_actor_pids,
    iter_batches,
    start_batch_server,
    stop_batch_server,
)

_WARM_STEPS, _STEPS = 20, 600


def fetch_until(handle: BatchServerHandle, steps: list[int], last: int) -> None:
    """Simulated ranks. Each keeps a call in flight, as `iter_batches` does, and drops the rows."""

    def fetch(rank: int) -> ray.ObjectRef:
        call: ray.ObjectRef = handle.actor.fetch.remote(handle.rewinds, rank, steps[rank], 0)
        return call

    calls = {fetch(rank): rank for rank in range(len(steps))}
    while calls:
        ready, _ = ray.wait(list(calls), num_returns=len(calls), timeout=0.02)
        for call, (_, counts, _) in zip(ready, ray.get(ready), strict=True):
            rank = calls.pop(call)
            steps[rank] += len(counts)
            if steps[rank] <= last:
                calls[fetch(rank)] = rank


def ranks(texts: list[str], folder: Path) -> None:
    write_corpus(path := folder / "corpus.jsonl", texts, 1)
    spec = spec_for([{"path": str(path)}])
    for dp_size in (8, 256):
        handle = start_batch_server(spec, None, dp_size=dp_size, actors=1, environment={})
        steps = [1] * dp_size
        fetch_until(handle, steps, _WARM_STEPS)
        server = data_actor_pids(handle)["server"]
        before, first = cpu_seconds(server), min(steps)
        fetch_until(handle, steps, first + _STEPS)
        rate = (min(steps) - first) * BATCH * SEQ_LEN / cpu_seconds_since(before, server)
        print(f"{dp_size} ranks: {rate / 1e6:.1f}M tokens per CPU-second of the server")
        stop_batch_server(handle)


def archive(texts: list[str], folder: Path) -> None:
    spec = spec_for([{"path": str(write_archive(folder, texts))}])
    handle = start_batch_server(spec, None, dp_size=1, actors=1, environment={})
    tokens = sum(batch.targets for batch in islice(iter_batches(handle, 0), _STEPS))
    print(f"the first {tokens / 1e6:.0f}M tokens")
    for role, pids in data_actor_pids(handle).items():
        print(f"{role}: peak {max(map(peak_megabytes, pids)):.0f} MB resident")
    stop_batch_server(handle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["ranks", "archive"])
    parser.add_argument("folders", type=Path, nargs="+")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, local_ray():
        measure = ranks if arguments.what == "ranks" else archive
        measure(read_texts(arguments.folders), Path(folder))


if __name__ == "__main__":
    main()
