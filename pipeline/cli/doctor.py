"""`headrace doctor`."""

import contextlib
import json
import sys
from dataclasses import asdict, replace

from headrace.pipeline.cli.arguments import (
    DEFAULT_RECIPE,
    Json,
    Overrides,
    RecipeName,
    split_recipe,
)
from headrace.pipeline.errors import RunError
from headrace.pipeline.secrets import redact
from headrace.pipeline.terminal import visible


def command(
    recipe: RecipeName = DEFAULT_RECIPE, overrides: Overrides = None, as_json: Json = False
) -> None:
    """Test the hardware and the storage.

    Tests every node and GPU of the cluster in RAY_ADDRESS, or else this machine. The recipe says
    which storage and device to test. Exits with 1 if a check fails.

    Example: headrace doctor gpt2-124m storage=s3://BUCKET/runs
    """
    from headrace.pipeline.config.load import load_recipe

    loaded = load_recipe(*split_recipe(recipe, overrides))
    from headrace.pipeline.doctor.run import run_checks

    checks, terminal = [], sys.stdout
    with contextlib.redirect_stdout(sys.stderr):  # Ray repeats what its processes print
        for check in run_checks(loaded):
            checks.append(check := replace(check, detail=redact(check.detail)))
            if not as_json:
                verdict = "ok" if check.ok else "FAIL"
                line = f"{verdict:<6}{check.node:<15}  {check.name:<21}  {check.detail}"
                print(visible(line), file=terminal, flush=True)
    failures = sum(not check.ok for check in checks)
    if as_json:
        print(json.dumps({"ok": not failures, "checks": [asdict(check) for check in checks]}))
    elif not failures:
        print(f"All {len(checks)} checks passed.")
    if failures:
        raise RunError(f"{failures} of {len(checks)} checks failed.")
