"""`headrace scaling`."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from headrace.pipeline.cli.arguments import Json
from headrace.pipeline.errors import UserError

if TYPE_CHECKING:
    from headrace.pipeline.scaling.analysis import Fit, Prediction


def command(
    runs: Annotated[
        list[str],
        typer.Argument(metavar="SWEEP_OR_RUNS...", help="Sweeps, runs, or folders of runs."),
    ],
    flops: Annotated[
        list[float] | None,
        typer.Option(metavar="N", help="A compute budget in FLOPs, such as 1e20."),
    ] = None,
    gpu_hours: Annotated[
        list[float] | None, typer.Option(metavar="N", help="A compute budget in GPU-hours.")
    ] = None,
    tflops: Annotated[
        float | None,
        typer.Option(metavar="N", help="One GPU's real TFLOP/s. Default: the largest run's."),
    ] = None,
    predict: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PARAMETERS,TOKENS", help="Predict this run's loss, such as 124M,2.5B."
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the last prediction's recipe here.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Plot the fit to a .png, .svg or .pdf.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Fit a scaling law to your runs.

    Fits loss against parameters and tokens, and gives the recipe of the best run for a budget.

    Example: headrace scaling runs/sizes --flops 1e20 --out next.yaml
    """
    from headrace.pipeline.config.parsing import dump_yaml
    from headrace.pipeline.scaling.analysis import analyse
    from headrace.pipeline.scaling.plot import save_plot
    from headrace.pipeline.terminal import visible

    if plot and plot.suffix not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot: {plot} should end in .png, .svg or .pdf.")
    result = analyse(runs, flops or [], gpu_hours or [], tflops, list(map(_pair, predict or [])))
    recipe = dump_yaml(result["predictions"][-1]["recipe"])
    try:
        if out:
            out.write_text(recipe, encoding="utf-8")
        if plot:
            save_plot(result, plot)
    except OSError as error:
        raise UserError(f"{error.filename} cannot be written: {error.strerror}.") from None
    if as_json:
        print(json.dumps(result))
        return
    fit = _fit_lines(result["fit"]) + [f"Warning: {text}" for text in result["warnings"]]
    parts = [fit, *map(_prediction_lines, result["predictions"])]
    if out:
        parts.append([f"To run it: headrace train {shlex.quote(str(out))}"])
    else:
        parts.append(["# Its recipe. --out FILE saves it.", recipe.rstrip()])
    print(visible("\n\n".join("\n".join(lines) for lines in parts)))


def _pair(text: str) -> tuple[float, float]:
    from headrace.pipeline.sweep.space import parse_number

    numbers = [parse_number(part) for part in text.split(",")]
    if len(numbers) != 2 or not all(number > 0 for number in numbers):
        raise UserError(f"--predict: write PARAMETERS,TOKENS, as in 124M,2.5B (got {text}).")
    return numbers[0], numbers[1]


def _fit_lines(fit: "Fit") -> list[str]:
    from headrace.pipeline.terminal import table
    from headrace.pipeline.tracking.progress import short

    rows = [
        [
            *(point["run"].rpartition("/")[2], short(point["parameters"]), short(point["tokens"])),
            *(f"{point['flops']:.2e}", f"{point['loss']:.4f}", f"{point['fitted']:.4f}"),
        ]
        for point in fit["points"]
    ]
    first = "parameters" if fit["B"] else "flops"
    law = f"{fit['E']:.3f} + {fit['A']:.4g} / {first}^{fit['alpha']:.3f}"
    if fit["B"]:
        law += f" + {fit['B']:.4g} / tokens^{fit['beta']:.3f}"
    ranges = [f"{name} {low:.2f} to {high:.2f}" for name, (low, high) in fit["intervals"].items()]
    lines = [
        table(["run", "parameters", "tokens", "FLOPs", fit["metric"], "fitted"], rows),
        "",
        f"{fit['metric']} = {law}",
        f"The runs lie {fit['scatter']:.2%} from it. 95% intervals: {', '.join(ranges)}.",
    ]
    if rate := fit["learning_rate"]:
        return [*lines, f"Best optim.lr = {rate['scale']:.3g} * parameters^{rate['exponent']:.3f}"]
    return [*lines, "To fit optim.lr too, try rates on both sides of the best, at two sizes."]


def _prediction_lines(prediction: "Prediction") -> list[str]:
    from headrace.pipeline.tracking.progress import short

    hours = f" ({prediction['gpu_hours']:.3g} GPU-hours)" if prediction["gpu_hours"] else ""
    low, high = prediction["interval"]
    return [
        f"{prediction['flops']:.2e} FLOPs{hours}, {prediction['extrapolation']:.3g} times the "
        f"largest run: {short(prediction['parameters'])} parameters on "
        f"{short(prediction['tokens'])} tokens.",
        f"Predicted loss: {prediction['loss']:.4f} (95% interval: {low:.4f} to {high:.4f})",
        *(f"Warning: {text}" for text in prediction["warnings"]),
    ]
