"""`headrace metrics`."""

import csv
import json
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from headrace.pipeline.cli.arguments import Run
from headrace.pipeline.errors import UserError
from headrace.pipeline.terminal import visible

if TYPE_CHECKING:
    from headrace.pipeline.store.run import RunFolder


def command(
    run: Run,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, with a header.")] = False,
    plot: Annotated[bool, typer.Option("--plot", help="Plot the loss, or each --field.")] = False,
    field: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help="Only these fields, such as lr,grad_norm."),
    ] = None,
    allow_gaps: Annotated[
        bool, typer.Option("--allow-gaps", help="Exit with 0 even if some steps' records are lost.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON lines: the default.")] = False,
) -> None:
    """Print or plot a run's metrics.

    By default it prints one JSON line for each step. Steps that a crash or a rollback undid are
    left out.

    Example: headrace metrics runs/demo --plot
    """
    from headrace.pipeline.store.run import RunFolder

    if as_csv + plot + as_json > 1:
        raise UserError("Give one of --csv, --plot and --json.")
    folder = RunFolder.existing(run)
    chosen = [name.strip() for listed in field or [] for name in listed.split(",") if name.strip()]
    if plot:
        _plot(folder, chosen, allow_gaps)
    elif as_csv:
        columns = _columns(folder, chosen)
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(map(visible, columns))
        writer.writerows(map(line.get, columns) for line in _flat_lines(folder, allow_gaps))
    elif chosen:
        columns = _columns(folder, chosen)
        for line in _flat_lines(folder, allow_gaps):
            print(json.dumps({name: line[name] for name in columns if name in line}))
    else:
        for line in folder.metrics(allow_gaps):
            print(json.dumps(line))


def _flat_lines(run: "RunFolder", allow_gaps: bool) -> Iterator[dict[str, Any]]:
    """Nested fields get dotted names, such as `eval.wiki.loss`."""
    from headrace.pipeline.config.compare import flatten

    return (dict(flatten(line)) for line in run.metrics(allow_gaps))


def _columns(run: "RunFolder", chosen: list[str]) -> list[str]:
    """Takes a pass over the journal of its own, since any step may add a field."""
    known = dict.fromkeys(name for line in _flat_lines(run, allow_gaps=True) for name in line)
    _refuse_unknown(chosen, known)
    return list(dict.fromkeys(["step", *(chosen or known)]))


def _refuse_unknown(chosen: list[str], known: Collection[str]) -> None:
    for name in chosen:
        if known and name not in known:
            raise UserError(f"--field: the run has no {name}. It has: {', '.join(known)}.")


def _plot(run: "RunFolder", chosen: list[str], allow_gaps: bool) -> None:
    from headrace.pipeline.tracking.summary import Curve
    from headrace.pipeline.tracking.terminal_plot import plot_curves

    curves: defaultdict[str, Curve] = defaultdict(Curve)
    wanted = {*chosen} or {"loss", "eval_loss"}
    for line in _flat_lines(run, allow_gaps):
        for name, value in line.items():
            if isinstance(value, int | float):
                curves[name].add(line["step"], value if name in wanted else None)
    _refuse_unknown(chosen, curves)
    if not chosen:
        named = {"training": curves["loss"].points, "held-out": curves["eval_loss"].points}
        print(plot_curves({k: points for k, points in named.items() if points}, "Loss by step"))
    for name in chosen:
        print(plot_curves({name: curves[name].points}, f"{name} by step"))
