"""The product of a layer whose outputs TP splits, as an operator that the compiler leaves whole.

Traced, the layer would keep its gathered input for backward, and wait for each collective at once. This does as
Megatron does: it keeps its own part of the sequence, and each collective of backward runs beside a product.
"""

from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor, distributed
from torch.nn import functional


def _start_gather(part: Tensor) -> tuple[Tensor, distributed.Work]:
    group = parallel_state.get_tensor_model_parallel_group()
    whole = part.new_empty(len(part) * group.size(), *part.shape[1:])
    return whole, distributed.all_gather_into_tensor(whole, part.contiguous(), group, async_op=True)


@torch.library.custom_op("megarecipes::column_linear", mutates_args=())
def column_linear(x: Tensor, weight: Tensor, bias: Tensor | None, parts: int) -> Tensor:
    """`x` is one of so many parts of the sequence, or all of it."""
    if parts > 1:
        x, gathering = _start_gather(x)
        gathering.wait()
    return functional.linear(x, weight, bias).contiguous()


@torch.library.custom_op("megarecipes::column_linear_backward", mutates_args=())
def _gradients(gradient: Tensor, weight: Tensor, x: Tensor | None, parts: int) -> list[Tensor]:
    """Of the input and, unless `x` is None, of the weight."""
    group, gradient = parallel_state.get_tensor_model_parallel_group(), gradient.contiguous()
    x, gathering = _start_gather(x) if x is not None and parts > 1 else (x, None)
    of_x = whole = gradient @ weight
    if parts > 1:
        of_x = whole.new_empty(len(whole) // parts, *whole.shape[1:])
        summing = distributed.reduce_scatter_tensor(of_x, whole, group=group, async_op=True)
    else:
        summing = distributed.all_reduce(whole, group=group, async_op=True)
    if gathering:
        gathering.wait()
    of_weight = [] if x is None else [gradient.flatten(0, -2).T @ x.flatten(0, -2)]
    summing.wait()
    return [of_x, *of_weight]


def _keep(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, weight, _, ctx.parts = inputs
    ctx.save_for_backward(weight, x if weight.requires_grad else None)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    weight, x = ctx.saved_tensors
    found = _gradients(gradient, weight, x, ctx.parts)
    of_bias = gradient.flatten(0, -2).sum(0) if ctx.needs_input_grad[2] else None
    return found[0], None if x is None else found[1], of_bias, None


def _empty_gradients(gradient: Tensor, weight: Tensor, x: Tensor | None, parts: int) -> list[Tensor]:
    of_x = gradient.new_empty(gradient.shape[0] // parts, *gradient.shape[1:-1], weight.shape[1])
    return [of_x] if x is None else [of_x, weight.new_empty(weight.shape)]


column_linear.register_fake(lambda x, weight, _, parts: x.new_empty(x.shape[0] * parts, *x.shape[1:-1], len(weight)))
column_linear.register_autograd(_backward, setup_context=_keep)
_gradients.register_fake(_empty_gradients)
