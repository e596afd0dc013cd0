"""Copies a run's journal into MLflow. A new exporter logs only what MLflow does not have yet."""

import contextlib
import itertools
import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from headrace.pipeline.errors import UserError
from headrace.pipeline.secrets import redact_urls
from headrace.pipeline.store.journal import ReadPosition
from headrace.pipeline.store.run import RunFolder, split_steps
from headrace.pipeline.store.status import MLFLOW_LINK, run_state
from headrace.pipeline.store.storage import StorageError
from headrace.pipeline.tracking import lookup, metadata, overview
from headrace.pipeline.tracking.bookmark import Bookmark
from headrace.pipeline.tracking.client import first_line, get_or_create_experiment, open_client
from headrace.pipeline.tracking.location import stored_uri
from headrace.pipeline.tracking.metrics import STEP_REACHED, MetricExtractor
from headrace.pipeline.tracking.mlflow_process import MlflowProcess
from headrace.pipeline.tracking.report import REPORT, render_report, render_timeline
from headrace.pipeline.tracking.summary import RunSummary
from headrace.pipeline.tracking.timeline import Launches, Timeline

if TYPE_CHECKING:
    from mlflow.entities import Metric, Run

_STATUS = {"running": "RUNNING", "finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_MAX_METRICS_PER_BATCH, _MAX_PARAMS_PER_BATCH = 1000, 100  # MLflow's limits
_REPORT_INTERVAL_SECONDS = 60.0


class MlflowExporter:
    """`sync` can be retried after a `StorageError`. After any other error, make a new exporter."""

    def __init__(
        self, run: RunFolder, uri: str, update_link: bool = False, restore: bool = False
    ) -> None:
        """`update_link` is for the launch that trains the run. It records this store in the run's
        `mlflow.json`, even if that names one, and keeps `report.html` in the run's folder.

        A run that was deleted in MLflow is refused, unless `restore` brings it back.
        """
        self._run, self._info, self._recipe = run, run.info(), run.recipe()
        self._is_launch = update_link
        self.client = open_client(uri)
        mlflow_run = self._get_or_create_run(restore)
        self.run_id: str = mlflow_run.info.run_id
        self.experiment_id: str = mlflow_run.info.experiment_id
        self._link(redact_urls(uri))
        # MLflow keeps every value logged for a step, so a step that a resume repeats is not sent.
        self._last_logged_step = {m.key: m.step for m in mlflow_run.data.to_proto().metrics}
        self._status, self._end_time = mlflow_run.info.status, mlflow_run.info.end_time
        self._tags = dict(mlflow_run.data.tags)
        self._has_datasets = bool(mlflow_run.inputs and mlflow_run.inputs.dataset_inputs)
        self._read_position: ReadPosition = {}
        self._results_logged = 0
        self._unsent: list[Metric] = []
        self._extractor, self._summary = MetricExtractor(self._recipe.total_steps), RunSummary()
        self._start_from_bookmark()
        self._launches = Launches(run.storage)
        self._origin_link: tuple[str, str] | None = None
        self._described_headline: str | None = None
        self._uploaded: set[str] = set()
        self._last_report_time = -math.inf
        self._log_parameters(mlflow_run)

    def is_current(self) -> bool:
        """False once the run has been replaced, or a launch has changed its recipe."""
        return (self._run.info().id, self._run.recipe()) == (self._info.id, self._recipe)

    def set_state(self, state: str, ended: float | None = None) -> None:
        """`ended` is when the run stopped, if that was not just now."""
        status, end_time = _STATUS[state], ended and int(ended * 1e3)
        if status == self._status and end_time in (None, self._end_time):
            return
        if state == "running":
            self.client.update_run(self.run_id, status=status)
        else:
            self.client.set_terminated(self.run_id, status, end_time)
        self._status, self._end_time = status, end_time

    def mark_gone(self) -> None:
        """For a run whose folder has been deleted or moved by hand."""
        if self._status == "RUNNING":
            self.set_state("stopped")
        self._set_tags({overview.STATUS_TAG: "Its folder is gone"})

    def sync(self, state: str | None = None) -> list[str]:
        """Logs what is new since the last call. `state` overrides the one in the run's lease.

        Artifacts go last, since their store may be another. Returns why any of them failed.
        """
        stored_state, error = run_state(self._run)
        state = state or stored_state
        for metric in itertools.chain(
            self._new_journal_metrics(), self._new_step_reached(), self._new_eval_results()
        ):
            self._unsent.append(metric)
            if len(self._unsent) == _MAX_METRICS_PER_BATCH:
                self._flush_metrics()
        self._flush_metrics()
        launches = self._launches.all()
        timeline = Timeline.of(self._info, self._recipe.total_steps, self._summary, launches, state)
        self.set_state(state, timeline.ended)
        tags = {"headrace.state": state, "headrace.restarts": str(self._summary.restarts)}
        if error or "headrace.error" in self._tags:
            tags["headrace.error"] = (error or "")[: metadata.MAX_VALUE_LENGTH]
        self._set_tags(
            tags | overview.overview_tags(timeline) | metadata.checkpoint_tags(self._run)
        )
        is_due = time.monotonic() - self._last_report_time > _REPORT_INTERVAL_SECONDS
        if not is_due and state == "running":
            if timeline.headline != self._described_headline:
                self._describe(timeline)
            return []
        self._save_bookmark()
        self._origin_link = self._origin_link or self._find_origin()
        self._describe(timeline)
        # A report with no steps in it is replaced at the next sync.
        self._last_report_time = time.monotonic() if self._summary.last_step else -math.inf
        return self._log_files(timeline)

    def _start_from_bookmark(self) -> None:
        """If this MLflow run has all that came before it."""
        mark = Bookmark.load(self._run, "mlflow")
        has = self._last_logged_step.get(STEP_REACHED, -1)
        if mark and mark.own["run_id"] == self.run_id and has >= mark.summary.step:
            self._read_position, self._summary = mark.position, mark.summary
            self._extractor.load_state_dict(mark.own["extractor"])
        self._bookmarked = dict(self._read_position)

    def _save_bookmark(self) -> None:
        """Call it when nothing is unsent."""
        if self._read_position == self._bookmarked:
            return
        if (self._run.optional_json(MLFLOW_LINK) or {}).get("run_id") == self.run_id:
            own = {"run_id": self.run_id, "extractor": self._extractor.state_dict()}
            Bookmark(self._read_position, self._summary, own).save(self._run, "mlflow")
        self._bookmarked = dict(self._read_position)

    def _flush_metrics(self) -> None:
        if self._unsent:
            self.client.log_batch(self.run_id, metrics=self._unsent)
            self._unsent = []

    def _get_or_create_run(self, restore: bool) -> "Run":
        client, run, name = self.client, self._run, self._recipe.mlflow.experiment
        found = None
        if existing := client.get_experiment_by_name(name):
            found = lookup.find_mlflow_run(client, [existing.experiment_id], run.url, self._info.id)
        is_deleted = found and "deleted" in (found.info.lifecycle_stage, existing.lifecycle_stage)
        if is_deleted and not restore:
            raise UserError(
                "The run was deleted in MLflow. Restore it there, or in the embedded store with "
                "`headrace ui --restore`."
            )
        experiment = get_or_create_experiment(client, name)
        if found is None:
            lookup.rename_predecessors(client, experiment, run)
            tags = metadata.initial_tags(run, self._info)
            return client.create_run(experiment, int(self._info.created * 1e3), tags, run.name)
        if is_deleted:
            client.restore_run(found.info.run_id)
        if found.data.tags.get(lookup.URL_TAG, "").rpartition("/")[2] != run.name:
            client.update_run(found.info.run_id, name=run.name)  # it has been renamed
        return client.get_run(found.info.run_id)

    def _link(self, uri: str) -> None:
        """A copy of a run comes with its original's link."""
        link, stored = {"run_id": self.run_id, "uri": uri}, self._run.optional_json(MLFLOW_LINK)
        if self._is_launch:
            self._run.storage.write_json(MLFLOW_LINK, link)
        elif stored is None or (stored.get("uri") == uri and stored != link):
            with contextlib.suppress(StorageError):  # a reviewer may only be allowed to read
                self._run.storage.write_json(MLFLOW_LINK, link)

    def _log_parameters(self, mlflow_run: "Run") -> None:
        from mlflow.entities import Param

        now, before = metadata.parameters(self._run, self._info), mlflow_run.data.params
        new = [Param(key, value) for key, value in now.items() if key not in before]
        for first in range(0, len(new), _MAX_PARAMS_PER_BATCH):
            self.client.log_batch(self.run_id, params=new[first : first + _MAX_PARAMS_PER_BATCH])
        # A parameter cannot change in MLflow, so what a later launch changed becomes a tag.
        changed = [k for k in now if before.get(k, now[k]) != now[k] or f"now.{k}" in self._tags]
        self._set_tags({lookup.URL_TAG: self._run.url, **{f"now.{k}": now[k] for k in changed}})
        self._sync_user_tags()

    def _sync_user_tags(self) -> None:
        """A resume may change the recipe's tags, so this also deletes those that it dropped."""
        tags = metadata.user_tags(self._recipe)
        previous = json.loads(self._tags.get(metadata.USER_TAGS_TAG, "[]"))
        for key in previous:
            if key not in tags and self._tags.pop(key, None) is not None:
                self.client.delete_tag(self.run_id, key)
        if tags or previous:
            self._set_tags({metadata.USER_TAGS_TAG: json.dumps(list(tags)), **tags})

    def _new_journal_metrics(self) -> "Iterator[Metric]":
        for record in self._run.journal.follow(self._read_position):
            self._summary.add(record)
            step = record["step"]
            for key, value in self._extractor.extract(record):
                if step > self._last_logged_step.get(key, -1):
                    self._last_logged_step[key] = step
                    yield _metric(key, value, record["time"], step)

    def _new_step_reached(self) -> "Iterator[Metric]":
        """MLflow's list of runs shows a metric's last value, but not its step."""
        last = self._summary.last_step
        if last and last["step"] > self._last_logged_step.get(STEP_REACHED, -1):
            self._last_logged_step[STEP_REACHED] = last["step"]
            yield _metric(STEP_REACHED, last["step"], last["time"], last["step"])

    def _new_eval_results(self) -> "Iterator[Metric]":
        """Scores of checkpoints. MLflow ignores an exact repeat, so resending is safe."""
        for result in self._run.results()[self._results_logged :]:
            self._results_logged += 1
            for name, value in result["metrics"].items():
                yield _metric(
                    self._extractor.result_key(name), value, result["time"], result["step"]
                )

    def _set_tags(self, tags: dict[str, str]) -> None:
        for key, value in tags.items():
            if self._tags.get(key) != value:
                self.client.set_tag(self.run_id, key, value)
                self._tags[key] = value

    def _describe(self, timeline: Timeline) -> None:
        tags = self.client.get_run(self.run_id).data.tags  # someone may have added notes
        report = overview.run_path(self.experiment_id, self.run_id, f"artifacts/{REPORT}")
        links = [("Report and timeline", report), *filter(None, [self._origin_link])]
        before = tags.get(overview.NOTE_TAG)
        if (note := overview.description(timeline, links, before)) and note != before:
            self.client.set_tag(self.run_id, overview.NOTE_TAG, note)
        self._described_headline = timeline.headline

    def _find_origin(self) -> tuple[str, str] | None:
        """A link to the run that this one was branched or started from."""
        url, steps = split_steps(self._info.init_from or "")
        run_id, role = None, "Weights from"
        if parent := self._info.parent:
            url, steps, run_id, role = parent["url"], [parent["step"]], parent["id"], "Parent:"
        found = lookup.find_origin(self.client, url, run_id, self._info.created) if steps else None
        if found is None:
            return None
        text = f"{role} {found.info.run_name}, step {', '.join(map(str, steps))}"
        return text, overview.run_path(found.info.experiment_id, found.info.run_id)

    def _log_files(self, timeline: Timeline) -> list[str]:
        report = render_report(self._run, timeline, self._summary)
        if self._is_launch:
            self._run.storage.write(REPORT, report.encode(errors="replace"))
        read = self._run.documents.read
        files: dict[str, Callable[[], str]] = {
            REPORT: lambda: report,
            "timeline.txt": lambda: render_timeline(timeline),
            "recipe.yaml": lambda: read("recipe.yaml", bytes.decode),
            "inputs.json": lambda: read("inputs.json", bytes.decode),
        }
        try:
            if not self._has_datasets:
                self.client.log_inputs(self.run_id, metadata.datasets(self._run))
                self._has_datasets = True
        except Exception as error:
            problems = [first_line(error)]
        else:
            problems = []
        try:
            for name, content in files.items():
                if name not in self._uploaded or name in (REPORT, "timeline.txt"):
                    text = content().encode(errors="replace").decode()
                    self.client.log_text(self.run_id, text, name)
                    self._uploaded.add(name)
        except Exception as error:  # from any library: the artifacts may be in any cloud
            problems.append(first_line(error))
        return list(dict.fromkeys(problems))


def _metric(key: str, value: float, seconds: float, step: int) -> "Metric":
    from mlflow.entities import Metric

    return Metric(key, float(value), int(seconds * 1e3), step)


def sync_to_mlflow(run: RunFolder) -> None:
    """Brings the run's MLflow run up to date. If MLflow is down, prints that and returns."""
    if run.recipe().mlflow.enabled:
        MlflowProcess(run, stored_uri(run), lambda text: print(text, file=sys.stderr)).finish()
