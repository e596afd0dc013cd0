"""What `plan` says of a run's length and learning rates."""

import json

import pytest

from headrace.pipeline.train.driver.existing_run import load_for_run
from tests.cli.stored import HELD_OUT
from tests.recipes import column, tiny_recipe
from tests.train import gloo


def test_plan_takes_a_run_and_shows_the_rates_that_it_trains_with(runs, cli, ranks, trained):
    (runs / "slow").rename(runs / "moved")
    plan = json.loads(cli("plan", "runs/moved", "train.stop_at=null", "--json").out)
    assert (plan["run"], plan["continues_from"]) == (str(runs / "moved"), 10)
    assert plan["lr"] == pytest.approx(
        {"start": 1e-3 / 3, "peak": 1e-3, "peak_step": 3, "end": 1e-4}
    )
    assert "would change it" in cli("plan", "runs/moved", "optim.lr=1", status=2).err
    keys = {"branch_from": str(runs / "fast"), "train.steps": 30, "optim.rewarmup": 5, **HELD_OUT}
    keys |= {"name": "branch", "storage": str(runs)}
    plan = json.loads(cli("plan", "run.yaml", *(f"{k}={v}" for k, v in keys.items()), "--json").out)
    rates = column(gloo.train(ranks, tiny_recipe(trained.parent, **keys)), "lr")
    peak = {"peak": max(rates), "peak_step": 13 + rates.index(max(rates))}
    assert plan["lr"] == {"start": rates[0], **peak, "end": rates[-1]}


def test_plan_and_inspect_say_what_is_wrong_with_a_tiny_corpus_or_a_model(cli, tmp_path):
    plan = json.loads(cli("plan", "run.yaml", "train.steps=1M", "--gpus=8", "--json").out)
    assert plan["actors_needed"] <= 3  # the corpus has no more blocks
    assert any("is repeated" in notice for notice in plan["notices"])
    assert "do not divide" in cli("inspect", "run.yaml", "model.heads=5", status=2).err
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts/blank.txt").write_text("")
    assert "blank.txt" in cli("inspect", "run.yaml", "data.sources.0.path=texts", status=2).err


def test_a_files_name_cannot_steer_the_terminal(cli, tmp_path):
    (file := tmp_path / "a\x1b[2J.txt").write_text("some text " * 100)
    shown = cli("plan", "run.yaml", f"data.sources.0.path={file}", "train.steps=1M").out
    assert "Source      a\\x1b[2J" in shown and "a\\x1b[2J is repeated" in shown
    assert "\x1b" not in shown


def test_a_plan_in_epochs_has_the_length_that_the_run_will_have(cli):
    for seed in range(3):  # whether the first block's estimate is over or under
        keys = ["train.epochs=30", f"seed={seed}", "data.block_bytes=300"]
        plan = json.loads(cli("plan", "run.yaml", *keys, "--json").out)
        assert (plan["steps"], plan["lr"]["end"]) == (
            load_for_run("run.yaml", keys).total_steps,
            1e-3,
        )
