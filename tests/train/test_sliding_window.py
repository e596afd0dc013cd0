"""A sliding window on the parallel layouts, and through an export."""

import pytest
import torch
import transformers

import headrace
from headrace.pipeline.cli.app import main
from tests.train.layouts import LLAMA, TRAINING, assert_matches_one_process, layout

WINDOWED = {**LLAMA, "qk_norm": False, "sliding_window": 5, "window_pattern": "SL"}


@pytest.mark.parametrize(
    "keys",
    [
        layout(1, 2, context=2),
        {**layout(3, 2, context=2), "data.mask_documents": True},
        {**layout(0, 2, tensor=2), "cluster.activation_checkpointing": True},
    ],
    ids=["context", "context-documents-zero3", "tensor-recomputed"],
)
def test_a_window_that_crosses_ranks_trains_as_in_one_process(train, recipe, keys):
    keys = {"model": WINDOWED, **TRAINING, **keys}
    assert_matches_one_process(train(**keys), recipe(**keys))


def test_an_export_generates_alike_in_transformers_and_trains_on(train, tmp_path, capsys):
    run, folder = train(model=WINDOWED, cluster__zero=0), tmp_path / "export"
    with pytest.raises(SystemExit, match="0"):
        main(["export", run.url, str(folder)])
    assert "drops the sliding window" in "".join(capsys.readouterr())
    ours, tokenizer = headrace.load(run.url)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    prompt = transformers.AutoTokenizer.from_pretrained(folder)("the mill", return_tensors="pt")
    assert tokenizer.decode(prompt.input_ids[0].tolist()).endswith("the mill")
    tokens = theirs.generate(**prompt, max_new_tokens=6, min_new_tokens=6, do_sample=False)
    torch.testing.assert_close(ours.logits(tokens), theirs(tokens).logits, atol=1e-4, rtol=0)
    wider = {"model": {"sliding_window": 9}, "data.tokenizer": None, "cluster.zero": 0}
    options = train(name="wider", init_from=str(folder), **wider).info().model["options"]
    assert (options["sliding_window"], options["window_pattern"]) == (9, "SL")
