"""Runs a few real steps in a run of their own, and removes it."""

import statistics
import uuid
from typing import Any

from headrace.pipeline.config.recipe import Recipe
from headrace.pipeline.secrets import MASK
from headrace.pipeline.store.run import RunFolder
from headrace.pipeline.train.auto_compile import should_compile
from headrace.pipeline.train.driver.branch import open_parent
from headrace.pipeline.train.driver.launch import train
from headrace.pipeline.train.driver.paths import with_absolute_paths
from headrace.pipeline.train.layout import worker_range
from headrace.pipeline.train.length import tokens_between
from headrace.pipeline.train.planning.report import ProbeResult

_STEPS, _WARM_UP_STEPS = 12, 5


def probe(recipe: Recipe, continues_from: int | None, last_step: int) -> ProbeResult:
    first = open_parent(recipe).checkpoint.step if recipe.branch_from else 0
    trial = probe_recipe(recipe, first)
    run = RunFolder(f"{with_absolute_paths(trial).storage}/{trial.name}")
    try:
        train(trial, to_stderr=True)
        steps = list(run.metrics())
        layout = run.journal.attempts()[-1].layout
    finally:
        run.storage.delete(run.storage.sizes())
        run.storage.remove_root()
    steady = steps[_WARM_UP_STEPS:] or steps
    rate = statistics.median(step["rows"] / step["step_s"] for step in steady) * recipe.data.seq_len
    return {
        "layout": layout,
        "tokens_per_s": rate,
        "remaining_s": tokens_between(recipe, continues_from or first, last_step) / rate,
        "gpu_memory_gb": steady[-1].get("gpu_memory_gb"),
        "data_wait_share": sum(s["data_wait_s"] for s in steady) / sum(s["step_s"] for s in steady),
    }


def probe_recipe(recipe: Recipe, first: int) -> Recipe:
    """A few steps after step `first`, with nothing that reports them as a real run."""
    changes: dict[str, Any] = {
        "steps": first + _STEPS,
        "tokens": None,
        "epochs": None,
        "ramp": None,
        "stop_at": None,
    }
    if should_compile(recipe, "cpu", worker_range(recipe, accelerated=False)[1]):
        changes["compile"] = True  # `auto` would not, for so short a run
    return recipe.model_copy(
        update={
            "name": f"probe-{uuid.uuid4().hex[:8]}",
            "train": recipe.train.model_copy(update=changes),
            "checkpoint": recipe.checkpoint.model_copy(update={"every": 0, "keep_every": 0}),
            "eval": recipe.eval.model_copy(update={"every": 0, "at_start": False, "tasks": []}),
            "sample": recipe.sample.model_copy(update={"every": 0}),
            "mlflow": recipe.mlflow.model_copy(update={"enabled": False}),
            # Null would still post to HEADRACE_NOTIFY_URL. A masked URL gets no posts.
            "notify": recipe.notify.model_copy(update={"url": MASK}),
        }
    )
