"""The training loop. Every rank runs it, and they all take the same branches."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from headrace.common.seeds import derive_seed
from headrace.models.weights import persistent_buffers
from headrace.pipeline.data.rows import Batch
from headrace.pipeline.data.state import CursorState, SourceStats
from headrace.pipeline.loading.rank_state import RankState
from headrace.pipeline.store.checkpoints import Manifest
from headrace.pipeline.store.records import JournalRecord, event
from headrace.pipeline.store.trainer_state import OptimizerState, SkippedUpdatesState, TrainerState
from headrace.pipeline.train.attempt_config import AttemptConfig
from headrace.pipeline.train.engines.base import Engine
from headrace.pipeline.train.messages import (
    WAITING_FOR_DATA,
    AttemptResult,
    Pace,
    Restored,
    ResultKind,
    WorkerExited,
)
from headrace.pipeline.train.optim.optimizer import Update
from headrace.pipeline.train.skipped_batches import skips_up_to
from headrace.pipeline.train.worker.callbacks.runner import CallbackRunner
from headrace.pipeline.train.worker.channel import DriverChannel
from headrace.pipeline.train.worker.checkpoint_writer import CheckpointWriter
from headrace.pipeline.train.worker.consistency import check_weights_agree
from headrace.pipeline.train.worker.emergency_writer import EmergencyWriter
from headrace.pipeline.train.worker.loss_scaler import LossScaler
from headrace.pipeline.train.worker.metrics import History, MetricsRecorder
from headrace.pipeline.train.worker.micro_batch import choose_micro_batch
from headrace.pipeline.train.worker.prefetch import Prefetcher, PreparedBatch
from headrace.pipeline.train.worker.restore import restore
from headrace.pipeline.train.worker.save_schedule import SaveSchedule
from headrace.pipeline.train.worker.spikes import SkippedUpdates, SpikeDetector

_PACE_EVERY = 20  # steps


class _StepFlags(NamedTuple):
    """One rank's part in the decisions after a step."""

    leave: bool
    save: bool
    stop_reason: str | None
    metric_names: list[str]


class Trainer:
    def __init__(
        self,
        engine: Engine,
        config: AttemptConfig,
        batches: Iterable[Batch],
        channel: DriverChannel,
    ) -> None:
        self.engine, self.mesh, self.channel = engine, engine.mesh, channel
        self.config, self.recipe = config, (recipe := config.recipe)
        restored = restore(engine, config, channel)
        micro_batch = choose_micro_batch(engine, config)
        self.prefetcher = Prefetcher(batches, config, micro_batch, engine.device)
        self.scaler = LossScaler(enabled=config.layout.precision == "fp16")
        self.spikes, self.skipped = SpikeDetector(recipe.guard), SkippedUpdates(recipe.guard)
        self.recorder = MetricsRecorder(engine, config, channel, self.scaler, self.skipped)
        self.schedule = SaveSchedule(recipe.checkpoint, config.failure_history)
        self.writer = CheckpointWriter(engine, config, channel)
        self.callbacks = CallbackRunner(engine, config, self.recorder, channel, micro_batch)
        self.emergency, self._needed_save = None, 0
        if config.saves_in_emergency:
            stateful = self.callbacks.stateful()
            self.emergency = EmergencyWriter(engine, self.writer, channel, stateful)
        if restored:
            self.load_state_dict(restored.trainer)
            self.callbacks.load_state_dict(restored.callbacks)
        self.mesh.barrier()  # the driver deletes later checkpoints once all ranks have this one
        if self.mesh.rank == 0:
            channel.send(Restored(micro_batch))

    def run(self) -> None:
        self.callbacks.call("on_start")
        self.callbacks.check_state()
        if self.config.is_new_branch and self.config.cursor:  # then it needs its parent no more
            self.save(self.config.cursor, [])
        try:
            kind = self.train()
            self.recorder.flush(wait=True)
        finally:
            self.writer.wait()  # so that an error, in a callback say, does not cost the last save
        self.callbacks.call("on_end")
        error = self.prefetcher.error
        result = AttemptResult.of_error(error) if error else AttemptResult(kind)
        self.channel.send(WorkerExited(self.callbacks.step, result))

    def train(self) -> ResultKind:
        callbacks, stop_at = self.callbacks, self.recipe.train.stop_at
        upcoming = self.next_batch()
        if self.prefetcher.error:
            raise self.prefetcher.error  # at once: the other ranks may be inside a collective
        if stop_at == callbacks.step < callbacks.total_steps:
            return "stopped"
        self.recorder.restart_clock()
        while upcoming:
            batch = upcoming.batch
            callbacks.step = batch.step
            callbacks.call("before_step")
            if not self.train_step(upcoming):
                return "rollback"
            is_last = batch.last or batch.step == callbacks.total_steps
            upcoming = None if is_last or batch.step == stop_at else self.next_batch()
            has_run_out = not (upcoming or batch.step == stop_at or self.prefetcher.error)
            callbacks.is_last_step = is_last or has_run_out
            callbacks.call("after_step")
            # A rank that has lost its data asks to leave, so that the steps so far are saved.
            leaves, saves, is_stopped = self.agree(
                leave=not upcoming or self.channel.stop_requested
            )
            history = self.recorder.history()
            # Loss scaling and the spike guard need each step's outcome before the next step.
            self.recorder.flush(wait=saves or self.scaler.enabled or bool(self.recipe.guard.spike))
            self.check_health(batch.step, saves)
            if self.emergency and not leaves:
                self.mark_step_end(batch.cursor, history, saves)
            if saves:
                self.save(batch.cursor, batch.sources)
            callbacks.call("between_steps")
            callbacks.finish_step()
            if leaves and not callbacks.is_last_step:
                return "stopped" if is_stopped or batch.step == stop_at else "interrupted"
        return "finished"

    def train_step(self, prepared: PreparedBatch) -> bool:
        """One optimizer step. Returns False instead if the run must roll back."""
        engine, recipe, batch, scale = self.engine, self.recipe, prepared.batch, self.scaler.scale
        # Dropout depends on nothing that came before, so there is no generator state to save.
        # Tensor peers share a seed, or their copies of the hidden states would differ.
        engine.seed(derive_seed("dropout", recipe.seed, batch.step, self.mesh.tokens_rank))
        tick = partial(self.channel.enter_stage, "step")
        layout = self.config.layout
        engine.forward_timer.is_armed = layout.workers > 1 and layout.device != "xla"
        losses = engine.forward_backward(prepared.micro_batches, scale / batch.targets, tick)
        engine.forward_timer.is_armed = False  # a CUDA graph makes no forward pass of its own
        is_spike = False
        if recipe.guard.spike:
            self.spikes.reset_if_data_changed(recipe.data.seq_len, batch.cursor)
            is_spike = self.spikes.is_spike((losses.values[0] / batch.targets).item())
        if is_spike and recipe.guard.spike == "rollback":
            return False
        lr = self.config.lr_at(batch.step)
        on_apply = self.emergency.mark_update if self.emergency else lambda: None
        norm = engine.step(Update(lr, scale, is_spike, self.callbacks.observers, on_apply))
        self.recorder.add_step(batch, losses, norm, is_spike, lr, self.prefetcher.wait_seconds)
        return True

    def next_batch(self) -> PreparedBatch | None:
        self.channel.enter_stage(WAITING_FOR_DATA)
        prepared = self.prefetcher.next()
        self.channel.enter_stage("step")
        return prepared

    def agree(self, leave: bool) -> tuple[bool, bool, bool]:
        """Whether all ranks leave, whether they save, and whether a callback stopped the run."""
        callbacks = self.callbacks
        is_due = self.schedule.is_due(
            callbacks.step, callbacks.evaluator.loss, callbacks.save_requested
        )
        mine = _StepFlags(leave, is_due, callbacks.stop_reason, sorted(callbacks.logged))
        ranks = self.mesh.gather_unless_equal(mine)
        differ = any(rank.metric_names != mine.metric_names for rank in ranks)
        by_rank = self.mesh.all_gather(callbacks.logged) if differ else [callbacks.logged]
        for logged in reversed(by_rank):
            self.recorder.add_fields(logged)
        if reason := next((rank.stop_reason for rank in ranks if rank.stop_reason), None):
            self.recorder.report(event(callbacks.step, "stop", reason))
        if reason or any(rank.leave for rank in ranks):
            return True, True, bool(reason)
        if callbacks.step in self.recipe.checkpoint.keep_at:
            return False, True, False
        # While any rank's last upload is in flight, the save moves to a later step.
        saves = any(rank.save for rank in ranks) and not self.mesh.host_max(self.writer.is_busy())
        return False, saves, False

    def check_health(self, step: int, saves: bool) -> None:
        if step % _PACE_EVERY == 0 and (seconds := self.engine.forward_timer.median()):
            self.channel.send(Pace(step, seconds))
        # Before every save too, so that the last checkpoint is always one to go back to.
        if (every := self.recipe.cluster.verify_every) and (saves or step % every == 0):
            with self.recorder.clock_stopped():
                check_weights_agree(self.engine, step)

    def save(self, cursor: CursorState, sources: list[SourceStats]) -> None:
        describe = self.describe(cursor)
        self.schedule.mark_saved(self.callbacks.evaluator.loss)
        self.recorder.report_cursor(cursor, sources)
        with self.recorder.clock_stopped():
            own = RankState(persistent_buffers(self.engine.model), self.callbacks.state_dict())
            manifest = partial(describe, skipped_updates=self.skipped.state_dict())
            self.schedule.save_seconds = self.writer.save(self.callbacks.step, own, manifest)

    def mark_step_end(self, cursor: CursorState, history: History, saves: bool) -> None:
        """From here to the next update, surviving ranks can save this step if one fails."""
        callbacks, describe = self.callbacks, self.describe(cursor)
        if saves and (
            callbacks.save_requested or self.schedule.is_needed(callbacks.evaluator.loss)
        ):
            self._needed_save = callbacks.step

        def with_records(optimizer: OptimizerState) -> tuple[Manifest, list[JournalRecord]]:
            records, skipped_updates = history()
            return describe(optimizer, skipped_updates), records

        assert self.emergency
        self.emergency.mark_step_end(callbacks.step, with_records, self._needed_save)

    def describe(self, cursor: CursorState) -> Callable[..., Manifest]:
        """Notes the loop's state now. The result adds what has to wait for the device."""
        config, step, is_final = self.config, self.callbacks.step, self.callbacks.is_last_step
        eval_loss, is_milestone = self.callbacks.evaluator.loss, self.schedule.is_milestone_due
        tokens, flops = self.recorder.tokens, self.recorder.flops
        best = self.schedule.best_with(eval_loss)
        scaler, spikes = self.scaler.state_dict(), self.spikes.state_dict()

        def manifest(optimizer: OptimizerState, skipped_updates: SkippedUpdatesState) -> Manifest:
            tensors = self.engine.table | persistent_buffers(self.engine.model)
            return Manifest(
                step=step,
                attempt=config.attempt_id,
                model=config.spec.model_dump(mode="json"),
                shapes={name: list(tensor.shape) for name, tensor in tensors.items()},
                state={
                    "cursor": cursor,
                    "tokens": tokens,
                    "flops": flops,
                    "skipped_batches": skips_up_to(cursor["step"], config.skipped_batches),
                    "best_eval_loss": best,
                    "eval_rows": config.eval_rows,
                    "optimizer": optimizer,
                    "loss_scaler": scaler,
                    "spike_detector": spikes,
                    "skipped_updates": skipped_updates,
                },
                workers=self.mesh.world_size,
                eval_loss=eval_loss,
                milestone=is_milestone,
                final=is_final,
            )

        return manifest

    def load_state_dict(self, state: TrainerState) -> None:
        self.recorder.tokens = state["tokens"]
        self.recorder.flops = state.get("flops", state["tokens"] * self.recorder.flops_per_token)
        if not self.config.is_new_branch and state.get("eval_rows") == self.config.eval_rows:
            self.schedule.best_eval_loss = state["best_eval_loss"]
        self.scaler.load_state_dict(state["loss_scaler"])
        self.spikes.load_state_dict(state["spike_detector"])
        self.skipped.load_state_dict(state["skipped_updates"])
