"""The product with a linear layer's weight, and with its LoRA adapter if it has one."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from recipes.backend.kernels import float8, quantized
from recipes.backend.kernels.gradients import key_of, weight_gradient


class LowRank(NamedTuple):
    """What an adapter adds to a layer's output: the few values between its matrices, times the second one."""

    between: Tensor
    weight: Tensor

    def added_to(self, output: Tensor) -> Tensor:
        return torch.addmm(output.flatten(0, -2), self.between.flatten(0, -2), self.weight.T).view(output.shape)


def linear(layer: nn.Module, x: Tensor, bias: Tensor | None, adapter: LowRank | None = None) -> Tensor:
    """The weight may be packed, cast to FP8 or used as it is."""
    has_tokens = x.ndim > 2  # or else one row a sample, for which nothing below saves what it costs
    if hasattr(layer, "weight_packed"):
        output = quantized.linear(layer, x, bias)
    elif has_tokens and hasattr(layer, "is_float8"):
        output = float8.linear(x, layer.weight, bias)
    elif has_tokens and adapter is not None and torch.compiler.is_compiling() and _is_frozen(layer.weight, bias):
        output = _adapted(x.flatten(0, -2), layer.weight, bias, adapter.between.flatten(0, -2), adapter.weight)
        return output.unflatten(0, x.shape[:-1])
    elif (key := key_of(layer.weight)) is not None:
        output = _Fused.apply(x.reshape(-1, x.shape[-1]), layer.weight, bias, key)
        output = output.view(*x.shape[:-1], output.shape[1])
    else:
        output = functional.linear(x, layer.weight, bias)
    return output if adapter is None else adapter.added_to(output)


@cache
def through_linear(kind: Any) -> type:
    """A class like this one that multiplies through `linear`. Megatron's layers and adapted ones do already."""

    def forward(self: nn.Linear, x: Tensor) -> Tensor:
        return linear(self, x, self.bias)

    return type(kind.__name__, (kind,), {"forward": forward}) if kind.forward is nn.Linear.forward else kind


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, key: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, key)
        return functional.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, key), wanted = ctx.saved_tensors, ctx.needs_input_grad
        of_x = gradient @ weight if wanted[0] else None
        of_weight = weight_gradient(gradient.T, x, key) if wanted[1] else None
        return of_x, of_weight, gradient.sum(0) if wanted[2] else None, None


def _is_frozen(weight: Tensor, bias: Tensor | None) -> bool:
    return not weight.requires_grad and (bias is None or not bias.requires_grad)


@torch.library.custom_op("megarecipes::adapted_linear", mutates_args=())
def _adapted(x: Tensor, weight: Tensor, bias: Tensor | None, between: Tensor, second: Tensor) -> Tensor:
    """A frozen layer's product adds itself to the adapter's in place.

    The compiler adds no product in place. It would copy the layer's output, and then read and write it once more.
    """
    return functional.linear(between, second, bias).addmm_(x, weight.T)


def _keep(ctx: Any, inputs: tuple, output: Tensor) -> None:
    _, weight, _, between, second = inputs
    ctx.save_for_backward(weight, between, second)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    weight, between, second = ctx.saved_tensors
    return gradient @ weight, None, None, gradient @ second, gradient.T @ between


_adapted.register_fake(lambda x, weight, *rest: x.new_empty(x.shape[0], weight.shape[0]))
_adapted.register_autograd(_backward, setup_context=_keep)
