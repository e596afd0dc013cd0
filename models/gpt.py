"""GPT-2: learned positions, LayerNorm, GELU and a tied head."""

import math
from typing import Literal, Self

from pydantic import Field, model_validator
from torch import Tensor, nn

from models.base import INITIAL_STD, LanguageModel
from models.cache import Cache, LayerCache
from models.config import ModelConfig
from models.layers.attention import Mask, attend, document_mask, token_positions
from models.layers.fused import FusedLinear
from models.layers.vocabulary import Head, TokenEmbedding


class GPTConfig(ModelConfig):
    """The defaults are GPT-2 124M."""

    adjustable = frozenset({"dropout", "extend_context"})

    layers: int = Field(default=12, gt=0)
    """Number of blocks."""
    heads: int = Field(default=12, gt=0)
    """Attention heads in a block; must divide `width`."""
    width: int = Field(default=768, gt=0)
    """Size of a token's hidden state."""
    mlp_width: int = Field(default=0, ge=0)
    """Size of the MLP's inner layer; 0 is four times `width`."""
    bias: bool = True
    """Whether linear layers and norms have biases."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout on the embeddings, the attention weights and each branch's output."""
    activation: Literal["gelu_tanh", "gelu"] = "gelu_tanh"
    """GPT-2's approximation of GELU, or the exact one, which is quicker on a CPU."""
    tie_embeddings: bool = True
    """Whether the head shares the token embedding's weight."""
    norm_eps: float = Field(default=1e-5, gt=0)
    """LayerNorm's epsilon."""
    extend_context: Literal["tile", "interpolate"] = "tile"
    """How `init_from` fills positions beyond the source's: repeat its table, or stretch it."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.width % self.heads:
            raise ValueError(
                f"model.heads: {self.heads} heads do not divide model.width, {self.width}. "
                "Make the width a multiple of the heads."
            )
        self.mlp_width = self.mlp_width or 4 * self.width
        return self


class GPTBlock(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        width, bias = config.width, config.bias
        self.heads = config.heads
        self.dropout = config.dropout
        self.approximate = "tanh" if config.activation == "gelu_tanh" else "none"
        self.attention_norm = nn.LayerNorm(width, config.norm_eps, bias=bias)
        self.qkv = FusedLinear(width, (width, width, width), bias)
        self.attention_out = nn.Linear(width, width, bias)
        self.mlp_norm = nn.LayerNorm(width, config.norm_eps, bias=bias)
        self.mlp_in = nn.Linear(width, config.mlp_width, bias)
        self.mlp_out = nn.Linear(config.mlp_width, width, bias)

    def forward(self, x: Tensor, mask: Mask, cache: LayerCache | None) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        projections = self.qkv.parts(self.attention_norm(x))
        query, key, value = (p.unflatten(2, (self.heads, -1)) for p in projections)  # [B, T, H, d]
        mixed = attend(query, key, value, mask, cache, dropout)
        x = x + nn.functional.dropout(self.attention_out(mixed), dropout)
        inner = nn.functional.gelu(self.mlp_in(self.mlp_norm(x)), approximate=self.approximate)
        return x + nn.functional.dropout(self.mlp_out(inner), dropout)


class GPT(LanguageModel):
    Config = GPTConfig
    supports_documents = True
    supports_cache = True
    config: GPTConfig

    def __init__(self, config: GPTConfig, vocab_size: int, context: int) -> None:
        super().__init__(config, vocab_size, context)
        self.embedding = TokenEmbedding(vocab_size, config.width)
        self.positions = nn.Embedding(context, config.width)
        self.blocks = nn.ModuleList(GPTBlock(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width, config.norm_eps, bias=config.bias)
        self.head = Head(
            vocab_size, config.width, self.embedding if config.tie_embeddings else None
        )

    def hidden(
        self, tokens: Tensor, documents: Tensor | None = None, cache: Cache | None = None
    ) -> Tensor:
        dropout = self.config.dropout if self.training else 0.0
        mask = document_mask(documents, self.config.width // self.config.heads, dropout)
        x = self.embedding(tokens) + self.positions(token_positions(tokens, documents, cache))
        x = nn.functional.dropout(x, dropout)  # [B, T, D]
        for index, block in enumerate(self.blocks):
            x = self.run_block(block, x, mask, cache.layer(index) if cache else None)
        normed: Tensor = self.norm(x)
        return normed

    def initialize(self, module: nn.Module) -> None:
        super().initialize(module)
        if isinstance(module, GPTBlock):
            # Two branches a block add to the residual stream; this keeps its variance level.
            std = INITIAL_STD / math.sqrt(2 * self.config.layers)
            nn.init.normal_(module.attention_out.weight, std=std)
            nn.init.normal_(module.mlp_out.weight, std=std)

    def attention_width(self) -> int:
        return self.config.layers * self.config.width
