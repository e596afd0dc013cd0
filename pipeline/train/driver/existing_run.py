"""Finds the run that a command continues, and refuses a recipe that would change it."""

import contextlib

from headrace.pipeline.config.compare import differences
from headrace.pipeline.config.load import Overrides, RecipeSource, load_recipe, recipe_keys
from headrace.pipeline.config.recipe import LATEST_DEFAULTS, Recipe
from headrace.pipeline.errors import UserError
from headrace.pipeline.loading.run_tokenizer import run_tokenizer
from headrace.pipeline.offline import turn_telemetry_off
from headrace.pipeline.store.listing import SWEEP_FILE
from headrace.pipeline.store.run import RunFolder, split_steps
from headrace.pipeline.store.storage import StorageError
from headrace.pipeline.train.driver.branch import open_parent
from headrace.pipeline.train.driver.epochs import with_length
from headrace.pipeline.train.driver.paths import locate_run, storage_url
from headrace.pipeline.train.driver.tokenizer_choice import first_tokenizer


def load_for_run(source: RecipeSource, overrides: Overrides = ()) -> Recipe:
    """Loads a recipe with the defaults that its run began with, or the latest for a new run.

    `train.epochs` gets the length that the run began with, or is counted for a new run.
    """
    keys = recipe_keys(source, overrides)
    storage, name = (keys.get(key, Recipe.model_fields[key].default) for key in ("storage", "name"))
    if isinstance(storage, str) and storage and isinstance(name, str | int | float):
        run, exists = _find(storage_url(storage), str(name))
        if exists:  # its own vocabulary too, which needs no network
            stored = run.recipe()
            recipe = load_recipe(
                source, overrides, stored.defaults, lambda _: _stored_vocabulary(run), stored
            )
            return with_length(recipe, stored)
    return load_for_new_run(source, overrides)


def load_for_new_run(source: RecipeSource, overrides: Overrides = ()) -> Recipe:
    """Loads a recipe whatever the storage holds. `size` is measured with the real tokenizer."""
    defaults = _defaults_for_new_run(source, overrides)
    return with_length(load_recipe(source, overrides, defaults, _vocabulary))


def _defaults_for_new_run(source: RecipeSource, overrides: Overrides) -> int:
    """The latest, unless the run starts from an older one whose built-in model has changed."""
    keys = recipe_keys(source, overrides)
    start = keys.get("branch_from") or keys.get("init_from")
    if not isinstance(start, str):
        return LATEST_DEFAULTS
    with contextlib.suppress(UserError, StorageError):  # it may be no run; preflight will tell
        run = RunFolder(split_steps(locate_run(start))[0])
        if run.exists():
            earlier = run.recipe().defaults
            if recipe_keys(source, overrides, earlier).get("model") != keys.get("model"):
                return earlier
    return LATEST_DEFAULTS


def _stored_vocabulary(run: RunFolder) -> int:
    return run_tokenizer(run).vocab_size


def _vocabulary(recipe: Recipe) -> int:
    turn_telemetry_off()
    # The length is not derived yet, and a parent would refuse a default that it has passed.
    endless = recipe.train.model_copy(update={"steps": 2**62, "tokens": None, "epochs": None})
    parent = (
        open_parent(recipe.model_copy(update={"train": endless})) if recipe.branch_from else None
    )
    return first_tokenizer(recipe, parent).vocab_size


def open_run(recipe: Recipe) -> tuple[RunFolder, bool]:
    """The recipe's run, and whether it exists."""
    run, exists = _find(recipe.storage, recipe.name)
    if exists and (changes := _changes(run, recipe)):
        advice = "Choose another name, or delete the run."
        if steps := run.checkpoints.steps():
            branch = f"branch_from={run.url}@{steps[-1]}"
            advice = f"Choose another name. To go on from its weights, add {branch}."
        lines = [f"{run.url} exists, and this recipe would change it:", *changes, advice]
        raise UserError("\n".join(lines))
    return run, exists


def _find(storage: str, name: str) -> tuple[RunFolder, bool]:
    run = RunFolder(f"{storage}/{name}")
    try:
        exists = name.isprintable() and run.exists()
        if not exists and name.isprintable():
            run.refuse_remains()
            if run.storage.exists(SWEEP_FILE):
                raise UserError(f"{run.url} is a sweep. Give the run another name, with name=...")
    except StorageError as error:
        raise UserError(f"storage: {storage} cannot be read. {error}") from None
    if exists:
        run.info()  # refuses a newer format, whose recipe may have unknown keys
    return run, exists


def _changes(run: RunFolder, recipe: Recipe) -> list[str]:
    changes = differences(run.recipe(), recipe)
    from_scratch = not (recipe.init_from or recipe.branch_from)
    if changes and from_scratch and all(line.lstrip().startswith("model") for line in changes):
        from headrace.models.zoo import ModelSpec, resolve_spec

        stored = ModelSpec.model_validate(run.info().model)
        asked = resolve_spec(recipe.model, vocab_size=stored.vocab_size, context=stored.context)
        # Through the config, which fills in the keys that were added since the run began.
        if asked == ModelSpec.of(stored.arch, stored.config(), stored.vocab_size, stored.context):
            return []  # a default was spelt out
    return changes
