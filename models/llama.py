"""Llama: RMSNorm, rotary positions, grouped-query attention, and a SwiGLU or a mixture of them."""

import math
from typing import NamedTuple

from torch import Tensor, nn

from headrace.models import induction
from headrace.models.base import INITIAL_STD, LanguageModel
from headrace.models.cache import Cache, LayerCache
from headrace.models.layers import rope
from headrace.models.layers.attention import Mask, attend, token_positions, window_mask
from headrace.models.layers.context import stretch
from headrace.models.layers.experts import Experts, MixtureOfExperts, Router
from headrace.models.layers.linear import FusedLinear, RowLinear
from headrace.models.layers.vocabulary import Head, TokenEmbedding, padded
from headrace.models.llama_adapter import LlamaAdapter
from headrace.models.llama_config import LlamaConfig
from headrace.models.mixture import MixtureSpec
from headrace.models.outputs import Choices, Hidden
from headrace.models.parallel import Groups, Kind, ParallelLayer, mark_partial_gradient


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        # Under autocast the weight is fp32, and the fused kernel needs the input's dtype.
        return nn.functional.rms_norm(x, x.shape[-1:], self.weight.to(x.dtype), self.eps)


class HeadNorm(RMSNorm, ParallelLayer):
    """One weight for all the heads, of which each tensor rank has only some."""

    def distribute(self, groups: Groups) -> None:
        mark_partial_gradient(self.weight)


class LlamaBlock(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        width, eps = config.width, config.norm_eps
        queries, keys = config.heads * config.head_width, config.kv_heads * config.head_width
        self.head_width = config.head_width
        self.attention_norm = RMSNorm(width, eps)
        self.qkv = FusedLinear(width, (queries, keys, keys), bias=False)
        self.query_norm = HeadNorm(config.head_width, eps) if config.qk_norm else None
        self.key_norm = HeadNorm(config.head_width, eps) if config.qk_norm else None
        self.attention_out = RowLinear(queries, width, bias=False)
        self.mlp_norm = RMSNorm(width, eps)
        self.moe = _mixture_of_experts(config) if config.experts else None
        if self.moe is None:
            self.mlp_in = FusedLinear(width, (config.mlp_width, config.mlp_width), bias=False)
            self.mlp_out = RowLinear(config.mlp_width, width, bias=False)

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, mask: Mask, cache: LayerCache | None
    ) -> Tensor | tuple[Tensor, Choices]:
        projections = self.qkv.parts(self.attention_norm(x))
        query, key, value = (p.unflatten(2, (-1, self.head_width)) for p in projections)
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)  # [B, T, H, d]
        query, key = rope.rotate(query, cos, sin), rope.rotate(key, cos, sin)
        x = x + self.attention_out(attend(query, key, value, mask, cache))
        if self.moe is not None:
            mixed, choices = self.moe(self.mlp_norm(x))
            return x + mixed, choices
        gate, up = self.mlp_in.parts(self.mlp_norm(x))
        return x + self.mlp_out(nn.functional.silu(gate) * up)


def _mixture_of_experts(config: LlamaConfig) -> MixtureOfExperts:
    router = Router(
        config.width,
        config.experts,
        config.experts_per_token,
        sigmoid=config.router == "sigmoid",
        normalize=bool(config.normalize_gates),
    )
    experts = Experts(config.experts, config.width, config.expert_width)
    return MixtureOfExperts(router, experts, config.shared_experts)


def _mixture_spec(config: LlamaConfig) -> MixtureSpec:
    layers = [f"blocks.{index}.moe" for index in range(config.layers)]
    projections = {"gate_up": (config.expert_width,) * 2, "down": (config.width,)}
    has_bias = config.balance == "bias"
    return MixtureSpec(
        config.experts,
        config.experts_per_token,
        {f"{layer}.experts.{name}": rows for layer in layers for name, rows in projections.items()},
        loss_weight=0.0 if has_bias else config.balance_weight,
        biases=[f"{layer}.router.bias" for layer in layers if has_bias],
        bias_rate=config.bias_rate,
    )


class _InitialStds(NamedTuple):
    embedding: float
    inner: float
    """Of the matrices that read from the residual stream."""
    residual: float
    """Of those that add to it."""
    head: float


def _initial_stds(config: LlamaConfig) -> _InitialStds:
    if config.init == "gpt2":
        # Each block adds to the residual stream twice. This keeps its variance constant.
        residual = INITIAL_STD / math.sqrt(2 * config.layers)
        return _InitialStds(INITIAL_STD, INITIAL_STD, residual, INITIAL_STD)
    # As in nanochat. A tied embedding is also the head, and would give huge first logits.
    embedding, head = (INITIAL_STD, INITIAL_STD) if config.tie_embeddings else (1.0, 0.001)
    return _InitialStds(embedding, 1 / math.sqrt(config.width), 0.0, head)


class Llama(LanguageModel):
    Config = LlamaConfig
    foreign_format = LlamaAdapter()
    supports_documents = True
    supports_cache = True
    config: LlamaConfig

    def __init__(self, config: LlamaConfig, vocab_size: int, context: int) -> None:
        super().__init__(config, vocab_size, context)
        self.embedding = TokenEmbedding(vocab_size, config.width)
        self.blocks = nn.ModuleList(LlamaBlock(config) for _ in range(config.layers))
        self.norm = RMSNorm(config.width, config.norm_eps)
        self.head = Head(
            vocab_size, config.width, self.embedding if config.tie_embeddings else None
        )
        self.windows = config.windows
        self.mixture_spec = _mixture_spec(config) if config.experts else None

    def parallel_sizes(self) -> dict[Kind, dict[str, int]]:
        config = self.config
        inner = "expert_width" if config.experts else "mlp_width"
        sizes: dict[Kind, dict[str, int]] = {
            "context": {"model.heads": config.heads},
            "tensor": {
                "model.heads": config.heads,
                "model.kv_heads": config.kv_heads,
                f"model.{inner}": getattr(config, inner),
                "the padded vocabulary": padded(self.vocab_size),
            },
        }
        if config.experts:
            sizes["expert"] = {"model.experts": config.experts}
        return sizes

    def hidden(
        self, tokens: Tensor, documents: Tensor | None = None, cache: Cache | None = None
    ) -> Tensor | Hidden:
        config, group = self.config, self.row_group
        positions = stretch(token_positions(tokens, documents, cache), group)
        cos, sin = rope.rotations(
            positions, config.head_width, config.rope_base, config.rope_scaling
        )
        masks = {
            window: window_mask(tokens, documents, cache, window, config.head_width, group)
            for window in dict.fromkeys(self.windows)
        }
        x = self.embedding(stretch(tokens, group))  # [B, T, D]
        choices = []
        for index, block in enumerate(self.blocks):
            mask = masks[self.windows[index]]
            x = self.run_block(block, x, cos, sin, mask, cache.layer(index) if cache else None)
            if config.experts:
                x, chosen = x
                choices.append(chosen)
        states: Tensor = self.norm(x)
        reports = self.training and self.reports_routing
        return Hidden(states, choices=choices) if choices and reports else states

    def initialize(self, module: nn.Module) -> None:
        super().initialize(module)
        std = _initial_stds(self.config)
        if isinstance(module, TokenEmbedding | Head):
            wanted = std.embedding if module is self.embedding else std.head
            module.weight.mul_(wanted / INITIAL_STD)  # which keeps the padding at zero
        elif isinstance(module, FusedLinear):
            module.weight.mul_(std.inner / INITIAL_STD)
        elif isinstance(module, LlamaBlock):
            nn.init.normal_(module.attention_out.weight, std=std.residual)
            if module.moe is None:
                nn.init.normal_(module.mlp_out.weight, std=std.residual)
        elif isinstance(module, MixtureOfExperts):
            nn.init.normal_(module.router.weight, std=INITIAL_STD)
            nn.init.normal_(module.experts.gate_up, std=std.inner)
            nn.init.normal_(module.experts.down, std=std.residual)
            if module.shared_out is not None:
                nn.init.normal_(module.shared_out.weight, std=std.residual)
        if self.config.starts_with_induction:
            self._start_with_induction(module, std.embedding)

    def _start_with_induction(self, module: nn.Module, std: float) -> None:
        if module is self.embedding:
            induction.add_constant_channel(self.embedding.weight[: self.vocab_size], std)
        elif isinstance(module, LlamaBlock) and module is self.blocks[0]:
            weights = module.qkv.weight, module.attention_out.weight
            induction.attend_to_previous_token(self.config, *weights, std)
            for norm in filter(None, (module.query_norm, module.key_norm)):
                nn.init.constant_(norm.weight, induction.SHARPNESS)
        elif isinstance(module, LlamaBlock):
            induction.match_previous_token(self.config, module.qkv.weight)

    def flops_per_token(self, seq_len: int) -> float:
        """A layer with a window counts as one with rows of that length, as in nanochat."""
        unseen = sum(max(0, seq_len - window) for window in self.windows if window)
        saved = 12 * self.config.heads * self.config.head_width * unseen
        return super().flops_per_token(seq_len) - saved

    def attention_width(self) -> int:
        return self.config.layers * self.config.heads * self.config.head_width
