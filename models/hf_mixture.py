"""Finds the mixture of experts in a transformers model, and what its routers chose in a pass."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from headrace.models.kernels import grouped_mm
from headrace.models.mixture import MixtureSpec
from headrace.models.outputs import Choices

# The names vary by model.
_EXPERTS_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_PER_TOKEN_KEYS = ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts")
_BIAS_NAMES = (".e_score_correction_bias", ".expert_bias")
_COEFFICIENT_KEYS = ("router_aux_loss_coef", "aux_loss_coef")
_COEFFICIENT = 0.001  # for a config that has none. It is the default of most that do.
_BIAS_RATE = 0.001  # DeepSeek-V3's. No config has a key for it.


def find_mixture(model: Any, balance: bool | None) -> MixtureSpec | None:
    """With names under `wrapped.`. `balance` is as in `TransformersConfig`."""
    config = model.config.get_text_config()
    experts, per_token = _first(config, _EXPERTS_KEYS), _first(config, _PER_TOKEN_KEYS)
    weights = {
        f"wrapped.{path}.{name}": () if balance is None else _projections(module, name, weight)
        for path, module in model.named_modules()
        for name, weight in module.named_parameters(recurse=False)
        if ".experts." in f"{path}." or (weight.ndim == 3 and hasattr(module, "num_experts"))
    }
    if experts < 2 or not per_token or not weights:
        return None
    mixture = MixtureSpec(experts, per_token, weights)
    if not balance:
        return mixture
    biases = [f"wrapped.{name}" for name, _ in model.named_buffers() if name.endswith(_BIAS_NAMES)]
    if biases and len(biases) == len(_stacks(model)):
        return replace(mixture, biases=biases, bias_rate=_BIAS_RATE)
    if not (layers := len(_routers(model))):
        return mixture
    # An even load makes transformers' loss the experts per token, and ours the layers.
    coefficients = (getattr(config, key, None) for key in _COEFFICIENT_KEYS)
    weight = next((c for c in coefficients if c is not None), _COEFFICIENT) * per_token / layers
    return replace(mixture, loss_weight=weight, pools_layers=True)


def make_experts_compilable() -> None:
    """In transformers 5.17, the backward pass of compiled experts reads the groups' sizes in
    Python, which breaks every block's graph. Later releases have an operator for it."""
    operators = torch.ops.transformers
    if hasattr(operators, "grouped_mm_fallback") and not hasattr(
        operators, "grouped_mm_fallback_backward"
    ):
        grouped_mm.register_backward("transformers::grouped_mm_fallback")


class ChoiceRecorder:
    """Hooks leave each layer's choice on its own module, so that all blocks share one compiled
    graph. transformers' `output_router_logits` would break the graph in every block."""

    def __init__(self, model: nn.Module, mixture: MixtureSpec) -> None:
        self._mixture = mixture
        self._modules: list[Any] = []
        if mixture.loss_weight:
            for router, index in _routers(model):
                router.register_forward_hook(functools.partial(_record_logits, index))
                self._modules.append(router)
        else:  # a bias or groups may decide, so take what the experts are asked for
            for stack in _stacks(model):
                stack.register_forward_pre_hook(_record_experts)
                self._modules.append(stack)
        self._forget()

    def take_choices(self, tokens: Tensor) -> list[Choices]:
        """Of the pass over `tokens` [B, T] that has just ended."""
        recorded = [module.recorded for module in self._modules if module.recorded is not None]
        self._forget()
        if not self._mixture.loss_weight:
            return [Choices(None, experts.view(*tokens.shape, -1)) for experts in recorded]
        for logits in recorded:
            if logits.requires_grad:  # a recomputed block records again, which holds its memory
                logits.register_hook(self._forget)
        scores = [logits.view(*tokens.shape, -1).float().softmax(dim=-1) for logits in recorded]
        return [Choices(each, each.topk(self._mixture.per_token).indices) for each in scores]

    def _forget(self, gradient: Tensor | None = None) -> None:
        for module in self._modules:
            module.recorded = None


def _record_logits(index: int, router: Any, inputs: Any, output: Any) -> None:
    if router.training:
        router.recorded = output[index] if isinstance(output, tuple) else output


def _record_experts(stack: Any, inputs: tuple[Any, ...]) -> None:
    if stack.training and len(inputs) > 1:
        stack.recorded = inputs[1]


def _routers(model: Any) -> list[tuple[nn.Module, int]]:
    """The modules that transformers takes router logits from, and their place in the output."""
    found = (getattr(m, "_can_record_outputs", None) or {} for m in model.modules())
    sources: Any = next((each["router_logits"] for each in found if "router_logits" in each), [])
    return [
        (module, source.index)
        for source in (sources if isinstance(sources, list) else [sources])
        if isinstance(kind := getattr(source, "target_class", None), type)
        for path, module in model.named_modules()
        if issubclass(type(module), kind) and (source.layer_name or "") in f".{path}."
    ]


def _first(config: Any, keys: tuple[str, ...]) -> int:
    values = (getattr(config, key, None) for key in keys)
    return next((value for value in values if isinstance(value, int)), 0)


def _stacks(model: nn.Module) -> list[nn.Module]:
    """The modules with transformers' common interface: states, chosen experts, their weights."""
    return [module for module in model.modules() if hasattr(module, "is_transposed")]


def _projections(module: nn.Module, name: str, weight: Tensor) -> tuple[int, ...]:
    """Empty for a layout that Muon does not know."""
    is_usual = not getattr(module, "is_transposed", True) and weight.ndim == 3
    if not is_usual or not getattr(module, "is_concatenated", True):
        return ()
    rows = weight.shape[1]
    return (rows // 2, rows // 2) if name == "gate_up_proj" else (rows,)
