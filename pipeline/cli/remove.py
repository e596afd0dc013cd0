"""`headrace rm` and `prune`, and the question that they and `train --fresh` ask."""

import contextlib
import select
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from headrace.pipeline.cli.arguments import Yes
from headrace.pipeline.errors import RunError, UserError
from headrace.pipeline.terminal import size_text, visible

if TYPE_CHECKING:
    from headrace.pipeline.store.removal import Pruning, Removal
    from headrace.pipeline.store.run import RunFolder

Runs = Annotated[list[str], typer.Argument(metavar="RUN...", help="One run or more.")]
_PIPED_ANSWER_SECONDS = 10.0


def rm(runs: Runs, yes: Yes = False) -> None:
    """Delete runs or sweeps.

    Their MLflow runs are deleted too. It lists what it will delete, and asks first.

    Example: headrace rm runs/demo
    """
    from headrace.pipeline.store.removal import Removal
    from headrace.pipeline.tracking.cleanup import remove_run

    removals = {removal.run.url: removal for removal in map(Removal.of, runs)}
    confirm([line for removal in removals.values() for line in removal_lines(removal)], yes)
    for url, removal in removals.items():
        remove_run(removal)
        print(visible(f"Deleted {url}."))


def prune(
    runs: Runs,
    keep: Annotated[
        list[int] | None,
        typer.Option(metavar="STEP", help="Keep this step's weights too. Repeatable."),
    ] = None,
    yes: Yes = False,
) -> None:
    """Free the space of a run's checkpoints.

    Deletes the optimizer state and every checkpoint but the last, and asks first. You can still
    evaluate the run, export it and use it in init_from, but not resume or branch it.

    Example: headrace prune runs/demo --keep 500
    """
    from headrace.pipeline.store.removal import Pruning
    from headrace.pipeline.tracking.cleanup import prune_run

    prunings = {pruning.run.url: pruning for pruning in (Pruning.of(r, keep or []) for r in runs)}
    confirm([line for pruning in prunings.values() for line in _pruning_lines(pruning)], yes)
    for url, pruning in prunings.items():
        prune_run(pruning)
        print(visible(f"Pruned {url}."))


def confirm(lines: Sequence[str], yes: bool) -> None:
    """Shows what will go, and raises unless the user agrees."""
    print(visible("\n".join(lines)), flush=True)
    if yes:
        return
    print("Go ahead? [y/N] ", end="", flush=True)
    answer = _read_answer()
    if not (answer and sys.stdin.isatty()):
        print()
    if not answer:
        raise UserError("There was no answer, so nothing was deleted. In a script, add --yes.")
    if answer.strip().lower() not in ("y", "yes"):
        raise RunError("Nothing was deleted.")


def _read_answer() -> str:
    """Empty if nobody is there. A job's standard input may be a pipe that stays open and silent."""
    if sys.stdin is None:
        return ""
    with contextlib.suppress(OSError):
        if not (sys.stdin.isatty() or select.select([sys.stdin], [], [], _PIPED_ANSWER_SECONDS)[0]):
            return ""
    return sys.stdin.readline()


def removal_lines(removal: "Removal") -> list[str]:
    sizes = [size for each in (removal, *removal.trials) for size in each.sizes.values()]
    lines = [f"This deletes {removal.run.url} ({len(sizes):,} files, {size_text(sum(sizes))}):"]
    if removal.trials:
        lines.append(f"  its trials: {_listed([trial.run.name for trial in removal.trials])}")
        lines.append("  their checkpoints, metrics and logs, and their runs in MLflow")
    else:
        lines.append(f"  its checkpoints: {_listed(removal.checkpoints) or 'none'}")
        lines.append("  its metrics, logs and recipe, and its run in MLflow")
    return lines + _staying(removal.left) + _dependants(removal.run)


def _pruning_lines(pruning: "Pruning") -> list[str]:
    kept = _listed([checkpoint.step for checkpoint in pruning.kept])
    lines = [f"This frees {size_text(pruning.freed_bytes)} in {pruning.run.url}. It deletes:"]
    if pruning.removed:
        lines.append(f"  the checkpoints of steps {_listed(pruning.removed)}")
    lines.append(f"  the optimizer's state of step {kept}")
    lines.append(f"  The weights of step {kept} stay, for eval, sample, export and init_from.")
    if pruning.kept[-1].manifest.final:
        lines.append("  branch_from will no longer take the run.")
    else:
        lines.append("  The run is NOT finished, and can then be neither continued nor branched.")
    return lines + _staying(pruning.left) + _dependants(pruning.run)


def _staying(keys: list[str]) -> list[str]:
    return [f"  These are not the run's own, and stay: {_listed(keys)}"] * bool(keys)


def _dependants(run: "RunFolder") -> list[str]:
    from headrace.pipeline.store.removal import dependants

    names = dependants(run)
    return [f"  These start from it, and have no checkpoint yet: {_listed(names)}"] * bool(names)


def _listed(items: Sequence[object]) -> str:
    rest = [f"and {len(items) - 10:,} more"] if len(items) > 10 else []
    return ", ".join([*map(str, items[:10]), *rest])
