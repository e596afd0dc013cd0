"""Ten times the steps and restarts take no more requests. `benchmarks.growth_run` has the times."""

import pytest

from benchmarks.growth_run import counting, mirror, resume, write_run
from headrace.pipeline.store.run import RunFolder
from headrace.pipeline.store.status import run_status
from headrace.pipeline.tracking.exporter import MlflowExporter
from headrace.pipeline.tracking.report import write_report


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("growth")
    return [write_run(f"{folder}/{n}", 1000 * n, 2 * n) for n in (1, 10)]


def requests_of(call, *arguments):
    with counting() as counts:
        call(*arguments)
    return counts["reads"] + counts["pages"]


def test_status(runs):
    small, large = (requests_of(lambda r: run_status(RunFolder(r.url)), run) for run in runs)
    assert large <= small + 3  # the last segments are cut elsewhere
    assert run_status(runs[1])["time_spent"]["repeated"] == pytest.approx(19 * 100 * 0.1)


def test_the_report_goes_on_from_its_bookmark_and_is_the_same(runs):
    run = runs[1]
    first, report = requests_of(write_report, run), run.storage.read("report.html")
    assert requests_of(write_report, RunFolder(run.url)) < 50 < first / 5  # 20 are its launches
    assert run.storage.read("report.html") == report
    run.storage.write(
        key := "journal/bookmark-report.json", run.storage.read(key).replace(b"1", b"2")
    )
    write_report(run)
    assert run.storage.read("report.html") == report


def test_the_report_gives_the_goodput_of_status(runs):
    write_report(run := runs[0])
    goodput = run_status(run)["goodput"]
    assert f"Goodput: {goodput:.1%} " in run.storage.read("report.html").decode()


def test_a_new_mirror_reads_only_what_mlflow_lacks(runs, tmp_path):
    run, uri = runs[0], f"sqlite:///{tmp_path}/mlflow.db"
    mirror(run.url, uri)
    with counting() as counts:
        exporter = mirror(run.url, uri)
    assert counts["bytes"] < sum(run.storage.sizes("journal").values()) / 4
    assert requests_of(exporter.sync, "running") < 10
    elsewhere = MlflowExporter(
        run, f"sqlite:///{tmp_path}/other.db"
    )  # which the bookmark is not of
    elsewhere.sync()
    assert len(elsewhere.client.get_metric_history(elsewhere.run_id, "train/loss")) == 1100


def test_a_resume(runs):
    small, large = (requests_of(resume, run.url) for run in runs)
    assert large <= small + 8
