"""The product that makes a weight's gradient, written straight into Megatron's buffer of gradients.

Autograd would make the gradient in bf16, and Megatron would then read it, widen it and add it to that buffer. Its
own way round that, `gradient_accumulation_fusion`, needs Apex and cannot be compiled.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from recipes.backend.patches.megatron import claim_main_gradient
from recipes.backend.patches.torch import count_gradient_hooks, scaled_mm

_weights: WeakValueDictionary[int, nn.Parameter] = WeakValueDictionary()
_for_hooks: dict[int, Tensor] = {}  # gradients that autograd is to be handed after all
ALIGNMENT = 16  # bytes, which the output of a product in FP8 must start at


def give_key(weight: Any) -> None:
    """Give the weight a tensor that names it. Blocks share a compiled graph, so the name must be one of its inputs.

    A copy of the weight does not get the key, and so gets autograd's gradient.
    """
    if key_of(weight) is None:
        _weights[id(weight)], weight.gradient_key = weight, torch.tensor([id(weight)], device="cpu")
        weight.register_hook(partial(_add_the_rest, id(weight)))


def key_of(weight: Tensor) -> Tensor | None:
    return getattr(weight, "gradient_key", None)


def weight_gradient(left: Tensor, right: Tensor, key: Tensor, scales: Sequence[Tensor] = ()) -> Tensor:
    """Add `left @ right` to the gradient of the weight that `key` names. Matrices in FP8 come with their `scales`.

    Returns the gradient for autograd: zeros that take no memory.
    """
    return torch.ops.megarecipes.weight_gradient(left, right, key, scales)


def _accumulate(left: Tensor, right: Tensor, key: Tensor, scales: Sequence[Tensor]) -> Tensor:
    def product() -> Tensor:
        return scaled_mm(left, right, *scales, out_dtype=weight.dtype) if scales else left @ right

    weight = _weights[int(key)]
    if count_gradient_hooks(weight) > 1:  # a user's hook must see the gradient, and may change it
        _for_hooks[id(weight)] = product() + _for_hooks.get(id(weight), 0)
        return _zeros(left, right, key, scales)
    total, is_empty = claim_main_gradient(weight)
    widening: dict[str, Any] = {} if left.dtype == total.dtype else {"out_dtype": total.dtype}
    if scales and is_empty and total.data_ptr() % ALIGNMENT == 0:
        scaled_mm(left, right, *scales, **widening, out=total)
    elif scales or (widening and not total.is_cuda):  # FP8's kernel cannot add, and the CPU's cannot widen
        (total.copy_ if is_empty else total.add_)(product())
    elif is_empty:
        torch.mm(left, right, **widening, out=total)
    else:
        torch.addmm(total, left, right, **widening, out=total)
    return _zeros(left, right, key, scales)


def _zeros(left: Tensor, right: Tensor, key: Tensor, scales: Sequence[Tensor]) -> Tensor:
    return left.new_zeros((), dtype=torch.bfloat16 if scales else left.dtype).expand(left.shape[0], right.shape[1])


def _add_the_rest(key: int, gradient: Tensor) -> Tensor | None:
    """Megatron drops autograd's gradient of such a weight. It holds more than zeros if the weight has a second use."""
    if key in _for_hooks:
        return gradient + _for_hooks.pop(key)
    if not (weight := _weights[key]).grad_added_to_main_grad:
        return None
    if any(gradient.stride()):
        weight.main_grad.add_(gradient)
    return torch.empty_like(weight)  # which autograd keeps without a copy


# `torch.library.custom_op` takes the host longer for each call.
torch.library.define(
    "megarecipes::weight_gradient", "(Tensor left, Tensor right, Tensor key, Tensor[] scales) -> Tensor"
)
torch.library.impl("megarecipes::weight_gradient", "default", _accumulate)
torch.library.register_fake("megarecipes::weight_gradient", _zeros)
