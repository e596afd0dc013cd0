"""A tiny run with a ramp, two changes of mixture, two rollbacks, Muon and dropout."""

import json
import random
import string
from itertools import groupby

import pytest

from tests.recipes import TINY, column, write_corpus

STALL_SECONDS, OUTAGE_SECONDS, LOOKBACK = 4, 8, 3
_ROWS = (4, 8, 16)
_WEIGHTS = ((0.75, 0.25), (0.25, 0.75), (0.5, 0.5))


def write_sources(folder):
    """Words, numbers, and noise that no model expects."""
    chance = random.Random(0)
    numbers = (" ".join(str(chance.randrange(10) * 111) for _ in range(9)) for _ in range(150))
    noise = ("".join(chance.choices(string.ascii_uppercase, k=500)) for _ in range(4))
    for name, texts in (("numbers", numbers), ("noise", noise)):
        lines = (json.dumps({"text": text}) + "\n" for text in texts)
        (folder / f"{name}.jsonl").write_text("".join(lines))
    write_corpus(folder / "corpus.jsonl")
    return [str(folder / f"{name}.jsonl") for name in ("corpus", "numbers", "noise")]


def chaos_recipe(folder, steps, zero):
    # The noise has the weight of one row in each of the first two mixtures. Its loss is the spike.
    noise = (1 / (1.8 * steps), 1 / (2.2 * steps), 0)
    first, *later = ([*weights, rare] for weights, rare in zip(_WEIGHTS, noise, strict=True))
    sources = zip(write_sources(folder), first, strict=True)
    changes = zip((int(0.3 * steps), int(0.6 * steps)), later, strict=True)
    held_out = write_corpus(folder / "held-out.jsonl", documents=8, seed=1)
    ramp = {"start": _ROWS[0], "every": int(0.35 * steps)}
    return TINY | {
        "model": TINY["model"] | {"layers": 1, "dropout": 0.1},
        "data": {
            "tokenizer": "bytes",
            "seq_len": 32,
            "block_bytes": 600,
            "sources": [{"path": path, "weight": weight} for path, weight in sources],
            "mixtures": [{"step": step, "weights": weights} for step, weights in changes],
        },
        # The ranks fetch a number of tokens ahead. The ramp never gets to this batch size, but
        # with it that is a few steps, as in a real run, and so a fault in the data stage is felt.
        "train": {"steps": steps, "batch_size": 8192, "micro_batch": 8, "ramp": ramp},
        "optim": {"name": "muon", "lr": 1e-2, "warmup": 10},
        "guard": {"spike": "rollback", "window": 20, "sigmas": 6, "lookback": LOOKBACK},
        "eval": {"sources": [{"path": str(held_out)}], "every": 50},
        "checkpoint": {"every": 5, "outage_seconds": OUTAGE_SECONDS},
        "cluster": {
            "threads": 1,
            "workers": 2,
            "zero": zero,
            "stall_seconds": STALL_SECONDS,
            "max_failures": 20,
        },
    }


def assert_has_every_feature(run):
    """Reads from what the run has stored that the recipe did all that it is here for."""
    assert [rows for rows, _ in groupby(column(run, "rows"))] == list(_ROWS)
    assert any("momentum" in span.slot for span in run.checkpoint().fragments.spans())

    cursors = [record for record in run.journal.history() if record["kind"] == "cursor"]
    by_mixture = [list(same) for _, same in groupby(cursors, lambda r: r["cursor"]["weights"])]
    for (first, *_, last), weights in zip(by_mixture, _WEIGHTS, strict=True):
        pairs = zip(first["sources"], last["sources"], strict=True)
        drawn = [after["tokens"] - before["tokens"] for before, after in pairs]
        assert [tokens / sum(drawn) for tokens in drawn[:2]] == pytest.approx(weights, abs=0.03)

    noise = cursors[-1]["sources"][-1]
    assert len(run.rollbacks()) >= 2
    assert noise["tokens"] == 0 < noise["passed_over_tokens"]
