"""Context parallelism by all-to-all, after DeepSpeed-Ulysses (Jacobs et al. 2023).

Every rank of the group is given the same whole rows of ids, and computes one stretch of each. Only
a layer that mixes positions needs the rest. Around it, the ranks trade their stretch of all heads
or channels for the whole length of a few.
"""

import math

import torch
from torch import Tensor

from headrace.models.parallel import Group

UNSPLIT = Group("context")
"""The group of a rank that computes whole rows by itself."""


def stretch(rows: Tensor, group: Group) -> Tensor:
    """This rank's part [B, T / ranks, ...] of `rows` [B, T, ...]."""
    return rows if group.size == 1 else rows[:, group.share(rows.shape[1])]


def gather_time(x: Tensor, group: Group) -> Tensor:
    """From a stretch [B, T / ranks, N, ...] to whole rows of this rank's [B, T, N / ranks, ...]."""
    if group.size == 1:
        return x
    received = _all_to_all(x.unflatten(2, (group.size, -1)).movedim(2, 0), group)
    return received.movedim(0, 1).flatten(1, 2)


def scatter_time(x: Tensor, group: Group) -> Tensor:
    """The inverse of `gather_time`."""
    if group.size == 1:
        return x
    received = _all_to_all(x.unflatten(1, (group.size, -1)).movedim(1, 0), group)
    return received.movedim(0, 2).flatten(2, 3)


def gather_heads(
    query: Tensor, key: Tensor, value: Tensor, group: Group
) -> tuple[Tensor, Tensor, Tensor]:
    """`gather_time` for the operands of attention [B, T / ranks, heads, d], in one exchange."""
    if (copies := key_copies(key.shape[2], group.size)) > 1:
        # Side by side, as the queries that share a key are.
        key, value = key.repeat_interleave(copies, dim=2), value.repeat_interleave(copies, dim=2)
    by_rank = [x.unflatten(2, (group.size, -1)) for x in (query, key, value)]
    gathered = gather_time(torch.cat(by_rank, dim=3).flatten(2, 3), group)
    query, key, value = gathered.split([x.shape[3] for x in by_rank], dim=2)
    return query, key, value


def key_copies(key_heads: int, ranks: int) -> int:
    """How often each key and value head is repeated, so that the ranks get as many each."""
    return ranks // math.gcd(ranks, key_heads)


def _all_to_all(by_rank: Tensor, group: Group) -> Tensor:
    """Sends `by_rank[r]` to rank r, and returns what each rank sent. It has a gradient."""
    by_rank, one_each = by_rank.contiguous(), [1] * group.size
    if group.process_group is None:
        return by_rank.clone()
    # The operators behind torch's functional collectives, whose wrappers would return a subclass
    # of Tensor that only delays this wait.
    operators, name = torch.ops._c10d_functional, group.process_group.group_name
    received: Tensor = operators.wait_tensor(
        operators.all_to_all_single(by_rank, one_each, one_each, name)
    )
    return received
