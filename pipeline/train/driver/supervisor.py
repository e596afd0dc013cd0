"""Starts attempt after attempt, until the run is done, is told to stop, or cannot go on."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from headrace.pipeline.data.stream import StreamSpec
from headrace.pipeline.errors import RunError, UserError
from headrace.pipeline.secrets import redact
from headrace.pipeline.store.checkpoints import Checkpoint
from headrace.pipeline.store.journal import AttemptRecord, StoredLayout
from headrace.pipeline.store.outage import retry_on_outage
from headrace.pipeline.store.records import JournalRecord, event
from headrace.pipeline.store.run import Rollback
from headrace.pipeline.store.status import progress_of
from headrace.pipeline.tracking.progress import ProgressDisplay
from headrace.pipeline.train.attempt_config import AttemptConfig, FailureHistory
from headrace.pipeline.train.driver.attempt import Attempt
from headrace.pipeline.train.driver.data_pipeline import DataPipeline
from headrace.pipeline.train.driver.elastic import ElasticScheduler
from headrace.pipeline.train.driver.lease_renewer import LeaseRenewer
from headrace.pipeline.train.driver.node_health import NodeStrikes
from headrace.pipeline.train.driver.notifier import Notifier
from headrace.pipeline.train.driver.preflight import PreparedRun
from headrace.pipeline.train.driver.resume import find_resume_point
from headrace.pipeline.train.driver.run_writer import RunWriter
from headrace.pipeline.train.driver.task_scorer import Placement, RayJob, StartJob, TaskScorer
from headrace.pipeline.train.layout import Layout
from headrace.pipeline.train.messages import RETRIED, AttemptResult, FilesSaved, Restored
from headrace.pipeline.train.skipped_batches import SkippedBatches, current_skips

T = TypeVar("T")


class Supervisor:
    new_attempt = Attempt
    start_job: StartJob = RayJob

    def __init__(
        self,
        prepared: PreparedRun,
        scheduler: ElasticScheduler,
        renewer: LeaseRenewer,
        display: ProgressDisplay,
        notifier: Notifier | None = None,
    ) -> None:
        self._prepared, self._recipe, self._run = prepared, prepared.recipe, prepared.run
        self._scheduler, self._renewer, self._display = scheduler, renewer, display
        self._notifier = notifier or Notifier(self._recipe, self._run.url)
        renewer.lease.bind(prepared.info.id)
        self._damaged: dict[int, str] = {}
        self._data = DataPipeline(display.log)
        scheduler.kept_cpus = self._data.check
        self._failures = 0
        self._bad_read_backs = 0  # apart, since each comes with a save, which resets `_failures`
        self._strikes = scheduler.strikes = NodeStrikes()
        self._has_begun = bool(self._retry(self._run.journal.attempts))
        self._writer: RunWriter | None = None
        self._closed_writer: RunWriter | None = None
        self._scorer: TaskScorer | None = None
        self._unwritten: list[JournalRecord] = []  # events wait for an attempt that has a journal

    def run(self) -> str:
        """Returns `finished` or `stopped`."""
        if not self._recipe.eval.tasks:
            return self._run_attempts()
        self._scorer = TaskScorer(self._run, self._recipe, self.start_job)
        with contextlib.closing(self._scorer) as scorer:
            state = self._run_attempts()
            scorer.placement = replace(
                scorer.placement, spare_gpus=self._recipe.cluster.may_use_gpus
            )
            for record in scorer.finish(self._renewer.should_stop):
                self._record(record)
            if self._closed_writer:
                self._retry(self._renewer.lease.check)
                self._retry(self._closed_writer.prune)
        return state

    def _run_attempts(self) -> str:
        with contextlib.closing(self._data):
            return self._attempt_until_done()

    def _attempt_until_done(self) -> str:
        for number in itertools.count(1):
            skipped = self._retry(lambda: current_skips(self._run, self._recipe))
            checkpoint = self._find_checkpoint(skipped)
            layout = self._scheduler.wait_for_resources(self._renewer.should_stop)
            if layout is None:
                break
            config = self._attempt_config(number, self._data.fit(layout), skipped, checkpoint)
            result, step = self._run_attempt(config, checkpoint)
            self._notifier.step = step
            if result.kind == "finished":
                damaged = self._retry(partial(find_resume_point, self._run, skipped, {})).damaged
                if not damaged:
                    loss = self._renewer.progress.get("loss")
                    with_loss = "" if loss is None else f", with a training loss of {loss:.4f}"
                    self._notifier.post("finish", f"finished at step {step:,}{with_loss}.")
                    return "finished"
                self._count_bad_read_back(damaged[max(damaged)])
                result = AttemptResult("crash", "The last checkpoint did not read back.")
            if result.kind == "stopped":
                is_planned = step == self._recipe.train.stop_at
                self._renewer.stop_reason = "train.stop_at" if is_planned else "a callback"
                break
            self._recover(result, config, step)
        return "stopped"

    def _count_bad_read_back(self, how: str) -> None:
        self._bad_read_backs += 1
        if self._bad_read_backs > self._recipe.cluster.max_failures:
            raise RunError(
                f"The last checkpoint was saved {self._bad_read_backs} time(s) and never read back "
                f"(cluster.max_failures): {how}. Check the storage. The same command continues "
                "the run."
            )

    def _find_checkpoint(self, skipped: SkippedBatches) -> Checkpoint | None:
        found = self._retry(lambda: find_resume_point(self._run, skipped, self._damaged))
        for step in found.damaged.keys() - self._damaged.keys():
            self._note_damage(step, found.damaged[step])
        return found.checkpoint

    def _attempt_config(
        self, number: int, layout: Layout, skipped: SkippedBatches, start: Checkpoint | None
    ) -> AttemptConfig:
        prepared, parent = self._prepared, self._prepared.info.parent
        checkpoint, cursor = None, None
        if start:
            checkpoint, cursor = (self._run.url, start.step), start.manifest.state["cursor"]
        elif parent:
            checkpoint, cursor = (parent["url"], parent["step"]), parent["cursor"]
        return AttemptConfig(
            recipe=self._recipe,
            run_url=self._run.url,
            attempt_id=f"{self._renewer.lease.launch.number:06d}.{number:06d}",
            layout=layout,
            spec=prepared.spec,
            tokenizer=prepared.tokenizer,
            heldout=prepared.heldout,
            skipped_batches=skipped,
            checkpoint=checkpoint,
            cursor=cursor,
            init_from=prepared.info.init_from,
            parent=parent,
            failure_history=self._failure_history(checkpoint[1] if checkpoint else 0),
        )

    def _failure_history(self, step: int) -> FailureHistory:
        if self._recipe.checkpoint.minutes != "auto":
            return FailureHistory()
        if not (clock := self._retry(lambda: self._run.journal.clock(undone_after=step))):
            return FailureHistory()
        spent = clock.time_spent
        return FailureHistory(clock.setbacks, sum(spent.values()) - spent["stopped"])

    def _run_attempt(
        self, config: AttemptConfig, start: Checkpoint | None
    ) -> tuple[AttemptResult, int]:
        """Returns how it ended, and at which step."""
        where = f"after step {config.step}" if config.step else "from the first step"
        self._display.say(f"Starting {where} on {config.layout}.")
        buffered: list[JournalRecord | FilesSaved] = []

        def receive(message: JournalRecord | FilesSaved | Restored) -> None:
            if isinstance(message, Restored):
                self._start_writer(config, start, message.micro_batch, attempt)
            else:
                buffered.append(message)  # another rank's files can arrive before `Restored`
            while self._writer and buffered:
                if isinstance(earliest := buffered.pop(0), FilesSaved):
                    self._writer.add(earliest)
                else:
                    self._record(earliest)

        def should_stop() -> bool:
            if self._writer:
                self._writer.check()
            for record in self._scorer.events() if self._scorer else ():
                self._record(record)
            nodes = {worker.node for worker in attempt.workers.values()}
            return self._renewer.should_stop() or self._scheduler.wants_resize(config.layout, nodes)

        attempt = self.new_attempt(config, receive, self._data)
        attempt.on_lag = self._strikes.add
        inputs, skipped = self._prepared.inputs, config.skipped_batches
        stream = StreamSpec(self._recipe, inputs, config.tokenizer, skipped)
        result = attempt.run(stream, self._scheduler.worker_resources, should_stop)
        self._display.log(result.details)
        if self._scorer:  # the next attempt may need any GPU
            self._scorer.placement = replace(self._scorer.placement, spare_gpus=False)
        if result.kind == "mismatch":
            result = replace(
                result, text=f"{result.text} Weights differ at {attempt.describe(result.ranks)}."
            )
        if result.kind in RETRIED:
            if not result.ranks:  # no worker is to blame, so the data pipeline may be
                self._data.close()
            self._strikes.add(attempt.nodes_of(result.ranks))
            self._record(event(attempt.step, result.kind, result.text))
        elif result.kind == "interrupted" and self._scheduler.resize_reason:
            self._record(event(attempt.step, "resize", self._scheduler.resize_reason))
        if self._writer:
            writer, self._writer = self._writer, None
            writer.close()
            self._closed_writer = writer
            # Or else workers that fail after every few steps would be restarted for days.
            if writer.has_saved or (writer.has_saved_in_emergency and attempt.has_mostly_trained()):
                self._failures = 0
        return result, attempt.step

    def _start_writer(
        self, config: AttemptConfig, start: Checkpoint | None, micro_batch: int, attempt: Attempt
    ) -> None:
        layout = config.layout.to_json() | StoredLayout(micro_batch=micro_batch)
        saved_by = start.manifest.attempt if start else None
        entry = AttemptRecord(config.attempt_id, config.step, saved_by, layout)
        lease, show = self._renewer.lease, self._display.show
        if scorer := self._scorer:
            self._retry(partial(scorer.start_after, config.step))
            node = attempt.workers[max(attempt.workers)].node if attempt.workers else None
            scorer.placement = Placement(config.layout.device == "cuda", node)
        self._writer = RunWriter(self._run, lease, self._recipe, entry, show, scorer)
        self._writer.start()
        self._damaged = {}  # the writer removes them, and their steps will be saved again
        name, verb = ("resume", "Resumed") if self._has_begun else ("start", "Started")
        self._has_begun = True
        text = f"{verb} after step {config.step} on {config.layout}, micro-batch {micro_batch}."
        self._display.log(f"{text} Workers: {attempt.workers}")
        for record in [*self._unwritten, event(config.step, name, text)]:
            self._writer.add(record)
        self._unwritten = []

    def _recover(self, result: AttemptResult, config: AttemptConfig, step: int) -> None:
        """Prepares for the next attempt, or raises if there should be none."""
        if result.kind == "user_error":
            raise UserError(result.text)
        if result.kind == "fatal":
            raise RunError(result.text)
        if result.kind == "damaged":
            if config.is_new_branch or not config.checkpoint:
                raise RunError(f"The checkpoint that the run starts from is damaged: {result.text}")
            self._note_damage(config.step, result.text)
        elif result.kind == "rollback":
            self._roll_back(step)
        elif result.kind in RETRIED:
            self._failures += 1
            if self._failures > (allowed := self._recipe.cluster.max_failures):
                but = ", apart from emergency saves soon after a start" * config.saves_in_emergency
                raise RunError(
                    f"{result.text}\nThat is more than {allowed} failures without a new checkpoint"
                    f"{but} (cluster.max_failures). The same command continues the run."
                )
            cause = result.text.partition("\n")[0]
            self._notifier.post("restart", f"is restarting its workers at step {step:,}: {cause}")

    def _roll_back(self, spike: int) -> None:
        guard, parent = self._recipe.guard, self._prepared.info.parent
        earlier = self._retry(self._run.rollbacks)
        if len(earlier) >= guard.max_rollbacks:
            raise RunError(
                f"The loss spiked at step {spike}, after {len(earlier)} rollbacks "
                "(guard.max_rollbacks). Branch from a checkpoint with a lower optim.lr."
            )
        # No further back than the last rollback: older checkpoints may be gone.
        floor = earlier[-1]["first"] if earlier else parent["step"] + 1 if parent else 1
        first = min(spike, max(spike - guard.lookback, floor))
        self._retry(self._renewer.lease.check)
        self._retry(lambda: self._run.set_rollbacks([*earlier, Rollback(first=first, last=spike)]))
        text = f"The loss spiked at step {spike}. Rolling back, without batches {first} to {spike}."
        self._record(event(spike, "rollback", text))
        self._notifier.post("rollback", f"is rolling back from a loss spike at step {spike:,}.")

    def _note_damage(self, step: int, how: str) -> None:
        self._damaged[step] = how
        self._record(
            event(step, "damaged", f"Checkpoint {step} is damaged and passed over: {how}.")
        )

    def _record(self, record: JournalRecord) -> None:
        if record["kind"] == "event":
            record["text"] = redact(record["text"])
        elif record["kind"] == "step":
            self._renewer.progress = progress_of(record)
        if self._writer:
            self._writer.add(record)
        else:
            self._unwritten.append(record)
        self._display.show(record)

    def _retry(self, action: Callable[[], T]) -> T:
        return retry_on_outage(action, self._recipe.checkpoint.outage_seconds)
