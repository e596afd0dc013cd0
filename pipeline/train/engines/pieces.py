"""Where parameters lie in flat tensors."""

from typing import NamedTuple

from torch import Tensor


class Piece(NamedTuple):
    """`length` elements of a flattened parameter from `start` on, at `offset` in a flat tensor."""

    name: str
    start: int
    length: int
    offset: int

    def of(self, flat: Tensor) -> Tensor:
        return flat[self.offset : self.offset + self.length]
