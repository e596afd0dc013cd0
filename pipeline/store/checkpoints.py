"""A run's checkpoints. One exists once its manifest does, and the manifest is written last."""

import json
import math
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from headrace.pipeline.errors import RunError
from headrace.pipeline.store.formats import FORMAT_VERSION, from_stored, refuse_newer
from headrace.pipeline.store.fragments import (
    DamagedCheckpointError,
    FileEntry,
    Floats,
    FragmentReader,
    Span,
    StoredFile,
    checksum,
)
from headrace.pipeline.store.own_files import is_own
from headrace.pipeline.store.pieces import PieceTable
from headrace.pipeline.store.storage import Storage
from headrace.pipeline.store.trainer_state import TrainerState, from_format_1

_KEY = re.compile(r"checkpoints/step-(\d+)/([^/]+)")
_MANIFEST = "manifest.json"
_MOST_PIECES_IN_MANIFEST = 10_000  # about a megabyte


class RankStateEntry(StoredFile):
    """A rank's file of buffers and callback state, as the manifest lists it."""

    rank: int


@dataclass(frozen=True)
class Manifest:
    step: int
    attempt: str
    """The attempt in the journal that saved it."""
    model: dict[str, Any]
    """A `ModelSpec`, as JSON."""
    shapes: dict[str, list[int]]
    """Of every parameter and buffer."""
    state: TrainerState
    files: list[FileEntry] = field(default_factory=list)
    rank_states: list[RankStateEntry] = field(default_factory=list)
    """The first rank's, and those of the ranks that differ from it."""
    workers: int = 1
    eval_loss: float | None = None
    milestone: bool = False
    final: bool = False
    pruned: bool = False
    """`headrace prune` has removed the optimizer's state, so training cannot go on from it."""
    piece_table: StoredFile | None = None
    """Where the files' pieces are listed, if there are too many to list here."""

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each of the checkpoint's files, by name."""
        whole: list[StoredFile] = [*self.rank_states, *filter(None, [self.piece_table])]
        fragments = {file["name"]: file["size"] for file in self.files}
        return fragments | {file["name"]: file["size"] for file in whole}


def folder_of(step: int) -> str:
    return f"checkpoints/step-{step:08d}"


def file_name(attempt: str, rank: int, part: str) -> str:
    """No two attempts write the same file, so a late writer cannot overwrite a newer one's."""
    return f"{attempt}-rank{rank:05d}-{part}.safetensors"


def _canonical(document: dict[str, Any]) -> bytes:
    return json.dumps(document, sort_keys=True, separators=(",", ":")).encode()


def _encoded(manifest: Manifest) -> bytes:
    # Through JSON first, so that the checksum is of what a reader will parse.
    document = json.loads(json.dumps({"format_version": FORMAT_VERSION, **vars(manifest)}))
    return _canonical({**document, "checksum": checksum(_canonical(document))})


class Checkpoint:
    def __init__(self, storage: Storage, manifest: Manifest) -> None:
        self._storage, self.manifest = storage, manifest
        self.step = manifest.step
        self.url = f"{storage.url}/{folder_of(manifest.step)}"

    @cached_property
    def fragments(self) -> FragmentReader:
        files, table = self.manifest.files, self.manifest.piece_table
        return FragmentReader(self._storage, folder_of(self.step), files, table)

    @property
    def size(self) -> int:
        return sum(self.manifest.sizes.values())

    def tensor(self, name: str, slot: str = "weight") -> Floats:
        """One whole tensor, verified."""
        shape = self.manifest.shapes[name]
        whole = np.empty(math.prod(shape), np.float32)
        for _, offset, values in self.fragments.read([Span(slot, name, 0, whole.size)]):
            whole[offset : offset + values.size] = values
        return whole.reshape(shape)

    def rank_state(self, rank: int) -> bytes | None:
        """The verified file of a rank's buffers and callback state, if the run has any."""
        entries = {entry["rank"]: entry for entry in self.manifest.rank_states}
        if entry := entries.get(rank, entries.get(0)):
            return self.fragments.read_verified(entry["name"], 0, entry["size"], entry["checksum"])
        return None

    def verify(self) -> None:
        """Reads everything, for its checksums."""
        for _ in self.fragments.read(self.fragments.spans()):
            pass
        for entry in self.manifest.rank_states:
            self.rank_state(entry["rank"])


class Checkpoints:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def steps(self) -> list[int]:
        return [step for step, names in self._listing().items() if _MANIFEST in names]

    def open(self, step: int) -> Checkpoint:
        """Checks the manifest and the files' sizes. Their contents are checked as they are read."""
        folder = folder_of(step)
        try:
            document = json.loads(self._storage.read(f"{folder}/{_MANIFEST}"))
            refuse_newer(document, f"{self._storage.url}/{folder}")
            intact = document.pop("checksum") == checksum(_canonical(document))
        except FileNotFoundError:
            raise DamagedCheckpointError(f"{_MANIFEST} is missing") from None
        except (ValueError, KeyError, AttributeError, RecursionError):
            intact = False
        if not intact or document["step"] != step:
            raise DamagedCheckpointError(f"{_MANIFEST} fails its checksum")
        if document["format_version"] == 1:
            document["state"] = from_format_1(document["state"])
        manifest = from_stored(Manifest, document)
        self._check_files(manifest)
        return Checkpoint(self._storage, manifest)

    def commit(self, manifest: Manifest) -> None:
        """Makes a checkpoint exist. Its files must be in place."""
        manifest = self._with_piece_table(manifest)
        self._check_files(manifest)
        key, content = f"{folder_of(manifest.step)}/{_MANIFEST}", _encoded(manifest)
        if not self._storage.create(key, content) and self._storage.read(key) != content:
            raise RunError(f"Another writer has saved {self._storage.url}/{key}.")

    def replace(self, manifest: Manifest) -> None:
        """Swaps a checkpoint's manifest in one write, then deletes the files that it leaves out."""
        manifest = self._with_piece_table(manifest)
        self._check_files(manifest)
        folder = folder_of(manifest.step)
        self._storage.write(f"{folder}/{_MANIFEST}", _encoded(manifest))
        kept = {f"{folder}/{name}" for name in (*manifest.sizes, _MANIFEST)}
        self._storage.delete(filter(is_own, self._storage.sizes(folder).keys() - kept))

    def withdraw(self, step: int) -> None:
        """Deletes only the manifest, since workers may already be saving this step again."""
        self._storage.delete([f"{folder_of(step)}/{_MANIFEST}"])

    def remove(self, step: int) -> None:
        self.withdraw(step)  # first, so that an interrupted removal leaves no damaged checkpoint
        self._storage.delete(filter(is_own, self._storage.sizes(folder_of(step))))

    def remove_leftovers(self, before: str) -> None:
        """Deletes the files of attempts earlier than `before` that no manifest lists."""
        for step, names in self._listing().items():
            try:
                listed = self.open(step).manifest.sizes if _MANIFEST in names else {}
            except DamagedCheckpointError:
                continue
            writers = {name: name.lstrip(".").partition("-rank")[0] for name in names}
            stale = [n for n, by in writers.items() if by < before and n not in listed]
            self._storage.delete(f"{folder_of(step)}/{name}" for name in stale)

    def _with_piece_table(self, manifest: Manifest) -> Manifest:
        """Moves the lists of pieces to a file of their own, if they are long."""
        count = sum(len(file["pieces"]) for file in manifest.files)
        if count <= _MOST_PIECES_IN_MANIFEST:
            return replace(manifest, piece_table=None) if count else manifest
        content = PieceTable.of(file["pieces"] for file in manifest.files).to_bytes()
        name = f"{manifest.attempt}-ranks-{(digest := checksum(content))}.npz"
        self._storage.write(f"{folder_of(manifest.step)}/{name}", content)
        files: list[FileEntry] = [{**file, "pieces": []} for file in manifest.files]
        table = StoredFile(name=name, size=len(content), checksum=digest)
        return replace(manifest, files=files, piece_table=table)

    def _check_files(self, manifest: Manifest) -> None:
        folder = folder_of(manifest.step)
        sizes = self._storage.sizes(folder)
        for name, expected in manifest.sizes.items():
            size = sizes.get(f"{folder}/{name}")
            if size != expected:
                found = "is missing" if size is None else f"has {size:,} of {expected:,} bytes"
                raise DamagedCheckpointError(f"{name} {found}")

    def _listing(self) -> dict[int, list[str]]:
        names: dict[int, list[str]] = {}
        keys = filter(is_own, self._storage.sizes("checkpoints"))
        for match in filter(None, map(_KEY.fullmatch, keys)):
            names.setdefault(int(match[1]), []).append(match[2])
        return dict(sorted(names.items()))
