"""Which kernels the models reach on a GPU."""

import os
import subprocess
import sys

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from headrace.models.cache import Cache
from headrace.models.kernel_checks import check_kernels
from headrace.models.kernels import float8
from tests.models.test_kernels import IN_PLACE_LOSS
from tests.models.zoo import TINY, fresh, random_tokens

GPU = torch.device("cuda")


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func.__name__.partition(".")[0], args, kwargs or {}))
        return func(*args, **(kwargs or {}))

    def attention_kernels(self):
        names = [name for name, _, _ in self.calls]
        math = {"math"} if {"_safe_softmax", "_softmax"} & set(names) else set()
        return math | {name.split("_")[4] for name in names if name.startswith("_scaled_dot")}


def test_the_math_kernel_is_recognized():
    x = torch.ones(1, 2, 8, 16, device=GPU)
    with sdpa_kernel(SDPBackend.MATH), Operators() as operators:
        torch.nn.functional.scaled_dot_product_attention(x, x, x)
    assert operators.attention_kernels() == {"math"}


def test_every_gpu_kernel_compiles_and_launches():
    results = {result.name: result for result in check_kernels(GPU)}
    assert not results.pop("oneDNN").applies
    assert all(result.applies and result.ok for result in results.values()), results


def test_the_in_place_loss_in_the_interpreter_of_the_triton_that_torch_ships():
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", IN_PLACE_LOSS], env=environment, check=True)


def test_only_fp8s_forward_product_uses_fast_accumulation():
    x, weight = (torch.ones(128, 128, device=GPU).bfloat16().requires_grad_() for _ in range(2))
    with Operators() as operators:
        float8.linear(x, weight, None).sum().backward()
    products = [(args, kwargs) for name, args, kwargs in operators.calls if name == "_scaled_mm"]
    fast = [
        args[7] if len(args) > 7 else options.get("use_fast_accum") for args, options in products
    ]
    assert list(map(bool, fast)) == [True, False, False]


@pytest.mark.parametrize("masked", [False, True])
def test_transformers_makes_a_mask_if_and_only_if_there_are_documents(masked):
    model, tokens = fresh(TINY["hf-qwen2"])[1].to(GPU, torch.bfloat16), random_tokens().to(GPU)
    masks = []
    model.blocks[0].register_forward_pre_hook(
        lambda _, __, options: masks.append(options["attention_mask"]), with_kwargs=True
    )
    model(tokens, tokens, tokens.int() if masked else None)
    assert (masks[0] is not None) == masked


@pytest.mark.parametrize("name", ["llama", "hf-qwen2"])  # both have grouped queries
@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(torch.float32, {"efficient"}), (torch.bfloat16, {"flash", "efficient"})],
)
@torch.no_grad()
def test_inference_gets_neither_cudnn_nor_the_math_kernel(name, dtype, expected):
    model, tokens, cache = fresh(TINY[name])[1].to(GPU, dtype), random_tokens().to(GPU), Cache()
    with Operators() as operators:
        model(tokens, tokens)
        for part in tokens.split([30, 1, 9], dim=1):
            model.logits(part, cache=cache)
    assert operators.attention_kernels() == expected
