"""Saves the last completed step after another rank has failed, with no collective.

The weights and the optimizer's state stay those of a step until the next update begins, so nothing
is copied in advance. The loop only marks where each step ends and the next update begins. The save
runs on a thread and a CUDA stream of its own, since the loop may be stuck in a collective.
"""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.models.parallel import Group
from headrace.models.weights import persistent_buffers
from headrace.pipeline.errors import RunError
from headrace.pipeline.loading.rank_state import RankState
from headrace.pipeline.store.checkpoints import Manifest
from headrace.pipeline.store.records import JournalRecord
from headrace.pipeline.store.trainer_state import OptimizerState
from headrace.pipeline.train.engines.base import Engine
from headrace.pipeline.train.engines.timing import DeviceTime
from headrace.pipeline.train.gpu_settings import nccl_may_abort
from headrace.pipeline.train.messages import (
    AttemptResult,
    EmergencyRequest,
    StateHeld,
    StateRefused,
    StateSaved,
)
from headrace.pipeline.train.spans import Part, parts_of
from headrace.pipeline.train.worker.channel import DriverChannel
from headrace.pipeline.train.worker.checkpoint_writer import CheckpointWriter
from headrace.pipeline.train.worker.consistency import sum_of_bits

Describe = Callable[[OptimizerState], tuple[Manifest, list[JournalRecord]]]
"""Gives a step's manifest, and the latest records up to it."""

_CHUNK_ELEMENTS = 1 << 24
_UPDATE_SECONDS = 2.0  # for a GPU to finish an update that it has all the gradients for


@dataclass
class _StepEnd:
    step: int
    describe: Describe
    needed_save: int
    sums: list[Tensor]
    """Of the weights' bits. They reach the host by `reached`."""
    reached: DeviceTime
    next_update: DeviceTime | None = None

    @property
    def is_current(self) -> bool:
        return self.reached.has_passed and not (self.next_update and self.next_update.has_passed)

    @property
    def checksums(self) -> tuple[int, ...]:
        return tuple(value for sums in self.sums for value in sums.tolist())


class EmergencyWriter:
    def __init__(
        self,
        engine: Engine,
        writer: CheckpointWriter,
        channel: DriverChannel,
        stateful_callbacks: Sequence[str],
    ) -> None:
        self._engine, self._writer, self._channel = engine, writer, channel
        self._obstacle = _obstacle(engine, stateful_callbacks)
        self._ends: deque[_StepEnd] = deque(maxlen=3)  # the host is at most two steps ahead
        self._stream = torch.cuda.Stream() if engine.device.type == "cuda" else None
        # Even the plain engine shards the fp32 values of frozen parameters.
        has_frozen = any(info.is_frozen for info in engine.table.values())
        is_whole = engine.optimizer.is_replicated and not has_frozen
        self._shard = Group("shard") if is_whole else engine.mesh.shard
        channel.on_request = self._answer_in_background

    def mark_step_end(self, step: int, describe: Describe, needed_save: int) -> None:
        if not self._obstacle:
            sums = [torch.stack([sum_of_bits(t) for t in group]) for group in self._watched()]
            sums = [each.to("cpu", non_blocking=each.is_cuda) for each in sums]
            reached = DeviceTime(self._engine.device)
            self._ends.append(_StepEnd(step, describe, needed_save, sums, reached))

    def mark_update(self) -> None:
        """Call it before the optimizer changes anything."""
        device = self._engine.optimizer.partitions[0].weights.device
        for end in self._ends:  # not only the last: after an overflow, ZeRO-3 makes no such call
            end.next_update = end.next_update or DeviceTime(device)

    def _watched(self) -> list[list[Tensor]]:
        """All that a forward pass or a callback could change, in groups of one device and type."""
        weights = [partition.weights.detach() for partition in self._engine.optimizer.partitions]
        model = self._engine.model
        biases = [model.get_buffer(name) for name in _router_biases(self._engine)]
        return [weights, biases] if biases else [weights]

    def _answer_in_background(self, request: EmergencyRequest) -> None:
        def answer() -> None:
            try:
                with self._own_stream():
                    if request.step is None:
                        self._channel.send(self._what_is_held())
                    elif share := request.shares.get(self._engine.mesh.rank):
                        self._channel.send(self._save(request, Group("survivors", *share)))
            except Exception as error:
                self._channel.send(StateRefused(AttemptResult.of_error(error).text))

        threading.Thread(target=answer, daemon=True).start()

    @contextlib.contextmanager
    def _own_stream(self) -> Iterator[None]:
        """Only copies may run on it: the first launch of a kernel can wait for the whole GPU."""
        if self._stream is None:
            yield
            return
        torch.cuda.set_device(self._engine.device)
        with torch.cuda.stream(self._stream):
            yield

    def _what_is_held(self) -> StateHeld:
        if self._obstacle:
            raise RunError(self._obstacle)
        if self._stream and nccl_may_abort(os.environ):
            raise RunError("NCCL is set to abort, which would let an update use partial gradients")
        deadline = time.monotonic() + (_UPDATE_SECONDS if self._stream else 0)
        while not (end := next((end for end in list(self._ends)[::-1] if end.is_current), None)):
            if time.monotonic() >= deadline:
                raise RunError("the failure came during an update, or before its step had ended")
            time.sleep(0.05)
        expert = self._engine.mesh.groups.expert
        part, parts = self._shard.rank * expert.size + expert.rank, self._shard.size * expert.size
        return StateHeld(end.step, part, parts, end.checksums, end.needed_save)

    def _save(self, request: EmergencyRequest, survivors: Group) -> StateSaved:
        engine = self._engine
        end = next((end for end in list(self._ends) if end.step == request.step), None)
        if end is None:
            raise RunError("training went on meanwhile")
        files = self._writer.copy_alone(list(self._parts(survivors)))
        manifest, records, rank_state = None, list[JournalRecord](), None
        if engine.mesh.rank == min(request.shares):
            manifest, records = end.describe(engine.optimizer.state_dict())
            buffers = {name: b.cpu() for name, b in persistent_buffers(engine.model).items()}
            rank_state = RankState(buffers).snapshot().to_bytes() if buffers else None
        checksums = tuple(_sum_on_host(tensor) for group in self._watched() for tensor in group)
        # Last, so that all the copies were made while the state was still this step's.
        if not end.is_current:
            raise RunError("training went on meanwhile")
        if checksums != end.checksums:
            raise RunError("the model or a callback has changed the weights since the last step")
        entries, rank_states = self._writer.write_alone(end.step, files, rank_state)
        return StateSaved(entries, rank_states, manifest, records)

    def _parts(self, survivors: Group) -> Iterator[Part]:
        """Over all the ranks that were given a share, each element once."""
        engine, expert = self._engine, self._engine.mesh.groups.expert
        for span, values in engine.local_tensors():
            info, own = engine.table[span.name], range(span.length)
            is_replicated = engine.optimizer.is_replicated and not info.is_frozen
            copies = [self._shard] * is_replicated + [expert] * (not info.split_by("expert"))
            for group in (*copies, survivors):
                own = own[group.share(len(own))]
            if own:
                share = span._replace(start=span.start + own.start, length=len(own))
                yield from parts_of(info, share, values[own.start : own.stop])


def _router_biases(engine: Engine) -> Sequence[str]:
    """The only buffers that are known to be alike on all ranks, and to change only in an update."""
    return engine.model.mixture_spec.biases if engine.model.mixture_spec else ()


def _obstacle(engine: Engine, stateful_callbacks: Sequence[str]) -> str | None:
    if stateful_callbacks:
        return f"each rank has a state of its own in {stateful_callbacks[0]}"
    if buffers := persistent_buffers(engine.model).keys() - set(_router_biases(engine)):
        return f"each rank has a value of its own for the buffer {min(buffers)}"
    if {info.rule for info in engine.table.values() if not info.is_frozen} - {"adamw", "muon"}:
        return "the state of an optimizer of your own is known only to all the ranks together"
    return None


def _sum_on_host(values: Tensor) -> int:
    chunks = values.flatten().split(_CHUNK_ELEMENTS)
    return int(sum_of_bits(torch.stack([sum_of_bits(chunk.cpu()) for chunk in chunks])))
