"""The product of a layer whose outputs TP splits, as an operator that the compiler leaves whole.

Traced, the layer would keep its gathered input for backward, and wait for each collective at once. This keeps
only its own part of the sequence, as Megatron does, and runs each collective beside a product.
"""

from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor, distributed
from torch.nn import functional

from recipes.backend.kernels.gradients import key_of, weight_gradient


def _start_gather(part: Tensor) -> tuple[Tensor, distributed.Work]:
    group = parallel_state.get_tensor_model_parallel_group()
    whole = part.new_empty(len(part) * group.size(), *part.shape[1:])
    return whole, distributed.all_gather_into_tensor(whole, part.contiguous(), group, async_op=True)


def column_linear(x: Tensor, weight: Tensor, bias: Tensor | None, parts: int) -> Tensor:
    """`x` is one of so many parts of the sequence, or all of it."""
    return _product(x, weight, bias, key_of(weight), parts)


@torch.library.custom_op("megarecipes::column_linear", mutates_args=())
def _product(x: Tensor, weight: Tensor, bias: Tensor | None, key: Tensor | None, parts: int) -> Tensor:
    if parts == 1:
        return functional.linear(x, weight, bias).contiguous()
    whole, gathering = _start_gather(x)
    output = whole.new_empty(*whole.shape[:-1], len(weight))
    start = parallel_state.get_tensor_model_parallel_rank() * len(x)

    def multiply(tokens: Tensor, out: Tensor) -> None:
        if len(tokens):
            product = torch.mm if bias is None else partial(torch.addmm, bias)
            product(tokens.flatten(0, -2), weight.T, out=out.flatten(0, -2))

    multiply(x, output[start : start + len(x)])  # while the other parts arrive
    gathering.wait()
    for others in (slice(start), slice(start + len(x), None)):
        multiply(whole[others], output[others])
    return output


@torch.library.custom_op("megarecipes::column_linear_backward", mutates_args=())
def _gradients(gradient: Tensor, weight: Tensor, x: Tensor | None, key: Tensor | None, parts: int) -> list[Tensor]:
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
    multiply = torch.mm if key is None else partial(weight_gradient, key=key)
    of_weight = [] if x is None else [multiply(gradient.flatten(0, -2).T, x.flatten(0, -2))]
    summing.wait()
    return [of_x, *of_weight]


def _keep(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, weight, _, key, ctx.parts = inputs
    ctx.save_for_backward(weight, x if weight.requires_grad else None, key)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    weight, x, key = ctx.saved_tensors
    found = _gradients(gradient, weight, x, key, ctx.parts)
    of_bias = gradient.flatten(0, -2).sum(0) if ctx.needs_input_grad[2] else None
    return found[0], None if x is None else found[1], of_bias, None, None


def _empty_gradients(
    gradient: Tensor, weight: Tensor, x: Tensor | None, key: Tensor | None, parts: int
) -> list[Tensor]:
    of_x = gradient.new_empty(gradient.shape[0] // parts, *gradient.shape[1:-1], weight.shape[1])
    return [of_x] if x is None else [of_x, weight.new_empty(weight.shape if key is None else ()).expand(weight.shape)]


def _empty_output(x: Tensor, weight: Tensor, bias: Tensor | None, key: Tensor | None, parts: int) -> Tensor:
    return x.new_empty(x.shape[0] * parts, *x.shape[1:-1], len(weight))


_product.register_fake(_empty_output)
_product.register_autograd(_backward, setup_context=_keep)
_gradients.register_fake(_empty_gradients)
