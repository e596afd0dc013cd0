"""The model and optimizer of `speedrun` on the parallel layouts and exported."""

import pytest
import torch
import transformers

import headrace
from headrace.pipeline.cli.app import main
from headrace.pipeline.config.load import load_recipe
from tests.train.layouts import LLAMA, TRAINING, assert_matches_one_process, layout
from tests.train.mixtures import assert_mixture_matches_one_process


def speedrun(**model):
    recipe = load_recipe("speedrun")
    optim = recipe.optim.model_dump(include={"name", "groups", "momentum", "betas"})
    keys = {f"optim.{key}": value for key, value in optim.items()}
    return {"model": recipe.model | LLAMA | model, **keys, **TRAINING, "optim.clip": 0.05}


def own_rates(name, rule):
    rates = {"embedding.weight": {"scale": 40, "weight_decay": 0}, "head.weight": {"scale": 2}}
    return rates.get(name, {})


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ({}, layout(0, 2)),
        ({}, layout(3, 4, tensor=2, context=2)),
        ({}, layout(2, 4, replicas=2)),
        ({"experts": 4, "expert_width": 16}, layout(1, 2, expert=2)),
    ],
    ids=["plain", "tensor-context", "replicas", "experts"],
)
def test_it_trains_as_in_one_process(train, recipe, model, keys):
    keys = speedrun(**model) | keys
    matches = assert_matches_one_process
    if "experts" in model:
        matches = assert_mixture_matches_one_process
    matches(train(**keys), recipe(**keys), settings_of=own_rates)


def test_its_export_is_plain_qwen3_and_trains_on(train, tmp_path):
    run, folder = train(**speedrun()), str(tmp_path / "export")
    with pytest.raises(SystemExit, match="0"):
        main(["export", run.url, folder])
    ours, theirs = (
        headrace.load(run.url)[0],
        transformers.AutoModelForCausalLM.from_pretrained(folder),
    )
    assert isinstance(theirs, transformers.Qwen3ForCausalLM)
    tokens = torch.arange(97, 113).unsqueeze(0)
    torch.testing.assert_close(theirs(tokens).logits, ours.logits(tokens), atol=1e-4, rtol=0)
    start = {"name": "on", "init_from": folder, "data.tokenizer": None}
    assert train(**speedrun(), **start).checkpoints.steps() == [4]
