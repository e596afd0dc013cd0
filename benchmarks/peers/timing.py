"""Times a peer's steps. Its tokens are prepared beforehand and wait on the device."""

import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

Batches = Iterator[tuple[Tensor, Tensor]]


def time_steps(settings: dict[str, Any], step: Callable[[Batches], Tensor]) -> None:
    device, seq_len = settings["device"], settings["seq_len"]
    tokens = torch.from_numpy(np.load(settings["tokens"])).to(device, torch.int64)
    window = torch.arange(seq_len + 1, device=device)

    def batches() -> Batches:
        for _ in range(settings["batch_size"] // settings["micro_batch"]):
            starts = torch.randint(
                len(tokens) - seq_len, (settings["micro_batch"], 1), device=device
            )
            rows = tokens[starts + window]
            yield rows[:, :-1].contiguous(), rows[:, 1:].contiguous()

    marks = {}
    for number in range(1, settings["steps"] + 1):
        loss = step(batches())
        if number in (1, settings["warm_up"], settings["steps"]):
            loss.item()  # only here does the host wait for the device
            marks[number] = time.time()
    measured = (settings["steps"] - settings["warm_up"]) * settings["batch_size"] * seq_len
    result = {
        "tokens_per_s": measured / (marks[settings["steps"]] - marks[settings["warm_up"]]),
        "first_step_s": marks[1] - psutil.Process().create_time(),
        "peak_gb": torch.cuda.max_memory_allocated() / 1e9 if device == "cuda" else None,
    }
    print(json.dumps(result))
