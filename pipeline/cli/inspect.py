"""`headrace inspect`."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

from headrace.pipeline.cli.arguments import Json, Overrides
from headrace.pipeline.errors import UserError

if TYPE_CHECKING:
    from headrace.pipeline.data.trace import TracedRow
    from headrace.pipeline.store.run import RunFolder


def command(
    target: Annotated[str, typer.Argument(metavar="RECIPE|RUN", help="A recipe, or a run.")],
    overrides: Overrides = None,
    step: Annotated[int, typer.Option(min=1, help="The first step to show.")] = 1,
    count: Annotated[int, typer.Option(min=1, help="How many steps to show.")] = 1,
    dropped: Annotated[
        bool, typer.Option("--dropped", help="Show filtered-out records instead, with the reason.")
    ] = False,
    examples: Annotated[
        int, typer.Option(min=1, help="With --dropped: records for each filter.")
    ] = 3,
    as_json: Json = False,
) -> None:
    """Show the text that a step trains on.

    Prints each sequence of the batch, the tokens that count in the loss, and the files and records
    that they came from.

    Example: headrace inspect demo --step 3
    """
    if dropped:
        if (step, count) != (1, 1):
            raise UserError("--dropped goes with --examples, not with --step or --count.")
        _show_dropped(target, overrides or [], examples, as_json)
        return
    from headrace.pipeline.data.trace import trace_rows
    from headrace.pipeline.train.replay import run_named, stream_near

    stream, cursor = stream_near(target, overrides or [], step)
    rows = trace_rows(stream, cursor, step, count)
    if run := run_named(target):
        rows = _checked_against(run, rows)
    if as_json:
        for row in rows:
            print(json.dumps(row))
        return
    from rich.console import Console

    from headrace.pipeline.cli.rows_view import show_rows

    show_rows(Console(), rows, stream.tokenizer)


def _show_dropped(target: str, overrides: list[str], examples: int, as_json: bool) -> None:
    from rich.console import Console

    from headrace.pipeline.cli.rows_view import show_dropped
    from headrace.pipeline.data.dropped import dropped_sample
    from headrace.pipeline.train.replay import unchecked_stream

    stream = unchecked_stream(target, overrides)
    for source in range(len(stream.inputs.sources)):
        sample = dropped_sample(stream, source, examples)
        if as_json:
            for example in sample.examples:
                print(json.dumps(example))
        else:
            show_dropped(Console(), sample)


def _checked_against(run: "RunFolder", rows: Iterable["TracedRow"]) -> Iterator["TracedRow"]:
    from headrace.pipeline.train.driver.corrections import recorded_batch_hash

    for (step, batch_hash), batch in groupby(rows, lambda row: (row["step"], row["batch_hash"])):
        recorded = recorded_batch_hash(run, step)
        if recorded not in (None, batch_hash):
            typer.echo(
                f"These are not the rows that step {step} trained on: they no longer match its "
                f"batch_hash ({recorded}, now {batch_hash}). This version of Headrace reads the "
                "data differently, or a file has been edited.",
                err=True,
            )
        for row in batch:
            if recorded is not None:
                row["matches_run"] = recorded == batch_hash
            yield row
