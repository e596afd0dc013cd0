"""The options of `arch: llama`."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from headrace.models.config import ModelConfig, check_heads
from headrace.models.layers import rope

WINDOW_KEYS = ("sliding_window", "window_pattern")
BALANCE_KEYS = ("balance", "balance_weight", "bias_rate")
MIXTURE_KEYS = (
    *("experts", "experts_per_token", "expert_width", "shared_experts"),
    *("router", "normalize_gates", *BALANCE_KEYS),
)


class LlamaConfig(ModelConfig):
    adjustable = frozenset(
        {"rope_base", "rope_scaling", "extend_context", "init", *WINDOW_KEYS, *BALANCE_KEYS}
    )

    layers: int = Field(default=12, gt=0)
    """Number of blocks."""
    heads: int = Field(default=12, gt=0)
    """Query heads in a block; must divide `width`."""
    width: int = Field(default=768, gt=0)
    """Size of a token's hidden state."""
    kv_heads: int = Field(default=0, ge=0)
    """Key and value heads; must divide `heads`. 0 is as many as `heads`."""
    head_width: int = Field(default=0, ge=0)
    """Size of a head; must be even. 0 is `width / heads`."""
    mlp_width: int = Field(default=0, ge=0)
    """Size of SwiGLU's inner layer; 0 is 8/3 of `width`, rounded up to a multiple of 64."""
    qk_norm: bool = False
    """Whether each head's queries and keys are normalized, which allows higher learning rates."""
    tie_embeddings: bool = False
    """Whether the head shares the token embedding's weight."""
    init: Literal["gpt2", "fan_in", "induction"] = "gpt2"
    """The first weights. `gpt2` draws them at 0.02. `fan_in` draws embeddings at 1 and matrices at
    1 / sqrt(`width`), and each block starts by adding nothing. `induction` is `fan_in`, with
    attention that starts by finding what followed an earlier copy of the token."""
    norm_eps: float = Field(default=1e-5, gt=0)
    """RMSNorm's epsilon."""
    rope_base: float = Field(default=10_000.0, gt=1)
    """The base of the rotary frequencies, also called theta."""
    rope_scaling: rope.RopeScaling | None = None
    """`{kind, factor, original_context}`; the kind is `linear`, `ntk`, `yarn` or `llama3`."""
    extend_context: rope.ExtensionMethod | None = None
    """How `init_from` scales positions to a longer context. Default: as the source, else `yarn`."""
    sliding_window: int = Field(default=0, ge=0)
    """How many tokens each one attends to, itself included. 0 is all that came before it."""
    window_pattern: str = "S"
    """Repeated over the layers: `S` has the sliding window, and `L` attends to everything."""
    experts: int = Field(default=0, ge=0)
    """Routed experts in each block, in place of its MLP. 0 is a dense model."""
    experts_per_token: int = Field(default=2, gt=0)
    """How many of them each token goes through."""
    expert_width: int = Field(default=0, ge=0)
    """Size of an expert's inner layer; 0 is `mlp_width`."""
    shared_experts: int = Field(default=0, ge=0)
    """More experts of that size, which every token goes through."""
    balance: Literal["aux", "bias"] = "aux"
    """What keeps the experts evenly used: an auxiliary loss, or a bias on their scores."""
    balance_weight: float = Field(default=0.01, ge=0)
    """With `balance: aux`, the weight of each layer's balancing loss."""
    bias_rate: float = Field(default=0.001, ge=0)
    """With `balance: bias`, how far an expert's bias moves in a step."""
    router: Literal["softmax", "sigmoid"] | None = None
    """The scores. Default: `sigmoid` with a bias, shared experts or one expert a token."""
    normalize_gates: bool | None = None
    """Whether the weights of a token's experts add up to 1. Default: unless it has only one."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        check_heads(self.heads, self.width)
        self.head_width = self.head_width or self.width // self.heads
        self.kv_heads = self.kv_heads or self.heads
        self.mlp_width = self.mlp_width or 64 * math.ceil(8 * self.width / 3 / 64)
        if self.heads % self.kv_heads:
            raise ValueError(
                f"model.kv_heads: {self.kv_heads} does not divide model.heads, {self.heads}. "
                "Make the heads a multiple of it."
            )
        if self.head_width % 2:
            raise ValueError(
                f"model.head_width: rotary positions need an even size, not {self.head_width}. "
                "Change it, model.width or model.heads."
            )
        return self

    @model_validator(mode="after")
    def _has_usable_windows(self) -> Self:
        if not self.window_pattern or self.window_pattern.strip("SL"):
            raise ValueError("model.window_pattern: should be letters S and L, such as SSSL.")
        if self.window_pattern != "S" and not self.sliding_window:
            raise ValueError("model.window_pattern: it needs model.sliding_window too.")
        if self.sliding_window and "S" not in self.window_pattern[: self.layers]:
            raise ValueError("model.window_pattern: it gives no layer the window. Add an S.")
        return self

    @property
    def starts_with_induction(self) -> bool:
        """It takes two layers."""
        return self.init == "induction" and self.layers > 1

    @property
    def windows(self) -> list[int]:
        """Of each layer, or 0 for one that has none."""
        letters = itertools.islice(itertools.cycle(self.window_pattern), self.layers)
        return [self.sliding_window if letter == "S" else 0 for letter in letters]

    @model_validator(mode="after")
    def _complete_mixture(self) -> Self:
        if not self.experts:
            for key in MIXTURE_KEYS:
                if getattr(self, key) != type(self).model_fields[key].default:
                    raise ValueError(f"model.{key}: it needs a mixture. Set model.experts too.")
            return self
        if self.experts == 1:
            raise ValueError("model.experts: a mixture needs 2 or more. 0 is a dense model.")
        if self.experts_per_token > self.experts:
            raise ValueError(
                f"model.experts_per_token: {self.experts_per_token} is more than model.experts, "
                f"{self.experts}. Lower it."
            )
        self.expert_width = self.expert_width or self.mlp_width
        is_single = self.experts_per_token == 1
        if self.normalize_gates is None:  # a single gate would always be 1, and get no gradient
            self.normalize_gates = not is_single
        if self.router is None:  # the choice for which transformers has a class
            is_sigmoid = self.balance == "bias" or self.shared_experts or is_single
            self.router = "sigmoid" if is_sigmoid else "softmax"
        if self.balance == "bias" and self.router == "softmax":
            raise ValueError(
                "model.balance: bias needs sigmoid scores, and model.router is softmax. Use aux."
            )
        return self

    def continued(self, options: Mapping[str, Any], old_context: int, new_context: int) -> Self:
        source = self
        if options.get("experts") and not self.experts:  # upcycling
            mixture = {key: options[key] for key in MIXTURE_KEYS if key in options}
            source = self.parse(self.model_dump(mode="json") | mixture)
        merged = super(LlamaConfig, source).continued(options, old_context, new_context)
        set_explicitly = (merged.rope_base, merged.rope_scaling) != (
            self.rope_base,
            self.rope_scaling,
        )
        if new_context > old_context and not set_explicitly:
            kind = options.get("extend_context")
            merged.rope_scaling = rope.extended_scaling(
                self.rope_scaling, kind, old_context, new_context
            )
        return merged
