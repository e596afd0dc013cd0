"""`headrace runs`, `status` and `stop`."""

import json
import time
from typing import TYPE_CHECKING, Annotated

import typer

from headrace.pipeline.cli import sweep
from headrace.pipeline.cli.arguments import Json, Run
from headrace.pipeline.data.state import dropped_by_stage
from headrace.pipeline.terminal import size_text, table, visible

if TYPE_CHECKING:
    from headrace.pipeline.data.state import SourceStats
    from headrace.pipeline.store.listing import ListedRun
    from headrace.pipeline.store.status import RunStatus


def listing(
    storage: Annotated[
        str, typer.Argument(metavar="[STORAGE]", help="The folder or bucket that holds runs.")
    ] = "runs",
    name: Annotated[str, typer.Option(metavar="GLOB", help="Only runs whose name matches.")] = "*",
    state: Annotated[
        list[str] | None,
        typer.Option(help="Only runs that are running, stopped, finished, failed or damaged."),
    ] = None,
    tag: Annotated[
        list[str] | None, typer.Option(metavar="KEY[=GLOB]", help="Only runs with this tag.")
    ] = None,
    sort: Annotated[
        str, typer.Option(help="Sort by name, state, step, eval_loss, bytes, created or updated.")
    ] = "name",
    reverse: Annotated[bool, typer.Option("--reverse", help="Sort in descending order.")] = False,
    as_json: Json = False,
) -> None:
    """List runs.

    Shows each run's state, progress, held-out loss, size and tags.

    Example: headrace runs --state finished --sort eval_loss
    """
    from headrace.pipeline.store.listing import list_runs

    tags = {
        key: value if is_given else "*"
        for key, is_given, value in (t.partition("=") for t in tag or [])
    }
    states = [each for listed in state or [] for each in listed.split(",")]
    found = list_runs(storage, name=name, states=states, tags=tags, sort=sort, reverse=reverse)
    if as_json:
        print(json.dumps(found))
    elif found:
        header = ("name", "state", "step", "held-out loss", "size", "updated", "tags")
        print(table(header, map(_row, found), left=(0, 1, 5, 6)))
        for run in found:
            if run["state"] == "damaged":
                typer.echo(visible(f"{run['name']}: {run['error']}"), err=True)
    else:
        is_filtered = tags or states or name != "*"
        print(visible(f"{storage} has no {'such ' if is_filtered else ''}runs."))


def status(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A run, a sweep, or a folder of runs to list.")
    ],
    as_json: Json = False,
) -> None:
    """Show a run's state, progress and checkpoints.

    Example: headrace status runs/demo
    """
    from headrace.pipeline.store.listing import SWEEP_FILE, run_names
    from headrace.pipeline.store.run import RunFolder
    from headrace.pipeline.store.status import run_status

    folder = RunFolder(run)
    if folder.storage.exists(SWEEP_FILE):
        sweep.show(run, as_json)
        return
    if not folder.exists() and run_names(folder.storage):
        listing(run, as_json=as_json)
        return
    found = run_status(RunFolder.existing(run))
    print(json.dumps(found) if as_json else visible(_readable(found)))


def stop(
    run: Run,
    wait: Annotated[bool, typer.Option("--wait", help="Wait until it has stopped.")] = False,
) -> None:
    """Ask a run or sweep to save and exit.

    To resume it, repeat the command that started it.

    Example: headrace stop runs/demo --wait
    """
    from headrace.pipeline.store.lease import request_stop
    from headrace.pipeline.store.listing import SWEEP_FILE
    from headrace.pipeline.store.run import RunFolder
    from headrace.pipeline.store.status import run_state

    if not (folder := RunFolder(run)).storage.exists(SWEEP_FILE):
        folder = RunFolder.existing(run)
    if launch := request_stop(folder.storage):
        print(f"Asked process {launch.pid} on {launch.host} to save and exit.", flush=True)
    while wait and run_state(folder)[0] == "running":
        time.sleep(1)
    if wait or not launch:
        print(f"The run is not training: its state is {run_state(folder)[0]}.")


def _row(run: "ListedRun") -> tuple[str, ...]:
    updated = run["updated"] and time.strftime("%Y-%m-%d %H:%M", time.localtime(run["updated"]))
    return (
        run["name"],
        run["state"],
        "-" if run["step"] is None else f"{run['step']:,} / {run['total_steps']:,}",
        "-" if run["eval_loss"] is None else f"{run['eval_loss']:.4f}",
        size_text(run["bytes"]),
        updated or "-",
        " ".join(f"{key}={value}" for key, value in run["tags"].items()),
    )


def _readable(found: "RunStatus") -> str:
    from headrace.pipeline.store.goodput import ACTIVITIES
    from headrace.pipeline.tracking.progress import duration

    spent = sorted(found["time_spent"].items(), key=lambda item: -item[1])

    from headrace.pipeline.train.layout import Layout

    def listed(steps: list[int]) -> str:
        return ", ".join(["..."] * (len(steps) > 10) + [str(step) for step in steps[-10:]])

    rows = [
        ("Run", found["run"]),
        ("State", found["state"]),
        ("Cause", found["error"]),
        ("Step", f"{found['step']:,} of {found['total_steps']:,}"),
        ("Loss", found["loss"] and f"{found['loss']:.4f}"),
        (
            "Held-out loss",
            found["eval_loss"] and f"{found['eval_loss']:.4f} at step {found['eval_step']:,}",
        ),
        (
            "Tokens",
            found["tokens"] and f"{found['tokens']:,}, {found['tokens_per_s']:,.0f} a second",
        ),
        ("Layout", found["layout"] and Layout.from_json(found["layout"])),
        ("Goodput", found["goodput"] is not None and f"{found['goodput']:.1%}"),
        (
            "Time",
            ", ".join(f"{ACTIVITIES[key].lower()} {duration(s)}" for key, s in spent if s >= 0.5),
        ),
        ("Checkpoints", listed(found["checkpoints"]) or "none"),
        ("Resumed from", listed(found["resumed_from"])),
        ("Skipped updates", found["skipped_updates"]),
        ("Rollbacks", ", ".join(f"{r['first']}-{r['last']}" for r in found["rollbacks"])),
        ("Parent", found["parent"]),
        *(("Source", _source(source)) for source in found["sources"]),
        ("MLflow run", found["mlflow_run_id"]),
        *(("Warning", warning) for warning in found["warnings"]),
    ]
    return "\n".join(f"{name:<16}{value}" for name, value in rows if value)


def _source(source: "SourceStats") -> str:
    epochs = f"{source['epochs']:.2f} epochs"
    tokens = f"{source['tokens']:,} tokens ({source['share']:.1%})"
    line = f"{source['name']}: {tokens}, {epochs}, {source['skipped']:,} records skipped"
    if dropped := source.get("dropped_by_template"):  # runs of 0.1.0 did not count it
        line += f", {dropped:,} with a part that the chat template drops"
    if stages := dropped_by_stage(source):
        counts = ", ".join(f"{stage} {count:,}" for stage, count in stages.items())
        line += f". Of {source['records']:,} records read, dropped by {counts}"
    return line
