"""The recipe's `data` and `eval` sections."""

from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, field_validator, model_validator

from headrace.common.plugins import is_reference
from headrace.pipeline.config.fields import Count, Section, Whole
from headrace.pipeline.config.template import parse_template
from headrace.pipeline.config.where import parse_where

SOURCE_KINDS = {
    "path": (),
    "dataset": ("subset", "split", "revision"),
    "builtin": (),
    "synthetic": (),
}
"""A source has one of these keys, and may have those that go with it. An override that sets one
drops the others, so `data.sources.0.path=...` points a built-in recipe at local files."""

RESUMABLE_KEYS = (
    "data.actors",
    "data.max_record_bytes",
    "data.sources.*.name",
    "data.sources.*.max_malformed",
    "data.sources.*.invalid_text",
)
"""Keys that only decide whether the run goes on, never what a batch holds."""

CURATION_KEYS = ("where", "text", "transform", "drop", "fim")

DATATROVE_FILTERS = {
    "gopher_quality": "GopherQualityFilter",
    "gopher_repetition": "GopherRepetitionFilter",
    "c4_quality": "C4QualityFilter",
    "c4_paragraph": "C4ParagraphFilter",
    "fineweb_quality": "FineWebQualityFilter",
}
"""Short names for `transform`, and their classes in `datatrove.pipeline.filters`."""

FileType = Literal[
    "text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "wet", "tokens", "zip", "tar"
]
Text = Annotated[str, Field(min_length=1)]
Weight = Annotated[float, Field(ge=0)]
EndOfText = Annotated[
    Whole | Literal["auto"] | None,
    BeforeValidator(lambda value: None if value is False or value in ("none", "off") else value),
]


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_entries(value: object) -> object:
    """One entry may stand for a list of one, and null for none."""
    return [] if value is None else [value] if isinstance(value, str | dict) else value


class Source(Section):
    """One entry of `data.sources` or `eval.sources`. It needs one of `path`, `dataset`, `builtin`
    and `synthetic`."""

    path: Text | list[Text] | None = None
    """A file, folder or glob, or a list of them, on a disk or under `s3://`, `gs://` or `hf://`.
    `https://` URLs name single files. `{py,md}` and `{000..127}` expand as in a shell."""
    exclude: Annotated[list[Text], BeforeValidator(_as_list)] = []
    """Globs for files and folders to skip, at any depth and inside archives. Start one with `/` to
    match only at the top of `path`."""
    dataset: Annotated[str, Field(min_length=1)] | None = None
    """A dataset on the Hugging Face hub."""
    subset: str | None = None
    """The dataset's configuration name. Null uses its default."""
    split: str | None = None
    """The split of a dataset or of a `save_to_disk` folder. Null is `train`."""
    revision: str | None = None
    """The dataset's branch, tag or commit. The commit is pinned when the run starts."""
    builtin: Literal["python-source", "python-reference"] | None = None
    """A corpus that needs no download: `python-source` is the standard library's code, and
    `python-reference` is the language reference."""
    synthetic: bool = False
    """Generate random token ids, for benchmarks."""
    name: str | None = None
    """The source's name in reports. Null derives it from the path or dataset."""
    weight: Weight = 1.0
    """This source's share of the tokens that are trained on, relative to the other weights."""
    format: Literal["text", "chat"] = "text"
    """`chat` reads conversations, or prompts with replies, and trains on the replies only."""
    column: str | None = None
    """The field that holds a record's text, token ids or messages. Null is `text`, or for a chat, a
    common name such as `messages`."""
    prompt: str | None = None
    """For a chat stored in two fields: the one that holds the prompt. Null looks for common
    names."""
    reply: str | None = None
    """The field that holds the reply to `prompt`."""
    where: Text | None = None
    """Keep only the records that meet this condition, such as `score >= 3 and lang == 'en'`."""
    text: Text | None = None
    """A template that builds the text from a record's fields, such as `"{title}: {body}"`."""
    transform: list[dict[str, JsonValue]] = []
    """Functions that edit, split or drop records. Each is `module:function`, a datatrove filter
    such as `gopher_quality`, or `{function: NAME, option: value}`."""
    drop: Text | None = None
    """The folder that `headrace dedup` wrote. The duplicates that it lists are dropped."""
    fim: float = Field(default=0, ge=0, le=1)
    """The share of the documents that are rearranged for fill-in-the-middle."""
    special_tokens: Literal["text", "parse"] = "text"
    """Whether a string such as `<|endoftext|>` in the data is ordinary `text`, or becomes the
    control token (`parse`). Use `parse` only for data that you trust."""
    eot: EndOfText = "auto"
    """The token id that ends each document. `auto` is the tokenizer's end-of-text. Null or false
    appends nothing."""
    file_type: FileType | None = None
    """Read every file as this format, such as `text`, `jsonl` or `tokens`. Null uses each file's
    extension."""
    dtype: Literal["uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64"] | None = None
    """The integer type of token files that have no header, such as `uint16`. Null guesses it."""
    document: Literal["file", "paragraph", "line"] = "file"
    """How to split a text file into documents: `file`, `paragraph` (at blank lines) or `line`."""
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """The field separator of CSV and TSV files. Null detects it from the header."""
    quoted: bool = True
    """False makes `"` an ordinary character in CSV and TSV."""
    max_malformed: float = Field(default=0, ge=0, lt=1)
    """Skip and count malformed records, up to this share of the records read so far. Beyond it, the
    run stops."""
    invalid_text: Literal["replace", "refuse"] = "replace"
    """What to do with invalid UTF-8 and lone surrogates: `replace` them with U+FFFD, or `refuse`
    them."""

    @property
    def paths(self) -> list[str]:
        return [self.path] if isinstance(self.path, str) else self.path or []

    @property
    def reads_fields(self) -> bool:
        """Whether it needs more of a record than its text."""
        return bool(self.where or self.text or self.transform)

    @property
    def named_fields(self) -> tuple[str, ...]:
        """The fields that `where` and `text` read."""
        in_where = parse_where(self.where).fields if self.where else ()
        in_text = parse_template(self.text).fields if self.text else ()
        return tuple(dict.fromkeys(in_where + in_text))

    @field_validator("where")
    @classmethod
    def _is_a_condition(cls, where: str | None) -> str | None:
        if where is not None:
            parse_where(where)
        return where

    @field_validator("text", mode="before")
    @classmethod
    def _is_a_template(cls, text: object) -> object:
        if isinstance(text, dict):
            raise ValueError('YAML reads braces as a mapping. Put the template in "quotes"')
        if isinstance(text, str | int | float):
            parse_template(str(text))
        return text

    @field_validator("transform", mode="before")
    @classmethod
    def _names_functions(cls, value: object) -> object:
        entries = _as_entries(value)
        return list(map(_transform, entries)) if isinstance(entries, list | tuple) else entries

    @model_validator(mode="after")
    def _can_be_curated(self) -> Self:
        for key in CURATION_KEYS:
            if getattr(self, key) and (self.synthetic or self.file_type == "tokens"):
                raise ValueError(f"{key} needs records, and this source has only token ids")
            if getattr(self, key) and key in ("text", "fim") and self.format == "chat":
                raise ValueError(f"{key} does not go with format: chat")
        if self.text and self.column:
            raise ValueError("give text or column, not both")
        if self.fim and self.special_tokens == "parse":
            raise ValueError("fim does not go with special_tokens: parse, as it could cut a token")
        return self

    @model_validator(mode="after")
    def _is_one_thing(self) -> Self:
        kinds = [kind for kind in SOURCE_KINDS if getattr(self, kind)]
        kinds += ["task"] if getattr(self, "task", None) else []
        if len(kinds) != 1:
            found = f", not {' and '.join(kinds)}" if kinds else ""
            raise ValueError(f"give one of {', '.join(SOURCE_KINDS)}{found}")
        for key in ("subset", "revision"):
            if getattr(self, key) and not self.dataset:
                raise ValueError(f"{key} goes with dataset, not with {kinds[0]}")
        if self.builtin or self.synthetic:
            for key in ("split", "column", "file_type", "exclude", "dtype"):
                if getattr(self, key):
                    raise ValueError(f"{key} does not go with {kinds[0]}")
            if self.format == "chat":
                raise ValueError(f"a {kinds[0]} source holds no conversations")
        return self

    @model_validator(mode="after")
    def _has_keys_of_its_format(self) -> Self:
        if (self.prompt or self.reply) and self.format != "chat":
            raise ValueError("prompt and reply go with format: chat")
        if bool(self.prompt) != bool(self.reply) or (self.prompt and self.column):
            raise ValueError("give both prompt and reply, or give column")
        if self.format == "chat" and self.eot != "auto":
            raise ValueError("eot does not go with format: chat, whose template closes each reply")
        return self


def _transform(entry: object) -> dict[str, object]:
    """`class` may stand for `function`, as it does among `callbacks`."""
    options = dict(entry) if isinstance(entry, dict) else {"function": entry}
    name = options.pop("function" if "function" in options else "class", None)
    if not isinstance(name, str) or not (name in DATATROVE_FILTERS or is_reference(name)):
        raise ValueError(
            f"each should be module:function, one of {', '.join(DATATROVE_FILTERS)}, "
            "or {function: NAME, option: value}"
        )
    return {"function": name, **options}


class TestSet(Source):
    """A source or an lm-eval task, whose items are kept out of the training data."""

    task: Text | None = None
    """An lm-eval task: its YAML file, or its name."""

    @model_validator(mode="before")
    @classmethod
    def _from_a_path(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        return {"task" if value.lower().endswith((".yaml", ".yml")) else "path": value}

    @model_validator(mode="after")
    def _has_no_unused_keys(self) -> Self:
        keys = type(self).model_fields
        unused = (
            keys.keys() - {"task", "name"} if self.task else {"synthetic", "weight", "fim", "drop"}
        )
        for key in sorted(unused):
            if getattr(self, key) != keys[key].default:
                raise ValueError(f"{key} does not go with {'task' if self.task else 'a test set'}")
        return self


class Mixture(Section):
    """New weights from a given step on."""

    step: Count
    """The first step with these weights."""
    weights: list[Weight]
    """One weight for each source, in order. 0 pauses a source."""


class DataConfig(Section):
    """The training data, and how it is tokenized and packed."""

    sources: list[Source] = Field(min_length=1)
    """The corpora to mix. Their keys are under [A source](#a-source)."""
    mixtures: list[Mixture] = []
    """New source weights from given steps on, for annealing or a curriculum."""
    decontaminate: Annotated[list[TestSet], BeforeValidator(_as_entries)] = []
    """Test sets to keep out of training: paths, sources, lm-eval task files or `{task: NAME}`. A
    document is dropped if it shares 13 consecutive words with a test item, or contains the whole of
    a shorter item."""
    tokenizer: Annotated[str, Field(min_length=1)] | None = None
    """`bytes`, a tiktoken name, a hub id, a folder or bucket, a `tokenizer.json`, a SentencePiece
    model, or `ids:N` for sources that are already ids below N. Null is the tokenizer of `init_from`
    or `branch_from`, or else `gpt2`."""
    chat_template: Annotated[str, Field(min_length=1)] = "auto"
    """`builtin`, or the path of a Jinja file. `auto` is the tokenizer's own template, or the
    built-in one if it has none."""
    seq_len: Count = 1024
    """The sequence length, in tokens. One training sequence is called a row."""
    actors: Count | Literal["auto"] = "auto"
    """The number of tokenizer processes."""
    epochs: Count | None = None
    """A limit on the passes over each source. If the data runs out, the run ends before its
    learning-rate schedule does. To set the length in epochs, use `train.epochs`."""
    mask_documents: bool = False
    """Stop attention at document boundaries, and restart positions there. Chat sources turn this
    on."""
    block_bytes: Annotated[Count, Field(ge=256, le=2**30)] = 4_000_000
    """How much text is shuffled and packed together. Larger blocks mix better, and smaller ones
    give the first batch sooner."""
    open_files: Annotated[Count, Field(le=256)] = 8
    """How many files, or parts of files, are mixed in one block."""
    max_record_bytes: Annotated[Count, Field(le=2**31 - 1)] = 256_000_000
    """A record larger than this stops the run."""

    @model_validator(mode="after")
    def _has_usable_weights(self) -> Self:
        for mixture in self.mixtures:
            if len(mixture.weights) != len(self.sources):
                raise ValueError(
                    f"the mixture at step {mixture.step} has {len(mixture.weights)} weights "
                    f"for {len(self.sources)} sources"
                )
        if any(a.step >= b.step for a, b in pairwise(self.mixtures)):
            raise ValueError("mixtures should be in order of step, one for a step")
        for step in (1, *(mixture.step for mixture in self.mixtures)):
            if not any(self.weights_at(step)):
                raise ValueError(f"every source's weight is 0 at step {step}")
        return self

    def weights_at(self, step: int) -> list[float]:
        for mixture in reversed(self.mixtures):
            if mixture.step <= step:
                return list(mixture.weights)
        return [source.weight for source in self.sources]

    @property
    def slice_bytes(self) -> int:
        """How much of one file goes into a block at a time."""
        return max(1, self.block_bytes // self.open_files)

    @property
    def masks_attention(self) -> bool:
        return self.mask_documents or any(source.format == "chat" for source in self.sources)


class EvalConfig(Section):
    """Held-out loss and benchmark tasks during training."""

    every: Whole = 250
    """Evaluate every this many steps, and at the last. 0 is off."""
    at: list[Count] = []
    """Also evaluate at these steps."""
    at_start: bool = False
    """Also evaluate before the first step, as a baseline. It applies to `tasks` too."""
    sources: list[Source] = []
    """Validation corpora, with the same keys as a training source."""
    holdout: float = Field(default=0, ge=0, lt=1)
    """The share of each training source's documents to hold out for validation. A hash of the text
    chooses them."""
    max_tokens: Count = 2_000_000
    """The most tokens to score in one evaluation, divided equally among the held-out sets."""
    tasks: Annotated[list[Text], BeforeValidator(_as_list)] = []
    """lm-eval task names or YAML files. Checkpoints are scored on them in the background."""
    tasks_every: Whole = 0
    """Save a checkpoint and score it on `tasks` every this many steps, and at the last. 0 scores
    every checkpoint that is saved."""
    tasks_limit: Count | None = None
    """The most examples from each task."""

    @model_validator(mode="after")
    def _has_something_to_score(self) -> Self:
        if self.at_start and not (self.sources or self.holdout or self.tasks):
            raise ValueError("at_start needs sources, holdout or tasks")
        return self
