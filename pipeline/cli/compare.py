"""`headrace compare`."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from headrace.pipeline.cli.arguments import Json
from headrace.pipeline.terminal import table

if TYPE_CHECKING:
    from headrace.pipeline.tracking.comparison import ComparedRun

_LONGEST_VALUE = 60
_CURVES = {"loss": "Training loss", "eval_loss": "Held-out loss"}


def command(
    runs: Annotated[list[str], typer.Argument(metavar="RUN RUN...", help="Two runs or more.")],
    by: Annotated[
        Literal["step", "tokens"], typer.Option(help="The x-axis of the curves.")
    ] = "step",
    as_json: Json = False,
) -> None:
    """Compare runs side by side.

    Shows the recipe keys that differ, each run's results, and their loss curves in one plot.

    Example: headrace compare runs/demo runs/wider
    """
    from headrace.pipeline.tracking.comparison import compare_runs
    from headrace.pipeline.tracking.terminal_plot import plot_curves

    found = compare_runs(runs, by)
    if as_json:
        print(json.dumps(found))
        return
    names = [run["name"] for run in found["runs"]]
    keys = [(key, *map(_value, values)) for key, values in found["differences"].items()]
    columns = range(len(names) + 1)
    print(table(("key", *names), keys, columns) if keys else "The recipes are the same.")
    print(f"\n{table(('result', *names), _results(found['runs']))}")
    for field, title in _CURVES.items():
        curves = {run["name"]: run["curves"][field] for run in found["runs"]}
        if any(curves.values()):
            print(f"\n{plot_curves(curves, f'{title} by {by}')}")


def _value(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    half = _LONGEST_VALUE // 2
    return text if len(text) <= _LONGEST_VALUE else f"{text[:half]}...{text[-half:]}"


def _results(runs: list["ComparedRun"]) -> Iterator[tuple[str, ...]]:
    def cells(run: "ComparedRun") -> dict[str, Any]:
        return {
            "state": run["state"],
            "step": f"{run['step']:,} / {run['total_steps']:,}",
            "parameters": run["parameters"],
            "tokens": run["tokens"],
            "training loss": run["loss"],
            "held-out loss": run["eval_loss"],
            "held-out loss, from step": run["eval_step"],
            **{
                f"{source}: {field.replace('_', ' ')}": value
                for source, scores in run["eval"].items()
                for field, value in scores.items()
            },
            **run["results"],
        }

    def text(value: Any) -> str:
        if isinstance(value, int | float):
            return f"{value:,}" if isinstance(value, int) else f"{value:.4f}"
        return value or "-"

    columns = [cells(run) for run in runs]
    for name in dict.fromkeys(name for column in columns for name in column):
        if any(column.get(name) is not None for column in columns):
            yield name, *(text(column.get(name)) for column in columns)
