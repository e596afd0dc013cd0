"""Estimates the memory of a forward and backward pass, on tensors that have shapes and no memory.

The trace runs on fake CPU tensors, so that `plan` needs no GPU. tests/cuda holds the estimates for
a GPU against PyTorch's CUDA allocator.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from headrace.models.activation_checkpointing import (
    Mode,
    is_expensive,
    set_activation_checkpointing,
)
from headrace.models.base import LanguageModel
from headrace.models.loss import ACCELERATOR_CHUNK
from headrace.models.outputs import Loss
from headrace.models.parallel import Groups, distribute
from headrace.models.zoo import ModelSpec, build_model

# What a block's backward pass takes for a moment, as shares of the block's activations: the
# gradients in flight, and what it recomputes.
_GRADIENT_SHARE = 0.5
_RECOMPUTED_SHARES: dict[Mode, float] = {False: 0.0, "selective": 0.4, True: 1.0}
_TRACED_LAYERS = 2  # of an architecture whose blocks are all alike
_WORKSPACE_BYTES = 64 << 20  # cuBLAS's, for the forward and the backward pass's thread


@dataclass(frozen=True)
class PassConfig:
    """What decides the memory of a pass, apart from its number of rows."""

    seq_len: int
    dtype: torch.dtype
    autocast: bool
    """Whether the weights are fp32, and cast to `dtype` as they are used."""
    checkpointing: Mode
    compiled: bool
    fp8: bool
    masked: bool
    groups: Groups


BytesForRows = Callable[[int], int]
"""From a number of rows to the peak bytes beyond the weights and their gradients."""


def cpu_estimate(spec: ModelSpec, config: PassConfig) -> BytesForRows:
    """The peak of an uncompiled pass."""

    def peak(rows: int) -> int:
        with _fake_model(spec, config) as model:
            for parameter in model.parameters():
                parameter.grad = torch.zeros_like(parameter)
            with _MemoryTracker() as memory:
                _forward(model, config, rows).backward()
        return memory.peak

    # Not one row, whose peak lies elsewhere: where the head's gradient is made.
    return _line_through(2, peak(2), peak(4))


def gpu_estimate(spec: ModelSpec, config: PassConfig) -> BytesForRows:
    """What the forward pass keeps, plus the peak of the loss or of a block's backward pass."""
    one, two = (_trace(spec, config, rows) for rows in (1, 2))
    kept = _line_through(1, one.kept, two.kept)
    whole_block = _line_through(1, one.whole_block, two.whole_block)
    vocabulary, width = one.head_shape
    size = each_logit = config.dtype.itemsize
    if config.groups.tensor.size > 1:
        # A split loss does not work in place, and uncompiled it makes two fp32 copies.
        each_logit += size if config.compiled else 8

    def estimate(rows: int) -> int:
        tokens = rows * config.seq_len // config.groups.context.size
        chunks = -(-tokens * vocabulary // ACCELERATOR_CHUNK)
        logits = each_logit * vocabulary * -(-tokens // chunks)
        # The head's gradient is summed in fp32 from 16-bit parts. That of the states is made in
        # chunks and then joined.
        loss = logits + (4 + size) * vocabulary * width + 2 * size * tokens * width
        if not one.uses_chunked_loss:  # the gradients of its fp32 log-probabilities and logits
            loss = 8 * tokens * vocabulary
        backward = (_GRADIENT_SHARE + _RECOMPUTED_SHARES[config.checkpointing]) * whole_block(rows)
        return _WORKSPACE_BYTES + kept(rows) + max(loss, int(backward))

    return estimate


@dataclass(frozen=True)
class _Trace:
    kept: int
    """Bytes that the forward pass keeps for the backward pass."""
    whole_block: int
    """Bytes that one block would keep with no checkpointing."""
    head_shape: tuple[int, int]
    uses_chunked_loss: bool


def _trace(spec: ModelSpec, config: PassConfig, rows: int) -> _Trace:
    depth = 1.0
    if spec.arch in ("gpt", "llama", "gss") and spec.options["layers"] > _TRACED_LAYERS:
        depth = spec.options["layers"] / _TRACED_LAYERS
        spec = spec.model_copy(update={"options": spec.options | {"layers": _TRACED_LAYERS}})
    with _fake_model(spec, config) as model, _GpuKernels():
        memory = _MemoryTracker(fp8=config.fp8)
        for block in model.blocks:
            block.register_forward_pre_hook(lambda *_: memory.set_in_block(True))
            block.register_forward_hook(lambda *_: memory.set_in_block(False))
        states: list[Tensor] = []

        def without_loss(hidden: Tensor, targets: Tensor) -> Tensor:
            states.append(hidden)  # they exist while the loss is computed
            return hidden.sum()

        model.head.forward = without_loss  # type: ignore[method-assign, assignment]
        with memory:
            output = _forward(model, config, rows)
        outside, in_blocks = memory.held - memory.held_in_blocks, memory.held_in_blocks
        del output
    fuses = config.compiled and all(getattr(m, "compiles", True) for m in model.modules())
    if fuses and not config.checkpointing:
        # The compiler fuses or recomputes all else, and keeps about what these kernels touch.
        in_blocks = memory.touched_by_kernels
    stretch_bytes = rows * config.seq_len // config.groups.context.size * config.dtype.itemsize
    keeps_exchanges = fuses and config.checkpointing == "selective" and not model.mixture_spec
    if keeps_exchanges and config.groups.context.size > 1:
        # It keeps the result of attention from both sides of the exchange.
        in_blocks += model.attention_width() // config.groups.tensor.size * stretch_bytes
    if fuses and config.checkpointing is not True and spec.arch == "llama" and model.mixture_spec:
        # The backward pass does not need what each of a token's experts gave.
        outputs = model.mixture_spec.per_token * len(model.blocks) * model.head.weight.shape[1]
        in_blocks -= outputs * stretch_bytes
    kept = outside + int(depth * in_blocks)
    whole_block = memory.touched_by_kernels // max(1, len(model.blocks))
    vocabulary, width = model.head.weight.shape
    return _Trace(kept, whole_block, (vocabulary, width), uses_chunked_loss=bool(states))


def _line_through(rows: int, at_rows: int, at_twice: int) -> BytesForRows:
    fixed, each_row = max(0, 2 * at_rows - at_twice), max(1, (at_twice - at_rows) // rows)
    return lambda rows: fixed + each_row * rows


@contextlib.contextmanager
def _fake_model(spec: ModelSpec, config: PassConfig) -> Iterator[LanguageModel]:
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = build_model(spec).train()
        model.reports_routing = True
        distribute(model, config.groups)
        set_activation_checkpointing(model, config.checkpointing)
        if not config.autocast:
            for parameter in model.parameters():
                parameter.data = parameter.data.to(config.dtype)
        yield model


def _forward(model: LanguageModel, config: PassConfig, rows: int) -> Tensor:
    tokens = torch.zeros(rows, config.seq_len, dtype=torch.int64)
    documents = tokens.int() if config.masked else None
    options = {"split_rows": True} if config.groups.context.size > 1 else {}
    with torch.autocast("cpu", config.dtype, enabled=config.autocast):
        return Loss.of(model(tokens, tokens, documents, **options)).total


class _GpuKernels(TorchFunctionMode):
    """Replaces two operators that on a CPU keep far more than their fused GPU kernels do."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.rms_norm:
            is_upcast = torch.is_autocast_enabled("cpu") and _cuda_autocast_upcasts_rms_norm()
            return nn.functional.layer_norm(args[0].float() if is_upcast else args[0], args[1])
        if func is nn.functional.scaled_dot_product_attention:  # with dropout, all T x T scores
            mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
            query, key, value = args[:3]
            return func(query, key, value, mask, enable_gqa=kwargs.get("enable_gqa", False))
        return func(*args, **kwargs)


def _cuda_autocast_upcasts_rms_norm() -> bool:
    """It does in torch 2.13, and not in 2.11."""
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA")


class _MemoryTracker(TorchDispatchMode):
    """Follows the bytes of the tensors that are made inside it."""

    def __init__(self, fp8: bool = False) -> None:
        super().__init__()
        self.held, self.peak = 0, 0
        self.held_in_blocks = 0
        self.touched_by_kernels = 0
        """In blocks, the operands and results of matrix products and attention, each once."""
        self._fp8, self._in_block = fp8, False
        self._untouched: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def set_in_block(self, in_block: bool) -> None:
        self._in_block = in_block

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operands = _storages((args, kwargs))
        created = _storages(result) - operands
        for storage in created:
            self._add(storage.nbytes(), self._in_block)
            weakref.finalize(storage, self._add, -storage.nbytes(), self._in_block)
        self._untouched |= created
        if self._in_block and is_expensive(func):
            # An fp8 product's operands are cast again in the backward pass, and not kept.
            is_fp8 = self._fp8 and "attention" not in func.__name__
            for storage in (created if is_fp8 else created | operands) & set(self._untouched):
                self.touched_by_kernels += storage.nbytes()
                self._untouched.remove(storage)
        return result

    def _add(self, size: int, in_block: bool) -> None:
        self.held += size
        self.held_in_blocks += size * in_block
        self.peak = max(self.peak, self.held)


def _storages(values: Any) -> set[torch.UntypedStorage]:
    return {t.untyped_storage() for t in tree_leaves(values) if isinstance(t, torch.Tensor)}
