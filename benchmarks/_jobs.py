"""What the training benchmarks share: whole jobs, run as a user runs them."""

import itertools
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from headrace.pipeline.config.parsing import dump_yaml
from headrace.pipeline.config.recipe import Recipe
from headrace.pipeline.store.run import RunFolder

TINY_SHAKESPEARE: dict[str, Any] = {
    "model": {"arch": "gpt", "layers": 4, "heads": 4, "width": 128},
    "data": {"tokenizer": "bytes", "seq_len": 64, "sources": [{"builtin": "python-source"}]},
    "train": {"steps": 2000, "batch_size": 12},
    "optim": {"lr": 1e-3, "min_lr": 1e-4, "warmup": 100, "betas": [0.9, 0.99]},
    "cluster": {"device": "cpu"},
}
"""nanoGPT's recipe for a CPU."""

_ATTENTION = {"arch": "llama", "layers": 2, "heads": 4, "width": 128, "qk_norm": True}
TINY_MIXTURE: dict[str, Any] = TINY_SHAKESPEARE | {
    "model": _ATTENTION | {"experts": 16, "experts_per_token": 2, "expert_width": 64},
    "train": {"steps": 600, "batch_size": 32},
    "optim": {"lr": 4e-3, "warmup": 40},
    "cluster": {"device": "cpu", "zero": 0},
}
"""As in `moe-7b`, an expert is half as wide as the model, and a token uses an eighth of them."""
TINY_MIXTURES_PEER = TINY_MIXTURE | {"model": _ATTENTION | {"mlp_width": 128}}
"""The dense model of the same active size."""


def write_split(text: str, folder: Path) -> None:
    """Writes the first 90% of `text` to train.txt, and the rest to held.txt."""
    cut = len(text) * 9 // 10
    (folder / "train.txt").write_text(text[:cut], "utf-8")
    (folder / "held.txt").write_text(text[cut:], "utf-8")


def start_job(recipe: Recipe) -> tuple["subprocess.Popen[bytes]", RunFolder]:
    file = Path(recipe.storage, f"{recipe.name}.yaml")
    file.write_text(dump_yaml(recipe.model_dump(mode="json")))
    command = [sys.executable, str(Path(__file__).parents[1] / "jobs/pretrain.py"), str(file)]
    return subprocess.Popen(command, stdout=sys.stderr), RunFolder(str(file.with_suffix("")))


def run_job(recipe: Recipe) -> list[dict[str, Any]]:
    """Each step's metrics, with `seconds` since the command was given."""
    began = time.time()
    process, run = start_job(recipe)
    if process.wait():
        raise RuntimeError(f"{recipe.name} exited with status {process.returncode}")
    return [{**step, "seconds": step["time"] - began} for step in run.metrics()]


def run_module(module: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Runs a module in a fresh process, and returns the JSON on the last line that it prints."""
    command = [sys.executable, "-m", module, json.dumps(settings)]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    return dict(json.loads(output.splitlines()[-1]))


def alone() -> dict[str, str]:
    """The environment of a torch.distributed group of one."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    return {**place, "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}


def join_alone() -> str:
    """Forms that group, and returns its device."""
    import torch
    import torch.distributed as dist

    os.environ.update(alone())
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    return "cuda" if torch.cuda.is_available() else "cpu"


def print_table(head: list[str], rows: Iterable[list[str]]) -> None:
    """Each row as soon as it is there, so a later one that fails loses nothing."""
    for cells in itertools.chain([head, ["---"] * len(head)], rows):
        print(f"| {' | '.join(cells)} |", flush=True)
