"""Sizes a whole run from one number, the recipe's `size`."""

import math
from typing import Any

from pipeline.config.overrides import with_override

_HEAD_WIDTH = 64
_VOCABULARY = 50_304  # GPT-2's; another changes the length of the run a little, and nothing else
_TOKENS_A_PARAMETER = 20  # compute-optimal, after Hoffmann et al. 2022


def sized(keys: dict[str, Any]) -> dict[str, Any]:
    """Fills in those of the keys that `size` decides which the recipe leaves out."""
    size = keys.get("size")
    if not isinstance(size, int) or size < 1:
        return keys
    width = _HEAD_WIDTH * size
    tokens = _TOKENS_A_PARAMETER * (12 * size * width + _VOCABULARY) * width
    derived = {
        "model": {"layers": size, "width": width, "heads": size},
        # The best batch grows with the root of the run's length: 256 rows for 2.5B tokens.
        "train": {"tokens": tokens, "batch_size": 2 ** round(math.log2(tokens / 38_000) / 2)},
        # 8e-3 is Muon's best at width 128. Wider models want less.
        "optim": {"lr": float(f"{8e-3 * math.sqrt(128 / width):.2g}")},
    }
    for section, values in derived.items():
        given = keys.get(section) or {}
        for key, value in values.items():
            rivals = ("tokens", "steps") if key == "tokens" else (key,)
            if isinstance(given, dict) and all(given.get(rival) is None for rival in rivals):
                keys = with_override(keys, f"{section}.{key}", value)
    return keys
