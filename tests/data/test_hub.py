"""The real hub clients against a local hub. They read HF_ENDPOINT on import, so they run in a
process of their own."""

import itertools
import math
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest

from headrace.pipeline.data.inputs import check_inputs
from headrace.pipeline.data.ranges import RangeTable
from headrace.pipeline.errors import UserError
from tests.data import hub_client
from tests.data.savers import COMPRESSORS, parquet
from tests.data.servers import Hub
from tests.data.streams import BYTES, hashes, jsonl, read_back, spec_for, take, texts

CARD = b"""---
configs:
- config_name: everything
  data_files:
  - {split: train, path: data/*/*}
- config_name: sample
  data_files:
  - {split: train, path: data/2024/train-*}
  - {split: validation, path: data/2024/val-*}
---
"""
FILES = {
    "README.md": CARD,
    ".gitattributes": b"*.parquet filter=lfs",
    "data/2023/train-0.parquet": parquet(texts(9, tag="old")),
    **{f"data/2024/train-{n}.parquet": parquet(texts(20, n, tag=f"{n}.")) for n in range(7)},
    "data/2024/val-0.parquet": parquet(texts(9, tag="val")),
}
SAMPLE = {"dataset": Hub.NAME, "subset": "sample"}


@pytest.fixture(scope="module")
def hub():
    with Hub() as server:
        yield server


@pytest.fixture(scope="module")
def client(hub, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        home = tmp_path_factory.mktemp("hub")
        for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE"):
            patch.delenv(name, raising=False)
        settings = {"ENDPOINT": hub.url, "TOKEN": Hub.TOKEN, "UPDATE_DOWNLOAD_COUNTS": "0"}
        for name, value in (settings | {"HOME": str(home)}).items():
            patch.setenv(f"HF_{name}", value)
        process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        process.submit(os.getpid).result()
    with process:
        yield lambda call, *arguments, **options: process.submit(
            call, *arguments, **options
        ).result()


@pytest.fixture(autouse=True)
def commit(hub):
    hub.fault = lambda path: None
    hub.requests.clear()
    return hub.commit(FILES)


def test_a_dataset_is_curated_and_a_test_set_keeps_its_commit(client, hub):
    source = SAMPLE | {"where": "text matches '^3'", "text": "<{text}>"}
    assert client(read_back, source)[0] == sorted(f"<{text}>" for text in texts(20, 3, tag="3."))
    test_set = SAMPLE | {"split": "validation"}
    spec = client(
        spec_for, {"dataset": Hub.NAME, "subset": "everything"}, decontaminate=[test_set], epochs=1
    )
    assert client(take, spec)[-1].sources[0]["dropped_by_decontaminate"] >= 9
    hub.commit(FILES | {"data/2024/val-0.parquet": parquet(["another test"])})
    inputs, _ = client(check_inputs, spec.recipe, BYTES, spec.inputs)
    assert inputs.test_pins == spec.inputs.test_pins


@pytest.mark.parametrize(
    ("subset", "split"), [("sample", None), ("sample", "validation"), ("everything", None)]
)
def test_a_dataset_is_the_documents_that_datasets_loads(client, hub, commit, subset, split):
    documents, _ = client(read_back, {"dataset": Hub.NAME, "subset": subset, "split": split})
    assert any("cursor=" in path for path in hub.requests)
    assert documents == client(hub_client.loaded_by_datasets, subset, split or "train", commit)


def test_a_dataset_without_a_card_on_another_branch(client, hub):
    files = {
        f"en/c4-{split}.0000{n}-of-00002.json.gz": COMPRESSORS[".gz"](jsonl([f"{split} {n}"]))
        for split in ("train", "validation")
        for n in range(2)
    }
    hub.commit(files, "crawl")
    assert client(read_back, {"dataset": Hub.NAME, "revision": "crawl"})[0] == [
        "train 0",
        "train 1",
    ]


def test_hub_paths(client):
    root = f"hf://datasets/{Hub.NAME}"
    for path, count in [("", 158), ("@main/data/2023", 9), ("/data/*/val-*", 9)]:
        assert len(client(read_back, root + path)[0]) == count
    assert len(client(read_back, f"{root}/data/2024/train-3.parquet")[0]) == 20


@pytest.mark.parametrize("source", [SAMPLE, f"hf://datasets/{Hub.NAME}/data/2024"])
def test_a_run_keeps_its_commit_through_new_ones_and_faults(client, hub, commit, source):
    spec = client(spec_for, source, epochs=1)
    assert spec.inputs.summary()[0]["revision"] == commit
    expected = hashes(client(take, spec))
    hub.commit(FILES | {"data/2024/train-0.parquet": parquet(["rewritten"])})
    faults = itertools.chain([429, None, None, 503, None, "cut"], itertools.repeat(None))
    hub.fault = lambda path: next(faults)
    inputs, notices = client(check_inputs, spec.recipe, BYTES, spec.inputs)
    faults = itertools.chain([429, "drop", 502, "cut"], itertools.repeat(None))
    assert (hashes(client(take, replace(spec, inputs=inputs))), notices) == (expected, [])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"dataset": "someone/else"}, "not on the hub"),
        ({"dataset": Hub.NAME}, "everything.*sample.*Set the source's subset"),
        (SAMPLE | {"subset": "smaple"}, "smaple.*everything.*sample"),
        (SAMPLE | {"split": "test"}, "no split test.*train, validation"),
        (SAMPLE | {"revision": "v9"}, "no such revision"),
        (SAMPLE | {"column": "body"}, "columns are: 'text'"),
        (f"hf://datasets/{Hub.NAME}/nothing", "no file or folder"),
    ],
)
def test_mistakes_name_what_exists(client, source, cause):
    with pytest.raises(UserError, match=cause):
        client(spec_for, source)


def test_a_private_dataset_asks_for_the_token(client):
    with pytest.raises(UserError, match="HF_TOKEN"):
        client(hub_client.pin_without_token, SAMPLE)


def test_a_corpus_shaped_like_fineweb_edu_takes_one_resolve_a_file(client, hub):
    files = {f"data/{n}.parquet": parquet(texts(640, n, tag=f"{n}."), rows=10) for n in range(4)}
    hub.commit(files | {"data/notes.txt": b"a small file"}, "wide")
    spec = client(
        spec_for, f"hf://datasets/{Hub.NAME}@wide/data/*.parquet", block_bytes=4000, batch=64
    )
    hub.cdn.requests.clear()
    client(take, spec, 100)
    assert (hub.resolves, len(hub.cdn.requests) > 100) == (4, True)
    hub.cdn.signed.clear()
    client(take, spec, 100)
    assert hub.resolves == 8
    assert client(read_back, f"hf://datasets/{Hub.NAME}@wide/data/notes.txt")[0] == ["a small file"]


def test_the_first_billion_tokens_take_under_300_resolves(client, hub):
    """FineWeb-Edu's sample-100BT in small: 140 files of about 64 ranges, of which a billion tokens
    are a hundredth. The first hundredth costs the most, since no file's address is known yet."""
    documents = texts(1900)
    content = parquet(documents, rows=15)
    hub.commit({f"data/{n}.parquet": content for n in range(140)}, "large")
    before = hub.resolves
    spec = client(spec_for, f"hf://datasets/{Hub.NAME}@large/data", block_bytes=256, batch=64)
    ranges = RangeTable(spec.recipe.data.sources[0], spec.inputs.sources[0], 256 // 8)
    assert 56 <= len(ranges) / 140 <= 72
    billion = 140 * sum(len(document.encode()) + 1 for document in documents) / 100
    batches = client(take, spec, math.ceil(1.5 * billion / (64 * 32)))
    assert batches[-1].sources[0]["tokens"] >= billion
    assert 50 < hub.resolves - before < 300


@pytest.mark.parametrize("limited", ["/resolve/.*parquet", "README", "/tree/", "/api/"])
def test_the_rate_limit_is_waited_out(client, hub, limited):
    hub.commit(FILES | {"unseen": limited.encode()})
    answers = iter([Hub.rate_limit(280)] * 3)
    hub.fault = lambda path: next(answers, None) if re.search(limited, path) else None
    assert max(client(hub_client.pauses_of, spec_for, SAMPLE)) >= 280
