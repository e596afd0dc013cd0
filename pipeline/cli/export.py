"""`headrace export`."""

import contextlib
import json
import re
import sys
from dataclasses import asdict
from typing import Annotated, Literal

import typer

from headrace.pipeline.cli.arguments import Json, Model, OtherTokenizer
from headrace.pipeline.errors import UserError

_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9}


def command(
    model: Model,
    out: Annotated[str, typer.Argument(metavar="OUT", help="A folder, s3://... or gs://...")],
    precision: Annotated[
        Literal["fp32", "bf16", "fp16"], typer.Option(help="The dtype of the exported weights.")
    ] = "fp32",
    shard_size: Annotated[str, typer.Option(help="Maximum size of each weights file.")] = "2GB",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model in OUT.")] = False,
    register: Annotated[
        str | None, typer.Option(metavar="NAME", help="Add it to MLflow's model registry.")
    ] = None,
    tokenizer: OtherTokenizer = None,
    as_json: Json = False,
) -> None:
    """Export a model in Hugging Face format.

    The export is loaded again, and its logits are checked against the original's.

    Example: headrace export runs/demo exported --precision bf16
    """
    size = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMG]?)B?", shard_size.upper())
    if size is None or not float(size[1]):
        raise UserError(f"--shard-size: {shard_size!r} is not a size such as 500MB or 2GB.")
    from headrace.pipeline.evaluate.export import export
    from headrace.pipeline.loading.devices import PRECISIONS
    from headrace.pipeline.loading.saved_model import RunCheckpoint, open_model
    from headrace.pipeline.tracking.registry import register_model, registry_uri

    saved, run, step = open_model(model), None, None
    if isinstance(saved, RunCheckpoint):
        run, step = saved.run, ",".join(map(str, saved.steps))
    if register:
        registry_uri(run)  # refuses now, and not after the export
    result = export(
        saved,
        out,
        tokenizer_name=tokenizer,
        dtype=PRECISIONS[precision],
        shard_bytes=round(float(size[1]) * _UNITS[size[2]]),
        overwrite=overwrite,
    )
    if as_json:
        print(json.dumps({"model": saved.reference, **asdict(result)}))
    else:
        print(f"Exported {saved.reference} to {result.url}")
        print(f"Reloaded, its logits differ by at most {result.logit_difference:.1e}.")
        print(*result.caveats, "", result.loader, sep="\n")
    if register:
        with contextlib.redirect_stdout(sys.stderr):
            version = register_model(run, step, result.url, register)
            print(f"Registered in MLflow as version {version} of {register}.")
