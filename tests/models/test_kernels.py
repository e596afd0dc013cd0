"""Each fast kernel against its plain fallback, as far as a CPU can run it."""

import copy
import importlib.util
import os
import subprocess
import sys

import pytest
import torch
from torch.nn.functional import linear
from torch.utils._python_dispatch import TorchDispatchMode

from headrace.models import fp8
from headrace.models.errors import ModelError
from headrace.models.kernel_checks import KERNELS, check_kernels
from headrace.models.kernels import float8, onednn
from headrace.models.kernels.flex_attention import block_mask
from headrace.models.kernels.self_test import SelfTest, linear_trial
from headrace.models.layers.attention import FLEX_SELF_TEST, attend, dense_mask
from headrace.models.loss import in_place_scorer
from headrace.models.outputs import Loss
from tests.models.zoo import TINY, assert_near, fresh, perturbed, random_tokens
from tests.services import ROOT

CPU = torch.device("cpu")
WIDE = {
    "gpt": TINY["gpt"] | {"width": 128},
    "llama": TINY["llama"] | {"width": 128},
    "gss": TINY["gss"] | {"width": 128},
    "hf": {
        "arch": "hf",
        "config": TINY["hf-qwen2"]["config"] | {"hidden_size": 128, "intermediate_size": 256},
    },
}
IN_PLACE_LOSS = """
import torch
from torch.nn.functional import cross_entropy
from headrace.models.loss import in_place_scorer

for columns, dtype in [(320, torch.float32), (50304, torch.float32), (32768, torch.float16)]:
    logits = (8 * torch.randn(5, columns) + 100).to(dtype)
    logits[:, -47:] = -torch.inf
    targets = torch.tensor([0, -100, columns - 48, 17, int(logits[4].argmax())])
    exact = logits.double().requires_grad_()
    z_loss = 0.0 if columns == 320 else 1e-3
    z = z_loss * exact.logsumexp(1)[targets >= 0].square().sum()
    expected = torch.stack([cross_entropy(exact, targets, reduction="sum"), z])
    scorer = in_place_scorer(columns, logits.device, dtype)
    loss, gradient = scorer(logits, targets, 64.0, z_loss)
    assert gradient.data_ptr() == logits.data_ptr()
    torch.testing.assert_close(loss, expected.float())
    wanted = torch.autograd.grad(64 * expected.sum(), exact)[0].to(dtype)
    torch.testing.assert_close(gradient, wanted, rtol=1e-3, atol=1e-3)
assert scorer(logits, torch.full((5,), columns), 1.0, 0.0)[0][0].isnan()
"""


class Calls(TorchDispatchMode):
    def __init__(self, name):
        super().__init__()
        self.name, self.count = name, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += self.name in str(func)
        return func(*args, **(kwargs or {}))


def gradient_of(model, rows=3, length=37):
    loss = model(random_tokens(rows, length), random_tokens(rows, length, seed=2))
    return torch.cat(
        [g.flatten().float() for g in torch.autograd.grad(loss, [*model.parameters()])]
    )


def test_the_in_place_loss_in_tritons_interpreter():
    beside = ROOT if importlib.util.find_spec("triton") else ROOT / ".tools/triton"
    if not beside.exists():
        pytest.skip("Triton is not installed; `make test-models` installs it on Linux")
    settings = {"TRITON_INTERPRET": "1", "PYTHONPATH": f"{ROOT}{os.pathsep}{beside}"}
    command = [sys.executable, "-c", IN_PLACE_LOSS]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_kernel_that_cannot_run_gives_way_with_a_warning():
    with pytest.warns(UserWarning, match="The fused loss is not used"):
        assert in_place_scorer(192, CPU, torch.float32) is None


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x, weight, bias: linear(x, weight),
        lambda x, weight, bias: linear(x, weight, bias) * torch.nan,
        lambda x, weight, bias: linear(x, 2 * weight - weight.detach(), bias),  # only its gradient
    ],
)
def test_a_wrong_kernel_is_not_trusted(wrong):
    state = torch.get_rng_state()
    with pytest.warns(UserWarning, match="It is not used"):
        assert not SelfTest("It", linear_trial, 0.1).passes(wrong, CPU, torch.float32)
    assert torch.equal(torch.get_rng_state(), state)


def test_every_kernel_is_listed_with_its_result_or_why_it_does_not_apply(monkeypatch):
    monkeypatch.setattr(onednn, "is_faster_than_mkl", lambda: True)
    monkeypatch.setattr(onednn, "linear", lambda x, weight, bias: linear(x, weight, 2 * bias))
    results = {result.name: result for result in check_kernels(CPU)}
    assert len(results) == len(KERNELS)
    assert results["fp8"][1:3] == (False, True) and "Hopper" in results["fp8"].detail
    assert results["oneDNN"][1:3] == (True, False) and "off by" in results["oneDNN"].detail


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_flex_attention_keeps_documents_apart_and_skips_the_tiles_between_them():
    documents = (torch.arange(500) >= 256).int()[None]
    query, key, value = torch.randn(3, 1, 500, 2, 16)
    mask = block_mask(documents)
    alone = attend(query[:, 256:], key[:, 256:], value[:, 256:])
    assert_near(attend(query, key, value, mask)[:, 256:], alone, 1e-5)
    assert_near(attend(query, key, value, dense_mask(documents))[:, 256:], alone, 1e-5)
    assert mask.to_dense()[0, 0].tolist() == [
        [1, 0, 0, 0],
        [1, 1, 0, 0],
        [0, 0, 1, 0],
        [0, 0, 1, 1],
    ]
    assert FLEX_SELF_TEST.passes(16, CPU)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")
@pytest.mark.parametrize("arch", ["gpt", "llama"])
def test_onednn_trains_as_plain_pytorch_does(arch, monkeypatch):
    monkeypatch.setattr(onednn, "_is_enabled", lambda: True)
    _, model = perturbed(WIDE[arch])
    plain = gradient_of(model.eval(), rows=4)
    with Calls("mkldnn") as calls:
        fast = gradient_of(model.train(), rows=4)
    assert calls.count == 2 * 4 * 3
    assert (fast - plain).norm() < 1e-5 * plain.norm()


@pytest.mark.parametrize(("arch", "layers"), [("gpt", 4), ("llama", 4), ("gss", 2), ("hf", 5)])
@pytest.mark.parametrize("autocast", [False, True])
def test_fp8_follows_bf16_and_leaves_names_and_evaluation_alone(arch, layers, autocast):
    plain = fresh(WIDE[arch])[1].to(torch.float32 if autocast else torch.bfloat16).train()
    model = copy.deepcopy(plain)
    fp8.use_fp8(model)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        with Calls("_scaled_mm") as calls:
            gradient = gradient_of(model)
        expected = gradient_of(plain)
        assert torch.equal(model.eval()(random_tokens()), plain.eval()(random_tokens()))
    assert calls.count == 2 * layers * 3
    assert (gradient - expected).norm() < 0.15 * expected.norm()
    assert model.state_dict().keys() == plain.state_dict().keys()
    assert model.block_matrices() == plain.block_matrices()


@pytest.mark.parametrize("z_loss", [0.0, 0.01])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_fp8_head_follows_bf16_and_is_used_only_when_asked_for(z_loss, frozen):
    blocks_only = fresh(WIDE["llama"])[1].bfloat16().train()
    blocks_only.head.z_loss, blocks_only.head.weight.requires_grad = z_loss, not frozen
    model = copy.deepcopy(blocks_only)
    fp8.use_fp8(blocks_only), fp8.use_fp8(model, head=True)
    counts, losses, gradients = [], [], []
    for side in (model, blocks_only):
        with Calls("_scaled_mm") as calls:
            losses.append(Loss.of(side(random_tokens(3, 37), random_tokens(3, 37, seed=2))).total)
            losses[-1].backward()
        counts.append(calls.count)
        gradients.append([p.grad.float() for p in side.parameters() if p.requires_grad])
    assert counts[0] - counts[1] == 3 - frozen
    assert abs(losses[0] / losses[1] - 1) < 1e-3
    for ours, expected in zip(*gradients, strict=True):
        assert (ours - expected).norm() < 0.15 * expected.norm()
    batch = random_tokens(), random_tokens(seed=2)
    assert torch.equal(model.eval()(*batch), blocks_only.eval()(*batch))


@pytest.mark.parametrize(("name", "message"), [("hf-qwen2", "257, 32"), ("hf-gemma2", "its own")])
def test_the_fp8_head_is_refused_where_it_cannot_work(name, message):
    with pytest.raises(ModelError, match=message):
        fp8.check_fp8_head(fresh(TINY[name])[1])


@pytest.mark.parametrize("size", [1e-8, 1e6])
def test_fp8_scales_follow_the_values(size):
    x, weight = size * torch.randn(32, 128), torch.randn(64, 128)
    expected = linear(x, weight)
    assert (float8.linear(x, weight, None) - expected).norm() < 0.05 * expected.norm()
    assert not float8.linear(0 * x, weight, None).any()
    x[0, 0] = torch.inf
    assert not float8.linear(x, weight, None).isfinite().all()


def test_fp8_is_refused_where_it_cannot_work():
    assert "Hopper" in fp8.unsupported("cpu")
    with pytest.raises(ModelError, match="at least 128"):
        fp8.use_fp8(fresh(TINY["gpt"])[1])


@pytest.mark.parametrize(
    ("arch", "in_fp8"), [("gpt", False), ("llama", False), ("gss", False), ("llama", True)]
)
def test_blocks_compile_to_one_shared_graph(arch, in_fp8):
    torch.compiler.reset()
    model, graphs = fresh(WIDE[arch])[1].train(), []
    if in_fp8:
        fp8.use_fp8(model)
    expected = gradient_of(model)

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for block in model.blocks:
        block.compile(backend=backend, fullgraph=True)
    assert (gradient_of(model) - expected).norm() < (1e-2 if in_fp8 else 1e-5) * expected.norm()
    assert len(graphs) == 1
