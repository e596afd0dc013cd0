"""The recipe's `data` and `eval` sections."""

from typing import Literal

from pydantic import Field

from pipeline.config.fields import Count, Section, Whole

SOURCE_KINDS = {"path": (), "dataset": ("subset", "split", "revision"), "builtin": ()}
"""A source has one of these keys, and may have those that go with it. An override that sets one
drops the others, so `data.sources.0.path=...` points a built-in recipe at local files."""


class Source(Section):
    """One corpus."""

    path: str | None = None
    """A file, folder, glob or URL."""
    builtin: Literal["python-source", "python-reference"] | None = None
    """Text that every machine has."""
    column: str = "text"
    """The field that holds a record's text."""
    weight: float = Field(default=1.0, gt=0)
    """This source's share of the target tokens, relative to the others."""


class DataConfig(Section):
    """What is trained on."""

    sources: list[Source] = Field(min_length=1)
    """The corpora to mix."""
    tokenizer: str | None = None
    """`bytes`, a tiktoken name, a hub id or a folder. Null is the tokenizer of `init_from` or
    `branch_from`, or else `gpt2`."""
    seq_len: Count = 1024
    """Tokens in a row."""
    actors: Count | Literal["auto"] = "auto"
    """Tokenizer processes."""
    epochs: Count | None = None
    """Passes over each source. Null repeats the data until `train.steps`."""
    mask_documents: bool = False
    """Keep attention and positions inside each document."""

    @property
    def masks_attention(self) -> bool:
        return self.mask_documents


class EvalConfig(Section):
    """Held-out loss during training."""

    every: Whole = 250
    """Evaluate every this many steps, and at the last. 0 is off."""
    sources: list[Source] = []
    """Held-out corpora."""
    holdout: float = Field(default=0, ge=0, lt=1)
    """The share of the training documents that is held out."""
    max_tokens: Count = 2_000_000
    """The most tokens to score."""
