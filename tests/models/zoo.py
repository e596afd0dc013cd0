"""A tiny model of each architecture, for the tests of the zoo and of what uses it."""

import torch

from headrace.models.weights import initial_weights, load_model, stored_tensors
from headrace.models.zoo import resolve_spec

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
EXPERTS = {"experts": 4, "experts_per_token": 2, "expert_width": 16}
TINY = {
    "gpt": {"arch": "gpt", "layers": 2, "heads": 4, "width": 32},
    "gpt-bare": {"layers": 2, "heads": 4, "width": 32, "bias": False, "tie_embeddings": False},
    "llama": {"arch": "llama", "layers": 2, "heads": 4, "kv_heads": 2, "width": 32},
    "llama-qk": {
        **{"arch": "llama", "layers": 2, "heads": 2, "width": 32},
        **{"qk_norm": True, "tie_embeddings": True},
    },
    "llama-window": {
        **{"arch": "llama", "layers": 2, "heads": 4, "kv_heads": 2, "width": 32},
        **{"sliding_window": 8, "window_pattern": "SL"},
    },
    "llama-moe": {"arch": "llama", "layers": 2, "heads": 4, "width": 32, **EXPERTS},
    "gss": {"arch": "gss", "layers": 2, "width": 32, "channels": 16, "states": 24},
    "hf-qwen2": {"arch": "hf", "config": {"model_type": "qwen2", **SIZES, **HEADS}},
    "hf-gemma2": {  # caps its logits, so it makes them itself
        "arch": "hf",
        "config": {"model_type": "gemma2", "head_dim": 8, **SIZES, **HEADS},
    },
}


class Stored:
    """`Weights` from a mapping."""

    def __init__(self, tensors):
        self.tensors = tensors

    def tensor(self, name):
        return self.tensors[name].detach().clone()


def fresh(options, vocab_size=257, context=48, seed=0):
    spec = resolve_spec(options, vocab_size=vocab_size, context=context)
    return spec, load_model(spec, initial_weights(spec, seed))


def perturbed(options, vocab_size=257, context=48, seed=0):
    """A model with noise added, since a new model's output barely depends on most weights."""
    spec, model = fresh(options, vocab_size, context, seed)
    perturb(model, seed)
    return spec, model


def perturb(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn(parameter.shape, generator=generator)
        for name, buffer in model.named_buffers():
            if name.endswith(("router.bias", "e_score_correction_bias")):
                buffer += 0.15 * torch.randn(buffer.shape, generator=generator)
    return model


def weights_of(model):
    return Stored(stored_tensors(model))


def random_tokens(rows=2, length=40, vocab_size=257, seed=1):
    return torch.randint(vocab_size, (rows, length), generator=torch.Generator().manual_seed(seed))


def assert_near(ours, reference, tolerance=1e-4):
    torch.testing.assert_close(ours, reference, atol=tolerance, rtol=0)
