"""Environment variables that a GPU worker must have before it starts."""

import os
from collections.abc import Mapping

_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_ON_ERROR = "TORCH_NCCL_ASYNC_ERROR_HANDLING"

NCCL_NEVER_ABORTS = {_ON_ERROR: "3"}
"""torch's default, which ends the process. Under Ray Train's, NCCL first aborts the collective, and
the kernels that wait behind it then run on its partial result."""


def gpu_environment() -> dict[str, str]:
    """The driver's own settings for torch's allocator, or else expandable segments.

    Without those, a large model's memory fragments, and the allocator flushes its cache several
    times a step.
    """
    own = {name: os.environ[name] for name in _ALLOCATOR_VARIABLES if name in os.environ}
    return own or dict.fromkeys(_ALLOCATOR_VARIABLES, "expandable_segments:True")


def nccl_may_abort(environment: Mapping[str, str]) -> bool:
    blocks = any(name.endswith("NCCL_BLOCKING_WAIT") for name in environment)
    return blocks or environment.get(_ON_ERROR, "3") not in ("0", "3")
