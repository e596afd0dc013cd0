"""A linear layer whose three matrix products take fp8, with one scale for each tensor."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

TILE = 16
"""The sizes of an fp8 product must be multiples of this."""

_VALUES = torch.float8_e4m3fn
_GRADIENTS = torch.float8_e5m2  # they need the range more than the digit


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    rows = x.reshape(-1, x.shape[-1]).to(dtype)
    count = len(rows)
    if count % TILE:  # the weight's gradient sums over the rows
        rows = torch.nn.functional.pad(rows, (0, 0, 0, -count % TILE))
    output: Tensor = _Linear.apply(rows, weight)[:count].view(*x.shape[:-1], -1)
    return output if bias is None else output + bias.to(dtype)


class _Scaled(NamedTuple):
    values: Tensor
    unit: Tensor
    """What a value of 1 stands for."""

    @classmethod
    def of(cls, tensor: Tensor, dtype: torch.dtype) -> "_Scaled":
        largest = torch.finfo(dtype).max
        # A NaN or an infinity goes into the unit, and from there into the whole product.
        unit = tensor.abs().amax().float().clamp(min=1e-12) / largest
        return cls((tensor.float() / unit).clamp(-largest, largest).to(dtype), unit)

    def transposed(self) -> "_Scaled":
        return _Scaled(self.values.T, self.unit)


def _product(left: _Scaled, right: _Scaled, dtype: torch.dtype) -> Tensor:
    """cuBLAS wants the left side by rows and the right side by columns."""
    by_rows, by_columns = left.values.contiguous(), right.values.T.contiguous().T
    return torch._scaled_mm(by_rows, by_columns, left.unit, right.unit, out_dtype=dtype)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        scaled = _Scaled.of(x, _VALUES)
        # The weight itself and not its fp8 copy, which ZeRO-3 could not shard again.
        ctx.save_for_backward(*scaled, weight)
        return _product(scaled, _Scaled.of(weight, _VALUES).transposed(), x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        values, unit, weight = ctx.saved_tensors
        scaled = _Scaled.of(grad, _GRADIENTS)
        return (
            _product(scaled, _Scaled.of(weight, _VALUES), grad.dtype),
            _product(scaled.transposed(), _Scaled(values, unit), weight.dtype),
        )
