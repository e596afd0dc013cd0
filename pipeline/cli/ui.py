"""`headrace ui`."""

import contextlib
from typing import Annotated

import typer


def command(
    run: Annotated[
        str, typer.Argument(metavar="[RUN]", help="A run, a sweep, or a folder of runs.")
    ] = "runs",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 5000,
    restore: Annotated[
        bool, typer.Option("--restore", help="Bring back the runs that were deleted in MLflow.")
    ] = False,
) -> None:
    """Serve MLflow's UI on this machine.

    It first copies the runs' metrics into a local MLflow database, and keeps that up to date.

    Example: headrace ui runs/demo
    """
    from headrace.pipeline.tracking.server import StorageMirror, serve

    def say(text: str) -> None:
        print(text, flush=True)

    def sync_sweep(url: str, uri: str) -> tuple[str, str]:
        from headrace.pipeline.sweep import mlflow_sync

        return mlflow_sync.sync_sweep(url, uri)

    with contextlib.suppress(KeyboardInterrupt):
        serve(StorageMirror(run, say, restore, sync_sweep), port, say)
