"""Checks the manual's links, and parses its commands without running them."""

import re
import shlex
from itertools import takewhile
from pathlib import Path

import pytest
import typer

from docs.reference import render
from headrace.common.validation import section_of
from headrace.models.zoo import ARCHITECTURES, architecture
from headrace.pipeline.cli.app import app
from headrace.pipeline.cli.arguments import split_recipe
from headrace.pipeline.config.overrides import parse_override
from headrace.pipeline.config.recipe import Recipe
from headrace.pipeline.sweep.config import keys_of, parse_axes
from tests.services import ROOT

MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL, *sorted(ROOT.glob("k8s/**/*.md"))]
SOURCE_FOLDERS = ("benchmarks", "examples", "headrace", "jobs", "k8s", "models", "pipeline")
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
SUBCOMMANDS = typer.main.get_command(app).commands

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def resolves(target, anchor):
    """Anchors are made from headings as GitHub makes them."""
    if not anchor or not target.is_file():
        return target.exists() and not anchor
    headings = re.findall(r"^#+ (.+)$", prose(target), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def commands_in(markdown):
    """The arguments of each `headrace` command in the shell blocks."""
    for language, block in CODE_BLOCK.findall(markdown):
        script = re.sub(r"<<'?(\w+)'?\n.*?^ *\1$", "", block, flags=re.MULTILINE | re.DOTALL)
        for line in script.replace("\\\n", " ").splitlines():
            if language != "sh" or not re.search(r"headrace|pretrain\.py", line):
                continue
            lexer = shlex.shlex(line, posix=True, punctuation_chars="|&;<>")
            lexer.whitespace_split = True
            words = list(lexer)
            for at, word in enumerate(words):
                rest = list(takewhile(lambda w: w.strip("|&;<>") or not w, words[at + 1 :]))
                if word.endswith("jobs/pretrain.py"):
                    yield ["train", *rest]
                elif Path(word).name == "headrace" and starts_a_command(words[:at]):
                    yield rest


def starts_a_command(words_before):
    last = words_before[-1] if words_before else ";"
    return last in ("--", "-m", "&&", "|", ";") or re.match(r"[A-Z_]+=", last)


def is_recipe_key(key):
    parts = [part for part in key.split(".") if not part.isdecimal()]
    if parts[0] == "model" and len(parts) > 1:
        configs = [architecture(name).Config for name in ARCHITECTURES]
        return parts[1] == "arch" or any(parts[1] in config.model_fields for config in configs)
    section = Recipe
    while parts and section and parts[0] in section.model_fields:
        annotation = section.model_fields[parts.pop(0)].annotation
        section = section_of(annotation)
    return not parts or (not section and "dict[" in str(annotation))


def mistake_in(arguments):
    if not arguments or {"--help", "--version"} & set(arguments):
        return None
    name, *rest = arguments
    if name not in SUBCOMMANDS:
        return f"no command {name}"
    try:
        given = SUBCOMMANDS[name].make_context(name, rest).params
        overrides = split_recipe(given.get("recipe") or "", given.get("overrides"))[1]
        axes = parse_axes([*(given.get("grid") or []), *(given.get("random") or [])])
        keys = [parse_override(pair)[0] for pair in overrides]
    except Exception as error:  # Typer does not export the class of its usage errors
        return str(error)
    keys += [key for axis in axes for key in keys_of(axis)]
    return next((f"no key {k}" for k in keys if not (k.isupper() or is_recipe_key(k))), None)


def test_the_recipe_reference_is_current():
    assert (ROOT / "docs/recipe.md").read_text() == render(), "run `make docs`"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in readme] == []


@each_page
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))
    assert [(f, a) for f, a in links if not resolves(page.parent / f if f else page, a)] == []


def test_pages_that_the_source_names_exist():
    files = [file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*")]
    text = "\n".join(file.read_text() for file in files if file.suffix in (".py", ".yaml"))
    named = re.findall(r"\b(docs/[\w-]+\.md)(?:#([\w-]+))?", text)
    assert named
    assert [(page, anchor) for page, anchor in named if not resolves(ROOT / page, anchor)] == []


@each_page
def test_commands_parse(page):
    mistakes = {shlex.join(words): mistake_in(words) for words in commands_in(page.read_text())}
    assert {command: why for command, why in mistakes.items() if why} == {}


@pytest.mark.parametrize("name", SUBCOMMANDS)
def test_the_example_in_each_commands_help_parses(name):
    example = SUBCOMMANDS[name].help.partition("Example: ")[2]
    [arguments] = commands_in(f"```sh\n{example}\n```")
    assert arguments[0] == name
    assert mistake_in(arguments) is None


@pytest.mark.parametrize(
    ("command", "mistake"),
    [
        ("headrace trian demo", "no command trian"),
        ("headrace status runs/demo --jsno | head", "--jsno"),
        ("headrace tokenizer demo out", "vocab"),
        ("A=1 .venv/bin/headrace train demo \\\n  train.step=3", "no key train.step"),
        ("headrace train model.widht=8", "no key model.widht"),
        ("headrace plan demo 'data.sources.0.wher=a > 1'", "no key data.sources.0.wher"),
        ("headrace sweep demo --grid optim.rate=1,2", "no key optim.rate"),
        ("ray job submit jobs/pretrain.py demo seed.x=1", "no key seed.x"),
        ("ray job submit -- python -m headrace dedup demo out --exakt", "--exakt"),
    ],
)
def test_a_wrong_command_is_noticed(command, mistake):
    [arguments] = commands_in(f"```sh\nkubectl -n headrace get pods\n{command}\n```")
    assert mistake in mistake_in(arguments)
