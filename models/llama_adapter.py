"""How transformers stores the models that `arch: llama` can be."""

from collections.abc import Mapping
from typing import Any, ClassVar

from headrace.models.adapters import InferredModel, StateDictAdapter, require_heads
from headrace.models.layers import rope
from headrace.models.llama_config import LlamaConfig
from headrace.models.tensor_files import Shape

_REQUIRED: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {},
    "ministral": {},
    "qwen3": {},
    "mixtral": {"router_jitter_noise": 0.0},
    "qwen3_moe": {"decoder_sparse_step": 1, "mlp_only_layers": []},
    "glm4_moe": {
        "first_k_dense_replace": 0,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
    },
}
"""By model type, the settings with which it computes what `llama` does."""

_LAYER_TYPES = {"S": "sliding_attention", "L": "full_attention"}
_WITH_LAYER_TYPES = ("ministral", "qwen3")

_MIXTURE_KEYS = {
    "mixtral": {
        "experts": "num_local_experts",
        "experts_per_token": "num_experts_per_tok",
        "expert_width": "intermediate_size",
    },
    "qwen3_moe": {
        "experts": "num_local_experts",
        "experts_per_token": "num_experts_per_tok",
        "expert_width": "moe_intermediate_size",
        "normalize_gates": "norm_topk_prob",
    },
    "glm4_moe": {
        "experts": "n_routed_experts",
        "experts_per_token": "num_experts_per_tok",
        "expert_width": "moe_intermediate_size",
        "normalize_gates": "norm_topk_prob",
        "shared_experts": "n_shared_experts",
        "qk_norm": "use_qk_norm",
    },
}


class LlamaAdapter(StateDictAdapter):
    """Llama; with QK-norm Qwen3; or with a window Mistral or Ministral.

    Mixtures are Mixtral, Qwen3-MoE or GLM-4.5.
    """

    names: ClassVar = {
        "embedding": "model.embed_tokens",
        "blocks.{}.attention_norm": "model.layers.{}.input_layernorm",
        "blocks.{}.qkv": (
            "model.layers.{}.self_attn.q_proj",
            "model.layers.{}.self_attn.k_proj",
            "model.layers.{}.self_attn.v_proj",
        ),
        "blocks.{}.query_norm": "model.layers.{}.self_attn.q_norm",
        "blocks.{}.key_norm": "model.layers.{}.self_attn.k_norm",
        "blocks.{}.attention_out": "model.layers.{}.self_attn.o_proj",
        "blocks.{}.mlp_norm": "model.layers.{}.post_attention_layernorm",
        "blocks.{}.mlp_in": ("model.layers.{}.mlp.gate_proj", "model.layers.{}.mlp.up_proj"),
        "blocks.{}.mlp_out": "model.layers.{}.mlp.down_proj",
        "blocks.{}.moe.router.weight": "model.layers.{}.mlp.gate.weight",
        "blocks.{}.moe.router.bias": "model.layers.{}.mlp.gate.e_score_correction_bias",
        "blocks.{}.moe.experts.gate_up": "model.layers.{}.mlp.experts.gate_up_proj",
        "blocks.{}.moe.experts.down": "model.layers.{}.mlp.experts.down_proj",
        "blocks.{}.moe.shared_in": (
            "model.layers.{}.mlp.shared_experts.gate_proj",
            "model.layers.{}.mlp.shared_experts.up_proj",
        ),
        "blocks.{}.moe.shared_out": "model.layers.{}.mlp.shared_experts.down_proj",
        "norm": "model.norm",
        "head": "lm_head",
    }
    not_weights = r"\.rotary_emb\.inv_freq$"
    config_keys: ClassVar = {
        "layers": "num_hidden_layers",
        "heads": "num_attention_heads",
        "width": "hidden_size",
        "kv_heads": "num_key_value_heads",
        "head_width": "head_dim",
        "mlp_width": "intermediate_size",
        "tie_embeddings": "tie_word_embeddings",
        "norm_eps": "rms_norm_eps",
    }

    def canonical(self, stored_name: str) -> str:
        has_prefix = stored_name.startswith(("model.", "lm_head."))
        return stored_name if has_prefix else f"model.{stored_name}"

    def infer_from_config(self, config: Mapping[str, Any]) -> InferredModel | None:
        kind = config["model_type"]
        if kind not in _REQUIRED or config["hidden_act"] != "silu":
            return None
        positions = rope.read_rope_parameters(config["rope_parameters"])
        extras = ("attention_bias", "mlp_bias")
        uneven = config["hidden_size"] % config["num_attention_heads"]
        differs = any(config.get(key) != value for key, value in _REQUIRED[kind].items())
        if positions is None or uneven or differs or any(config.get(key) for key in extras):
            return None
        options: dict[str, Any] = {
            ours: config.get(theirs) for ours, theirs in self.config_keys.items()
        }
        options["head_width"] = options["head_width"] or 0
        options["qk_norm"] = kind.startswith("qwen3")
        if kind in _MIXTURE_KEYS:
            options |= _read_mixture(config)
            if options["experts"] < 2:
                return None
        if (windows := _read_windows(config)) is None:
            return None
        options |= windows
        options["rope_base"], options["rope_scaling"] = positions
        return InferredModel(options, config["vocab_size"], config["max_position_embeddings"])

    def infer_from_tensors(
        self, shapes: Mapping[str, Shape], options: Mapping[str, Any]
    ) -> InferredModel | None:
        parts = ("self_attn.q_proj", "self_attn.k_proj", "mlp.up_proj")
        required = ["model.embed_tokens.weight", *(f"model.layers.0.{p}.weight" for p in parts)]
        if not all(name in shapes for name in required):
            return None
        (vocab_size, width), (queries, _), (keys, _), (inner, _) = map(shapes.__getitem__, required)
        heads = require_heads(options)
        from_shapes = {
            "width": width,
            "layers": sum(name.endswith(".input_layernorm.weight") for name in shapes),
            "head_width": queries // heads,
            "kv_heads": keys * heads // queries,
            "mlp_width": inner,
            "qk_norm": "model.layers.0.self_attn.q_norm.weight" in shapes,
        }
        defaults = {"tie_embeddings": "lm_head.weight" not in shapes}
        return InferredModel({**defaults, **options, **from_shapes}, vocab_size, None)

    def transformers_config(
        self, config: LlamaConfig, vocab_size: int, context: int
    ) -> dict[str, Any] | None:
        if (kind := _model_type(config)) is None:
            return None
        positions = rope.write_rope_parameters(
            config.head_width, config.rope_base, config.rope_scaling
        )
        settings = {
            "model_type": kind,
            "vocab_size": vocab_size,
            "max_position_embeddings": context,
            **{theirs: getattr(config, ours) for ours, theirs in self.config_keys.items()},
            **{
                theirs: getattr(config, ours)
                for ours, theirs in _MIXTURE_KEYS.get(kind, {}).items()
            },
            **_REQUIRED[kind],
            **_write_windows(config, kind),
            "rope_parameters": positions,
        }
        if kind == "glm4_moe":
            settings["partial_rotary_factor"] = positions["partial_rotary_factor"] = 1.0
            settings["num_nextn_predict_layers"] = 0
        elif config.experts:
            weight = config.balance_weight * config.layers / config.experts_per_token
            settings["router_aux_loss_coef"] = weight
        return settings


def _model_type(config: LlamaConfig) -> str | None:
    has_two_kinds = len(set(config.windows)) > 1
    if not config.experts:
        windowed = "ministral" if has_two_kinds else "mistral"
        return "qwen3" if config.qk_norm else windowed if config.sliding_window else "llama"
    if config.router == "sigmoid":
        return None if config.sliding_window else "glm4_moe"
    if config.shared_experts or has_two_kinds:
        return None
    return "qwen3_moe" if config.qk_norm else "mixtral" if config.normalize_gates else None


def _read_windows(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """None for a kind of layer that `llama` does not have. Not every type reads these keys."""
    kind = config["model_type"]
    window = None if kind in ("llama", "glm4_moe") else config.get("sliding_window")
    kinds = config["layer_types"] if kind in _WITH_LAYER_TYPES else [_LAYER_TYPES["S"]]
    letters = {name: letter for letter, name in _LAYER_TYPES.items()}
    if not letters.keys() >= set(kinds):
        return None
    pattern = "".join(letters[name] for name in kinds)
    if not window or "S" not in pattern:
        return {}
    # The shortest pattern that repeats to give these layers.
    period = next(n for n in range(1, len(pattern) + 1) if pattern.startswith(pattern[n:]))
    return {"sliding_window": window, "window_pattern": pattern[:period]}


def _write_windows(config: LlamaConfig, kind: str) -> dict[str, Any]:
    if not config.sliding_window:
        return {}
    settings: dict[str, Any] = {"sliding_window": config.sliding_window}
    if kind.startswith("qwen3"):
        settings["use_sliding_window"] = True
    if kind in _WITH_LAYER_TYPES:
        settings["layer_types"] = [_LAYER_TYPES["S" if size else "L"] for size in config.windows]
    return settings


def _read_mixture(config: Mapping[str, Any]) -> dict[str, Any]:
    kind = config["model_type"]
    # transformers stores Qwen3-MoE's number of experts under either name.
    config = {"num_local_experts": config.get("num_experts"), **config}
    options = {ours: config[theirs] for ours, theirs in _MIXTURE_KEYS[kind].items()}
    if kind == "glm4_moe":
        return options | {"router": "sigmoid", "balance": "bias"}
    # An even load makes transformers' loss the experts per token, and ours the layers.
    weight = config["router_aux_loss_coef"] * options["experts_per_token"]
    weight = round(weight / config["num_hidden_layers"], 12)
    return {"router": "softmax", "normalize_gates": True, "balance_weight": weight} | options
