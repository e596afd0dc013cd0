"""`model.init`: the first weights of a `llama`."""

import math

import pytest
import torch

from headrace.models.conversion import as_transformers
from headrace.models.weights import load_model
from tests.models.zoo import EXPERTS, TINY, fresh, random_tokens, weights_of

INDUCTION = {"arch": "llama", "layers": 3, "heads": 4, "width": 256, "init": "induction"}
INDUCTION |= {"qk_norm": True, "rope_base": 100_000}


@pytest.mark.parametrize("more", [{}, EXPERTS | {"shared_experts": 1}], ids=["dense", "experts"])
def test_with_fan_in_the_blocks_start_by_adding_nothing(more):
    _, model = fresh(
        {"arch": "llama", "layers": 2, "heads": 2, "width": 64, "init": "fan_in"} | more
    )
    tokens = random_tokens()
    assert torch.equal(model.hidden(tokens), model.norm(model.embedding(tokens)))
    for weight, std in [
        (model.embedding.weight[:257], 1),
        (model.blocks[1].qkv.weight, 1 / 8),
        (model.head.weight[:257], 0.001),
    ]:
        assert weight.std().item() == pytest.approx(std, rel=0.05)
    assert not model.embedding.weight[257:].any()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("init", ["fan_in", "induction"])
def test_the_first_loss_is_near_that_of_a_uniform_guess(init, tied):
    _, model = fresh(TINY["llama-qk"] | {"init": init, "tie_embeddings": tied}, vocab_size=1000)
    tokens, targets = (random_tokens(8, vocab_size=1000, seed=seed) for seed in (1, 2))
    loss = model(tokens, targets).item() / targets.numel()
    assert loss == pytest.approx(math.log(1000), abs=0.05)


@pytest.mark.parametrize(
    "more",
    [{}, {"kv_heads": 2}, {"qk_norm": False}, {"tie_embeddings": True}, {"head_width": 128}],
    ids=str,
)
def test_an_untrained_model_attends_to_what_followed_an_earlier_copy(more):
    spec, model = fresh(INDUCTION | more)
    theirs = load_model(*as_transformers(spec, weights_of(model))).wrapped
    theirs.set_attn_implementation("eager")
    twice = torch.randperm(257, generator=torch.Generator().manual_seed(0))[:24].repeat(1, 2)
    first, *later = theirs(twice, output_attentions=True).attentions  # each [1, H, T, T]
    assert first.diagonal(-1, 2, 3).mean() > 0.75
    for attention in later:
        by_distance = [attention[0, 0].diagonal(-back)[-20:].mean() for back in range(28)]
        assert torch.stack(by_distance).argmax() == 23


def test_with_one_layer_induction_is_fan_in():
    ours, plain = (
        fresh(INDUCTION | {"layers": 1, "init": init})[1] for init in ("induction", "fan_in")
    )
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), atol=0, rtol=0)
