"""Everything that the workers are told for one attempt."""

from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property

import xxhash

from headrace.models.zoo import ModelSpec
from headrace.pipeline.config.recipe import Recipe
from headrace.pipeline.data.heldout import HeldOut
from headrace.pipeline.data.state import CursorState
from headrace.pipeline.data.tokenizers import Tokenizer
from headrace.pipeline.store.run import BranchPoint
from headrace.pipeline.train.layout import Layout
from headrace.pipeline.train.length import learning_rate
from headrace.pipeline.train.skipped_batches import SkippedBatches


@dataclass(frozen=True)
class FailureHistory:
    """How often the run has lost steps, and in how many seconds of running."""

    count: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class AttemptConfig:
    recipe: Recipe
    run_url: str
    attempt_id: str
    layout: Layout
    spec: ModelSpec
    tokenizer: Tokenizer
    heldout: list[HeldOut] = field(default_factory=list)
    skipped_batches: SkippedBatches = field(default_factory=dict)
    checkpoint: tuple[str, int] | None = None
    """The run and step to continue: this run's, or for a new branch its parent's."""
    cursor: CursorState | None = None
    """The data stream's position at that step."""
    init_from: str | None = None
    """With no checkpoint, the pinned model to take weights from."""
    failure_history: FailureHistory = FailureHistory()
    parent: BranchPoint | None = None

    def lr_at(self, step: int) -> float:
        return learning_rate(self.recipe, self.parent, step)

    @property
    def step(self) -> int:
        """The step that the attempt starts after."""
        return self.checkpoint[1] if self.checkpoint else 0

    @property
    def collective_timeout(self) -> timedelta:
        """Longer than the watchdog's and the outage's limits, whose errors name the cause."""
        limits = self.recipe.checkpoint.outage_seconds + self.recipe.cluster.stall_seconds
        return timedelta(seconds=limits + 1800)

    @cached_property
    def eval_rows(self) -> str:
        """A hash of the held-out rows."""
        digest = xxhash.xxh3_64()
        for heldout in self.heldout:
            digest.update(heldout.rows.tokens.tobytes() + heldout.rows.trained.tobytes())
        return digest.hexdigest()

    @property
    def saves_in_emergency(self) -> bool:
        """Whether the other ranks hold all that a failed one did, and can save it alone.

        Tensor ranks exchange columns to save, and without `verify_every` copies may differ.
        """
        layout = self.layout
        has_copies = layout.replicas > 1 or (layout.zero == 0 and layout.shard_size > 1)
        saves_alone = layout.tensor_parallel == 1 and layout.device != "xla"
        return has_copies and saves_alone and self.recipe.cluster.verify_every > 0

    @property
    def is_new_branch(self) -> bool:
        return self.checkpoint is not None and self.checkpoint[0] != self.run_url
