"""torchtitan 0.2.2's own trainer and loader, compiled. It needs a GPU, and torchao for fp8."""

import json
import logging
import os
import re
import statistics
import sys
from pathlib import Path
from typing import Any

import psutil

from benchmarks._jobs import alone


class _Steps(logging.Handler):
    """Reads the lines in which it reports its speed."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[tuple[int, float, float, float]] = []

    def emit(self, record: logging.LogRecord) -> None:
        pattern = r"step: +(\d+).*memory: +([\d.]+)GiB.*tps: ([\d,]+)"
        if line := re.search(pattern, record.getMessage()):
            rate = float(line[3].replace(",", ""))
            self.found.append((int(line[1]), record.created, float(line[2]) * 2**30, rate))


def main(settings: dict[str, Any]) -> None:
    os.environ.update(alone())
    shape, text = settings["model"], Path(settings["text"])
    options = {
        "job.dump_folder": text.parents[1] / "torchtitan",
        "model.name": "llama3",
        "model.flavor": "benchmark",
        "model.hf_assets_path": settings["tokenizer"],
        "training.dataset": "c4_test",  # its name for a local folder of JSON Lines
        "training.dataset_path": text.parent,
        "training.local_batch_size": settings["micro_batch"],
        "training.global_batch_size": settings["batch_size"],
        "training.seq_len": settings["seq_len"],
        "training.steps": settings["steps"],
        "activation_checkpoint.mode": "none",  # as in Headrace's row; its default recomputes half
        "lr_scheduler.warmup_steps": settings["warm_up"],
        "metrics.log_freq": settings["warm_up"],
        **({"model.converters": "quantize.linear.float8"} if settings["fp8"] else {}),
    }
    sys.argv[1:] = ["--compile.enable", *(f"--{key}={value}" for key, value in options.items())]
    # Only now: importing it reads the arguments.
    from torchtitan import train
    from torchtitan.models import llama3

    # Its MLP is 8/3 of the width, rounded up to a multiple of 256: 5,632 for 2,048.
    llama3.llama3_args["benchmark"] = llama3.TransformerModelArgs(
        dim=shape["width"],
        n_layers=shape["layers"],
        n_heads=shape["heads"],
        n_kv_heads=shape["kv_heads"],
        vocab_size=settings["vocabulary"],
    )
    train.init_logger()  # its `main` would do so again, and drop our handler
    train.init_logger = lambda: None
    train.logger.addHandler(steps := _Steps())
    train.main(train.Trainer)
    steady = [found for found in steps.found if found[0] > settings["warm_up"]]
    result = {
        "tokens_per_s": statistics.harmonic_mean([rate for *_, rate in steady]),
        "first_step_s": steps.found[0][1] - psutil.Process().create_time(),
        "peak_gb": max(memory for _, _, memory, _ in steady) / 1e9,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
