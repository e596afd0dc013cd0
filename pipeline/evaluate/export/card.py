"""The model card: what the model is, how to load it, and how it was trained."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from headrace.models.zoo import ARCHITECTURES
from headrace.pipeline.config.data import Source
from headrace.pipeline.config.parsing import dump_yaml
from headrace.pipeline.data.state import SourceStats, dropped_by_stage
from headrace.pipeline.data.tokenizers import Tokenizer
from headrace.pipeline.evaluate.evaluation import mean_prefix
from headrace.pipeline.loading.saved_model import RunCheckpoint, SavedModel
from headrace.pipeline.secrets import redact


@dataclass(frozen=True)
class LoadInstructions:
    """How to load an export, as its checks have verified."""

    arch: str
    in_transformers: bool
    tokenizer_class: str | None

    def code(self, location: str) -> str:
        if not self.in_transformers:
            return f"import headrace\n\nmodel, tokenizer = headrace.load({location!r})"
        classes = {"model": "AutoModelForCausalLM", "tokenizer": self.tokenizer_class}
        used = {variable: name for variable, name in classes.items() if name}
        lines = [
            f"{variable} = {name}.from_pretrained({location!r})" for variable, name in used.items()
        ]
        return "\n".join([f"from transformers import {', '.join(used.values())}", "", *lines])

    def caveats(self) -> list[str]:
        caveats = []
        if not self.in_transformers:
            what = "this llama" if self.arch == "llama" else self.arch  # it has most
            needs = "" if self.arch in ARCHITECTURES else ", and that class must be importable"
            caveats.append(f"transformers has no model like {what}. Headrace loads it{needs}.")
        if self.tokenizer_class is None:
            caveats.append("The model was trained on bare token ids, so it has no tokenizer.")
        elif self.in_transformers and self.tokenizer_class != "AutoTokenizer":
            caveats.append(
                "AutoTokenizer would give other ids with this type of model. "
                f"Use {self.tokenizer_class}."
            )
        return caveats


def model_card(
    saved: SavedModel,
    tokenizer: Tokenizer,
    instructions: LoadInstructions,
    name: str,
    parameters: int,
) -> str:
    spec = saved.spec
    library = "transformers" if instructions.in_transformers else "headrace"
    metadata = {"library_name": library, "pipeline_tag": "text-generation", "tags": ["headrace"]}
    facts = [
        ("Source", saved.reference),
        ("Architecture", spec.options["config"]["model_type"] if spec.arch == "hf" else spec.arch),
        ("Parameters", f"{parameters:,}"),
        ("Context", f"{spec.context:,} tokens"),
        ("Tokenizer", f"{tokenizer.name}, {tokenizer.vocab_size:,} ids"),
        ("Stop tokens", ", ".join(tokenizer.decode([stop]) for stop in tokenizer.stop_ids)),
        ("Chat template", "yes" if tokenizer.chat_template else "no"),
    ]
    if tokenizer.fim_tokens:
        facts.append(("Fill in the middle", "{}PREFIX{}SUFFIX{}".format(*tokenizer.fim_tokens)))
    parts = [
        f"---\n{dump_yaml(metadata)}---",
        f"# {_escape_markdown(name)}",
        _table(("Model", ""), facts),
    ]
    parts += ["## Load it", *instructions.caveats(), _code_block("python", instructions.code(name))]
    if isinstance(saved, RunCheckpoint):
        parts += _training_sections(saved)
    return redact("\n\n".join(parts)) + "\n"


def _training_sections(saved: RunCheckpoint) -> list[str]:
    run, manifest = saved.run, saved.checkpoint.manifest
    recipe, info = run.recipe(), run.info()
    position = run.journal.latest("cursor", manifest.step)
    tokens = [source["tokens"] for source in position["sources"]] if position else []
    weights = recipe.data.weights_at(manifest.step)
    data = [
        (_source_location(source), source.format, f"{weight:g}", _format_number(count))
        for source, weight, count in zip_longest(recipe.data.sources, weights, tokens)
    ]
    last = run.journal.latest("step", manifest.step)
    last = last if last and last["step"] == manifest.step else None
    eval_loss = manifest.eval_loss or (last.get("eval_loss") if last else None)
    results = {
        "step": f"{manifest.step:,} of {recipe.total_steps:,}",
        "tokens trained on": _format_number(last["tokens"] if last else None),
        "training loss": _format_number(last["loss"] if last else None),
        "held-out loss": _format_number(eval_loss),
    }
    history, is_mean = [], bool(saved.steps[1:])
    if is_mean:  # the last checkpoint's losses are not this model's
        results = {"tokens trained on": results["tokens trained on"]}
        history.append(f"It is the mean of steps {', '.join(map(str, saved.steps))}.")
    prefixes = mean_prefix(saved.steps) if is_mean else ("eval/data/", "eval/tasks/")
    for result in run.results():
        if result["step"] == manifest.step:
            own = {
                key: value for key, value in result["metrics"].items() if key.startswith(prefixes)
            }
            results |= {metric: _format_number(value) for metric, value in own.items()}
    if info.init_from:
        history.append(f"It started from the weights of {_escape_markdown(info.init_from)}.")
    if info.parent:
        history.append(
            f"It branched from {_escape_markdown(info.parent['url'])}@{info.parent['step']}."
        )
    return [
        "## Data",
        *history,
        _table(("Source", "Format", "Weight", "Tokens"), data),
        *_curation(position["sources"] if position else []),
        "## Results",
        _table(("Measure", "Value"), [row for row in results.items() if row[1]]),
        "## Recipe",
        *(
            [f"Trained with Headrace {_escape_markdown(info.code_version)}."]
            if info.code_version
            else []
        ),
        _code_block("yaml", dump_yaml(recipe.model_dump(mode="json"))),
    ]


def _curation(sources: list[SourceStats]) -> list[str]:
    rows = [
        (source["name"], f"{source['records']:,}", stage, f"{count:,}")
        for source in sources
        for stage, count in dropped_by_stage(source).items()
    ]
    header = ("Source", "Records read", "Dropped by", "Dropped")
    return ["What curation dropped, over all epochs:", _table(header, rows)] if rows else []


def _source_location(source: Source) -> str:
    parts = (
        ", ".join(source.paths) or source.dataset or source.builtin or "synthetic",
        source.subset,
    )
    return ", ".join(part for part in parts if part)


def _format_number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,}" if isinstance(value, int) else f"{value:.5g}"


def _escape_markdown(text: str) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(redact(text).splitlines()))


def _code_block(language: str, code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code.rstrip()}\n{fence}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [
        header,
        ["---"] * len(header),
        *([_escape_markdown(cell) for cell in row] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
