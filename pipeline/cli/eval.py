"""`headrace eval`."""

import contextlib
import json
import math
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

import typer

from headrace.pipeline.cli.arguments import (
    Device,
    Json,
    Model,
    OtherTokenizer,
    Precision,
    SpecialTokens,
)
from headrace.pipeline.errors import UserError
from headrace.pipeline.terminal import table

if TYPE_CHECKING:
    from headrace.pipeline.evaluate.evaluation import EvalReport


def command(
    model: Model,
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="A file, folder, glob or URL to score. Repeatable."),
    ] = None,
    column: Annotated[str | None, typer.Option(help="The field that holds the text.")] = None,
    file_type: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="Read files as text, jsonl and so on. Default: by name."),
    ] = None,
    document: Annotated[
        Literal["file", "paragraph", "line"],
        typer.Option(help="How to split a plain text file into documents."),
    ] = "file",
    chat: Annotated[
        bool, typer.Option("--chat", help="Score only the replies in chat data.")
    ] = False,
    special_tokens: SpecialTokens = "text",
    mask_documents: Annotated[
        bool | None, typer.Option(help="Mask attention between documents. Default: as in training.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="Maximum tokens to score from each --data.")
    ] = None,
    tasks: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help="lm-eval task names or YAML files, comma-separated."),
    ] = None,
    task_folder: Annotated[
        str | None, typer.Option(help="A folder of your own lm-eval task files.")
    ] = None,
    shots: Annotated[
        int | None, typer.Option(min=0, help="The number of few-shot examples.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Maximum examples to score from each task.")
    ] = None,
    seq_len: Annotated[
        int | None,
        typer.Option(min=1, help="Sequence length. Default: the run's, or the model's context."),
    ] = None,
    batch_tokens: Annotated[int, typer.Option(min=1, help="Tokens in one forward pass.")] = 4096,
    device: Device = "auto",
    precision: Precision = "fp32",
    tokenizer: OtherTokenizer = None,
    record: Annotated[bool, typer.Option(help="Save the scores in the run and in MLflow.")] = True,
    as_json: Json = False,
) -> None:
    """Score a model on text or on lm-eval tasks.

    Give --data, --tasks or both. RUN@all as the model scores every kept checkpoint of a run.

    Example: headrace eval runs/demo --data README.md
    """
    names = [name.strip() for listed in tasks or [] for name in listed.split(",") if name.strip()]
    if not data and not names:
        raise UserError("Say what to score: --data PATH, --tasks NAME, or both.")
    if "" in (data or []):
        raise UserError("--data: the path is empty.")
    from headrace.pipeline.config.data import FileType, Source

    if file_type not in (None, *get_args(FileType)):
        raise UserError(f"--file-type: {file_type!r} is none of {', '.join(get_args(FileType))}.")
    from headrace.pipeline.evaluate.evaluation import (
        EvalRequest,
        evaluate,
        evaluate_all,
        record_scores,
        send_scores,
    )
    from headrace.pipeline.loading.saved_model import RunCheckpoint, SavedModel, open_model
    from headrace.pipeline.store.run import RunFolder

    keys = {"column": column, "document": document, "special_tokens": special_tokens}
    keys |= {"file_type": file_type, "format": "chat" if chat else "text"}
    request = EvalRequest(
        sources=[Source.model_validate({"path": path, **keys}) for path in data or []],
        mask_documents=mask_documents,
        max_tokens=max_tokens,
        tasks=names,
        task_folder=task_folder,
        shots=shots,
        limit=limit,
        seq_len=seq_len,
        batch_tokens=batch_tokens,
        device=device,
        precision=precision,
        tokenizer=tokenizer,
    )
    is_all = model.endswith("@all") and not Path(model).exists()
    reports, run = [], None
    with contextlib.redirect_stdout(sys.stderr):  # a task's own code may print
        scored: Iterable[tuple[SavedModel, EvalReport]]
        if is_all:
            scored = evaluate_all(RunFolder.existing(model.removesuffix("@all")), request)
        else:
            scored = [(saved := open_model(model), evaluate(saved, request))]
        for saved, report in scored:
            reports.append(report)
            if record and isinstance(saved, RunCheckpoint):
                if problem := record_scores(saved, report):
                    print(problem)
                else:
                    run = saved.run
    if as_json:
        print(json.dumps(reports if is_all else reports[0]), flush=True)
    elif is_all:
        _show_by_step(reports)
    else:
        _show(reports[0])
    if run:
        with contextlib.redirect_stdout(sys.stderr):
            if problem := send_scores(run):
                print(problem)


def _show_by_step(reports: Sequence["EvalReport"]) -> None:
    def scores(report: "EvalReport") -> dict[str, float]:
        losses = {f"{name} loss": s["loss"] for name, s in report.get("sources", {}).items()}
        tasks = report.get("tasks", {}).items()
        return losses | {
            f"{t} {k}": v for t, own in tasks for k, v in own.items() if "stderr" not in k
        }

    columns = list(dict.fromkeys(name for report in reports for name in scores(report)))
    rows = [
        (f"{report['step']:,}", *(f"{scores(report).get(name, math.nan):.4f}" for name in columns))
        for report in reports
    ]
    print(table(("step", *columns), rows, left=()), flush=True)


def _show(report: "EvalReport") -> None:
    print(report["model"])
    if sources := report.get("sources"):
        scores: list[tuple[str, Any]] = [
            *sources.items(),
            *([("all", report)] if len(sources) > 1 else []),
        ]
        rows = [
            (
                name,
                f"{score['loss']:.4f}",
                f"{score['perplexity']:.5g}",
                "" if score["bits_per_byte"] is None else f"{score['bits_per_byte']:.4f}",
                f"{score['tokens']:,}",
            )
            for name, score in scores
        ]
        _table(("source", "loss", "perplexity", "bits per byte", "tokens"), rows)
    if tasks := report.get("tasks"):
        lines = [(task, name, f"{x:.4f}") for task in tasks for name, x in tasks[task].items()]
        _table(("task", "metric", "value"), lines)


def _table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> None:
    print(f"\n{table(header, rows)}", flush=True)
