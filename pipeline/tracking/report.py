"""A run's `report.html` and `timeline.txt`.

Samples and source names are untrusted text, so the page's Content-Security-Policy forbids scripts.
"""

from collections.abc import Iterable, Sequence
from html import escape

from headrace.pipeline.store.goodput import ACTIVITIES
from headrace.pipeline.store.run import BranchPoint, RunFolder
from headrace.pipeline.store.status import run_state
from headrace.pipeline.tracking.bookmark import Bookmark
from headrace.pipeline.tracking.chart import loss_chart
from headrace.pipeline.tracking.summary import RunSummary
from headrace.pipeline.tracking.timeline import Launches, Timeline, origin, utc_time

REPORT = "report.html"

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
body {font: 14px/1.45 system-ui, sans-serif; color: #1f272d; background: #fff; margin: 16px;
  overflow-wrap: anywhere}
h1 {font-size: 20px; margin: 0} h2 {font-size: 15px; margin: 24px 0 6px} p {margin: 4px 0}
table {border-collapse: collapse; overflow-wrap: normal} th {color: #5f7281; font-weight: 500}
th, td {text-align: left; vertical-align: top; padding: 4px 14px 4px 0; white-space: pre-wrap;
  border-bottom: 1px solid #e8ecf0}
.mixture td:first-child, .timeline td:last-child, .samples td:last-child {overflow-wrap: anywhere}
.timeline td:first-child {white-space: nowrap}
.samples td:last-child {font: 12px/1.5 ui-monospace, monospace}
.pair {display: flex; flex-wrap: wrap; column-gap: 48px}
.chart {max-width: 900px; height: 240px; padding: 10px 30px 40px 46px}
svg {width: 100%; height: 100%; overflow: visible} text {font-size: 12px; fill: #5f7281}
path, polyline {vector-effect: non-scaling-stroke}
polyline {fill: none; stroke-width: 1.5} .grid {stroke: #e8ecf0} circle {fill: #d55e00}
.mark {stroke-width: 2; stroke-dasharray: 4 3} .legend span {margin-right: 12px}
.training {stroke: #0072b2; color: #0072b2} .held-out {stroke: #d55e00; color: #d55e00}
.restart {stroke: #5f7281; color: #5f7281} .skip {stroke: #cc79a7; color: #cc79a7}
.rollback {stroke: #009e73; color: #009e73}
"""


def render_timeline(timeline: Timeline) -> str:
    return "".join(
        f"{utc_time(e['time'])}  step {e['step']:>7}  {e['text']}\n" for e in timeline.events
    )


def render_report(run: RunFolder, timeline: Timeline, summary: RunSummary) -> str:
    info = run.info()
    lines = filter(None, [timeline.headline, timeline.status_line, origin(info)])
    events = [(utc_time(e["time"]), f"{e['step']:,}", e["text"]) for e in timeline.events]
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{escape(run.name)}</title><style>{_STYLE}</style>
<h1>{escape(run.name)}</h1>{"".join(f"<p>{escape(line)}</p>" for line in lines)}
<h2>Loss, in nats per token</h2>
{loss_chart(summary.loss.points, summary.eval_loss.points, summary.events)}
<div class="pair"><div class="mixture">{_mixture(summary, info.parent)}</div>
<div><h2>Where the time went</h2>{_time_table(run)}</div></div>
<h2>Timeline</h2><div class="timeline">{_table(["Time", "Step", "Event"], events)}</div>
<h2>Samples</h2><div class="samples">{_samples(summary)}</div>
</html>
"""


def write_report(run: RunFolder) -> None:
    """Into the run's folder, for a run whose journal no exporter has been following."""
    found = filter(None, (Bookmark.load(run, "report"), Bookmark.load(run, "mlflow")))
    bookmark = max(found, key=lambda mark: mark.summary.step, default=Bookmark())
    summary = bookmark.summary
    for record in run.journal.follow(bookmark.position):
        summary.add(record)
    bookmark.save(run, "report")
    launches, state = Launches(run.storage).all(), run_state(run)[0]
    timeline = Timeline.of(run.info(), run.recipe().total_steps, summary, launches, state)
    run.storage.write(REPORT, render_report(run, timeline, summary).encode(errors="replace"))


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Escapes every cell, so callers pass plain text."""
    body = "".join(
        f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>" for row in rows
    )
    titles = "".join(f"<th>{escape(title)}</th>" for title in head)
    return f"<table><tr>{titles}</tr>{body}</table>" if body else "<p>None yet.</p>"


def _mixture(summary: RunSummary, parent: BranchPoint | None) -> str:
    """A source's totals go on from the parent's, whose mixture may have been another."""
    inherited = [source["tokens"] for source in parent["cursor"]["sources"]] if parent else []
    before = dict(enumerate(inherited))
    own = [source["tokens"] - before.get(n, 0) for n, source in enumerate(summary.sources)]
    rows = [
        (
            source["name"],
            f"{tokens:,}",
            f"{tokens / max(1, sum(own)):.1%}",
            f"{source['epochs']:.2f}",
            f"{source['skipped']:,}",
        )
        for source, tokens in zip(summary.sources, own, strict=True)
    ]
    table = _table(["Source", "Tokens", "Share", "Epochs", "Skipped records"], rows)
    if parent is None:
        return f"<h2>Mixture</h2>{table}"
    note = "<p>Epochs and skipped records include the parent's.</p>"
    return f"<h2>Mixture, after step {parent['step']:,}</h2>{table}{note}"


def _time_table(run: RunFolder) -> str:
    spent = clock.time_spent if (clock := run.journal.clock()) else {}
    rows = [
        (ACTIVITIES[activity], f"{seconds:,.1f}", f"{seconds / sum(spent.values()):.1%}")
        for activity, seconds in sorted(spent.items(), key=lambda item: -item[1])
        if seconds >= 0.001 * sum(spent.values()) > 0
    ]
    table = _table(["Spent on", "Seconds", "Share"], rows)
    if clock is None or clock.goodput is None:
        return table
    return f"<p>Goodput: {clock.goodput:.1%} went into steps that were kept.</p>{table}"


def _samples(summary: RunSummary) -> str:
    """A table for each prompt, with the newest step first."""
    if not summary.samples:
        return "<p>None. Set sample.every to get some.</p>"
    rows: dict[str, list[tuple[str, str]]] = {}
    for step in sorted(summary.samples, reverse=True):
        for sample in summary.samples[step]:
            rows.setdefault(sample["prompt"], []).append((f"{step:,}", sample["text"]))
    return "".join(
        _table(["Step", f"After: {prompt}" if prompt else "From end-of-text"], texts)
        for prompt, texts in rows.items()
    )
