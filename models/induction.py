"""First weights with which a `llama` already attends to what followed an earlier copy of a token.

That circuit, the induction head (Olsson et al. 2022), takes two layers that a model is slow to
match up by itself. Here the first block starts by attending to the token before, and copies it
a third of the width along the residual stream. The later blocks' keys read that copy as their
queries read the current token. These are only starting values: the architecture is unchanged.
"""

import math

import torch
from torch import Tensor

from headrace.models.layers import rope
from headrace.models.llama_config import LlamaConfig

# Attending by position alone needs an input that is the same for all tokens. Channel 0 is that,
# with a quarter of the energy of the others together.
_CONSTANT = 0.5
# Rotary pairs that turn by at least this many radians a token can tell neighbours apart.
_SLOWEST_TURN = 0.15
# Of the first block's queries and keys before QK-norm. Early updates must not drown them.
_QUERY_RMS = 2.5
_COPY_GAIN = 1.2

SHARPNESS = 1.5
"""The first block's QK-norm weights. With 1, much of its attention would go to other tokens."""


def add_constant_channel(embedding: Tensor, std: float) -> None:
    embedding[:, 0] = _CONSTANT * std * math.sqrt(embedding.shape[1])


def attend_to_previous_token(config: LlamaConfig, qkv: Tensor, out: Tensor, std: float) -> None:
    """Sets the first block's attention. `std` is the embedding's."""
    width, size, group = config.width, config.head_width, config.heads // config.kv_heads
    turns = rope.rotations(torch.ones(1, 1), size, config.rope_base, config.rope_scaling)
    cos, sin = (part.flatten() for part in turns)
    fast = (torch.atan2(sin, cos) >= min(_SLOWEST_TURN, math.atan2(sin[0], cos[0]))).float()
    constant = _CONSTANT * math.sqrt(width / (1 + _CONSTANT**2))  # after the block's RMSNorm
    fast *= _QUERY_RMS * math.sqrt(size) / constant / fast.norm()
    query, key, value = _parts(config, qkv.zero_())
    query[:, 0].copy_(torch.cat([fast, 0 * fast]).repeat(config.heads))
    # A key that is turned one position ahead agrees best with the next token's query.
    key[:, 0].copy_(torch.cat([fast * cos, fast * sin]).repeat(config.kv_heads))
    kept = torch.eye(len(value), width)  # [KV * d, D]
    kept[0, 0] = 0
    value.copy_(kept)
    by_query = kept.unflatten(0, (-1, size)).repeat_interleave(group, dim=0).flatten(0, 1)
    out.copy_(by_query.T.roll(_copy_offset(config), dims=0) * (_COPY_GAIN * std / group))


def match_previous_token(config: LlamaConfig, qkv: Tensor) -> None:
    """Makes a later block's keys from its random queries."""
    query, key, _ = _parts(config, qkv)
    query[:, 0] = 0
    first_of_group = query.unflatten(0, (config.kv_heads, -1))[:, : config.head_width]
    key.copy_(first_of_group.flatten(0, 1).roll(_copy_offset(config), dims=1))


def _copy_offset(config: LlamaConfig) -> int:
    """With half the width, a query's copy of the token before would also match that token's key."""
    return config.width // 3


def _parts(config: LlamaConfig, qkv: Tensor) -> tuple[Tensor, ...]:
    heads = config.heads, config.kv_heads, config.kv_heads
    parts: tuple[Tensor, ...] = qkv.split([count * config.head_width for count in heads])
    return parts
