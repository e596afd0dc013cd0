"""Prints docs/recipe.md from the recipe's schema. `make docs` writes it."""

import json
from collections.abc import Iterator

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from headrace.common.validation import section_of
from headrace.pipeline.config.compare import is_free_on_resume
from headrace.pipeline.config.data import Source
from headrace.pipeline.config.recipe import Recipe

INTRODUCTION = """\
# The recipe

<!-- Written by `make docs` from pipeline/config. Edit the docstrings there. -->

A recipe is a run's configuration: a YAML or JSON file, or the name of a built-in recipe. Only
`data.sources` is required. Override any key on the command line, as `key=value` with a YAML value:

```sh
headrace recipes        # lists the built-in recipes
headrace recipes demo   # prints one, to copy and edit
headrace plan gpt2-124m train.steps=100 data.sources.0.path=README.md eval.holdout=0
```

- An unknown key is an error, which suggests the nearest match.
- Overriding one of a source's `path`, `dataset`, `builtin` and `synthetic` clears the others. So
  does overriding one of `train.steps`, `train.tokens` and `train.epochs`.
- Counts may be written `500k`, `2M` or `1.5B`.
- Relative paths start from the working directory. For submitted jobs, see [clusters](clusters.md).
- You may change a key marked ✓ when you resume a run. To change any other, start a
  [branch](recovery.md#changing-course).
"""

LIMITS = """\
## Limits

A value beyond these limits is an error. An existing run that began with a larger value keeps it,
unless the key is under `model`.

| What | Limit |
|---|---|
| A recipe's file | 16 MB, or 32 levels of nesting or of `extends` |
| A recipe, with its YAML aliases expanded | A million values |
| `data.seq_len`, `train.batch_size` | 16,777,216 each, or 4,294,967,296 tokens in a step |
| `train.skip` | A million batches |
| A source's weight | 1e30 |
| A model | 4,096 layers or experts, a width of 16,777,216, or 10 trillion parameters |
| Any other whole number | 63 bits. A few keys have lower limits, which the error states |

`cluster.stall_seconds` and `checkpoint.outage_seconds` are capped at 1e9.
"""


def render() -> str:
    parts = [INTRODUCTION, _table("Top level", Recipe, "")]
    for name, field in Recipe.model_fields.items():
        if section := section_of(field.annotation):
            parts.append(_table(f"`{name}`", section, f"{name}."))
    parts.append(_table("A source", Source, "data.sources.0."))
    return "\n".join([*parts, LIMITS])


def _table(title: str, section: type[BaseModel], prefix: str) -> str:
    lines = [f"## {title}", "", _joined(section.__doc__), ""]
    lines += ["| Key | Default | Resume | Meaning |", "|---|---|---|---|"]
    lines += _rows(section, prefix, "")
    return "\n".join(lines) + "\n"


def _rows(section: type[BaseModel], prefix: str, shown: str) -> Iterator[str]:
    for name, field in section.model_fields.items():
        inner = section_of(field.annotation)
        if inner and section is Recipe:
            continue
        free = "✓" if is_free_on_resume(prefix + name) else ""
        meaning = _joined(field.description).replace("|", "\\|")  # a bare one ends the cell
        yield f"| `{shown}{name}` | {_default(field)} | {free} | {meaning} |"
        if inner and not issubclass(inner, Source):
            yield from _rows(inner, f"{prefix}{name}.", f"{shown}{name}.")


def _default(field: FieldInfo) -> str:
    return "required" if field.is_required() else f"`{json.dumps(field.default).strip(chr(34))}`"


def _joined(text: str | None) -> str:
    return " ".join((text or "").split())


if __name__ == "__main__":
    print(render(), end="")
