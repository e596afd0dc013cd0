"""What a run that nobody watches tells of itself: posts, goodput, and when it saves."""

import json
import math
import threading
from pathlib import Path

import pytest

import headrace
from headrace.pipeline.errors import RunError, UserError
from headrace.pipeline.store.backends import open_storage
from headrace.pipeline.store.journal import AttemptRecord, Journal, JournalWriter
from headrace.pipeline.train.attempt_config import FailureHistory
from headrace.pipeline.train.driver import notifier
from headrace.pipeline.train.messages import AttemptResult
from headrace.pipeline.train.planning.probe import probe_recipe
from headrace.pipeline.train.worker import save_schedule
from headrace.pipeline.train.worker.save_schedule import SaveSchedule, best_interval
from tests.data.servers import Server
from tests.train import gloo
from tests.train.test_guard import marked_at, spiky  # noqa: F401

SECRET = "/services/T000/B000/opensesame"


class Slack(Server):
    """As its incoming webhooks are documented: JSON with a `text`, at the secret path."""

    def __init__(self):
        super().__init__()
        self.posts, self.hook = [], self.url + SECRET

    def answer(self, request):
        if (request.command, request.path) != ("POST", SECRET):
            return 404, {}, b"no_service"
        is_json = request.headers["Content-Type"].startswith("application/json")
        if not (is_json and json.loads(request.body).get("text")):
            return 400, {}, b"no_text"
        self.posts.append(json.loads(request.body))
        return 200, {}, b"ok"


@pytest.fixture
def slack(monkeypatch):
    monkeypatch.setattr(notifier, "_PAUSES", (0, 0))
    monkeypatch.setattr(notifier, "_EXIT_SECONDS", 60)
    with Slack() as server:
        yield server


def test_a_restart_a_rollback_and_the_finish_are_posted(train, spiky, slack, monkeypatch):  # noqa: F811
    (keys, _), result, crashes = spiky, gloo.Attempt.result, iter([True, True, True])
    crash = AttemptResult("crash", "Rank 0 died <!channel>.")
    monkeypatch.setattr(gloo.Attempt, "result", lambda a: crash if next(crashes, 0) else result(a))
    faults = iter([503])
    slack.fault = lambda path: next(faults, None)
    keys |= {"guard.spike": "rollback", "cluster.zero": 0, "checkpoint.minutes": "auto"}
    run = train(**keys, notify__url=slack.hook)
    *restarts, rollback, finish = slack.posts
    assert {post["event"] for post in restarts} == {"restart"}
    assert "Rank 0 died &lt;!channel&gt;." in restarts[0]["text"]
    assert (rollback["event"], rollback["run"]) == ("rollback", run.url)
    assert (finish["event"], finish["step"]) == ("finish", 30)
    assert not any(b"opensesame" in run.storage.read(key) for key in run.storage.sizes())
    status, kept = headrace.status(run.url), sum(line["step_s"] for line in run.metrics())
    spent = status["time_spent"]
    assert spent["training"] + spent["waiting_for_data"] == pytest.approx(kept)
    assert spent["repeated"] > 0
    assert status["goodput"] == pytest.approx(spent["training"] / sum(spent.values()))


def test_a_failure_is_posted_and_the_url_may_change(train, tmp_path, slack, monkeypatch):
    keys = {**marked_at(tmp_path, "!", 3, 12), "guard.max_skipped": 2, "cluster.zero": 0}
    train(**keys, train__stop_at=2, notify__url=f"{slack.url}/another")
    monkeypatch.setenv("HEADRACE_NOTIFY_URL", slack.hook)
    with pytest.raises(RunError):
        train(**keys)
    (post,) = slack.posts
    assert post["event"] == "failure" and "2 updates in a row" in post["text"]


def test_a_webhook_that_hangs_holds_nothing_up(train, slack, monkeypatch):
    monkeypatch.setattr(notifier, "_EXIT_SECONDS", 0.1)
    has_returned = threading.Event()
    slack.fault = lambda path: has_returned.wait(600) and None
    run = train(notify__url=slack.hook, cluster__zero=0, train__steps=1)
    assert (run.checkpoints.steps(), slack.posts) == ([1], [])
    has_returned.set()


@pytest.mark.parametrize("is_in_recipe", [True, False])
def test_the_probe_of_a_plan_posts_nothing(recipe, slack, monkeypatch, is_in_recipe):
    monkeypatch.setenv("HEADRACE_NOTIFY_URL", "" if is_in_recipe else slack.hook)
    real = recipe(**{"notify.url": slack.hook if is_in_recipe else None})
    for each in (probe_recipe(real, 0), real):
        with notifier.Notifier(each, "runs/any") as sender:
            sender.post("finish", "finished.")
    assert [post["text"] for post in slack.posts] == [f"{real.name} finished."]


@pytest.mark.parametrize(
    "keys", [{"notify.url": f"host{SECRET}"}, {"notify": f"https://h{SECRET}"}]
)
def test_a_mistyped_url_is_not_shown(recipe, keys):
    with pytest.raises(UserError, match="notify") as caught:
        recipe(**keys)
    assert "opensesame" not in str(caught.value)


def test_goodput_of_a_run_whose_every_second_is_known(tmp_path):
    storage = open_storage(str(tmp_path))

    def attempt(number, launched, after, parent, first_step_at, last):
        writer = JournalWriter(storage, AttemptRecord(number, after, parent), launched)
        for step in range(after + 1, last + 1):
            at = first_step_at + 10 * (step - after)
            writer.append(
                {"kind": "step", "step": step, "time": at, "step_s": 10, "data_wait_s": 1}
            )
            writer.flush()

    attempt("1.1", 1000, 0, None, 1020, 6)  # crashes at 1080
    attempt("1.2", 1000, 4, "1.1", 1085, 8)  # is stopped at 1125
    attempt("2.1", 1400, 8, "1.2", 1420, 10)
    clock = Journal(storage).clock()
    spent = {name: seconds for name, seconds in clock.time_spent.items() if seconds}
    expected = {"training": 90, "waiting_for_data": 10, "repeated": 20, "stopped": 275}
    assert spent == expected | {"starting": 20 + 5 + 20}
    assert (clock.goodput, clock.setbacks) == (90 / 440, 1)


def test_a_released_run_has_a_goodput_too():
    status = headrace.status(run := Path(__file__).parents[1] / "release/0.1.0/runs/fp16")
    spent, kept = status["time_spent"], sum(line["step_s"] for line in headrace.metrics(run))
    assert spent["training"] + spent["waiting_for_data"] == pytest.approx(kept)
    assert spent["repeated"] > 0 and 0 < status["goodput"] < 1


@pytest.mark.parametrize(("cost", "hours_apart"), [(2, 24), (30, 3), (0.5, 200)])
def test_no_other_interval_loses_less_time(cost, hours_apart):
    def lost(interval):
        """The expected time to get through an interval and its save (Daly 2006), over its work."""
        between = 3600 * hours_apart
        return between * math.expm1((interval + cost) / between) / interval - 1

    best = best_interval(cost, 100, 100 * 3600 * hours_apart)
    assert lost(best) < 1.01 * min(map(lost, range(10, 20_000, 10)))


def test_the_schedule_follows_the_cost_that_it_measures(recipe, monkeypatch):
    now, saves = 0, []
    monkeypatch.setattr(save_schedule, "time", type("Clock", (), {"monotonic": lambda: now}))
    config = recipe(checkpoint={"every": 0, "minutes": "auto"}).checkpoint
    schedule = SaveSchedule(config, FailureHistory(99, 100 * 86_400))
    for now in range(1300):
        if schedule.is_due(now, None, False):
            schedule.mark_saved(None)
            saves.append(now)
            schedule.save_seconds = 2
    assert saves == pytest.approx([60, 60 + 588, 60 + 2 * 588], abs=3)
