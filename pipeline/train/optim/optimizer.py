"""The optimizer of every engine. It updates whichever parts of the parameters a rank holds.

Unscaling, clipping and the decision to skip all happen here, so they are the same on any engine.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.pipeline.config.optim import OptimConfig
from headrace.pipeline.store.fragments import Span
from headrace.pipeline.store.trainer_state import OptimizerState, Scalar
from headrace.pipeline.train.mesh import ParallelMesh
from headrace.pipeline.train.optim.muon import Muon
from headrace.pipeline.train.optim.rules import AdamW, Gradients, Shard, UpdateRule
from headrace.pipeline.train.optim.user_rule import UserRule
from headrace.pipeline.train.parameters import ParameterInfo, ParameterTable

GradientObserver = Callable[[str, Tensor], None]


@dataclass(frozen=True)
class Update:
    """What the loop asks of one optimizer step."""

    lr: float
    loss_scale: float = 1.0
    skip: bool = False
    """Drop the gradients and change nothing."""
    observers: Sequence[GradientObserver] = ()
    """Are shown slices of each parameter's gradient, unscaled and not yet clipped."""
    on_apply: Callable[[], None] = lambda: None
    """Is called once the gradients are summed, before anything is changed."""


class Segment(NamedTuple):
    """`length` elements of a flattened parameter from `start` on, at `offset` in a flat tensor."""

    name: str
    start: int
    length: int
    offset: int

    def of(self, flat: Tensor) -> Tensor:
        return flat[self.offset : self.offset + self.length]


@dataclass(frozen=True)
class Partition:
    """This rank's fp32 weights for a group of parameters, in one flat tensor."""

    names: list[str]
    """The whole group, including the parameters that lie on other ranks."""
    weights: Tensor
    segments: list[Segment]


def slots_of(rule: str, config: OptimConfig) -> tuple[str, ...]:
    """The tensors of state that an update rule keeps for a parameter."""
    builtin = {"adamw": AdamW.slots, "muon": Muon.slots}
    return builtin[rule] if rule in builtin else UserRule(config).slots


class ShardedOptimizer:
    def __init__(
        self,
        table: ParameterTable,
        config: OptimConfig,
        mesh: ParallelMesh,
        partitions: Sequence[Partition],
        *,
        is_replicated: bool = False,
        compiled: bool = False,
    ) -> None:
        """With `is_replicated`, every rank holds all of its local parameters."""
        self.config, self.partitions = config, partitions
        self._table, self._mesh, self.is_replicated = table, mesh, is_replicated
        self._device = partitions[0].weights.device
        self._rules: dict[str, UpdateRule] = {}
        for name in dict.fromkeys(info.rule for info in table.values() if not info.is_frozen):
            if name == "muon":
                self._rules[name] = Muon(config.momentum, table, mesh, compiled)
            else:
                self._rules[name] = AdamW(config) if name == "adamw" else UserRule(config)
        self.shards: dict[str, Shard] = {}
        for partition in partitions:
            for segment in partition.segments:
                info, weight = table[segment.name], segment.of(partition.weights.detach())
                state = {slot: torch.zeros_like(weight) for slot in self._rules[info.rule].slots}
                self.shards[info.name] = Shard(info, segment.start, weight, state)
        for name, rule in self._rules.items():
            rule.attach([shard for shard in self.shards.values() if shard.info.rule == name])
        # Each parameter's count of updates, and last the run's. On the device, because only there
        # is it known in time whether a step's gradient was finite.
        self._counts = torch.zeros(len(table) + 1, dtype=torch.int64, device=self._device)
        self._increment = self._increment_for(frozenset())

    def tensors(self) -> Iterator[tuple[Span, Tensor]]:
        """The live weights and state on this rank."""
        for name, shard in self.shards.items():
            for slot, values in {"weight": shard.weight.detach(), **shard.state}.items():
                yield Span(slot, name, shard.start, len(values)), values

    def slices(self, flats: Mapping[int, Tensor]) -> list[tuple[ParameterInfo, Tensor]]:
        """Each parameter's slice of tensors that are laid out as these partitions are."""
        return [
            (self._table[segment.name], segment.of(flat))
            for index, flat in flats.items()
            for segment in self.partitions[index].segments
        ]

    @torch.no_grad()
    def apply(
        self, gradients: Mapping[int, Tensor], norm: Tensor, update: Update, unused: frozenset[str]
    ) -> None:
        """Updates the partitions with these indices. `norm` is of the whole scaled gradient.

        As in PyTorch, an `unused` parameter, which no rank's loss depended on, is left alone.
        """
        update.on_apply()
        names = [n for i in gradients for n in self.partitions[i].names if n not in unused]
        local = [
            (self.shards[segment.name], segment.of(flat))
            for index, flat in gradients.items()
            for segment in self.partitions[index].segments
            if segment.name not in unused
        ]
        for observe in update.observers:
            for shard, gradient in local:
                part = self._mesh.own_part(shard.info, len(gradient), self.is_replicated)
                observe(shard.info.name, gradient[part] / update.loss_scale)
        if update.skip:
            return
        norm = norm.to(self._device)
        divisor, is_finite = self.divisor(norm, update.loss_scale), norm.isfinite()
        for key, rule in self._rules.items():
            own_names = tuple(name for name in names if self._table[name].rule == key)
            own = [pair for pair in local if pair[0].info.rule == key]
            rule.apply(Gradients(own_names, own, divisor, is_finite), update.lr)

    def count_update(self, norm: Tensor, update: Update, unused: frozenset[str]) -> None:
        """Call it once for each step, after `apply`."""
        if not update.skip:
            increment = self._increment_for(unused) if unused else self._increment
            self._counts += increment * norm.isfinite().to(self._device)

    def divisor(self, norm: Tensor, loss_scale: float) -> Tensor:
        """What takes both the loss scale and any excess over `optim.clip` out of the gradient."""
        if not self.config.clip:
            return torch.full_like(norm, loss_scale)
        return ((norm / loss_scale + 1e-6) / self.config.clip).clamp(min=1) * loss_scale

    def update_counts(self) -> dict[str, int]:
        """How often each parameter has been updated. It waits for the device."""
        return dict(zip(self._table, self._counts.tolist(), strict=False))

    def snapshot(self) -> Callable[[], OptimizerState]:
        """Starts to read the state dict. Wait for the device, then call the result to get it."""
        counts = self._counts.to("cpu", non_blocking=self._counts.is_cuda, copy=True)
        mine = {name: n for rule in self._rules.values() for name, n in rule.scalars().items()}
        gathered = self._mesh.gather_unless_equal(mine)
        scalars = {name: numbers for part in gathered for name, numbers in part.items()}
        return lambda: self._state_of(counts, scalars)

    def state_dict(self) -> OptimizerState:
        """With no collective, and so only for the built-in rules, which have no scalars."""
        return self._state_of(self._counts, {})

    def _state_of(self, counts: Tensor, scalars: dict[str, dict[str, Scalar]]) -> OptimizerState:
        *own, updates = counts.tolist()
        missed = {name: updates - n for name, n in zip(self._table, own, strict=True)}
        missed = {name: count for name, count in missed.items() if count}
        return {"updates": updates, "missed": missed, "scalars": scalars}

    def load_state_dict(self, state: OptimizerState) -> None:
        # A frozen parameter has no state, so it starts afresh if a branch unfreezes it.
        updates = {
            name: 0 if info.is_frozen else state["updates"] - state["missed"].get(name, 0)
            for name, info in self._table.items()
        }
        self._counts.copy_(torch.tensor([*updates.values(), state["updates"]]))
        for rule in self._rules.values():
            rule.restore(updates, state["scalars"])

    def _increment_for(self, unused: frozenset[str]) -> Tensor:
        is_updated = [not (info.is_frozen or n in unused) for n, info in self._table.items()]
        return torch.tensor([*is_updated, True]).to(self._device, torch.int64, non_blocking=True)
