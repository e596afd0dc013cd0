"""Commits a checkpoint once every rank has saved its files, and deletes those no longer kept."""

from collections.abc import Collection
from dataclasses import replace

from headrace.pipeline.config.recipe import Recipe
from headrace.pipeline.errors import RunError
from headrace.pipeline.store.checkpoints import Checkpoints, Manifest
from headrace.pipeline.store.fragments import DamagedCheckpointError
from headrace.pipeline.store.retention import SavedStep, steps_to_keep
from headrace.pipeline.store.run import RunFolder
from headrace.pipeline.train.messages import FilesSaved


class CheckpointCommitter:
    """`clean_up`, `commit` and `prune` can be called again after a storage error."""

    def __init__(self, run: RunFolder, recipe: Recipe, workers: int) -> None:
        self._url, self._recipe, self._workers = run.url, recipe, workers
        self._checkpoints: Checkpoints = run.checkpoints
        self._incomplete: dict[int, list[FilesSaved]] = {}
        self._good: dict[int, SavedStep] = {}

    def clean_up(self, attempt: str, step: int) -> dict[int, str]:
        """Removes what lies beyond the `step` that the attempt starts after, and failed saves.

        Returns the earlier checkpoints that are damaged, and how.
        """
        damaged = {}
        for saved in self._checkpoints.steps():
            if saved > step:  # damaged, or undone by a rollback
                self._checkpoints.withdraw(saved)
                continue
            try:
                self._good[saved] = SavedStep.of(self._checkpoints.open(saved).manifest)
            except DamagedCheckpointError as error:
                damaged[saved] = str(error)
        self._checkpoints.remove_leftovers(before=attempt)
        return damaged

    def add(self, saved: FilesSaved) -> tuple[Manifest, float] | None:
        """With the last rank's files: the manifest, and the longest that a rank was held up."""
        if saved.is_whole and saved.manifest:
            return saved.manifest, saved.stall_seconds
        self._incomplete.setdefault(saved.step, []).append(saved)
        if len(self._incomplete[saved.step]) < self._workers:
            return None
        ranks = self._incomplete.pop(saved.step)
        (manifest,) = (rank.manifest for rank in ranks if rank.manifest)
        files = sorted((file for rank in ranks for file in rank.files), key=lambda f: f["name"])
        states = sorted((s for rank in ranks for s in rank.rank_states), key=lambda s: s["rank"])
        stall = max(rank.stall_seconds for rank in ranks)
        return replace(manifest, files=files, rank_states=states), stall

    def commit(self, manifest: Manifest) -> None:
        try:
            self._checkpoints.commit(manifest)
        except DamagedCheckpointError as error:
            raise RunError(
                f"Step {manifest.step} was not saved: {error}. "
                f"Every node must see the same {self._url}."
            ) from None
        self._good[manifest.step] = SavedStep.of(manifest)

    def prune(self, held: Collection[int] = ()) -> None:
        """`held` has steps that something still has to read."""
        guard = self._recipe.guard
        rollback_steps = guard.lookback + 1 if guard.spike == "rollback" else 0
        kept = steps_to_keep(self._good.values(), self._recipe.checkpoint, rollback_steps)
        for step in self._good.keys() - kept - set(held):
            self._checkpoints.remove(step)
            del self._good[step]
