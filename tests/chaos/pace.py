"""A callback, copied into the project, that lets the test follow the run and hold it back."""

import time
from pathlib import Path

import headrace


class Pace(headrace.Callback):
    def before_step(self, context):
        if context.rank == 0:
            with Path("steps").open("a") as steps:
                steps.write(f"{context.step}\n")
        # Slowed and never stopped, which the watchdog would take for a stall.
        ahead = context.step - int(Path("limit").read_text())
        time.sleep(0 if ahead <= 0 else 0.15 if ahead <= 10 else 0.5)
