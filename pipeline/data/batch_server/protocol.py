"""What the batch server, the read task and the pool's actors must agree on."""

import traceback
from typing import Literal, NamedTuple

import ray

from headrace.pipeline.data.blocks import Block
from headrace.pipeline.data.state import SourceCursorState
from headrace.pipeline.errors import RunError, UserError
from headrace.pipeline.secrets import redact

MAX_TRIES = 3
"""How often a process may die on one block before the block's input is blamed."""

Stage = Literal["reader", "pool"]
PoolResult = list[Block] | Exception


class Setup(NamedTuple):
    """What each data process takes from the driver."""

    environment: dict[str, str]
    working_directory: str  # a transform's module and the files that it opens are looked for there
    pickled_spec: bytes


class Seek(NamedTuple):
    """Tells the reader that a source's next block is the one at `start`, and has this number."""

    source: int
    number: int
    start: SourceCursorState


Request = int | Seek
"""A number asks for that source's next block."""


class Footprint(NamedTuple):
    nodes: set[str]
    """Those that run any of the pipeline's processes."""
    cpus: dict[str, int]
    """By node, how many the pool holds."""


def picklable(error: Exception) -> Exception:
    """The error as a plain type, which any process can unpickle."""
    if isinstance(error, UserError | RunError):
        return (UserError if isinstance(error, UserError) else RunError)(str(error))
    return RuntimeError(redact("".join(traceback.format_exception(error))))


def nodes_with_cpus() -> dict[str, str]:
    """A label selector for processes that ask Ray for no CPU. It keeps them off nodes that have
    none, such as a head node."""
    alive = [node for node in ray.nodes() if node["Alive"]]
    idle = [node["NodeID"] for node in alive if not node["Resources"].get("CPU")]
    return {"ray.io/node-id": f"!in({','.join(idle)})"} if 0 < len(idle) < len(alive) else {}
