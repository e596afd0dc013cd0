"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated, Literal

import typer

DEFAULT_RECIPE = "demo"


def split_recipe(recipe: str, overrides: list[str] | None) -> tuple[str, list[str]]:
    """The recipe may be left out, and then the first argument is an override."""
    if "=" in recipe and not Path(recipe).exists():
        return DEFAULT_RECIPE, [recipe, *(overrides or [])]
    return recipe, overrides or []


def recipe_names(incomplete: str) -> list[str]:
    from headrace.pipeline.config.builtin import builtin_recipes

    return [name for name in builtin_recipes() if name.startswith(incomplete)]


RecipeName = Annotated[
    str,
    typer.Argument(
        metavar="RECIPE",
        help="A YAML or JSON file, or a name from `headrace recipes`.",
        autocompletion=recipe_names,
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Recipe overrides, such as optim.lr=3e-4."),
]
Run = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's folder or URL, such as runs/demo.")
]
Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A run's folder, RUN@STEP for one checkpoint, RUN@STEP,STEP for the average "
        "of several, a Hugging Face folder, or a hub id.",
    ),
]
OtherTokenizer = Annotated[str | None, typer.Option(help="Use this tokenizer, not the model's.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Precision = Annotated[
    Literal["fp32", "bf16", "fp16"], typer.Option(help="The dtype to run the model in.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Delete without asking.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
SpecialTokens = Annotated[
    Literal["text", "parse"],
    typer.Option(help="Read a string such as <|endoftext|> as plain text, or parse it as a token."),
]
