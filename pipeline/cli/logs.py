"""`headrace logs`."""

import re
import time
from collections import deque
from collections.abc import Iterator
from typing import Annotated

import typer

from headrace.pipeline.cli.arguments import Run
from headrace.pipeline.terminal import visible

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_POLL_SECONDS = 1.0


def command(
    run: Run,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing until the run stops training.")
    ] = False,
    tail: Annotated[
        int | None, typer.Option("--tail", "-n", min=0, help="Start with only the last N lines.")
    ] = None,
) -> None:
    """Show a run's log.

    It includes the output of Ray and DeepSpeed.

    Example: headrace logs runs/demo --tail 50 --follow
    """
    from headrace.pipeline.store.logs import LogReader
    from headrace.pipeline.store.run import RunFolder
    from headrace.pipeline.store.status import run_state

    folder = RunFolder.existing(run)
    reader, shown_launch = LogReader(folder.storage), None

    def new_lines() -> Iterator[str]:
        nonlocal shown_launch
        for launch, text in reader.read():
            if launch != shown_launch:
                shown_launch = launch
                yield f"--- launch {launch} ---"
            yield from map(visible, _COLOUR.sub("", text).splitlines())

    while True:
        state, error = run_state(folder)  # before the log, which is complete once the run has ended
        for line in deque(new_lines(), maxlen=tail):
            print(line, flush=follow)
        if not follow or state != "running":
            break
        tail = None
        time.sleep(_POLL_SECONDS)
    if follow:
        typer.echo(visible(f"The run's state is {state}. {error or ''}".strip()), err=True)
    elif shown_launch is None:
        typer.echo("The run has no log yet.", err=True)
