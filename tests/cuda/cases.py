"""The cases that the tests share. Each runs once, however many tests read its report.

A compiled case takes half a minute with a cold cache, whatever its depth, since the blocks share
one graph. So only the cases in `COMPILED` compile, and most keep their full size.
"""

import pytest

from tests.cuda.case import Case

EAGER = "train.compile=false"

GPT2 = Case.parse("gpt2-124m --ranks 8")
SMALL_STEPS = Case.parse("nanogpt-fineweb train.steps=6")
LLAMA_8B = Case.parse("llama-8b --ranks 8 train.batch_size=32")
LLAMA_FP8 = Case.parse("llama-1b train.batch_size=64 train.precision=fp8 train.fp8_head=true")
MUON = Case.parse("speedrun --ranks 8")
MASKED = "data.mask_documents=true"
VARLEN = Case.parse(
    f"llama-1b --ranks 8 model.layers=2 cluster.zero=3 {MASKED} train.document_attention=varlen"
)
WHOLE_GRAPH = Case.parse("gpt2-124m model.layers=2 train.batch_size=64 train.compile_scope=model")
# 100 and 300 are not multiples of 8, so parameters laid end to end would be misaligned.
ODD_WIDTH = Case.parse(
    "demo --ranks 8 model.width=100 model.bias=true train.batch_size=32 train.steps=7"
    " 'train.ramp={start: 16, every: 3}'"
)
LLAMA_70B = Case.parse("llama-70b --ranks 64 train.batch_size=64")
LLAMA_LONG = Case.parse("llama-8b-long --ranks 8 train.batch_size=4")
MOE = Case.parse("moe-7b --ranks 8 train.batch_size=64")
LARGE = [LLAMA_70B, LLAMA_LONG, MOE]
# Four context ranks are more than the two key heads that a tensor rank has.
CONTEXT_FP8 = Case.parse(
    "llama-1b --ranks 8 model.layers=4 data.seq_len=32768 train.batch_size=2 train.precision=fp8"
    f" cluster.context_parallel=4 cluster.tensor_parallel=2 {MASKED}"
    " train.document_attention=varlen cluster.activation_checkpointing=selective"
)
COMPILED = [*LARGE, CONTEXT_FP8]
COMPILED += [LLAMA_8B, LLAMA_FP8, GPT2, MUON, VARLEN, WHOLE_GRAPH, ODD_WIDTH, SMALL_STEPS]

# Two micro-batches a step, to tell what is done in each from what is done once.
_LLAMA = f"llama-1b --ranks 8 train.batch_size=64 train.micro_batch=4 {EAGER}"
PLAIN, ZERO1, ZERO2, ZERO3 = (Case.parse(f"{_LLAMA} cluster.zero={zero}") for zero in range(4))
ZERO1_HALF = Case.parse(f"{_LLAMA} train.grad_precision=half")
ZERO1_ALONE = Case.parse(f"llama-1b train.batch_size=8 train.micro_batch=4 {EAGER}")
ZERO3_ALONE = Case.parse(f"llama-1b train.batch_size=8 train.micro_batch=4 {EAGER} cluster.zero=3")
MUON_PLAIN, MUON_ZERO1, MUON_ZERO3 = (
    Case.parse(f"speedrun --ranks 8 {EAGER} cluster.zero={zero}") for zero in (0, 1, 3)
)
ONE_LONG_ROW = Case.parse(f"llama-1b train.batch_size=2 data.seq_len=20480 {EAGER}")
_GPT2_MEDIUM = "model.layers=24 model.heads=16 model.width=1024"
_QWEN = "'model={arch: hf, config: {model_type: qwen2, hidden_size: 896, num_hidden_layers: 24,"
_QWEN += " num_attention_heads: 14, num_key_value_heads: 2, intermediate_size: 4864}}'"
HF = Case.parse(f"gpt2-124m --ranks 8 {_QWEN} {EAGER} cluster.activation_checkpointing=selective")
TENSOR_REPLICAS = Case.parse(
    f"llama-1b --ranks 16 {EAGER} cluster.zero=2 cluster.tensor_parallel=2 cluster.replicas=2"
    " train.batch_size=256 train.micro_batch=16 cluster.activation_checkpointing=true"
    " optim.name=muon"
)
CONTEXT_GSS = Case.parse(
    f"gss-c4 --ranks 4 model.layers=4 train.batch_size=8 {EAGER} cluster.context_parallel=2"
)
SPLIT = [*LARGE, CONTEXT_FP8, TENSOR_REPLICAS, CONTEXT_GSS]
UNCOMPILED = [
    *(TENSOR_REPLICAS, CONTEXT_GSS),
    *(PLAIN, ZERO1, ZERO2, ZERO3, ZERO1_HALF, ZERO1_ALONE, ZERO3_ALONE),
    *(MUON_PLAIN, MUON_ZERO1, MUON_ZERO3, ONE_LONG_ROW, HF),
    Case.parse(f"llama-8b --ranks 64 defaults=1 {EAGER}"),
    Case.parse(f"gpt2-long {_GPT2_MEDIUM} init_from=null train.ramp.every=1 {EAGER}"),
    Case.parse(f"gpt2-chat --ranks 8 model.arch=gpt init_from=null {EAGER}"),
    Case.parse(f"gpt2-cosmopedia train.precision=fp16 {EAGER}"),
    Case.parse(f"gpt2-cosmopedia cluster.offload=true model.layers=2 {EAGER}"),
    Case.parse(f"gss-c4 {EAGER}"),
    Case.parse(f"decoder-synthetic {EAGER}"),
]

ALL = [*COMPILED, *UNCOMPILED]


def on(*cases):
    """Runs a test once for each case, with its `Report` in the `report` fixture."""
    return pytest.mark.parametrize("report", cases, ids=str, indirect=True)
