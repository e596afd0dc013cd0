"""`headrace sweep`."""

import json
import shlex
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from headrace.pipeline.cli.arguments import (
    DEFAULT_RECIPE,
    Json,
    Overrides,
    RecipeName,
    split_recipe,
)
from headrace.pipeline.errors import RunError

if TYPE_CHECKING:
    from headrace.pipeline.sweep.results import SweepResult


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


def command(
    recipe: RecipeName = DEFAULT_RECIPE,
    overrides: Overrides = None,
    grid: Annotated[
        list[str] | None,
        _option("KEY=A,B", "Try these values. Repeat it to try every combination."),
    ] = None,
    random: Annotated[
        list[str] | None,
        _option("KEY=RANGE", "Draw from uniform(A,B), loguniform(A,B), integer(A,B) or A,B,C."),
    ] = None,
    draws: Annotated[int | None, _option("N", "How many --random draws. Default: 8.")] = None,
    seeds: Annotated[
        str | None, _option("N|A,B", "Repeat each setting with N seeds, or with the seeds listed.")
    ] = None,
    rungs: Annotated[
        str | None,
        _option("A,B", "Stop the worst settings early, at these steps or fractions of the run."),
    ] = None,
    keep: Annotated[
        float | None, _option("SHARE", "The fraction kept at each of --rungs. Default: 0.5.")
    ] = None,
    metric: Annotated[
        str | None,
        _option("NAME", "What to minimize: eval_loss, bits_per_byte, eval.SET.loss or loss."),
    ] = None,
    parallel: Annotated[
        int | None, _option("N", "Maximum trials at once. Default: as many as fit.")
    ] = None,
    no_share: Annotated[
        bool,
        typer.Option("--no-share", help="Do not let trials share their identical first steps."),
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Show what each trial prints.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Start or resume a hyperparameter sweep.

    Trains one run, called a trial, for each setting, and ranks them.

    Example: headrace sweep demo name=rates --grid optim.lr=1e-3,3e-3
    """
    from headrace.pipeline.config.parsing import parse_yaml
    from headrace.pipeline.sweep.config import parse_axes

    options = {
        "grid": parse_axes(grid) if grid else None,
        "random": parse_axes(random) if random else None,
        "seeds": seeds and parse_yaml(f"[{seeds}]" if "," in seeds else seeds, "--seeds"),
        "rungs": None if rungs is None else parse_yaml(f"[{rungs}]", "--rungs"),
        **{"draws": draws, "keep": keep, "metric": metric, "parallel": parallel},
        "share": False if no_share else None,
    }
    from headrace.pipeline.sweep.launch import run_sweep
    from headrace.pipeline.sweep.trials import plan_sweep

    outcome = run_sweep(plan_sweep(*split_recipe(recipe, overrides), options), verbose, as_json)
    print(json.dumps(outcome.result) if as_json else f"\n{readable(outcome.result)}")
    outcome.raise_if_stopped()
    if not any(trial["state"] == "finished" for trial in outcome.result["trials"]):
        raise RunError("No trial finished.")


def show(url: str, as_json: bool) -> None:
    """The table as it stands, for `headrace status`."""
    from headrace.pipeline.sweep.record import SweepFolder
    from headrace.pipeline.sweep.results import read_result

    result = read_result(SweepFolder(url))
    print(json.dumps(result) if as_json else readable(result))


def readable(result: "SweepResult") -> str:
    from headrace.pipeline.sweep.results import table_of
    from headrace.pipeline.sweep.space import describe
    from headrace.pipeline.terminal import table, visible

    header, rows = table_of(result)
    states = Counter(trial["state"] for trial in result["trials"])
    lines = [f"Trials: {', '.join(f'{count} {state}' for state, count in states.items())}"]
    for trial in result["trials"]:
        if cause := (trial["error"] or "").partition("\n")[0]:
            lines.append(f"  {trial['name']} {trial['state']}: {cause}")
    if best := result["best"]:
        lines += [f"Best: {describe(best['values'])}", f"Run: {_short(best['run'] or '')}"]
    lines += [f"Warning: {warning}" for warning in result["warnings"]]
    lines.append(f"Report and plots: headrace ui {shlex.quote(_short(result['sweep']))}")
    left = range(header.index("state") + 1)
    return f"{table(header, rows, left)}\n\n" + visible("\n".join(lines))


def _short(url: str) -> str:
    return str(Path(url).relative_to(Path.cwd())) if Path(url).is_relative_to(Path.cwd()) else url
