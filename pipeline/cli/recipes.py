"""`headrace recipes`."""

from typing import Annotated

import typer


def command(
    name: Annotated[str | None, typer.Argument(help="The recipe to print.")] = None,
) -> None:
    """List the built-in recipes, or print one.

    Example: headrace recipes gpt2-124m > my.yaml
    """
    from headrace.pipeline.config.builtin import builtin_recipe, builtin_recipes

    if name is not None:
        print(builtin_recipe(name), end="")
        return
    for known, text in builtin_recipes().items():
        print(f"{known:<19}{text.splitlines()[0].lstrip('# ')}")
