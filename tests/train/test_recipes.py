"""Every built-in recipe is sound at full size, and trains when overrides alone scale it down."""

import math

import pytest
import transformers

from headrace.models.weights import parameter_shapes
from headrace.models.zoo import build_skeleton, resolve_spec
from headrace.pipeline.config.builtin import builtin_recipes
from headrace.pipeline.config.load import load_recipe
from tests.recipes import assert_same_run, column, resumed_from
from tests.train import gloo

# The vocabulary, and the millions of parameters that the shape is known by.
FULL_SIZE = {
    "demo": (257, 0.64),
    "decoder-synthetic": (3200, 213),
    "gpt2-124m": (50257, 124.5),
    "gpt2-cosmopedia": (50257, 124),
    "gss-c4": (50257, 708),
    "llama-1b": (32000, 1123),
    "llama-8b": (128256, 8030),
    "llama-8b-long": (128256, 8030),
    "llama-70b": (128256, 70554),
    "moe-7b": (50257, 6919),
    "nanogpt-fineweb": (50257, 16.1),
    "speedrun": (50257, 162.2),
}
FROM_WEIGHTS = ["gpt2-chat", "gpt2-long"]
ATTENTION = {"model.layers": 1, "model.width": 16, "model.heads": 2}
LLAMA = {**ATTENTION, "model.kv_heads": 1, "model.mlp_width": 32}
PAIR = {"cluster.workers": 2}
SMALL = {
    **dict.fromkeys(["demo", "gpt2-124m", "gpt2-cosmopedia", "nanogpt-fineweb"], ATTENTION),
    **dict.fromkeys(["decoder-synthetic", "llama-1b", "llama-8b"], LLAMA),
    "gss-c4": {"model.layers": 1, "model.width": 16, "model.channels": 8, "model.states": 8},
    "speedrun": {"size": 1},
    "llama-8b-long": {**LLAMA, **PAIR, "cluster.context_parallel": 2},
    "llama-70b": {**LLAMA, **PAIR, "model.kv_heads": 2},
    "moe-7b": {**ATTENTION, **PAIR, "model.expert_width": 8, "cluster.expert_parallel": 2},
}


def test_every_recipe_is_covered():
    assert sorted(builtin_recipes()) == sorted([*FULL_SIZE, *FROM_WEIGHTS])


@pytest.mark.parametrize("name", FULL_SIZE)
def test_the_size_is_the_known_one(name):
    recipe, (vocabulary, millions) = load_recipe(name), FULL_SIZE[name]
    spec = resolve_spec(recipe.model, vocab_size=vocabulary, context=recipe.data.seq_len)
    count = sum(map(math.prod, parameter_shapes(spec).values()))
    assert count / 1e6 == pytest.approx(millions, rel=0.01)


def test_a_token_of_moe_7b_uses_1_3_billion_parameters():
    model = build_skeleton(
        resolve_spec(load_recipe("moe-7b").model, vocab_size=50257, context=4096)
    )
    active = sum(p.numel() for p in model.parameters()) - model.inactive_parameters()
    assert active == pytest.approx(1.3e9, rel=0.02)


@pytest.fixture
def scaled(tmp_path, shared_data):
    def recipe(recipe_name, **more):
        keys = {"storage": str(tmp_path), "train.steps": 3, "train.batch_size": 2}
        keys |= {"data.seq_len": 32, "data.block_bytes": "50k", "eval.max_tokens": 100}
        if recipe_name not in ("demo", "decoder-synthetic"):
            keys |= {"data.sources.0.path": str(shared_data / "c4-sample.jsonl")}
        if recipe_name not in ("decoder-synthetic", *FROM_WEIGHTS):
            keys |= {"data.tokenizer": "bytes"}
        keys |= {"sample.max_tokens": 3, **SMALL.get(recipe_name, {})}
        return load_recipe(recipe_name, keys | more)

    return recipe


def assert_trains_and_resumes(ranks, recipe):
    """`recipe` takes more overrides."""
    whole = gloo.train(ranks, recipe())
    assert column(whole, "step") == [1, 2, 3]
    assert all(column(whole, "grad_norm"))
    gloo.train(ranks, recipe(**{"name": "halves", "train.stop_at": 2}))
    halves = gloo.train(ranks, recipe(name="halves"))
    assert resumed_from(halves) == [2]
    assert_same_run(halves, whole)
    return whole


@pytest.mark.parametrize("name", SMALL)
def test_it_trains_scaled_down(ranks, scaled, name):
    run = assert_trains_and_resumes(ranks, lambda **more: scaled(name, **more))
    assert column(run, "loss")[0] == pytest.approx(
        math.log(run.info().model["vocab_size"]), abs=0.3
    )


def test_gpt2_chat_goes_on_from_gpt2_cosmopedia(ranks, scaled, shared_data):
    base = gloo.train(ranks, scaled("gpt2-cosmopedia", **{"data.seq_len": 256}))
    keys = {"init_from": base.url, "data.seq_len": 256, "cluster.zero": 3, "cluster.workers": 2}
    keys |= {"data.sources.0.path": str(shared_data / "chat-messages-oasst.jsonl")}
    run = assert_trains_and_resumes(ranks, lambda **more: scaled("gpt2-chat", **keys, **more))
    assert run.info().model["vocab_size"] > base.info().model["vocab_size"]


def test_gpt2_long_extends_a_hugging_face_model(ranks, scaled, tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, n_positions=16)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "gpt2")
    transformers.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(
        tmp_path / "gpt2"
    )
    keys = {"init_from": str(tmp_path / "gpt2"), "train.ramp.every": 1, "cluster.zero": 2}
    run = assert_trains_and_resumes(ranks, lambda **more: scaled("gpt2-long", **keys, **more))
    assert (run.info().model["context"], column(run, "rows")) == (32, [1, 2, 2])
    full = load_recipe("gpt2-long")
    rows = sum(map(full.rows_at, range(1, full.total_steps + 1)))
    assert rows * 8192 == pytest.approx(1e9, rel=1e-3)
