"""Held-out loss for the tokens and the time spent. The last tenth of the text is held out."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from benchmarks._jobs import (
    TINY_MIXTURE,
    TINY_MIXTURES_PEER,
    TINY_SHAKESPEARE,
    print_table,
    run_job,
    write_split,
)
from headrace.pipeline.config.load import load_recipe

Variants = dict[str, tuple[str | dict[str, Any], dict[str, Any]]]

_MODERN = {"model.arch": "llama", "model.qk_norm": True, "model.tie_embeddings": True}
_MUON = {**_MODERN, "model.mlp_width": 344, "optim.name": "muon", "optim.lr": 8e-3}
_MUON |= {"optim.min_lr": 8e-4, "optim.warmup": 20, "train.steps": 400}
_SHORT = {"train.steps": 300, "train.batch_size": 32, "optim.warmup": 30, "sample.every": 0}
_SUMS = {"train.precision": "bf16", "train.steps": 200, "train.batch_size": 16}
_SUMS |= {"train.micro_batch": 1, "optim.warmup": 20, "model.layers": 2, "cluster.device": "auto"}

COMPARISONS: dict[str, Variants] = {
    "shakespeare": {
        "GPT, AdamW": (TINY_SHAKESPEARE, {}),
        "Llama with QK-norm, Muon": (TINY_SHAKESPEARE, _MUON),
    },
    "sums": {
        f"bf16, gradients summed in {kind}": (
            TINY_SHAKESPEARE,
            _SUMS | {"train.grad_precision": kind},
        )
        for kind in ("fp32", "half")
    },
    "experts": {
        "Dense, of equal active size": (TINY_MIXTURES_PEER, {}),
        "16 experts, 2 a token": (TINY_MIXTURE, {}),
    },
    # These two need a GPU, and tens of megabytes of text.
    "fp8": {kind: ("gpt2-124m", _SHORT | {"train.precision": kind}) for kind in ("bf16", "fp8")},
    "speedrun": {
        **{
            f"GPT-2, AdamW, lr {lr}": ("gpt2-124m", _SHORT | {"optim.lr": lr})
            for lr in (6e-4, 1.2e-3, 2.4e-3)
        },
        "speedrun": ("speedrun", _SHORT),
    },
}


def train_all(variants: Variants, text: str, folder: Path) -> dict[str, list[dict[str, Any]]]:
    write_split(text, folder)
    curves = {}
    for number, (name, (base, change)) in enumerate(variants.items()):
        keys = {"name": f"job-{number}", "storage": str(folder), "checkpoint.every": 0}
        held = {"sources": [{"path": str(folder / "held.txt")}]}
        data = {"data.sources.0.path": str(folder / "train.txt"), "eval": held}
        steps = load_recipe(base, change).total_steps
        curves[name] = run_job(load_recipe(base, keys | data | change | {"eval.every": steps // 8}))
    return curves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=COMPARISONS)
    parser.add_argument("text", type=Path, help="a text file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        text = options.text.read_text("utf-8", errors="replace")
        curves = train_all(COMPARISONS[options.comparison], text, Path(folder))
    *peers, _ = curves.values()
    goal, rows = min(steps[-1]["eval_loss"] for steps in peers), []
    for name, steps in curves.items():
        scored = [step for step in steps if "eval_loss" in step]
        reached = next((step["step"] for step in scored if step["eval_loss"] <= goal), None)
        seconds = sum(step["step_s"] for step in steps[1:reached])
        curve = ", ".join(f"{step['eval_loss']:.3f}" for step in scored)
        when = f"step {reached}, {seconds:.0f} s" if reached else "no"
        rows.append([name, str(len(steps)), curve, when])
    print_table(["Run", "Steps", "Held-out loss along the way", f"Reaches {goal:.3f}"], rows)
    for name, steps in curves.items():
        if "dead_experts" in (last := steps[-1]):
            print(
                f"{name}: {last['dead_experts']} dead experts in the last step, and loads from "
                f"{last['expert_load_min']:.2f} to {last['expert_load_max']:.2f} of an even share."
            )


if __name__ == "__main__":
    main()
