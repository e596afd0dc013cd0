"""Environment variables that keep a local run from talking to anything but this machine."""

import os

NO_TELEMETRY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}


def turn_telemetry_off() -> None:
    for name, value in NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
