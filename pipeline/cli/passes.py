"""`headrace dedup` and `headrace tokenizer`."""

import json
from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer

from headrace.pipeline.cli.arguments import Json, Overrides, RecipeName
from headrace.pipeline.errors import UserError
from headrace.pipeline.passes.results import (
    DEFAULT_SAMPLE_BYTES,
    DEFAULT_THRESHOLD,
    DedupResult,
    TokenizerResult,
)
from headrace.pipeline.terminal import visible

Out = Annotated[str, typer.Argument(metavar="OUT", help="A folder, s3://... or gs://...")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace what this command wrote to OUT before.")
]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show what Ray prints.")]


def dedup(
    recipe: RecipeName,
    out: Out,
    overrides: Overrides = None,
    threshold: Annotated[
        float, typer.Option(help="Minimum Jaccard similarity of word 5-grams for a duplicate.")
    ] = DEFAULT_THRESHOLD,
    exact: Annotated[bool, typer.Option("--exact", help="Find only exact copies.")] = False,
    overwrite: Overwrite = False,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Find exact and near-duplicate documents.

    Writes an index to OUT, and leaves the data unchanged. To skip the duplicates in training, set
    `drop: OUT` on each source.

    Example: headrace dedup my.yaml duplicates
    """
    _refuse_an_override(out)
    if exact and threshold != DEFAULT_THRESHOLD:
        raise UserError("--threshold is for near duplicates, which --exact leaves out.")
    from headrace.pipeline.config.load import load_recipe
    from headrace.pipeline.passes.cluster import ray_cluster
    from headrace.pipeline.passes.dedup import job

    result = job.dedup(
        load_recipe(recipe, overrides or []),
        out,
        partial(ray_cluster, verbose=verbose),
        threshold=None if exact else threshold,
        overwrite=overwrite,
    )
    print(json.dumps(asdict(result)) if as_json else visible(_dedup_summary(result, out)))


def tokenizer(
    recipe: RecipeName,
    out: Out,
    vocab: Annotated[
        int, typer.Option(metavar="N", help="Vocabulary size, including the special tokens.")
    ],
    overrides: Overrides = None,
    sample: Annotated[
        str, typer.Option(help="Maximum amount of text to train on.")
    ] = f"{DEFAULT_SAMPLE_BYTES / 1e9:g}GB",
    overwrite: Overwrite = False,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Train a byte-level BPE tokenizer.

    It samples the recipe's sources by their weights. To use the result, set data.tokenizer=OUT.

    Example: headrace tokenizer my.yaml my-tokenizer --vocab 32000
    """
    _refuse_an_override(out)
    from headrace.pipeline.config.load import load_recipe
    from headrace.pipeline.passes.cluster import ray_cluster
    from headrace.pipeline.passes.tokenizer import job

    result = job.train_tokenizer(
        load_recipe(recipe, overrides or []),
        out,
        partial(ray_cluster, verbose=verbose),
        vocab_size=vocab,
        sample_bytes=_in_bytes(sample),
        overwrite=overwrite,
    )
    print(json.dumps(asdict(result)) if as_json else visible(_tokenizer_summary(result, out)))


def _refuse_an_override(out: str) -> None:
    key, equals, _ = out.partition("=")
    if equals and "/" not in key:
        raise UserError(f"{out} is an override. Give OUT first, right after the recipe.")


def _in_bytes(size: str) -> int:
    from pydantic import ByteSize, TypeAdapter

    try:
        return int(TypeAdapter(ByteSize).validate_python(size))
    except ValueError:
        raise UserError(f"--sample: {size!r} is not a size such as 500MB or 2GB.") from None


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    ]


def _dedup_summary(result: DedupResult, out: str) -> str:
    rows = [["Source", "Documents", "Exact", "Near", "Dropped"]]
    for source in result.sources:
        counts = (f"{count:,}" for count in (source.documents, source.exact, source.near))
        rows.append([source.name, *counts, f"{source.duplicates / max(1, source.documents):.1%}"])
    lines = _table(rows) + [
        f"Of those in {source.name}, {count:,} repeat a document of {other}."
        for source in result.sources
        for other, count in source.duplicates_of.items()
        if other != source.name
    ]
    summary = f"{result.duplicates:,} of {result.documents:,} documents are duplicates."
    return "\n".join([*lines, f"{summary} To leave them out, give each source `drop: {out}`."])


def _tokenizer_summary(result: TokenizerResult, out: str) -> str:
    def rates(own: float, gpt2: float | None) -> list[str]:
        return [f"{own:.2f}", f"{gpt2:.2f}" if gpt2 else "-"]

    rows = [["Source", "Weight", "Sample", "Bytes per token", "GPT-2's", "Measured on"]]
    for s in result.sources:
        figures = rates(s.bytes_per_token, s.gpt2_bytes_per_token)
        side = "held-out text" if s.is_held_out else "the sample"
        rows.append([s.name, f"{s.weight:.0%}", f"{s.sample_bytes / 1e6:,.2f} MB", *figures, side])
    if len(result.sources) > 1:
        figures = rates(result.bytes_per_token, result.gpt2_bytes_per_token)
        rows.append(["The mixture", "", "", *figures, ""])
    runs_on = "the tokenizers library" if result.backend == "reference" else result.backend
    summary = (
        f"{result.vocab_size:,} tokens; runs on {runs_on}. To use it, set data.tokenizer={out}"
    )
    return "\n".join([*map(str.rstrip, _table(rows)), summary])
