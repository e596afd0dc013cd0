"""The model and optimizer of `speedrun`, and shifted keys, on the parallel layouts and exported."""

import pytest
import torch
import transformers

import headrace
from headrace.pipeline.cli.app import main
from headrace.pipeline.config.load import load_recipe
from tests.train.layouts import LLAMA, TRAINING, assert_matches_one_process, layout
from tests.train.mixtures import assert_mixture_matches_one_process

SHIFTED = {"model": LLAMA | {"key_shift": True}}
MASKED = {"data.mask_documents": True}


def speedrun(**model):
    recipe = load_recipe("speedrun")
    optim = recipe.optim.model_dump(include={"name", "groups", "momentum", "betas"})
    keys = {f"optim.{key}": value for key, value in optim.items()}
    return {"model": recipe.model | LLAMA | model, **keys, **TRAINING, "optim.clip": 0.05}


def own_rates(name, rule):
    rates = {"embedding.weight": {"scale": 40, "weight_decay": 0}, "head.weight": {"scale": 2}}
    return rates.get(name, {})


@pytest.mark.parametrize(
    "keys",
    [
        layout(1, 4, context=4),
        layout(3, 4, context=2) | MASKED | {"cluster.activation_checkpointing": "selective"},
        layout(2, 4, tensor=2, context=2) | {"cluster.activation_checkpointing": True},
        layout(3, 4, tensor=2) | MASKED,
    ],
    ids=["context", "context-documents-zero3", "tensor-context-recomputed", "tensor-zero3"],
)
def test_keys_shift_across_ranks_as_in_one_process(train, recipe, keys):
    keys = SHIFTED | TRAINING | keys
    assert_matches_one_process(train(**keys), recipe(**keys))


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ({}, layout(0, 2)),
        ({}, layout(3, 4, tensor=2, context=2)),
        ({"key_shift": True}, layout(2, 4, replicas=2)),
        ({"key_shift": True, "experts": 4, "expert_width": 16}, layout(1, 2, expert=2)),
    ],
    ids=["plain", "tensor-context", "replicas", "experts"],
)
def test_it_trains_as_in_one_process(train, recipe, model, keys):
    keys = speedrun(**model) | keys
    matches = assert_matches_one_process
    if "experts" in model:
        matches = assert_mixture_matches_one_process
    matches(train(**keys), recipe(**keys), settings_of=own_rates)


def export(run, folder):
    with pytest.raises(SystemExit, match="0"):
        main(["export", run.url, str(folder)])
    return headrace.load(run.url)[0], torch.arange(97, 113).unsqueeze(0)


def test_its_export_is_plain_qwen3_and_trains_on(train, tmp_path):
    ours, tokens = export(train(**speedrun()), tmp_path / "export")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert isinstance(theirs, transformers.Qwen3ForCausalLM)
    torch.testing.assert_close(theirs(tokens).logits, ours.logits(tokens), atol=1e-4, rtol=0)
    start = {"name": "on", "init_from": str(tmp_path / "export"), "data.tokenizer": None}
    assert train(**speedrun(), **start).checkpoints.steps()


def test_shifted_keys_are_exported_for_headrace_alone(train, tmp_path, capsys):
    ours, tokens = export(train(**speedrun(key_shift=True)), tmp_path / "export")
    assert "no model like this llama" in "".join(capsys.readouterr())
    with pytest.raises(ValueError, match=r"model.type"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    loaded, _ = headrace.load(str(tmp_path / "export"))
    assert torch.equal(loaded.logits(tokens), ours.logits(tokens))
