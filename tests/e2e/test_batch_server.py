"""The batch server, on a real Ray cluster, against the serial stream."""

import contextlib
import gzip
import os
import signal
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import ray

from headrace.pipeline.data.batch_server import (
    batch_server_stacks,
    data_actor_pids,
    data_footprint,
    iter_batches,
    rewind_batch_server,
    start_batch_server,
    stop_batch_server,
)
from headrace.pipeline.errors import UserError
from headrace.pipeline.train.driver.data_pipeline import DataPipeline
from headrace.pipeline.train.layout import Layout
from tests.data.poison import FragileTokenizer
from tests.data.savers import save, save_tokens
from tests.data.servers import FileServer
from tests.data.streams import jsonl, spec_for, take, texts, write
from tests.services import ROOT, wait_until


@pytest.fixture(scope="module")
def connection(cluster):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)  # the workers import the tests' tokenizer from here
        # With a variable of Python's own the workers start afresh, as on a cluster. A fork would
        # come with torch loaded, and hide an import of it.
        unforked = {"env_vars": {"PYTHONUNBUFFERED": "1"}}
        ray.init(address=cluster.address, log_to_driver=False, runtime_env=unforked)
    yield
    ray.shutdown()


@pytest.fixture
def start(connection):
    handles = []

    def start(spec, cursor=None, dp_size=1, actors=1, environment=None, peers=1):
        options = {"dp_size": dp_size, "actors": actors, "environment": environment or {}}
        handles.append(start_batch_server(spec, cursor, peers=peers, **options))
        return handles[-1]

    yield start
    for handle in handles:
        stop_batch_server(handle)


def assert_shares_make_up(whole, shares):
    for field in ("tokens", "trained", "documents"):
        parts = [getattr(share.rows, field) for share in shares]
        assert np.array_equal(np.concatenate(parts), getattr(whole.rows, field))
    assert max(len(s.rows) for s in shares) - min(len(s.rows) for s in shares) <= 1
    assert all(replace(share, rows=None) == replace(whole, rows=None) for share in shares)


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_ranks_get_the_serial_stream_through_the_death_of_an_actor_and_the_reader(
    start, tmp_path, bucket, minio
):
    import boto3

    for n, extension in enumerate(
        ["jsonl", "jsonl.zst", "parquet", "tar.gz", "zip", "csv.xz", "wet.gz"]
    ):
        path = save(tmp_path, f"{n}.{extension}", texts(900, n))
        boto3.Session().client("s3").upload_file(path, bucket.removeprefix("s3://"), path.name)
    spec = spec_for(
        {"path": bucket, "weight": 9},
        write(tmp_path / "tiny.txt", "a tiny corpus"),
        {"synthetic": True, "weight": 0},
        save_tokens(tmp_path / "ids", "megatron", [list(t.encode()) for t in texts(900)], 256),
        **{"mixtures": [{"step": 500, "weights": [1, 0, 1, 1]}], "mask_documents": True},
        **{"block_bytes": 30_000, "open_files": 3, "batch": 16, "skipped_batches": {7: 2}},
        keys={"train.steps": 2000, "train.stop_at": 1500},
    )
    assert spec.inputs.sources[0].open_shards
    handle = start(spec, dp_size=3, actors=2, environment=minio)
    ranks = [iter_batches(handle, rank) for rank in range(3)]
    for whole, *shares in zip(take(spec, 1500), *ranks, strict=True):
        assert_shares_make_up(whole, shares)
        if whole.step in (10, 300):
            os.kill(
                data_actor_pids(handle)["pool" if whole.step == 10 else "reader"][0], signal.SIGKILL
            )
    assert "mixed up to step 1500" in batch_server_stacks(handle, 60)
    pids = data_actor_pids(handle)
    assert len(pids["reader"]) == 2
    for pid in (*pids["server"], pids["reader"][-1], pids["pool"][-1]):
        if psutil.LINUX:
            assert not any("torch" in part.path for part in psutil.Process(pid).memory_maps())
    stop_batch_server(handle)
    wait_until(
        lambda: all(is_gone(pid) for some in pids.values() for pid in some), ignore=psutil.Error
    )


def test_all_ranks_end_together_on_a_partial_batch_after_a_resume(start, tmp_path):
    path = save(tmp_path, "a.jsonl.gz", texts(300))
    spec = spec_for(path, epochs=2, block_bytes=4000, batch=5, mask_documents=True)
    whole = take(spec)
    assert whole[-1].size < 5
    handle = start(spec, whole[99].cursor, dp_size=6)
    for expected, *shares in zip(
        whole[100:], *(iter_batches(handle, r) for r in range(6)), strict=True
    ):
        assert_shares_make_up(expected, shares)

    os.kill(data_actor_pids(handle)["server"][0], signal.SIGKILL)
    with pytest.raises(ray.exceptions.RayActorError):
        next(iter_batches(handle, 0))
    assert batch_server_stacks(handle, 60) == "The batch server is dead."


def test_a_rewound_server_gives_the_serial_stream_with_the_same_processes(start, tmp_path):
    with FileServer({"0.jsonl": jsonl(texts(3000, 1))}) as server:
        sources = [f"{server.url}/0.jsonl", save(tmp_path, "a.jsonl.gz", texts(2000))]
        sources.append({"path": str(write(tmp_path / "tiny.txt", "a tiny corpus")), "weight": 0.1})
        keys = {"block_bytes": 5000, "batch": 6, "mask_documents": True}
        spec = spec_for(*sources, **keys, keys={"train.steps": 1500})
        whole = take(spec, 1500)
        handle = start(spec)

        def check(step, dp_size, count, skipped=None):
            nonlocal handle
            cursor, stale = whole[step - 1].cursor if step else None, handle
            handle = rewind_batch_server(handle, cursor, skipped or {}, dp_size=dp_size, timeout=60)
            with pytest.raises(RuntimeError, match="another attempt"):
                next(iter_batches(stale, 0))
            expected = (
                take(replace(spec, skipped_batches=skipped), step + count) if skipped else whole
            )
            ranks = [iter_batches(handle, rank) for rank in range(dp_size)]
            for batch, *shares in zip(expected[step : step + count], *ranks, strict=False):
                assert_shares_make_up(batch, shares)
            assert batch.step == step + count

        check(0, 2, 1500)
        pids, requests = data_actor_pids(handle), []
        assert sum(data_footprint(handle).cpus.values()) == 1
        server.fault = requests.append
        check(1200, 3, 300)
        assert not requests  # those blocks were still in memory
        check(100, 1, 50)
        assert requests
        check(0, 4, 1)
        check(1000, 2, 100)  # ahead of all that has been read
        check(90, 2, 400, skipped={95: 3})
        assert data_actor_pids(handle) == pids
        os.kill(pids["reader"][0], signal.SIGKILL)
        check(700, 1, 800)
    os.kill(pids["server"][0], signal.SIGKILL)
    assert data_footprint(handle) is None
    assert rewind_batch_server(handle, None, {}, dp_size=1) is None


def test_the_pipeline_is_rewound_unless_it_is_too_small_or_dead(connection, tmp_path):
    spec = spec_for(save(tmp_path, "a.jsonl", texts(100)), mask_documents=True)
    whole, pipeline = take(spec, 6), DataPipeline()

    def serve(actors):
        layout = pipeline.fit(Layout.of(spec.recipe, "cpu", 1, actors))
        config = SimpleNamespace(layout=layout, cursor=whole[4].cursor, step=5)
        handle = pipeline.serve(spec, config, {})
        assert_shares_make_up(whole[5], [next(iter_batches(handle, 0))])
        wait_until(lambda: data_footprint(handle))
        assert sum(pipeline.check().values()) == layout.actors
        return layout.actors, data_actor_pids(handle)["server"][0]

    with contextlib.closing(pipeline):
        one, two = serve(1), serve(2)
        assert (one[0], two[0], one[1] != two[1]) == (1, 2, True)
        assert serve(1) == two
        os.kill(two[1], signal.SIGKILL)
        assert pipeline.check() == {}
        assert serve(1)[0] == 1


def test_peers_get_the_same_rows_however_far_apart_they_are(start, tmp_path):
    spec = spec_for(save(tmp_path, "a.jsonl", texts(100)), epochs=1, batch=5, mask_documents=True)
    whole, handle = take(spec), start(spec, dp_size=2, peers=3)
    assert 20 < len(whole) < 256  # the server holds that many steps for a rank that is behind
    for peer in range(3):  # each has read to the end before the next begins
        ranks = [iter_batches(handle, dp_rank, peer) for dp_rank in range(2)]
        for expected, *shares in zip(whole, *ranks, strict=True):
            assert_shares_make_up(expected, shares)


def test_a_mistake_arrives_plainly_after_the_steps_before_it(start, tmp_path):
    path = write(tmp_path / "a.jsonl.gz", gzip.compress(jsonl(texts(300)) + b"oops\n"))
    steps, handle = [], start(spec_for(path, block_bytes=4000))
    with pytest.raises(UserError) as caught:
        steps.extend(batch.step for batch in iter_batches(handle, 0))
    assert data_footprint(handle) is None
    assert type(caught.value) is UserError
    assert str(caught.value).startswith(f"{path}, line 301: it is not JSON")
    assert len(steps) > 100


def test_input_that_kills_its_actor_is_named(start, tmp_path):
    for name in "abcd":
        write(
            tmp_path / f"{name}.jsonl", jsonl([name * 99, "poison" if name == "c" else name * 99])
        )
    with pytest.raises(UserError, match=f"died 3 times on {tmp_path}/c.jsonl, most likely"):
        next(iter_batches(start(spec_for(tmp_path, tokenizer=FragileTokenizer.load())), 0))


def test_input_that_kills_the_reader_is_named(start):
    with FileServer({"a.txt": b"text"}) as server:
        spec = spec_for(f"{server.url}/a.txt")
        server.fault = lambda _: os.kill(data_actor_pids(handle)["reader"][-1], signal.SIGKILL)
        handle = start(spec)
        with pytest.raises(UserError, match=f"died 3 times on {server.url}/a.txt"):
            next(iter_batches(handle, 0))
