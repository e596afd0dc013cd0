"""`model.key_shift`, against transformers. `test_architectures.py` has documents and the cache."""

import transformers

from headrace.models.conversion import as_transformers
from headrace.models.weights import load_model
from tests.models.zoo import TINY, assert_near, fresh, perturbed, random_tokens, weights_of

SHIFTED = TINY["llama-shift"]


def test_it_is_qwen3_with_each_key_mixed_with_the_last():
    _, model = perturbed(SHIFTED)
    plain, _ = fresh(SHIFTED | {"key_shift": False})
    theirs = load_model(*as_transformers(plain, weights_of(model))).wrapped
    assert isinstance(theirs, transformers.Qwen3ForCausalLM)
    tokens = random_tokens()
    assert (theirs(tokens).logits - model.logits(tokens)).abs().max() > 0.1
    for layer, block in zip(theirs.model.layers, model.blocks, strict=True):

        def mix(module, inputs, keys, share=block.key_shift.weight):
            mixed = (1 - share) * keys
            for position in range(1, keys.shape[1]):
                mixed[:, position] += share * keys[:, position - 1]
            return mixed

        layer.self_attn.k_proj.register_forward_hook(mix)
    assert_near(model.logits(tokens), theirs(tokens).logits)
