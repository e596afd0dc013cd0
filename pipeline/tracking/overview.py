"""What a reviewer sees first in MLflow: the columns of the list of runs, and a run's description.

A description is Markdown, and holds names and errors that must stay text.
"""

import json
import re
from collections.abc import Sequence

from headrace.pipeline.tracking.timeline import Timeline

NOTE_TAG = "mlflow.note.content"
PROGRESS_TAG, STATUS_TAG = "headrace.progress", "headrace.status"
VIEW_TAG = "mlflow.sharedViewState.headrace"
"""An experiment's saved view, for a server that `headrace ui` did not start."""

# By column, its width. Together they fit a window of 1,280 pixels.
_COLUMNS = {
    "metrics.`eval/loss`": 85,
    "metrics.`train/loss`": 85,
    f"tags.`{PROGRESS_TAG}`": 135,
    f"tags.`{STATUS_TAG}`": 190,
    "attributes.`Models`": 115,
}
VIEW = json.dumps(
    {"selectedColumns": list(_COLUMNS), "columnOrder": list(_COLUMNS), "columnWidths": _COLUMNS}
)

_TRAINING_VIEW = "workflowType=machine_learning"
_END = "<!-- Headrace rewrites the lines above. Add your own notes below. -->"
_FIRST_RELEASE_NOTE = (
    "`report.html`, under Artifacts, has the loss with restarts marked, and the samples."
)
_LONGEST_TEXT, _LONGEST_NOTE = 500, 8000


def run_path(experiment: str, run: str, tab: str | None = None) -> str:
    # MLflow 3.18 ignores the experiment's kind, and would open its GenAI view.
    return f"#/experiments/{experiment}/runs/{run}{f'/{tab}' if tab else ''}?{_TRAINING_VIEW}"


def list_path(experiment: str, with_saved_view: bool = False) -> str:
    view = f"viewStateShareKey={VIEW_TAG.rpartition('.')[2]}&" if with_saved_view else ""
    return f"#/experiments/{experiment}/runs?{view}{_TRAINING_VIEW}"


def overview_tags(timeline: Timeline) -> dict[str, str]:
    # An error about a file starts with its folders, which would fill the column.
    status = re.sub(r"^Failed: (?:\w+:/)?/\S*/", "Failed: ", timeline.status.partition("\n")[0])
    return {
        PROGRESS_TAG: f"{timeline.step:,} / {timeline.total_steps:,}",
        STATUS_TAG: status[:_LONGEST_TEXT],
    }


def description(
    timeline: Timeline, links: Sequence[tuple[str, str]], before: str | None
) -> str | None:
    """`links` are pairs of a text and a path. None if someone has replaced the description."""
    if before and before != _FIRST_RELEASE_NOTE and _END not in before:
        return None
    # MLflow hides what is below the first few lines.
    lines = [f"**{as_text(timeline.headline)}**"]
    lines.append(" | ".join(f"[{as_text(text)}]({path})" for text, path in links))
    lines.append(as_text(timeline.status_line))
    rollbacks = [event["text"] for event in timeline.events if event["event"] == "rollback"]
    lines += map(as_text, rollbacks[-1:])
    note = "  \n".join(lines) + f"\n\n{_END}" + (before or "").partition(_END)[2]
    return note if len(note) <= _LONGEST_NOTE else None


def as_text(text: str) -> str:
    line = " ".join(text.split())[:_LONGEST_TEXT]
    return re.sub(r"[\\`*_\[\]<>&~|#$]", lambda found: f"&#{ord(found[0])};", line)
