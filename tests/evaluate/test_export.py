"""Exports, loaded by transformers alone."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from tiktoken import Encoding

from headrace.models.llama import Llama, LlamaAdapter
from headrace.models.resize import continue_from
from headrace.models.weights import load_model
from headrace.pipeline.config.load import load_recipe
from headrace.pipeline.data.tokenizers import load_tokenizer
from headrace.pipeline.data.tokenizers.base import SETTINGS_FILE
from headrace.pipeline.errors import RunError, UserError
from headrace.pipeline.evaluate.export.destination import Destination
from headrace.pipeline.evaluate.export.tokenizer_files import write_tokenizer
from headrace.pipeline.evaluate.prompts import prompt_ids
from headrace.pipeline.loading.saved_model import load
from headrace.pipeline.store.journal import AttemptRecord, JournalWriter
from headrace.pipeline.train.driver.preflight import first_tokenizer
from tests.evaluate.runs import as_json, headrace, make_run, save_run, with_chat
from tests.models.test_hf import options_of
from tests.models.zoo import TINY, assert_near, perturbed, random_tokens, weights_of

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "Wouldn't 12345 naïve 你好 🙂 stay?\r\n\n    indented  \n"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": " Hi\n"}]
READER = """
import json, sys, torch
sys.modules.update(models=None, pipeline=None, headrace=None)
cases = json.load(sys.stdin)
for case in cases:
    exec(case["loader"])
    case["ids"] = tokenizer(case["text"])["input_ids"]
    if tokenizer.chat_template:
        chat = tokenizer.apply_chat_template(case["chat"], add_generation_prompt=True)
        case["chat_ids"] = chat["input_ids"]
    case["logits"] = model(torch.tensor(case["tokens"])).logits[0, -1].tolist()
    case["stops"] = model.generation_config.eos_token_id
    case["decoded"] = tokenizer.decode(case["ids"])
json.dump(cases, sys.stdout)
"""
CASES = {  # the model, the tokenizer, whether chat tokens are added, and how the context grows
    "tied": (TINY["gpt"], "gpt2", False, None),
    "no-bias": (TINY["gpt-bare"], "bytes", False, None),
    "tiled": (TINY["gpt"], "bytes", False, "tile"),
    "yarn": (TINY["llama"], "bytes", False, "yarn"),
    "ntk": (TINY["llama"], "bytes", False, "ntk"),
    "linear": (TINY["llama-qk"], "bytes", False, "linear"),
    "chat-bytes": (TINY["llama-qk"], "bytes", True, None),
    "chat-tiktoken": (TINY["gpt"], "gpt2", True, None),
    "chat-grown": (TINY["llama"], "openai-community/gpt2", True, None),
    "chat-own": (TINY["llama-qk"], SMOL, False, None),
    "qwen2": (TINY["hf-qwen2"], "bytes", True, "yarn"),
    "experts": (options_of("mixtral"), "bytes", False, None),
    "mixtral": (TINY["llama-moe"], "bytes", True, None),
    "qwen3-moe": (TINY["llama-moe"] | {"qk_norm": True}, "bytes", False, "yarn"),
    "routing-bias": (TINY["llama-moe"] | {"balance": "bias"}, "bytes", False, "yarn"),
    "shared-experts": (TINY["llama-moe"] | {"shared_experts": 2}, "bytes", False, None),
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """For each case: the model, its tokenizer, and what a process without Headrace made of them."""
    folder, originals, requests = tmp_path_factory.mktemp("exports"), [], []
    for name, (options, tokenizer_name, chat, extension) in CASES.items():
        tokenizer = load_tokenizer(tokenizer_name)
        spec, model = perturbed(options, tokenizer.vocab_size)
        tokenizer = with_chat(tokenizer) if chat else tokenizer
        keys, context = ({"extend_context": extension}, 120) if extension else ({}, 48)
        sizes = {"vocab_size": tokenizer.vocab_size, "context": context}
        spec, weights = continue_from(spec, weights_of(model), keys, **sizes)
        model = load_model(spec, weights)
        save_run(folder / "runs" / name, spec, model, tokenizer)
        result = as_json("export", folder / "runs" / name, folder / name, "--shard-size", "40KB")
        tokens = random_tokens(1, context, tokenizer.vocab_size).tolist()
        requests.append(result | {"text": TEXT, "chat": CHAT, "tokens": tokens})
        originals.append((model, tokenizer))
    command = [sys.executable, "-I", "-c", READER]
    read = subprocess.run(command, input=json.dumps(requests), capture_output=True, text=True)
    assert read.returncode == 0, read.stderr
    return dict(zip(CASES, zip(originals, json.loads(read.stdout), strict=True), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_a_fresh_process_gets_the_same_logits_and_ids(exported, name):
    (model, tokenizer), read = exported[name]
    assert_near(torch.tensor(read["logits"]), model.logits(torch.tensor(read["tokens"]))[0, -1])
    assert (read["ids"], read["decoded"]) == (tokenizer.encode(TEXT).tolist(), TEXT)
    assert torch.tensor(read["stops"]).flatten().tolist() == tokenizer.stop_ids
    if tokenizer.chat_template:
        assert read["chat_ids"] == tokenizer.chat_prompt(CHAT).tolist()
    loader = "PreTrainedTokenizerFast" if name == "qwen2" else "AutoTokenizer"
    assert f"{loader}.from_pretrained" in read["loader"]


@pytest.mark.parametrize("name", CASES)
def test_an_export_comes_back_as_the_same_model(exported, name):
    (model, tokenizer), read = exported[name]
    again, its_tokenizer = load(read["url"])
    tokens = torch.tensor(read["tokens"])
    # transformers' Mixtral is read as the zoo's own mixture.
    assert type(again) is (Llama if name == "experts" else type(model))
    assert_near(again.logits(tokens), model.logits(tokens))
    assert its_tokenizer.fingerprint == tokenizer.fingerprint


def test_rotary_settings_are_there_under_their_former_names_too(exported):
    config = json.loads(Path(exported["linear"][1]["url"], "config.json").read_text())
    assert config["rope_theta"] == 10_000
    assert config["rope_scaling"] == {"rope_type": "linear", "factor": 2.5}


@pytest.mark.parametrize("pattern", ["gpt2", "cl100k"])
def test_a_converted_tiktoken_vocabulary_gives_its_ids_on_real_text(tmp_path, shared_data, pattern):
    tokenizer = load_tokenizer("gpt2")
    if pattern == "cl100k":  # its words, over the vocabulary that is at hand, with a gap
        changes = {"vocab_size": 50_260, "eot": 50_259, "special_tokens": {"<|endoftext|>": 50_259}}
        changes["pattern"] = (
            r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+"
            r"| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
        )
        settings = json.loads(tokenizer.files()[SETTINGS_FILE]) | changes
        tokenizer = tokenizer.create(tokenizer.files(), **settings)
    write_tokenizer(tokenizer, 48, tmp_path)
    converted = transformers.AutoTokenizer.from_pretrained(tmp_path)
    theirs = Encoding(
        "", pat_str=tokenizer.pattern, mergeable_ranks=tokenizer.ranks, special_tokens={}
    )
    lines = (shared_data / "c4-sample.jsonl").read_bytes().splitlines()
    texts = [TEXT, "a \n\nb \n", *(json.loads(line)["text"] for line in lines)]
    assert converted(texts)["input_ids"] == [theirs.encode_ordinary(text) for text in texts]
    assert (converted.eos_token_id, len(converted)) == (tokenizer.eot, tokenizer.vocab_size)


def test_a_prompt_opens_with_a_token_that_the_model_knows(tmp_path):
    write_tokenizer(load_tokenizer("bytes"), 48, tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    theirs.add_special_tokens({"bos_token": "<s>"})
    theirs.add_bos_token = True
    theirs.save_pretrained(tmp_path / "with-bos")
    pretrained = load_tokenizer(str(tmp_path / "with-bos"))
    assert prompt_ids(pretrained, "hi") == theirs.encode("hi") == [257, *b"hi"]

    new = first_tokenizer(load_recipe("demo", {"data.tokenizer": pretrained.name}), None)
    assert new.fingerprint == pretrained.fingerprint
    make_run(tmp_path / "run", TINY["llama"], new)
    headrace("export", tmp_path / "run", tmp_path / "out")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert prompt_ids(new, "hi") == exported.encode("hi") == [256, *b"hi"]
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").bos_token_id == 256


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gss", TINY["gss"]),
        ("this llama", TINY["llama"] | {"experts": 4, "shared_experts": 1, "router": "softmax"}),
    ],
)
def test_a_model_that_transformers_lacks_says_so_and_loads_in_headrace(tmp_path, name, options):
    _, model = make_run(tmp_path / "run", options)
    said = headrace("export", tmp_path / "run", tmp_path / "out", "--shard-size", "40KB").stdout
    assert f"transformers has no model like {name}." in said
    assert (tmp_path / "out/model.safetensors.index.json").exists()
    loaded = {}
    exec(said[said.index("import headrace") :], loaded)
    assert torch.equal(loaded["model"].logits(random_tokens()), model.logits(random_tokens()))


def test_bare_ids_export_without_a_tokenizer(tmp_path):
    make_run(tmp_path / "run", TINY["llama"], load_tokenizer("ids:100"))
    result = as_json("export", tmp_path / "run", tmp_path / "out", "--precision", "bf16")
    assert "no tokenizer" in result["caveats"][0]
    tensors = load_file(tmp_path / "out/model.safetensors")
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}
    assert tensors["lm_head.weight"].shape == (100, 32)


def test_a_wrong_conversion_is_caught_and_leaves_nothing(tmp_path, monkeypatch):
    make_run(tmp_path / "run", TINY["llama"])
    swapped = {"blocks.{}.mlp_in": LlamaAdapter.names["blocks.{}.mlp_in"][::-1]}
    monkeypatch.setattr(LlamaAdapter, "names", LlamaAdapter.names | swapped)
    with pytest.raises(RunError, match="logits differ"):
        headrace("export", tmp_path / "run", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_overwriting_is_asked_for_and_replaces_only_the_model(tmp_path):
    out = tmp_path / "out"
    make_run(tmp_path / "old", tokenizer=with_chat(load_tokenizer("bytes")))
    _, new = make_run(tmp_path / "new", TINY["llama"])
    headrace("export", tmp_path / "old", out, "--shard-size", "40KB")
    (out / "notes.txt").write_text("mine")
    assert len(list(out.glob("model-*.safetensors"))) > 1
    with pytest.raises(UserError, match="--overwrite"):
        headrace("export", tmp_path / "new", out)
    headrace("export", tmp_path / "new", out, "--overwrite")
    assert [path.name for path in out.glob("model*")] == ["model.safetensors"]
    assert not (out / "chat_template.jinja").exists()
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    assert (out / "notes.txt").read_text() == "mine"
    assert_near(load(str(out))[0].logits(random_tokens()), new.logits(random_tokens()))


@pytest.mark.parametrize(
    ("out", "flags", "message"),
    [
        ("run", ["--overwrite"], "is a run's folder"),
        ("run/recipe.yaml", ["--overwrite"], "is a file"),
        ("run/recipe.yaml/below", [], "cannot be written"),
        ("out", ["--shard-size", "big"], "--shard-size"),
    ],
)
def test_mistakes(tmp_path, out, flags, message):
    make_run(tmp_path / "run")
    with pytest.raises(UserError, match=message):
        headrace("export", tmp_path / "run", tmp_path / out, *flags)


def test_from_a_bucket_to_a_bucket(bucket):
    _, model = make_run(f"{bucket}/run")
    headrace("export", f"{bucket}/run@5", f"{bucket}/model")
    with pytest.raises(UserError, match="not empty"):
        headrace("export", f"{bucket}/run", f"{bucket}/model")
    assert_near(load(f"{bucket}/model")[0].logits(random_tokens()), model.logits(random_tokens()))


def test_the_card_tells_of_its_own_step_and_keeps_secrets_and_markup_out(tmp_path):
    source = {"path": "https://me:hunter2@example.org/<script>|a.txt"}
    run, _ = make_run(tmp_path / "run", data={"sources": [source]}, optim={"lr": 0.0123})
    journal = JournalWriter(run.storage, AttemptRecord("1.0", 0, None))
    for step, loss in ((5, 2.125), (6, 9.75)):
        journal.append({"kind": "step", "step": step, "loss": loss, "tokens": 1000 * step})
        journal.append({"kind": "cursor", "step": step, "sources": [{"tokens": 1000 * step}]})
        run.add_result(step, {"eval/tasks/quiz/acc": loss / 10})
    journal.flush()
    headrace("export", tmp_path / "run", tmp_path / "out")
    card = ModelCard.load(tmp_path / "out/README.md")
    assert card.data.library_name == "transformers"
    for part in (
        r"\<script\>\|a.txt | text | 1 | 5,000 |",
        "| 2.125 |",
        "acc | 0.2125",
        "lr: 0.0123",
    ):
        assert part in card.text
    assert "hunter2" not in card.text and "975" not in card.text


def test_the_weights_that_a_killed_export_left_go_and_a_live_one_keeps_its_own(tmp_path):
    (killed := tmp_path / "out/.export-abcd1234").mkdir(parents=True)
    (killed / "model.safetensors").touch()
    with Destination(f"{tmp_path}/out", overwrite=False).staging() as first:
        (first / "config.json").touch()
        with Destination(f"{tmp_path}/out", overwrite=False).staging() as second:
            (second / "config.json").touch()
            assert (killed.exists(), first.exists()) == (False, True)
