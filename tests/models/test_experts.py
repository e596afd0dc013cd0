"""A mixture of experts against plain loops and against transformers."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from torch._dynamo.utils import counters
from torch.utils.flop_counter import FlopCounterMode

from headrace.models.activation_checkpointing import set_activation_checkpointing
from headrace.models.compilation import compile_model
from headrace.models.conversion import as_transformers
from headrace.models.errors import ModelError
from headrace.models.kernels import grouped_mm
from headrace.models.pretrained import read_folder
from headrace.models.resize import continue_from
from headrace.models.weights import load_model
from headrace.models.zoo import build_skeleton, resolve_spec
from tests.models.zoo import (
    EXPERTS,
    TINY,
    assert_near,
    fresh,
    perturb,
    perturbed,
    random_tokens,
    weights_of,
)

MOE = TINY["llama"] | EXPERTS
KINDS = {
    "mixtral": ({}, "mixtral"),
    "qwen": ({"qk_norm": True}, "qwen3_moe"),
    "qwen-unnormalized": ({"qk_norm": True, "normalize_gates": False}, "qwen3_moe"),
    "bias": ({"balance": "bias"}, "glm4_moe"),
    "shared": ({"shared_experts": 2, "tie_embeddings": True}, "glm4_moe"),
    "bias-shared": ({"balance": "bias", "shared_experts": 1, "qk_norm": True}, "glm4_moe"),
    "one-a-token": ({"experts_per_token": 1}, "glm4_moe"),
}
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 24, "vocab_size": 257}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
GLM = {"n_routed_experts": 4, "moe_intermediate_size": 16}
GLM_AS_LLAMA = GLM | {"first_k_dense_replace": 0, "partial_rotary_factor": 1.0}
QWEN = {"num_experts": 4, "moe_intermediate_size": 16}


def wrapped(model_type, **keys):
    sizes = {key: value for key, value in SHAPE.items() if key != "vocab_size"}
    return {"arch": "hf", "config": {"model_type": model_type, **sizes, **keys}}


def in_training(model):
    """As the trainer sets it up."""
    model.reports_routing = True
    return model.train()


def gradients(model, loss):
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))


@pytest.mark.parametrize("sizes", [[5, 0, 1, 9], [0, 0, 0, 0], [700, 0, 300, 1]])
@pytest.mark.parametrize("outputs", [72, 70])  # torch's kernel takes only the first
def test_the_grouped_product_and_its_gradients(sizes, outputs):
    torch.manual_seed(0)
    x = torch.randn(sum(sizes), 128, requires_grad=True)
    weight = (0.1 * torch.randn(4, outputs, 128)).requires_grad_()
    ours = grouped_mm.grouped_linear(x, weight, torch.tensor(sizes).cumsum(0).int())
    plain = torch.cat([rows @ w.T for rows, w in zip(x.split(sizes), weight, strict=True)])
    upstream = torch.randn_like(plain)
    assert_near(ours, plain)
    assert_near(*(torch.autograd.grad(y, (x, weight), upstream) for y in (ours, plain)), 1e-3)


def test_another_librarys_grouped_product_gets_a_backward_pass_that_compiles():
    sizes = [5, 0, 1, 9]

    def plain(x, matrices):
        return torch.cat([rows @ m for rows, m in zip(x.split(sizes), matrices, strict=True)])

    @torch.library.custom_op("tests::grouped_mm", mutates_args=())
    def theirs(x: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        return plain(x, matrices)

    theirs.register_fake(lambda x, matrices, ends: x.new_empty(len(x), matrices.shape[2]))
    grouped_mm.register_backward("tests::grouped_mm")
    torch.manual_seed(0)
    inputs = torch.randn(15, 16, requires_grad=True), torch.randn(4, 16, 24, requires_grad=True)
    compiled = torch.compile(theirs, backend="aot_eager", fullgraph=True)
    outputs = compiled(*inputs, torch.tensor(sizes).cumsum(0).int()), plain(*inputs)
    upstream = torch.randn(15, 24)
    assert_near(*(torch.autograd.grad(y, inputs, upstream) for y in outputs), 1e-3)


def test_torchs_grouped_product_passes_the_self_test():
    assert grouped_mm.SELF_TEST.failure(torch.device("cpu")) is None


@pytest.mark.parametrize("kind", KINDS)
def test_logits_and_gradients_match_transformers(kind):
    spec, model = perturbed(MOE | KINDS[kind][0])
    converted = as_transformers(spec, weights_of(model))
    theirs, tokens = load_model(*converted).wrapped, random_tokens()
    assert theirs.config.model_type == KINDS[kind][1]
    assert_near(model.logits(tokens), theirs(tokens).logits)
    ours = gradients(model, model(tokens[:, :-1], tokens[:, 1:]) / tokens[:, 1:].numel())
    theirs(tokens, labels=tokens).loss.backward()
    for name, gradient in ours.items():
        for part, values in model.foreign_format.split(model, name, gradient).items():
            assert_near(values, theirs.get_parameter(part).grad, 1e-5)


@pytest.mark.parametrize(
    ("model_type", "keys", "arch"),
    [
        ("mixtral", {"num_local_experts": 4}, "llama"),
        ("qwen3_moe", QWEN, "llama"),
        ("qwen3_moe", QWEN | {"norm_topk_prob": True, "head_dim": 16}, "llama"),
        ("glm4_moe", GLM_AS_LLAMA | {"use_qk_norm": True}, "llama"),
        ("glm4_moe", GLM_AS_LLAMA | {"n_shared_experts": 0}, "llama"),
        ("glm4_moe", GLM_AS_LLAMA | {"routed_scaling_factor": 2.5}, "hf"),
        ("glm4_moe", GLM, "hf"),
        ("mixtral", {"num_local_experts": 4, "sliding_window": 8}, "llama"),
        ("qwen3_moe", QWEN | {"mlp_only_layers": [0]}, "hf"),
        ("olmoe", {"num_experts": 4, "eos_token_id": 1}, "hf"),
        ("granitemoe", {"num_local_experts": 4}, "hf"),
    ],
)
def test_a_folder_of_transformers_loads_a_tensor_at_a_time(
    model_type, keys, arch, tmp_path, monkeypatch
):
    config = transformers.AutoConfig.for_model(model_type, **SHAPE, **keys)
    theirs = perturb(transformers.AutoModelForCausalLM.from_config(config)).eval()
    theirs.save_pretrained(tmp_path, max_shard_size="40KB")
    monkeypatch.delattr(transformers.PreTrainedModel, "from_pretrained")  # it holds all at once
    tokens = random_tokens()
    for native, wanted in ((True, arch), (False, "hf")):
        spec, weights = read_folder(tmp_path, native=native)
        assert spec.arch == wanted
        assert_near(load_model(spec, weights).logits(tokens), theirs(tokens).logits)


def test_a_missing_expert_is_named(tmp_path):
    config = transformers.AutoConfig.for_model("qwen3_moe", **SHAPE, **QWEN)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.mlp.experts.2.up_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    for native in (True, False):
        with pytest.raises(ModelError, match=r"layers.1.mlp.experts.2.up_proj.weight is missing"):
            read_folder(tmp_path, native=native)


def test_a_mixture_that_transformers_has_no_class_for_is_not_converted():
    spec, model = fresh(MOE | {"shared_experts": 1, "router": "softmax"})
    assert as_transformers(spec, weights_of(model)) is None


def test_no_token_is_dropped_when_all_choose_the_same_experts():
    _, model = perturbed(MOE | {"balance": "bias"})
    moe, x = model.blocks[0].moe, torch.randn(3, 50, 32)
    moe.router.bias[[1, 3]] = 10.0
    gates = F.normalize((x @ moe.router.weight.T).sigmoid()[..., [1, 3]], p=1, dim=-1)
    wanted = 0
    for place, expert in enumerate([1, 3]):
        gate, up = (x @ moe.experts.gate_up[expert].T).chunk(2, dim=-1)
        wanted += gates[..., [place]] * (F.silu(gate) * up) @ moe.experts.down[expert].T
    assert_near(moe(x)[0], wanted)


@pytest.mark.parametrize("mode", [False, "selective", True])
def test_a_pass_counts_each_target_once_and_stores_nothing(mode):
    _, model = perturbed(MOE | {"balance": "bias"})
    set_activation_checkpointing(in_training(model), mode)
    tokens = random_tokens(3)
    targets = tokens.clone()
    targets[2], targets[0, :15] = -100, -100
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    loss = model(tokens, targets)
    loss.total.backward()
    assert loss.expert_counts.sum(dim=1).tolist() == [2 * (25 + 40)] * 2
    assert torch.equal(loss.expert_counts, model(tokens[:2], targets[:2]).expert_counts)
    assert_near(dict(model.named_buffers()), before, 0)
    assert loss.total == loss.cross_entropy == pytest.approx(model.eval()(tokens, targets).item())


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("mixtral", {"num_local_experts": 4}),
        ("qwen3_moe", QWEN | {"mlp_only_layers": [0]}),
        ("olmoe", {"num_experts": 4}),  # it makes its own logits
    ],
)
@pytest.mark.parametrize("mode", [False, "selective", True])
def test_hf_gets_the_balancing_loss_that_transformers_gives_each_row(model_type, keys, mode):
    _, model = perturbed(wrapped(model_type, **keys, router_aux_loss_coef=0.5))
    tokens = random_tokens(3)
    rows = [model.wrapped(row[None], output_router_logits=True).aux_loss for row in tokens]
    wanted = 0.5 * sum(rows) * tokens.shape[1]
    wanted_gradients = gradients(model, wanted + model(tokens, tokens))
    set_activation_checkpointing(in_training(model), mode)
    loss = model(tokens, tokens)
    assert loss.extras["balance_loss"].item() == pytest.approx(wanted.item(), rel=1e-5)
    assert_near(gradients(model, loss.total), wanted_gradients, 1e-3)


@pytest.mark.parametrize(
    ("options", "mode", "scope"),
    [
        (MOE, False, "model"),
        (wrapped("qwen3_moe", **QWEN), False, "blocks"),
        (wrapped("qwen3_moe", **QWEN), "selective", "blocks"),
        (wrapped("qwen3_moe", **QWEN), True, "blocks"),
        (wrapped("glm4_moe", **GLM, first_k_dense_replace=0), "selective", "blocks"),
        (wrapped("glm4_moe", **GLM, first_k_dense_replace=0), True, "blocks"),
    ],
)
def test_compiled_it_balances_the_same_with_no_graph_break(options, mode, scope):
    plain, model = (in_training(perturbed(options)[1]) for _ in range(2))
    set_activation_checkpointing(model, mode)
    torch.compiler.reset()
    counters.clear()
    compile_model(model, scope)
    for seed in (1, 2):
        tokens = random_tokens(seed=seed)
        with torch.compiler.set_stance(force_backend="aot_eager"):
            ours, wanted = model(tokens, tokens), plain(tokens, tokens)
            assert_near(gradients(model, ours.total), gradients(plain, wanted.total), 1e-3)
        assert_near(ours.extras, wanted.extras)
        assert torch.equal(ours.expert_counts, wanted.expert_counts)
    assert not counters["graph_break"]
    assert counters["stats"]["unique_graphs"] == 1 + model.uses_chunked_loss


@pytest.mark.parametrize(
    "options", [MOE, wrapped("mixtral", num_local_experts=4), wrapped("olmoe", num_experts=4)]
)
def test_in_a_loop_of_ones_own_it_returns_the_bare_cross_entropy(options):
    model, tokens = perturbed(options)[1], random_tokens()
    wanted, loss = model(tokens, tokens), model.train()(tokens, tokens)
    loss.backward()
    assert_near(loss, wanted, 1e-3)


def test_an_hf_mixture_that_was_stored_without_balancing_goes_on_without():
    spec = resolve_spec(wrapped("mixtral", num_local_experts=4), vocab_size=257, context=48)
    stored = spec.model_copy(update={"options": {"config": spec.options["config"]}})
    new, old = build_skeleton(spec), build_skeleton(stored)
    stack = "wrapped.model.layers.0.mlp.experts.gate_up_proj"
    assert new.mixture_spec.loss_weight and new.block_matrices()[stack] == (24, 24)
    assert not old.mixture_spec.loss_weight and stack not in old.block_matrices()


@pytest.mark.parametrize("arch", ["llama", "hf"])
def test_flops_count_only_the_experts_that_a_token_goes_through(arch):
    spec, model = fresh(MOE | {"experts": 8, "shared_experts": 1}, vocab_size=256)
    theirs = load_model(*as_transformers(spec, weights_of(model)))
    theirs.wrapped.set_experts_implementation("eager")  # a product for each expert
    tokens = random_tokens(1, vocab_size=256)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        theirs.logits(tokens)
    counted = counter.get_flop_counts()["Global"][torch.ops.aten.mm] / tokens.numel()
    assert {"llama": model, "hf": theirs}[arch].flops_per_token(0) == 3 * counted


def test_it_runs_on_the_meta_device():
    model = build_skeleton(resolve_spec(MOE, vocab_size=257, context=48))
    moe, x = model.blocks[0].moe, torch.empty(2, 40, 32, device="meta")
    moe(x)[0].sum().backward()
    assert moe.experts.down.grad.shape == (4, 32, 16)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"balance": "bias", "shared_experts": 1},
        {"experts": 8, "experts_per_token": 4, "expert_width": 64},
        {"experts_per_token": 1},
        {"normalize_gates": False},
    ],
    ids=str,
)
def test_a_mixture_started_from_a_dense_llama_computes_the_same(keys):
    source, dense = perturbed(TINY["llama"])
    sizes = {"vocab_size": 400, "context": 48}
    spec, weights = continue_from(source, weights_of(dense), {"experts": 4} | keys, **sizes)
    model, tokens = in_training(load_model(spec, weights)), random_tokens()
    is_exact = spec.options["normalize_gates"]
    assert_near(model.logits(tokens)[..., :257], dense.logits(tokens), 1e-4 if is_exact else 5e-3)
    assert model(tokens, tokens).expert_counts.min() > 0  # so the copies will grow apart


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        (TINY["llama"], {"experts": 4, "expert_width": 48}, "use 128 or 64"),
        (TINY["llama"], {"experts": 4, "width": 64}, "model.width: the recipe says 64"),
        (MOE, {"experts": 8}, "model.experts: the recipe says 8"),
        (MOE, {"experts": 0}, "model.experts: the recipe says 0"),
        (MOE, {"balance": "bias"}, "bias needs sigmoid scores"),
    ],
)
def test_a_start_that_cannot_keep_the_model_is_refused(source, keys, message):
    spec, model = fresh(source)
    with pytest.raises(ModelError, match=message):
        continue_from(spec, weights_of(model), keys, vocab_size=257, context=48)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"experts": 1}, "model.experts: a mixture needs 2 or more"),
        ({"experts": 4, "experts_per_token": 5}, "5 is more than model.experts, 4"),
        ({"shared_experts": 1}, "model.shared_experts: .* Set model.experts"),
        ({"experts": 4, "balance": "none"}, "model.balance"),
    ],
)
def test_bad_keys_are_refused(keys, message):
    with pytest.raises(ModelError, match=message):
        resolve_spec(TINY["llama"] | keys, vocab_size=257, context=48)
