"""Any causal language model of transformers, behind the zoo's interface."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from headrace.models.adapters import StateDictAdapter
from headrace.models.base import INITIAL_STD, LanguageModel
from headrace.models.cache import Cache
from headrace.models.errors import ModelError
from headrace.models.hf_config import TransformersConfig, context_of, make_config
from headrace.models.hf_mixture import ChoiceRecorder, find_mixture, make_experts_compilable
from headrace.models.kernels.sdpa import RedirectSdpa
from headrace.models.layers.attention import token_positions
from headrace.models.layers.vocabulary import Head
from headrace.models.loss import IGNORED, loss_from_logits
from headrace.models.outputs import Choices, Hidden, Loss

PLAIN_MODEL_TYPES = frozenset(
    {"gemma", "gpt2", "gpt_neox", "llama", "mistral", "mixtral", "olmo", "olmo2", "phi3"}
    | {"qwen2", "qwen3", "qwen3_moe", "smollm3"}
)
"""The tested types whose logits are one matrix product, so that the chunked loss applies, and
whose attention restarts where `position_ids` do. Other types may cap or scale their logits, so
their own `forward` computes them."""

_CACHE_KEYS = ("past_key_values", "cache_params", "cache")  # the name varies by model and release


class TransformersAdapter(StateDictAdapter):
    """The files of the model that `TransformersModel` wraps."""

    def canonical(self, stored_name: str) -> str:
        return f"wrapped.{stored_name}"


class TransformersModel(LanguageModel):
    Config = TransformersConfig
    foreign_format = TransformersAdapter()
    config: TransformersConfig

    def __init__(self, config: TransformersConfig, vocab_size: int, context: int) -> None:
        from transformers import AutoModelForCausalLM
        from transformers.initialization import no_init_weights

        super().__init__(config, vocab_size, context)
        settings = make_config(config.config, vocab_size, context)
        try:
            with no_init_weights(), warnings.catch_warnings():
                # A GLM mixture with no shared experts has them with no width.
                warnings.filterwarnings("ignore", "Initializing zero-element tensors")
                self.wrapped: Any = AutoModelForCausalLM.from_config(
                    settings, dtype=torch.float32, trust_remote_code=False
                )
        except (ValueError, AssertionError, TypeError, ZeroDivisionError) as error:
            raise ModelError(f"model.config: transformers cannot build it: {error}") from error
        self.wrapped.tie_weights()
        self.head = Head(vocab_size, 0, tied_to=self.wrapped.get_output_embeddings())
        # Bypasses nn.Module.__setattr__, which would register the parameters under a second name.
        self.__dict__["blocks"] = _find_blocks(self.wrapped)
        self.uses_chunked_loss = self.keeps_documents_apart(config)
        arguments = inspect.signature(self.wrapped.forward).parameters
        self._cache_key = next((key for key in _CACHE_KEYS if key in arguments), "")
        self._trims_logits = "logits_to_keep" in arguments
        # XLM takes a `cache` argument too, but it is not a key-value cache.
        has_switch = hasattr(settings.get_text_config(), "use_cache")
        self.supports_cache = bool(self._cache_key) and has_switch
        self.bounded_context = context_of(settings) is not None
        self.mixture_spec = mixture = find_mixture(self.wrapped, config.balance)
        self._recorder = ChoiceRecorder(self.wrapped, mixture) if mixture else None
        if mixture:
            make_experts_compilable()

    @classmethod
    def keeps_documents_apart(cls, config: TransformersConfig) -> bool:
        return config.config["model_type"] in PLAIN_MODEL_TYPES

    def hidden(
        self, tokens: Tensor, documents: Tensor | None = None, cache: Cache | None = None
    ) -> Tensor | Hidden:
        output, choices = self._run(self.wrapped.base_model, tokens, documents, cache)
        states: Tensor = output.last_hidden_state
        return Hidden(states, choices=choices) if choices else states

    def initialize(self, module: nn.Module) -> None:
        from transformers import PreTrainedModel
        from transformers.pytorch_utils import Conv1D

        # A composite model nests several PreTrainedModels. The innermost one initializes `module`.
        owners = [m for m in self.wrapped.modules() if isinstance(m, PreTrainedModel)]
        owner = next((m for m in reversed(owners) if module in m.modules()), None)
        if owner is not None:
            # `_init_weights` of some models skips these layers, and relies on their constructors.
            if type(module).__module__.startswith("torch.") and not isinstance(module, nn.Linear):
                super().initialize(module)
            elif isinstance(module, Conv1D):
                nn.init.normal_(module.weight, std=INITIAL_STD)
                nn.init.zeros_(module.bias)
            owner._init_weights(module)

    def checkpoint_activations(self, enabled: bool) -> None:
        if enabled == self.recomputes_activations:
            return
        if not self.wrapped.supports_gradient_checkpointing:
            raise ModelError(
                f"cluster.activation_checkpointing: {type(self.wrapped).__name__} has none."
            )
        super().checkpoint_activations(enabled)
        renamed = hasattr(self.wrapped, "activation_checkpointing_enable")
        prefix = "activation_checkpointing" if renamed else "gradient_checkpointing"
        getattr(self.wrapped, f"{prefix}_{'enable' if enabled else 'disable'}")()

    def attention_width(self) -> int:
        text = self.wrapped.config.get_text_config()
        heads = getattr(text, "num_attention_heads", None)
        if not isinstance(heads, int) or not heads:
            return 0
        head_width = getattr(text, "head_dim", None) or text.hidden_size // heads
        return int(len(self.blocks) * heads * head_width)

    def _predict(
        self,
        tokens: Tensor,
        targets: Tensor | None,
        documents: Tensor | None,
        cache: Cache | None,
        last_only: bool,
    ) -> Tensor | Loss:
        if self.uses_chunked_loss:
            return super()._predict(tokens, targets, documents, cache, last_only)
        inputs = {"logits_to_keep": 1} if last_only and self._trims_logits else {}
        output, choices = self._run(self.wrapped, tokens, None, cache, **inputs)
        logits: Tensor = output.logits
        if targets is None:
            return logits[:, -1:] if last_only else logits
        loss = loss_from_logits(logits, targets, self.head.z_loss if self.training else 0.0)
        if not choices:
            return loss
        return self._add_terms(Loss.of(loss), Hidden(logits, choices=choices), targets != IGNORED)

    def _run(
        self,
        module: nn.Module,
        tokens: Tensor,
        documents: Tensor | None,
        cache: Cache | None,
        **inputs: Any,
    ) -> tuple[Any, list[Choices]]:
        """The module's output, and in training what a mixture's routers chose."""
        recorder = self._recorder if self.training else None
        if documents is not None:
            inputs["position_ids"] = token_positions(tokens, documents, None)
        if cache is not None:
            inputs[self._cache_key] = cache.layer(0).state
        with contextlib.ExitStack() as stack:
            if tokens.is_cuda and not torch.is_grad_enabled():
                stack.enter_context(RedirectSdpa())
            if tokens.is_cuda and not torch.compiler.is_compiling():
                stack.enter_context(_known_documents(documents))
            output = module(input_ids=tokens, use_cache=bool(cache), return_dict=True, **inputs)
        if cache is not None:
            cache.layer(0).state = output[self._cache_key]
        choices = recorder.take_choices(tokens) if recorder else []
        return output, choices if self.reports_routing else []

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep rotary frequencies in fp32 when the module is cast."""
        exact = {name: b for name, b in self.named_buffers() if name.endswith("inv_freq")}
        super()._apply(fn, recurse)
        for name, buffer in exact.items():
            owner, _, attribute = name.rpartition(".")
            if not buffer.is_meta:
                moved = buffer.to(self.get_buffer(name).device)
                setattr(self.get_submodule(owner), attribute, moved)
        return self


@contextlib.contextmanager
def _known_documents(documents: Tensor | None) -> Iterator[None]:
    """transformers finds the documents from `position_ids`, with a host sync in every pass."""
    from transformers import masking_utils

    original = masking_utils.find_packed_sequence_indices
    masking_utils.find_packed_sequence_indices = lambda position_ids: documents
    try:
        yield
    finally:
        masking_utils.find_packed_sequence_indices = original


def _find_blocks(model: nn.Module) -> nn.ModuleList:
    """The transformer layers: the module list with the most parameters."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return max(lists, key=lambda found: len(list(found.parameters())), default=nn.ModuleList())
