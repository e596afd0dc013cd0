"""The whole job on the CUDA path: the command, Ray Data, Ray Train, DeepSpeed and MLflow."""

import json

import pytest

from headrace.pipeline.store.run import RunFolder
from tests.commands import headrace


@pytest.mark.starts_ray
def test_gpt2_124m_trains_on_real_text_saves_and_resumes(tmp_path):
    train = ["train", "gpt2-124m", "data.sources=[{builtin: python-source}]", "train.tokens=null"]
    train += ["train.steps=4", "optim.warmup=2", "eval.max_tokens=20k", "sample.max_tokens=4"]
    headrace(*train, "train.stop_at=2", cwd=tmp_path)
    run = RunFolder(str(tmp_path / "runs/gpt2-124m"))
    assert run.checkpoints.steps() == [2]
    headrace(*train, cwd=tmp_path)

    status = json.loads(headrace("status", run.url, "--json").stdout)
    assert (status["state"], status["step"]) == ("finished", 4)
    assert run.checkpoints.steps() == [2, 4]
    attempts, steps = run.journal.attempts(), list(run.metrics())
    assert len(attempts) == 2
    for attempt in attempts:
        assert attempt.layout.items() >= {"device": "cuda", "zero": 1, "compile": True}.items()
    assert [(step["step"], step["rows"]) for step in steps] == [(n, 512) for n in (1, 2, 3, 4)]
    assert steps[-1]["tokens"] > 0.99 * 4 * 512 * 1024  # some rows end in padding
    assert len({step["batch_hash"] for step in steps}) == 4
    assert all(step["gpu_memory_gb"] > 20 for step in steps)
    assert "eval_loss" in steps[-1]
    records = list(run.journal.history())
    assert [record for record in records if record.get("event") == "warning"] == []
    assert any(record["kind"] == "sample" for record in records)
