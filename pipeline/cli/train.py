"""`headrace train`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from headrace.pipeline.cli.arguments import DEFAULT_RECIPE, Overrides, RecipeName, Yes, split_recipe
from headrace.pipeline.cli.remove import confirm, removal_lines
from headrace.pipeline.errors import RunError

if TYPE_CHECKING:
    from headrace.pipeline.config.recipe import Recipe
    from headrace.pipeline.train.outcome import Outcome


def command(
    recipe: RecipeName = DEFAULT_RECIPE,
    overrides: Overrides = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Show what Ray and DeepSpeed print.")
    ] = False,
    fresh: Annotated[
        bool,
        typer.Option("--fresh", help="Delete the run of this name and start over. Asks first."),
    ] = False,
    yes: Yes = False,
) -> None:
    """Start or resume a run.

    The run is stored in <storage>/<name>. If it exists, it resumes from its latest checkpoint.

    Example: headrace train demo name=short train.steps=200
    """
    from headrace.pipeline.train.driver.existing_run import load_for_run

    source, changes = split_recipe(recipe, overrides)
    if fresh:
        from headrace.pipeline.train.driver.fresh import load_afresh

        loaded, old = load_afresh(
            source, changes, lambda removal: confirm(removal_lines(removal), yes)
        )
    else:
        loaded, old = load_for_run(source, changes), None
    from headrace.pipeline.train.driver.launch import train

    outcome = train(loaded, verbose, replaces=old)
    print(_summary(outcome, loaded))
    if outcome.signal:
        raise RunError(f"{outcome.signal} stopped the run. The same command continues it.")


def _summary(outcome: "Outcome", recipe: "Recipe") -> str:
    from headrace.pipeline.secrets import redact
    from headrace.pipeline.tracking.location import embedded_file, tracking_uri

    state = outcome.state.capitalize() if outcome.trained else f"Already {outcome.state}"
    lines = [f"{state} at step {outcome.step:,}."]
    if outcome.eval_loss is not None:
        lines.append(f"Held-out loss: {outcome.eval_loss:.4f} nats per token")
    elif outcome.loss is not None:
        lines.append(f"Training loss: {outcome.loss:.4f} nats per token")
    run = Path(outcome.run)
    shown = str(run.relative_to(Path.cwd())) if run.is_relative_to(Path.cwd()) else outcome.run
    lines.append(f"Run: {shown}")
    if recipe.mlflow.enabled and not embedded_file(recipe):
        lines.append(f"MLflow: {redact(tracking_uri(recipe))}")
    else:
        lines.append(f"Open MLflow: headrace ui {shlex.quote(shown)}")
    return "\n".join(lines)
