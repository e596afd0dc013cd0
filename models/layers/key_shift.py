"""Mixes each token's key with that of the token before it (Olsson et al. 2022; Xu et al. 2024).

To copy what followed an earlier "Ada", a head must find the token *after* it. That usually takes
two layers that learn to work together. With shifted keys, one head can do it alone.
"""

import torch
from torch import Tensor, nn

from headrace.models.cache import LayerCache
from headrace.models.layers.context import previous_stretch_end
from headrace.models.parallel import Group, Groups, ParallelLayer, split_parameter


class KeyShift(ParallelLayer):
    """`weight` is each channel's share of the earlier key."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels))

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 0.5)

    def distribute(self, groups: Groups) -> None:
        super().distribute(groups)
        split_parameter(self.weight, groups.tensor, 0)

    def forward(
        self, key: Tensor, positions: Tensor, row_group: Group, cache: LayerCache | None
    ) -> Tensor:
        """`key` is [B, T, channels]. A token whose position [B, T] is 0 has none before it."""
        if cache is None:
            first = previous_stretch_end(key, row_group)
        else:
            first = key[:, :1] if cache.last_key is None else cache.last_key
            cache.last_key = key[:, -1:]
        earlier = torch.cat([first, key[:, :-1]], dim=1)
        earlier = torch.where(positions.unsqueeze(-1) > 0, earlier, 0.0)
        return torch.lerp(key, earlier, self.weight.to(key.dtype))
