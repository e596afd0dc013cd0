"""Grouped matrix products: each group of consecutive rows is multiplied by a matrix of its own.

They are custom operators because the groups' sizes are data. The compiler and `plan` then see one
operator with fixed shapes, in any precision, while torch's own can be traced only in bf16.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from headrace.models.kernels import onednn
from headrace.models.kernels.self_test import Results, SelfTest, random_tensor

_ALIGNMENT = 8  # the GPU's kernel reads rows of bf16 in pieces of 16 bytes
_GENERATIONS = (9, 10)  # Hopper and Blackwell. Elsewhere torch runs a loop like ours.


def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """`x` [N, in] through the layers `weight` [G, out, in]. Group g ends before row `ends[g]`."""
    output: Tensor = _grouped_mm(x, weight.to(x.dtype), ends, True)
    return output


def unsupported(device: torch.device) -> str | None:
    """Why `device` runs a product for each group, or `None` if it runs one kernel for all."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    if is_nvidia and _generation(device) in _GENERATIONS:
        return None
    return "It needs a Hopper or Blackwell GPU."


@functools.cache
def _generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]


@torch.library.custom_op("headrace::_grouped_mm", mutates_args=())
def _grouped_mm(x: Tensor, weight: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    matrices = weight.mT if transposed else weight
    if _has_kernel(x, *weight.shape[1:]):
        return nn.functional.grouped_mm(x.contiguous(), matrices, offs=ends)
    return _product_by_group(x, matrices, ends)


@torch.library.custom_op("headrace::_grouped_weight_gradient", mutates_args=())
def _weight_gradient(grad: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    if _has_kernel(x, grad.shape[1], x.shape[1]):
        return nn.functional.grouped_mm(grad.contiguous().T, x.contiguous(), offs=ends)
    return _weight_gradient_by_group(grad, x, ends)


@_grouped_mm.register_fake
def _(x: Tensor, weight: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[1 if transposed else 2])


@_weight_gradient.register_fake
def _(grad: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    return x.new_empty(ends.shape[0], grad.shape[1], x.shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    # The weight itself and not a transposed view, which ZeRO-3 could not shard again.
    ctx.save_for_backward(*inputs[:3])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Only `grouped_linear`, which transposes, is differentiated."""
    x, weight, ends = ctx.saved_tensors
    x_grad = _grouped_mm(grad, weight, ends, False) if ctx.needs_input_grad[0] else None
    weight_grad = _weight_gradient(grad, x, ends) if ctx.needs_input_grad[1] else None
    return x_grad, weight_grad, None, None


_grouped_mm.register_autograd(_backward, setup_context=_save)


def register_backward(operator: str) -> None:
    """Gives our backward pass to another library's `operator(x, matrices [G, in, out], ends)`."""

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, matrices, ends = ctx.saved_tensors
        return _grouped_mm(grad, matrices, ends, True), _weight_gradient(x, grad, ends), None

    torch.library.register_autograd(operator, backward, setup_context=_save)


def _has_kernel(x: Tensor, *widths: int) -> bool:
    if not len(x) or any(width % _ALIGNMENT for width in widths):
        return False
    if x.is_cpu:  # there torch's is a loop too, but in C++
        return x.dtype == torch.float32 and not onednn.is_faster_than_mkl()
    return x.dtype == torch.bfloat16 and not unsupported(x.device) and SELF_TEST.passes(x.device)


def _product_by_group(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    output = x.new_empty(len(x), matrices.shape[2])
    for group, rows in _groups(ends):
        if rows.stop > rows.start:
            onednn.product_into(output[rows], x[rows], matrices[group])
    return output


def _weight_gradient_by_group(grad: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    output = x.new_empty(len(ends), grad.shape[1], x.shape[1])
    for group, rows in _groups(ends):
        onednn.product_into(output[group], grad[rows].T, x[rows])  # zeros for an empty group
    return output


def _groups(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """On a GPU this waits for the device."""
    return enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()])))


def _trial(device: torch.device) -> Results:
    """Groups of odd sizes, one of them empty."""
    x, weight, grad = (
        random_tensor(*shape, seed=seed, device=device, dtype=torch.bfloat16)
        for seed, shape in enumerate([(300, 128), (4, 72, 128), (300, 72)])
    )
    ends = torch.tensor([37, 37, 38, 300], dtype=torch.int32, device=device)
    operands = [(x, weight.mT), (grad, weight), (grad.T, x)]
    return [nn.functional.grouped_mm(*pair, offs=ends) for pair in operands], [
        _product_by_group(x, weight.mT, ends),
        _product_by_group(grad, weight, ends),
        _weight_gradient_by_group(grad, x, ends),
    ]


SELF_TEST = SelfTest("The grouped matrix product", _trial, 0.01)
