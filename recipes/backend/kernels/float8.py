"""A linear layer's three products in FP8, on torch's own kernel. Each tensor is scaled by its largest value.

torchao has this recipe too. But it cannot be imported with torch 2.9, and once it is installed, diffusers imports it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from recipes.backend.kernels.gradients import key_of, weight_gradient
from recipes.backend.patches.torch import scaled_mm

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2  # gradients need the wider range
MULTIPLE = 16  # of the sides of a product
Scaled = tuple[Tensor, Tensor]  # a matrix in FP8, and what to multiply it by


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output = _Product.apply(x.flatten(0, -2).to(weight.dtype), weight, key_of(weight)).unflatten(0, x.shape[:-1])
    return output if bias is None else output + bias


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, key: Tensor | None) -> Tensor:
        x_scale, weight_scale = _scale(x, E4M3), _scale(weight, E4M3)
        # Backward casts both again. A kept copy of the weight would be whole on every rank, also under FSDP.
        ctx.save_for_backward(x if weight.requires_grad else None, x_scale, weight, weight_scale, key)
        return _multiply(_cast(x, x_scale, E4M3), _cast(weight, weight_scale, E4M3), x.dtype, is_forward=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, x_scale, weight, weight_scale, key = ctx.saved_tensors
        of_output = _cast(gradient, _scale(gradient, E5M2), E5M2)
        of_x = _multiply(of_output, _cast(weight.T, weight_scale, E4M3), weight.dtype)
        if x is None:
            return of_x, None, None
        left, right = _by_channel(*of_output), _by_channel(*_cast(x, x_scale, E4M3))
        if key is None:
            return of_x, _multiply(left, right, weight.dtype), None
        return of_x, weight_gradient(left[0], right[0].T, key, [left[1], right[1]]), None


def _scale(values: Tensor, dtype: torch.dtype) -> Tensor:
    """A power of two, by which bf16 is divided exactly. Any other would take a copy of the values in fp32."""
    return (values.abs().amax().float().clamp(min=1e-12) / torch.finfo(dtype).max).log2().ceil().exp2()


def _cast(values: Tensor, scale: Tensor, dtype: torch.dtype) -> Scaled:
    most = torch.finfo(dtype).max
    return (values / scale).clamp(-most, most).to(dtype).contiguous(), scale


def _by_channel(values: Tensor, scale: Tensor) -> Scaled:
    """Transposed, for a sum over the tokens. They are filled up with zeros, as bytes, since FP8 cannot be padded."""
    padded = functional.pad(values.view(torch.uint8).T, (0, -len(values) % MULTIPLE))
    return padded.contiguous().view(values.dtype), scale


def _multiply(left: Scaled, right: Scaled, dtype: torch.dtype, is_forward: bool = False) -> Tensor:
    """`left @ right.T`. Only the forward pass may sum in the tensor cores' lower precision."""
    return scaled_mm(left[0], right[0].T, left[1], right[1], out_dtype=dtype, use_fast_accum=is_forward)
