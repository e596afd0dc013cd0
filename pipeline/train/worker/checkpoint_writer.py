"""Saves this rank's part of each checkpoint in the background. The driver commits the whole."""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any

import torch

from headrace.pipeline.errors import RunError
from headrace.pipeline.loading.rank_state import RankState
from headrace.pipeline.store.backends import open_storage
from headrace.pipeline.store.checkpoints import Manifest, RankStateEntry, file_name, folder_of
from headrace.pipeline.store.fragments import (
    FileEntry,
    FragmentFile,
    allocate_files,
    checksum,
)
from headrace.pipeline.store.outage import HANG_SECONDS, retry_on_outage
from headrace.pipeline.store.storage import Data
from headrace.pipeline.store.trainer_state import OptimizerState
from headrace.pipeline.train.attempt_config import AttemptConfig
from headrace.pipeline.train.engines.base import Engine
from headrace.pipeline.train.messages import WAITING_FOR_STORAGE, FilesSaved
from headrace.pipeline.train.spans import Part, parts_of
from headrace.pipeline.train.worker.channel import DriverChannel

# An upload younger than this is waited for, so that quick steps still save where the recipe says.
_UPLOAD_GRACE_SECONDS = 5.0
_PARALLEL_UPLOADS = 4
_EMERGENCY = "emergency-"  # the same step may have the files of a save that failed


class CheckpointWriter:
    def __init__(self, engine: Engine, config: AttemptConfig, channel: DriverChannel) -> None:
        self._engine, self._channel, self._attempt = engine, channel, config.attempt_id
        self._storage = open_storage(config.run_url)
        self._storage.expect_root()  # a run that is deleted meanwhile must stay so
        self._outage_seconds = config.recipe.checkpoint.outage_seconds
        # One copy of this rank's part in host memory, which every save reuses.
        self._files = allocate_files(part.span for part in self._parts())
        self._uploader = ThreadPoolExecutor(1)
        self._upload: Future[Any] = self._uploader.submit(self._prepare_memory)
        self._last_save = self._last_write = time.monotonic()

    def is_busy(self) -> bool:
        """Whether the last upload is still in flight, after a short wait for one that is young."""
        grace = self._last_save + _UPLOAD_GRACE_SECONDS - time.monotonic()
        return not self._is_uploaded(max(0, grace))

    def wait(self) -> None:
        self._channel.enter_stage(WAITING_FOR_STORAGE)
        while not self._is_uploaded(1.0):
            pass
        self._upload.result()

    def save(
        self, step: int, own: RankState, describe: Callable[[OptimizerState], Manifest]
    ) -> float:
        """Returns its seconds, once the values are in host memory. Every rank must call it."""
        began, engine = time.perf_counter(), self._engine
        self.wait()
        self._channel.enter_stage("save")
        self._start_copies(self._parts(), self._files)
        optimizer_state, snapshot = engine.optimizer.snapshot(), own.snapshot()
        if engine.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        content, is_first = snapshot.to_bytes(), engine.mesh.rank == 0
        digests = engine.mesh.gather_unless_equal(checksum(content))
        # A rank with no file gets the first rank's state back, or else an empty one.
        needs_file = own.buffers or own.callbacks if is_first else checksum(content) != digests[0]
        manifest = describe(optimizer_state()) if is_first else None
        saved = FilesSaved(step, [], [], time.perf_counter() - began, manifest)
        self._last_save = self._last_write = time.monotonic()
        self._upload = self._uploader.submit(self._send, saved, content if needs_file else None)
        return saved.stall_seconds

    def copy_alone(self, parts: list[Part]) -> list[FragmentFile]:
        """For an emergency save. Into new memory, since an upload may still be reading the old."""
        files = allocate_files(part.span for part in parts)
        self._start_copies(parts, files)
        if self._engine.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return files

    def write_alone(
        self, step: int, files: list[FragmentFile], rank_state: bytes | None
    ) -> tuple[list[FileEntry], list[RankStateEntry]]:
        """`rank_state` is stored as the first rank's, which every rank then gets."""
        wait([self._upload])  # so that the driver first learns whether that save is whole
        return self._write_files(step, files, rank_state, 0, _EMERGENCY)

    def _is_uploaded(self, seconds: float) -> bool:
        if self._upload.done() or wait([self._upload], seconds).done:
            return True
        # A mount that hangs raises nothing, so the upload's own time limit never applies.
        if time.monotonic() - self._last_write > self._outage_seconds + HANG_SECONDS:
            raise TimeoutError(f"A write to {self._storage.url} hangs.")
        return False

    def _prepare_memory(self) -> None:
        """Takes the page faults now, which would triple the wait of the first save."""
        device = self._engine.device
        for file in self._files:
            for view in file.views:
                view.fill(0)
            if device.type == "cuda":
                # Pinned, so that copies need not wait one by one. torch's own pinned tensors are
                # rounded up to a power of two. If this fails, the copies are only slower.
                torch.cuda.set_device(device)
                torch.cuda.cudart().cudaHostRegister(file.address, len(file.content), 0)

    def _parts(self) -> Iterator[Part]:
        for span, values in self._engine.own_tensors():
            yield from parts_of(self._engine.table[span.name], span, values)

    def _start_copies(self, parts: Iterable[Part], files: list[FragmentFile]) -> None:
        views = (view for file in files for view in file.views)  # in the order of the parts
        for part in parts:
            values = part.to_save(self._engine.mesh.groups.tensor, self._engine.device)
            while len(values):
                view = torch.from_numpy(next(views))
                view.copy_(values[: len(view)], non_blocking=True)
                values = values[len(view) :]

    def _send(self, saved: FilesSaved, rank_state: bytes | None) -> None:
        rank = self._engine.mesh.rank
        try:
            files, rank_states = self._write_files(saved.step, self._files, rank_state, rank)
        except Exception as error:
            self._channel.fail(error)
            raise
        self._channel.send(replace(saved, files=files, rank_states=rank_states))

    def _write_files(
        self, step: int, files: list[FragmentFile], state: bytes | None, rank: int, prefix: str = ""
    ) -> tuple[list[FileEntry], list[RankStateEntry]]:
        def write(index: int, file: FragmentFile) -> FileEntry:
            return file.manifest_entry(self._write(step, f"{prefix}{index:03d}", file.content))

        for file in files:
            if chunk := file.first_not_finite():
                raise RunError(
                    f"{chunk.name} ({chunk.slot}) is not finite at step {step}, so it was not "
                    "saved. Branch from the last checkpoint with a lower optim.lr."
                )
        with ThreadPoolExecutor(_PARALLEL_UPLOADS) as pool:
            entries = list(pool.map(write, range(len(files)), files))
        if not state:
            return entries, []
        name = self._write(step, f"{prefix}state", state)
        return entries, [
            {"rank": rank, "name": name, "size": len(state), "checksum": checksum(state)}
        ]

    def _write(self, step: int, part: str, content: Data) -> str:
        name = file_name(self._attempt, self._engine.mesh.rank, part)
        key = f"{folder_of(step)}/{name}"
        retry_on_outage(lambda: self._storage.write(key, content), self._outage_seconds)
        self._last_write = time.monotonic()
        return name
