"""Quantized matrices, and products with them.

A matrix is packed row by row: a row's codes, and then its scales. The bytes are held in the model's own type, such as
bf16. So FSDP and checkpoints take a packed matrix for a narrow ordinary one, and never compute with it.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

PACKED = "_packed"  # ends the name of such a parameter
GROUP = 64  # values of NF4 that share a scale. Rows are padded to a multiple of it in every format.
EIGHT_BITS = {"int8": (torch.int8, 127), "fp8": (torch.float8_e4m3fn, 448)}  # with one scale for each row


def packed_shape(shape: torch.Size, format: str, dtype: torch.dtype) -> tuple[int, ...]:
    return *shape[:-1], sum(_widths(shape[-1], format, dtype))


def _widths(columns: int, format: str, dtype: torch.dtype) -> tuple[int, int]:
    """How many values of `dtype` a row's codes and its scales take."""
    groups = -(-columns // GROUP)
    return (groups * GROUP // 2 // dtype.itemsize, groups) if format == "nf4" else (groups * GROUP // dtype.itemsize, 1)


def pack(weight: Tensor, format: str) -> Tensor:
    rows = functional.pad(weight.flatten(0, -2), (0, -weight.shape[-1] % GROUP)).contiguous()
    if format == "nf4":
        codes, scales = bitsandbytes().quantize_4bit(rows, GROUP, "nf4", torch.uint8)
        scales = scales.to(rows.dtype)  # which loses nothing: a scale is its group's largest value
    else:
        kind, most = EIGHT_BITS[format]
        scales = (rows.abs().amax(dim=1, keepdim=True) / most).clamp(min=torch.finfo(rows.dtype).tiny)
        scaled = rows.to(torch.float32, copy=True).div_(scales).clamp_(-most, most)
        codes = (scaled if kind.is_floating_point else scaled.round_()).to(kind)
    both = [codes.view(len(rows), -1).view(rows.dtype), scales.view(len(rows), -1)]
    return torch.cat(both, dim=1).unflatten(0, weight.shape[:-1])


@torch.library.custom_op("megarecipes::unpack", mutates_args=())
def unpack(packed: Tensor, format: str, columns: int) -> Tensor:
    codes, scales = packed.flatten(0, -2).split(_widths(columns, format, packed.dtype), dim=1)
    if format == "nf4":
        shape, codes = (len(codes), scales.shape[1] * GROUP), codes.contiguous().view(torch.uint8).view(-1, 1)
        rows = bitsandbytes().dequantize_4bit(
            codes, scales.float().contiguous().view(-1), GROUP, "nf4", shape, packed.dtype
        )
    else:
        rows = codes.view(EIGHT_BITS[format][0]).to(packed.dtype).mul_(scales)
    return rows[:, :columns].contiguous().unflatten(0, packed.shape[:-1])


@torch.library.custom_op("megarecipes::packed_linear", mutates_args=())
def _product(x: Tensor, packed: Tensor, bias: Tensor | None, format: str, columns: int, is_backward: bool) -> Tensor:
    """The compiler cannot look into this. So it never keeps an unpacked matrix for the backward pass."""
    weight = unpack(packed, format, columns)
    return functional.linear(x, weight.T if is_backward else weight, bias).contiguous()


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    _, packed, _, ctx.format, ctx.columns, _ = inputs
    ctx.save_for_backward(packed)  # and not in `ctx` itself, where double buffering could not follow it


def _backward(ctx: Any, gradient: Tensor) -> tuple:
    return _product(gradient, *ctx.saved_tensors, None, ctx.format, ctx.columns, True), None, None, None, None, None


def _empty_product(x: Tensor, packed: Tensor, bias: Any, format: str, columns: int, is_backward: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], columns if is_backward else packed.shape[0])


unpack.register_fake(lambda packed, format, columns: packed.new_empty(*packed.shape[:-1], columns))
_product.register_fake(_empty_product)
_product.register_autograd(_backward, setup_context=_save)


def linear(layer: nn.Module, x: Tensor, bias: Tensor | None) -> Tensor:
    return _product(x, layer.weight_packed, bias, layer.packed_format, layer.packed_columns["weight"], False)


def bitsandbytes() -> Any:
    """That library's operators. Only the runs that use them pay for its import."""
    import bitsandbytes  # noqa: F401

    return torch.ops.bitsandbytes
