"""Exports through llama.cpp's own converter."""

import json
import subprocess
import sys

import numpy as np
import pytest

from headrace.pipeline.data.tokenizers import load_tokenizer
from tests.evaluate.runs import as_json, make_run, with_chat
from tests.services import ROOT

LLAMA_CPP = ROOT / ".tools/llama.cpp"
SHAPE = {"layers": 2, "heads": 2, "width": 64}
CASES = {
    "gpt": {"arch": "gpt", **SHAPE},
    "gpt-no-bias": {"arch": "gpt", **SHAPE, "bias": False, "tie_embeddings": False},
    "llama": {"arch": "llama", **SHAPE, "kv_heads": 1},
    "llama-qk-norm": {"arch": "llama", **SHAPE, "qk_norm": True},
}
# One process for all, since the converter imports torch and transformers.
CONVERT = """
import json, runpy, sys
errors = {}
for folder in sys.argv[1:]:
    sys.argv = ["convert", folder, "--outtype=f32", f"--outfile={folder}.gguf"]
    try:
        runpy.run_path("convert_hf_to_gguf.py", run_name="__main__")
    except Exception as error:
        errors[folder.rpartition("/")[2]] = repr(error)
print(json.dumps(errors))
"""


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """The folder of the exports and their GGUF files, each model, and the converter's errors."""
    if not (LLAMA_CPP / "convert_hf_to_gguf.py").exists():
        pytest.skip("llama.cpp's converter is not in .tools; `make test-models` puts it there")
    folder, models = tmp_path_factory.mktemp("gguf"), {}
    chat = with_chat(load_tokenizer("gpt2"))
    cases = {name: (options, chat) for name, options in CASES.items()}
    for name, (options, tokenizer) in {**cases, "bytes": (CASES["llama"], None)}.items():
        run, models[name] = make_run(folder / "runs" / name, options, tokenizer)
        as_json("export", run.url, folder / name)
    command = [sys.executable, "-c", CONVERT, *(folder / name for name in models)]
    done = subprocess.run(command, cwd=LLAMA_CPP, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder, models, json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", CASES)
def test_an_export_converts_with_its_weights_sizes_and_chat_template(converted, name, monkeypatch):
    folder, models, errors = converted
    assert name not in errors, errors[name]
    monkeypatch.syspath_prepend(LLAMA_CPP / "gguf-py")
    import gguf

    reader, model = gguf.GGUFReader(folder / f"{name}.gguf"), models[name]
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    fields = {key.partition(".")[2]: field for key, field in reader.fields.items()}
    assert fields["context_length"].contents() == model.context
    assert fields["feed_forward_length"].contents() == len(tensors["blk.1.ffn_up.weight"])
    assert fields["ggml.pre"].contents() == "gpt-2"
    assert "<|im_start|>" in fields["chat_template"].contents()
    embedding = tensors["token_embd.weight"]
    assert len(fields["ggml.tokens"].data) == len(embedding)
    np.testing.assert_array_equal(embedding, model.embedding.weight.detach()[: len(embedding)])


def test_the_converter_refuses_a_tokenizer_that_it_does_not_know(converted):
    """The limit that the manual gives."""
    assert "pre-tokenizer was not recognized" in converted[2]["bytes"]


def test_a_gpt_that_llama_cpp_would_misread_is_pointed_out(tmp_path):
    make_run(tmp_path / "run", {**CASES["gpt"], "mlp_width": 100})
    (caveat,) = as_json("export", tmp_path / "run", tmp_path / "out")["caveats"]
    assert "llama.cpp" in caveat
