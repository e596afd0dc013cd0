"""Several projections of one input, as one matrix product."""

from torch import Tensor, nn


class FusedLinear(nn.Linear):
    """A linear layer whose output is several projections side by side, of widths `sizes`."""

    def __init__(self, width: int, sizes: tuple[int, ...], bias: bool) -> None:
        super().__init__(width, sum(sizes), bias=bias)
        self.sizes = sizes

    def parts(self, x: Tensor) -> tuple[Tensor, ...]:
        projections: tuple[Tensor, ...] = self(x).split(self.sizes, dim=-1)
        return projections
