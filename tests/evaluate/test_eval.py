"""`headrace eval`, against transformers and against lm-eval's own model."""

import json
import math
import subprocess
import sys

import pytest
import torch
import transformers
import yaml
from torch.nn.functional import cross_entropy

from headrace.pipeline.data.tokenizers import load_tokenizer
from headrace.pipeline.errors import UserError
from tests.evaluate.runs import add_checkpoint, as_json, headrace, make_run, with_chat
from tests.models.zoo import TINY, perturbed
from tests.services import ROOT

QUESTIONS = [
    {"question": "Two and two?", "choices": ["four", "five", "a dozen"], "answer": 0},
    {"question": "What of the sky, " * 5, "choices": ["green", "blue"], "answer": 1},
    {"question": "Café?", "choices": ["oui", "non"], "answer": 0},
]
TASKS = {
    "quiz": {
        "output_type": "multiple_choice",
        **{"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "answer"},
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "cloze": {
        "output_type": "loglikelihood",
        **{"doc_to_text": "question", "doc_to_target": " {{choices[0]}}"},
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
    "prose": {
        "output_type": "loglikelihood_rolling",
        **{"doc_to_text": "", "doc_to_target": "question"},
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "recite": {
        "output_type": "generate_until",
        **{"doc_to_text": "question", "doc_to_target": "reply"},
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 6},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def nats(model, ids):
    tokens = torch.tensor(ids)
    return cross_entropy(model.logits(tokens[None, :-1])[0], tokens[1:], reduction="sum").item()


def write_tasks(folder, records):
    folder.mkdir()
    data = {"data_files": {"test": str(write_lines(folder / "questions.jsonl", records))}}
    common = {"dataset_path": "json", "dataset_kwargs": data | {"cache_dir": str(folder)}}
    for name, task in TASKS.items():
        described = {"task": name, "test_split": "test", **common, **task}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(described))
    return folder


def test_gpt2s_loss_equals_that_of_transformers(tmp_path, shared_data):
    name, text = "openai-community/gpt2", (shared_data / "tinyshakespeare.txt").read_text()[:700]
    (tmp_path / "play.txt").write_text(text + "naïve")
    report = as_json("eval", name, "--data", tmp_path / "play.txt")
    ids = transformers.AutoTokenizer.from_pretrained(name)(text + "naïve")["input_ids"]
    tokens = torch.tensor([[50256, *ids, 50256]])
    loss = transformers.AutoModelForCausalLM.from_pretrained(name)(
        tokens, labels=tokens
    ).loss.item()
    assert report["tokens"] == len(ids) + 1
    assert report["loss"] == pytest.approx(loss, abs=1e-4)
    assert report["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert report["bits_per_byte"] == pytest.approx(loss * (len(ids) + 1) / math.log(2) / 706, 1e-4)


@pytest.mark.parametrize("arch", ["gpt", "llama", "gss", "hf-gemma2"])
def test_every_token_of_every_source_is_scored_once(tmp_path, arch):
    _, model = make_run(tmp_path / "run", TINY[arch])
    texts, expected, flags = {"long": "The quick brown fox. " * 11, "short": "Hi."}, {}, []
    for name, text in texts.items():
        (tmp_path / f"{name}.txt").write_text(text)
        flags += ["--data", tmp_path / f"{name}.txt"]
        ids = [256, *text.encode(), 256]
        expected[name] = sum(nats(model, ids[at : at + 49]) for at in range(0, len(ids) - 1, 48))
    report = as_json("eval", tmp_path / "run", *flags, "--batch-tokens", 100, "--no-record")
    found = [(score["tokens"], score["loss"]) for score in report["sources"].values()]
    assert found == [
        (232, pytest.approx(expected["long"] / 232)),
        (4, pytest.approx(expected["short"] / 4)),
    ]
    assert (report["tokens"], report["loss"]) == (236, pytest.approx(sum(expected.values()) / 236))


def test_documents_are_kept_apart_as_in_the_run(tmp_path):
    _, model = make_run(tmp_path / "run", data={"mask_documents": True})
    texts = ["one", "and another", "third"]
    path = write_lines(tmp_path / "a.jsonl", [{"body": text} for text in texts])
    command = ["eval", tmp_path / "run", "--data", path, "--column", "body", "--no-record"]
    alone = sum(nats(model, [256, *text.encode(), 256]) for text in texts) / 22
    assert as_json(*command)["loss"] == pytest.approx(alone)
    assert as_json(*command, "--no-mask-documents")["loss"] != pytest.approx(alone, abs=1e-3)
    assert as_json(*command, "--max-tokens", 7)["tokens"] == 7


def test_a_file_with_no_extension_is_scored_once_its_type_is_given(tmp_path):
    _, model = make_run(tmp_path / "run")
    (tmp_path / "NOTES").write_text("Hi.")
    command = ["eval", tmp_path / "run", "--data", tmp_path / "NOTES", "--no-record"]
    with pytest.raises(UserError, match="file_type"):
        headrace(*command)
    with pytest.raises(UserError, match="--file-type: 'txt' is none of text, "):
        headrace(*command, "--file-type", "txt")
    loss = nats(model, [256, *b"Hi.", 256]) / 4
    assert as_json(*command, "--file-type", "text")["loss"] == pytest.approx(loss)


def test_only_the_replies_of_a_chat_are_scored(tmp_path):
    tokenizer = with_chat(load_tokenizer("bytes"))
    _, model = make_run(tmp_path / "run", tokenizer=tokenizer)
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    path = write_lines(tmp_path / "chats.jsonl", [{"messages": messages}])
    report = as_json("eval", tmp_path / "run", "--data", path, "--chat", "--no-record")
    prompt = tokenizer.chat_prompt(messages[:1]).tolist()
    reply = nats(model, [*prompt, *b"Hello", 258]) - nats(model, prompt)
    assert (report["tokens"], report["loss"]) == (6, pytest.approx(reply / 6, abs=1e-4))


def test_tasks_give_the_scores_of_lm_evals_own_model(tmp_path):
    import lm_eval
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    make_run(tmp_path / "run", TINY["llama"])
    headrace("export", tmp_path / "run", tmp_path / "model")
    theirs = HFLM(str(tmp_path / "model"), device="cpu")
    settings = TASKS["recite"]["generation_kwargs"] | {"do_sample": False}
    asked = [Instance("generate_until", q, (q["question"], settings), 0) for q in QUESTIONS]
    replies = [*theirs.generate_until(asked)[:2], "something else"]
    records = [q | {"reply": reply} for q, reply in zip(QUESTIONS, replies, strict=True)]
    files = [str(file) for file in write_tasks(tmp_path / "tasks", records).glob("*.yaml")]
    manager = TaskManager(include_defaults=False)
    expected = lm_eval.simple_evaluate(theirs, tasks=files, task_manager=manager, bootstrap_iters=0)
    ours = as_json("eval", tmp_path / "run", "--tasks", ",".join(files), "--no-record")["tasks"]
    for name, task in TASKS.items():
        for metric in (entry["metric"] for entry in task["metric_list"]):
            wanted = expected["results"][name][f"{metric},none"]
            assert ours[name][metric] == pytest.approx(wanted, rel=1e-4)
    assert ours["recite"]["exact_match"] == pytest.approx(2 / 3)


def test_a_group_is_named_by_its_file(tmp_path):
    make_run(tmp_path / "run")
    folder = write_tasks(tmp_path / "tasks", QUESTIONS)
    group = {"group": "exam", "task": ["quiz"], "aggregate_metric_list": [{"metric": "acc"}]}
    (folder / "all.yaml").write_text(yaml.safe_dump(group))
    found = as_json("eval", tmp_path / "run", "--tasks", folder / "all.yaml", "--no-record")[
        "tasks"
    ]
    assert found["exam"]["acc"] == found["quiz"]["acc"]


def test_scores_and_exports_reach_the_runs_mlflow_view(tmp_path):
    from mlflow import MlflowClient

    run, _ = make_run(tmp_path / "runs/one", TINY["gss"], storage=str(tmp_path / "runs"))
    add_checkpoint(run, 10, *perturbed(TINY["gss"], seed=1))
    (tmp_path / "valid.txt").write_text("Some text.")
    tasks = ["--tasks", "quiz", "--task-folder", write_tasks(tmp_path / "tasks", QUESTIONS)]
    report = as_json("eval", f"{run.url}@5", "--data", tmp_path / "valid.txt", *tasks)
    as_json("export", f"{run.url}@5", tmp_path / "model", "--register", "mine")
    client = MlflowClient(f"sqlite:///{tmp_path}/runs/mlflow.db")
    (source,), run_id = report["sources"], run.storage.read_json("mlflow.json")["run_id"]
    wanted = {
        f"data/{source}/loss": report["loss"],
        "tasks/quiz/acc": report["tasks"]["quiz"]["acc"],
    }
    for key, value in wanted.items():
        history = client.get_metric_history(run_id, f"eval/{key}")
        assert [(point.step, point.value) for point in history] == [(5, value)]
    version = client.get_model_version("mine", "1")
    assert (version.run_id, version.source) == (run_id, str(tmp_path / "model"))


def test_the_commands_need_neither_ray_nor_deepspeed(tmp_path):
    make_run(tmp_path / "run")
    (tmp_path / "valid.txt").write_text("Some text.")
    script = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from headrace.pipeline.cli.app import app
for command in ("export run model", "sample model", "eval model --data valid.txt"):
    app([*command.split(), "--json"], standalone_mode=False)
assert not {{"ray", "deepspeed"}} & sys.modules.keys()
"""
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len([json.loads(line) for line in done.stdout.splitlines()]) == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--data PATH, --tasks NAME"),
        (["--data", "absent.txt"], "absent.txt"),
        (["--data", "empty.txt"], "has no tokens"),
        (["--data", "a.jsonl", "--column", "txt"], "body"),
        (["--data", "a.jsonl", "--seq-len", 49], "beyond the model's context of 48"),
        (["--data", "a.jsonl", "--chat"], "no chat template"),
        (["--tasks", "absent.yaml"], "no file absent.yaml"),
        (["--tasks", "empty.txt"], "empty.txt cannot be loaded"),
        (["--tasks", "helaswag"], "Did you mean hellaswag"),
    ],
)
def test_mistakes(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    make_run("run")
    (tmp_path / "empty.txt").touch()
    write_lines(tmp_path / "a.jsonl", [{"body": "text"}])
    with pytest.raises(UserError, match=message):
        headrace("eval", "run", *flags)
