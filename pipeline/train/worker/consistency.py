"""Checks that ranks which should hold the same weights do. A faulty device raises no error."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch
import xxhash
from torch import Tensor

from headrace.models.parallel import Group
from headrace.pipeline.train.engines.base import Engine
from headrace.pipeline.train.messages import WeightsDifferError
from headrace.pipeline.train.parameters import ParameterInfo

Part = tuple[object, ...]
"""Ranks with the same `Part` hold the same elements."""

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def check_weights_agree(engine: Engine, step: int) -> None:
    """Every rank must call it, and all raise together. It waits for the device."""
    # XLA cannot view a tensor's bits. Its engine's `device` is the CPU, so ask the model.
    if engine.mesh.world_size == 1 or next(engine.model.parameters()).device.type == "xla":
        return
    sums: dict[Part, list[Tensor]] = defaultdict(list)
    for part, values in _copies(engine):
        sums[part].append(sum_of_bits(values).long())
    digests = {
        part: xxhash.xxh3_64_intdigest(torch.stack(own).cpu().numpy().tobytes())
        for part, own in sums.items()
    }
    if ranks := odd_ones_out(engine.mesh.gather_unless_equal(digests)):
        raise WeightsDifferError(step, ranks)


def sum_of_bits(values: Tensor) -> Tensor:
    """A checksum. Integers that wrap round add up alike in any order, and need no copy."""
    bits = values.detach().view(_INTEGERS[values.element_size()])
    return bits.sum(dtype=bits.dtype)


def odd_ones_out(by_rank: Sequence[Mapping[Part, int]]) -> list[int]:
    """The ranks that differ from the majority for some part; with no majority, all that hold it."""
    odd = set()
    for part in {part for digests in by_rank for part in digests}:
        held = {rank: digests[part] for rank, digests in enumerate(by_rank) if part in digests}
        usual, count = Counter(held.values()).most_common(1)[0]
        odd |= {rank for rank, own in held.items() if own != usual or 2 * count <= len(held)}
    return sorted(odd)


def may_round_apart(summed_over: Sequence[Group]) -> list[Group]:
    """Of the groups over which a gradient is summed in turn, those whose ranks may differ after.

    Each of their ranks makes the later sums in a communicator of its own, and NCCL may order
    three or more terms differently in each.
    """
    later = [summed_over[index + 1 :] for index in range(len(summed_over))]
    return [g for g, rest in zip(summed_over, later, strict=True) if any(r.size > 2 for r in rest)]


def _copies(engine: Engine) -> Iterator[tuple[Part, Tensor]]:
    mesh = engine.mesh

    def place(info: ParameterInfo) -> Part:
        # Each copy of a shard orthogonalizes for itself, and tuned kernels may round differently.
        is_own = info.rule == "muon"
        tensor, expert = mesh.groups.tensor.rank, mesh.groups.expert.rank
        summed_over = [mesh.shard] * engine.optimizer.is_replicated + mesh.copies_of(info)
        return (
            tuple((group.kind, group.rank) for group in may_round_apart(summed_over)),
            tensor if info.split_by("tensor") else None,
            expert if info.split_by("expert") or is_own else None,
            mesh.replicas.rank if is_own else None,
        )

    if not engine.shards_weights:
        for name, info in engine.table.items():
            yield ("model", *place(info)), engine.model.get_parameter(name)
    if mesh.has_copies and not engine.optimizer.is_replicated:
        for span, values in engine.optimizer.tensors():
            if span.slot == "weight":
                yield ("shard", mesh.shard.rank, *place(engine.table[span.name])), values
