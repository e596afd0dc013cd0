"""`headrace ui`, in a real browser at 1,280 pixels."""

import re
import subprocess

import psutil
import pytest
from selenium.common.exceptions import WebDriverException
from selenium.webdriver.common.by import By

import headrace
from headrace.pipeline.store.records import event
from headrace.pipeline.tracking.registry import register_model
from tests.browser import chromium
from tests.recipes import tiny_recipe, write_corpus
from tests.services import BIN, free_port, kill_tree, wait_until
from tests.sweep.in_gloo import Sweeper
from tests.tracking.conftest import HOSTILE, StoredRun, step_record
from tests.train import gloo

CAUSE = f"Out of *memory* [here](#/x). {HOSTILE}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, ranks):
    """A trained run and its branch, a sweep, a failed run and a rolled-back one."""
    folder = tmp_path_factory.mktemp("review")
    keys = {"eval.holdout": 0.2, "checkpoint.every": 6, "cluster.zero": 0}
    keys["data.sources.1"] = {"path": str(write_corpus(folder / "other.jsonl", seed=1))}
    base = gloo.train(ranks, tiny_recipe(folder, name="base", **keys))
    keys |= {"branch_from": f"{base.url}@6", "data.sources.1.weight": 0}
    gloo.train(ranks, tiny_recipe(folder, name="branch", **keys))
    register_model(base, 12, str(folder / "exported"), "served")
    Sweeper(ranks, folder)({"name": "grid", "train.steps": 2}, grid={"optim.lr": [0.003, 0.01]})

    failed = StoredRun(folder, name="failed")
    failed.write_attempt(0, 3)
    failed.lease.renew(state="failed", error=CAUSE)

    spiked = StoredRun(folder, name="spiked")
    spiked.write_attempt(0, 8, event(8, "rollback", "The loss spiked at step 8."))
    samples = [{"prompt": HOSTILE, "text": f"</td></table>{HOSTILE}{'wide' * 200}"}]
    sampled = {"kind": "sample", "time": 2e9, "sample_s": 1, "samples": samples}
    spiked.write_attempt(5, 12, *(sampled | {"step": step} for step in range(6, 13)))
    spiked.lease.renew(state="finished")
    return folder


@pytest.fixture(scope="module")
def link(folder):
    command = [BIN / "headrace", "ui", folder / "runs", f"--port={free_port()}"]
    ui = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    try:
        yield next(match[0] for line in ui.stdout if (match := re.search(r"http://\S+", line)))
        servers = psutil.Process(ui.pid).children(recursive=True)
        ui.terminate()
        assert ui.wait(60) == 0
        assert not psutil.wait_procs(servers, 30)[1]
    finally:
        kill_tree(ui)


@pytest.fixture(scope="module")
def browser():
    with chromium(1280, 900) as browser:
        yield browser


def wait_for(browser, *texts):
    """The page's text, once it has all of these."""

    def page():
        text = browser.find_element(By.TAG_NAME, "body").text
        return text if all(wanted in text for wanted in texts) else None

    return wait_until(page, ignore=WebDriverException)


def click(browser, text):
    """Follows a link, which may open a tab."""
    wait_until(
        lambda: not browser.find_element(By.LINK_TEXT, text).click(), ignore=WebDriverException
    )
    browser.switch_to.window(browser.window_handles[-1])


def open_report(browser):
    tabs = len(browser.window_handles)
    click(browser, "Report and timeline")
    wait_until(lambda: len(browser.window_handles) > tabs)
    browser.switch_to.window(browser.window_handles[-1])
    browser.switch_to.frame(wait_until(lambda: browser.find_elements(By.TAG_NAME, "iframe"))[0])
    return wait_for(browser, "Timeline")


def cell(browser, run, column):
    """The text of a cell in the list of runs, which must be in the window without scrolling."""
    row = browser.find_element(By.LINK_TEXT, run).find_element(By.XPATH, "ancestor::*[@row-id]")
    where = f'[row-id="{row.get_attribute("row-id")}"] [col-id*="{column}"]'
    found = browser.find_element(By.CSS_SELECTOR, where)
    assert found.rect["x"] + found.rect["width"] <= 1280
    return found.get_attribute("textContent")


def test_the_printed_link_shows_each_runs_loss_progress_and_end(folder, link, browser):
    browser.get(link)
    wait_for(browser, "spiked", "headrace.status", "served")
    loss = headrace.status(folder / "runs/base")["eval_loss"]
    assert float(cell(browser, "base", "eval/loss")) == pytest.approx(loss)
    assert (cell(browser, "base", "progress"), cell(browser, "base", "Models")) == (
        "12 / 12",
        "served",
    )
    assert cell(browser, "failed", "progress") == "3 / 12"
    assert float(cell(browser, "failed", "train/loss")) == pytest.approx(1 / 3)
    assert cell(browser, "failed", "status") == f"Failed: {CAUSE}"
    click(browser, "failed")
    assert "Judges" not in wait_for(browser, f"UTC: Failed: {CAUSE}")  # still the training view
    assert browser.execute_script("return window.pwned") is None


def test_a_run_that_starts_meanwhile_appears_and_is_followed(folder, link, browser):
    live = StoredRun(folder, name="live")

    def shows(progress, status):
        live.lease.renew()
        browser.get(link)
        browser.refresh()
        wait_for(browser, "spiked", "headrace.status")
        return (cell(browser, "live", "progress"), cell(browser, "live", "status")) == (
            progress,
            status,
        )

    live.write_attempt(0, 4, step_record(5, 1.0) | {"eval_loss": 1.25})
    wait_until(lambda: shows("5 / 12", "Running"), ignore=WebDriverException)
    assert cell(browser, "live", "eval/loss") == "1.25"
    live.write_attempt(5, 9)
    live.lease.renew(state="stopped", stop_reason="SIGTERM")
    wait_until(lambda: shows("9 / 12", "Stopped by SIGTERM"), ignore=WebDriverException)


def test_a_branch_leads_to_its_parent_in_one_click(folder, link, browser):
    browser.get(link)
    click(browser, "branch")
    page = browser.current_window_handle
    report = open_report(browser)
    assert f"Branched from {folder}/runs/base at step 6." in report
    assert re.search(r"\nother 0 0\.0%", report)  # though the parent trained on it
    browser.switch_to.window(page)
    click(browser, "Parent: base, step 6")
    wait_for(browser, headrace.status(folder / "runs/base")["mlflow_run_id"], "Step 12 of 12")


def test_a_trial_leads_to_its_sweep_in_one_click(folder, link, browser):
    browser.get(link)
    wait_for(browser, "grid", "headrace.status")
    assert cell(browser, "grid", "progress") == "2 / 2 trials"
    trial = headrace.runs(folder / "runs", name="grid/*")[0]["run"]
    browser.get(f"{link.partition('?')[0]}/{headrace.status(trial)['mlflow_run_id']}")
    wait_for(browser, "Step 2 of 2")
    click(browser, "grid")
    wait_for(browser, "The trials are its children.")


def test_the_report_marks_a_rollback_fits_its_frame_and_keeps_a_script_as_text(link, browser):
    browser.get(link)
    click(browser, "spiked")
    wait_for(browser, "The loss spiked at step 8.")
    assert f"</td></table>{HOSTILE}" in open_report(browser)
    assert not browser.find_elements(By.CSS_SELECTOR, "script, img")
    assert browser.execute_script("return window.pwned") is None
    for mark, count in (("restart", 1), ("rollback", 1), ("skip", 0)):
        assert len(browser.find_elements(By.CSS_SELECTOR, f".{mark}")) == 2 * count  # and its key
    assert browser.execute_script("const p = document.body; return p.scrollWidth <= p.clientWidth")
    assert min(label.rect["height"] for label in browser.find_elements(By.TAG_NAME, "text")) >= 12
    assert browser.find_element(By.CSS_SELECTOR, ".samples td").text == "12"
