"""What `size` derives, against the models that transformers builds and the rules worked by hand."""

import itertools

import pytest
import torch
import transformers

from headrace.models.zoo import resolve_spec
from headrace.pipeline.config.load import load_recipe
from headrace.pipeline.errors import UserError
from headrace.pipeline.train.driver.existing_run import load_for_run, open_run
from headrace.pipeline.train.driver.preflight import prepare
from tests.recipes import write_corpus


def speedrun(*overrides):
    return load_recipe("speedrun", overrides)


def derived(recipe):
    return recipe.train.tokens, recipe.train.batch_size, recipe.optim.lr


def test_the_first_releases_rules_are_kept():
    assert derived(speedrun("defaults=1")) == (2_471_362_560, 256, 0.0033)
    overridden = ("data.seq_len=8192", "model.width=1536", "data.tokenizer=bytes")
    assert derived(speedrun("defaults=1", *overridden)) == (2_471_362_560, 256, 0.0033)
    small = speedrun("defaults=1", "size=2", "train.steps=9", "model.heads=4")
    assert [small.model[key] for key in ("layers", "width", "heads")] == [2, 128, 4]
    assert (small.total_steps, small.optim.lr) == (9, 8e-3)
    assert speedrun("defaults=1", "optim.name=adamw").optim.lr == 6e-4


@pytest.mark.parametrize(
    ("width", "mlp_width", "rate"), [(768, 2048, 0.0033), (1536, 4096, 0.0023)]
)
def test_the_length_and_rate_follow_the_real_model(width, mlp_width, rate):
    recipe, heads = speedrun(f"model.width={width}"), width // 64
    config = transformers.Qwen3Config(
        **{"vocab_size": 50304, "hidden_size": width, "intermediate_size": mlp_width},
        **{"num_attention_heads": heads, "num_key_value_heads": heads, "head_dim": 64},
        **{"num_hidden_layers": 12, "tie_word_embeddings": False},
    )
    with torch.device("meta"):
        parameters = transformers.Qwen3ForCausalLM(config).num_parameters()
    assert (recipe.train.tokens, recipe.optim.lr) == (20 * parameters, rate)
    assert recipe.model["heads"] == heads


@pytest.mark.parametrize(
    ("overrides", "rows", "rate"),
    [
        ([], 256, 0.0033),
        (["data.seq_len=8192"], 32, 0.0033),
        (["train.tokens=100B"], 1024, 0.0033),
        (["train.steps=4"], 256, 0.0033),
        (["train.steps=100k"], 1024, 0.0033),
        (["train.tokens=1M"], 2, 0.0033),
        (["train.batch_size=128"], 128, 0.0022),
        (["train.batch_size=1"], 1, 0.0016),
        (["optim.lr_factor=2"], 256, 0.0066),
        (["optim.name=adamw"], 256, 6e-4),
        (["optim.name=adamw", "model.width=1536", "train.tokens=2.5B"], 256, 3e-4),
        (["optim.lr=0.01", "train.batch_size=7"], 7, 0.01),
        (
            ["optim.min_lr=0.001", "train.tokens=100B", "train.ramp={start: 600, every: 9}"],
            1024,
            0.0033,
        ),
    ],
)
def test_the_batch_and_rate_follow_every_override(overrides, rows, rate):
    assert derived(speedrun(*overrides))[1:] == (rows, rate)


def test_experts_count_only_as_far_as_a_token_uses_them():
    def tokens(experts):
        return speedrun("size=2", f"model.experts={experts}", "model.expert_width=64").train.tokens

    assert tokens(16) - tokens(4) == 20 * 2 * 12 * 128  # only the two routers have grown


def test_the_shape_always_fits_what_is_given():
    given = {"heads": [3, 7], "width": [80, 1000], "kv_heads": [2, 4], "head_width": [128]}
    pairs = [(key, value) for key, values in given.items() for value in values]
    for size, (key, value) in itertools.product([1, 5, 12], pairs):
        model = speedrun(f"size={size}", f"model.{key}={value}", "train.tokens=1B").model
        assert (model["layers"], model[key]) == (size, value)
        resolve_spec(model, vocab_size=100, context=8)
    assert "heads" not in speedrun("size=1", "model={arch: gss}").model


@pytest.mark.parametrize("more", ["optim.lr=0.1", "size=null", "defaults=1", "optim.name=m:C"])
def test_a_factor_with_nothing_to_multiply_is_refused(more):
    with pytest.raises(UserError, match="lr_factor multiplies"):
        speedrun("optim.lr_factor=2", more)


def test_a_run_is_sized_with_its_own_tokenizer_and_continues_so(tmp_path):
    keys = ["size=2", "data.tokenizer=bytes", "data.seq_len=64", f"storage={tmp_path}/runs"]
    keys += [f"data.sources.0.path={write_corpus(tmp_path / 'a.jsonl')}", "eval.every=0"]
    recipe = load_for_run("speedrun", keys)
    prepared = prepare(recipe, *open_run(recipe))
    assert recipe.train.tokens == 20 * prepared.info.parameters
    prepared.store()
    assert open_run(load_for_run("speedrun", keys))[1]
    assert open_run(load_for_run(f"{prepared.run.url}/recipe.yaml"))[1]
