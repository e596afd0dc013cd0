"""`headrace plan`."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from headrace.pipeline.cli.arguments import Json, Overrides, recipe_names
from headrace.pipeline.errors import UserError
from headrace.pipeline.terminal import visible

if TYPE_CHECKING:
    from headrace.pipeline.train.planning.report import LayoutPlan, MlflowCheck, Plan

_CLUSTERS = {
    "local": "this machine",
    "joined": "the one in RAY_ADDRESS",
    "described": "as described",
}
_LISTED_LAYOUTS = 8


def command(
    recipe: Annotated[
        str,
        typer.Argument(
            metavar="RECIPE|RUN",
            help="A built-in recipe, a YAML or JSON file, or a run.",
            autocompletion=recipe_names,
        ),
    ],
    overrides: Overrides = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, help="Plan for a cluster with this many GPUs.")
    ] = None,
    gpu_memory: Annotated[
        float | None, typer.Option(min=1, help="Each GPU's memory in GB. Default: 80.")
    ] = None,
    gpus_per_node: Annotated[
        int | None, typer.Option(min=1, help="GPUs in each node. Default: 8.")
    ] = None,
    network: Annotated[
        float | None,
        typer.Option(min=0.001, help="Each node's bandwidth in Gbit/s. Default: 3,200."),
    ] = None,
    probe: Annotated[
        bool, typer.Option("--probe", help="Train a few steps to estimate how long the run takes.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Check a recipe and estimate what it needs.

    Makes the checks that `train` would. Then shows the model's size, the tokens and epochs, each
    worker's memory, and the recommended ZeRO stage and parallelism.

    Example: headrace plan gpt2-124m --gpus 8
    """
    from headrace.pipeline.train.driver.existing_run import load_for_run
    from headrace.pipeline.train.replay import recipe_of, run_named

    run, changes = run_named(recipe), overrides or []
    loaded = recipe_of(run, changes) if run else load_for_run(recipe, changes)
    if probe and gpus:
        raise UserError("--probe needs the real cluster, so it does not go with --gpus.")
    from headrace.pipeline.train.planning.plan import Description, make_plan

    plan = make_plan(loaded, Description(gpus, gpu_memory, gpus_per_node, network))
    if probe:
        from headrace.pipeline.train.planning import probe as probing

        plan["probe"] = probing.probe(loaded, plan["continues_from"], plan["steps"])
    print(json.dumps(plan) if as_json else visible("\n".join(_lines(plan))))


def _lines(plan: "Plan") -> Iterator[str]:
    from headrace.pipeline.data.estimate import describe_survival
    from headrace.pipeline.tracking.progress import duration, short
    from headrace.pipeline.train.layout import Layout

    yield from plan["notices"]
    start = "new" if plan["continues_from"] is None else f"continues from {plan['continues_from']}"
    yield f"Run         {plan['run']} ({start})"
    yield f"Model       {plan['arch']}, {short(plan['parameters'])} parameters"
    yield f"Length      {plan['steps']:,} steps, {short(plan['tokens'])} tokens"
    rates = "{start:.3g} at the start, {peak:.3g} at step {peak_step:,}, {end:.3g} at the end"
    yield f"LR          {rates.format(**plan['lr'])}"
    for source in plan["sources"]:
        size = "endless"
        if tokens := source["epoch_tokens"]:
            size = f"about {short(tokens)} tokens, {source['epochs']:,.2f} epochs"
        yield f"Source      {source['name']}: {source['share']:.0%} of the run; {size}"
        if "survival" in source:
            yield f"            {describe_survival(source['survival'])}"
    yield f"Cluster     {_CLUSTERS[plan['cluster']]}: {Layout.from_json(plan['layout'])}"
    yield f"Actors      {plan['actors_needed']} will keep the workers fed"
    yield f"Checkpoint  {plan['checkpoint_bytes'] / 1e9:,.3g} GB"
    yield f"MLflow      {_mlflow(plan['mlflow'])}"
    yield f"\nMemory of each worker, in GB of {plan['device_bytes'] / 1e9:,.0f}"
    yield "  zero  micro-batch     state  activations     total"
    for stage in plan["memory"]:
        state, activations = stage["state_bytes"] / 1e9, stage["activation_bytes"] / 1e9
        figures = f"{state:10.2f}{activations:13.2f}{state + activations:10.2f}"
        verdict = "" if stage["fits"] else "  too large"
        yield f"{stage['zero']:6}{stage['micro_batch']:13}{figures}{verdict}"
    if (best := plan["recommended_layout"]) and best["workers"] > 1:
        yield from _layout_lines(plan["layouts"])
        yield f"\n{_layout_advice(plan, best)}"
    else:
        yield f"\n{_advice(plan)}"
    if measured := plan.get("probe"):
        peak = measured["gpu_memory_gb"]
        yield (
            f"Measured: {measured['tokens_per_s']:,.0f} tokens a second, "
            f"{measured['data_wait_share']:.1%} of it waiting for data"
            f"{f', {peak:.1f} GB at the peak' if peak else ''}. "
            f"The run needs {duration(measured['remaining_s'])} more."
        )


def _mlflow(store: "MlflowCheck | None") -> str:
    if store and store["error"]:
        return "{uri} does NOT answer, so training would go on without it: {error}".format(**store)
    return store["uri"] if store else "off"


def _layout_lines(layouts: "list[LayoutPlan]") -> Iterator[str]:
    yield "\nLayouts that fit, fastest first by estimate. In GB for each worker and step"
    yield (
        "  workers  tensor  context  expert  replicas  zero  checkpointing  micro-batch"
        "  memory      sent  off the node   time"
    )
    for layout in layouts[:_LISTED_LAYOUTS]:
        yield (
            "{workers:9}{tensor_parallel:8}{context_parallel:9}{expert_parallel:8}{replicas:10}"
            "{zero:6}{0:>15}{micro_batch:13}{1:8.1f}{2:10,.1f}{3:14,.1f}{relative_time:6.2f}x"
        ).format(
            str(layout["activation_checkpointing"]).lower(),
            layout["total_bytes"] / 1e9,
            layout["exchanged_bytes"] / 1e9,
            layout["network_bytes"] / 1e9,
            **layout,
        )
    if len(layouts) > _LISTED_LAYOUTS:
        yield f"  and {len(layouts) - _LISTED_LAYOUTS} more, which --json lists"


def _layout_advice(plan: "Plan", best: "LayoutPlan") -> str:
    """It names each key that is in use, in the recipe or in the recommended layout."""
    from headrace.pipeline.config.recipe import DEGREES

    values: dict[str, object] = dict(best)
    degrees = [key for key in DEGREES if values[key] != 1 or plan["layout"].get(key) != 1]
    keys = ["zero", *degrees, "activation_checkpointing"]
    overrides = " ".join(f"cluster.{key}={str(values[key]).lower()}" for key in keys)
    return f"Recommended: {overrides}{_more_actors(plan)}."


def _more_actors(plan: "Plan") -> str:
    actors = plan["actors_needed"]
    return f", and data.actors={actors}" if actors > plan["layout"]["actors"] else ""


def _advice(plan: "Plan") -> str:
    zero, more = plan["recommended_zero"], _more_actors(plan)
    if advice := plan["recommended_checkpointing"]:
        mode = str(advice["activation_checkpointing"]).lower()
        keys = f"cluster.zero={advice['zero']} cluster.activation_checkpointing={mode}"
        if zero is None:
            return f"No stage fits as the recipe is. Recommended: {keys}{more}."
        return f"Recommended: {keys} (it fits too, and recomputes far less){more}."
    if zero is None:
        return (
            "No stage fits, even with activation checkpointing. Set cluster.offload=true, "
            "lower train.micro_batch or data.seq_len, or use more workers."
        )
    reason = (
        "the plain engine fits and adds least to a step" if zero == 0 else "the fastest that fits"
    )
    return f"Recommended: cluster.zero={zero} ({reason}){more}."
