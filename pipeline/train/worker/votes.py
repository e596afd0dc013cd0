"""Lets the ranks agree on a turn, over the host's network, so no device has to wait."""

from datetime import timedelta

import torch
import torch.distributed as dist


class Votes:
    def __init__(self, timeout: timedelta) -> None:
        self._alone = dist.get_world_size() == 1
        self._group = None if self._alone else dist.new_group(backend="gloo", timeout=timeout)

    def meet(self) -> None:
        self._largest([0])

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank has raised it."""
        return [bool(value) for value in self._largest(list(map(int, flags)))]

    def largest(self, value: int) -> int:
        return self._largest([value])[0]

    def _largest(self, values: list[int]) -> list[int]:
        if self._alone:
            return values
        tensor = torch.tensor(values)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return tensor.tolist()
