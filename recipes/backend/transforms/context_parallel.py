"""Context parallelism for diffusion transformers.

Each rank runs the blocks on its part of the tokens, and attends to the keys of all ranks. All ranks get the whole
prediction, and the same loss.
"""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatch
from functools import cache
from inspect import signature
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from recipes.backend.kernels.attention import gathered


def own_part(tensor: Tensor, dim: int) -> Tensor:
    """This rank's part of a sequence. Attention that is not causal does not mind which part it is."""
    group = parallel_state.get_context_parallel_group()
    return tensor.chunk(group.size(), dim)[group.rank()].contiguous()


def split_inputs(module: nn.Module, axes: Mapping[str, int]) -> None:
    """Give a module its own part of these arguments. One that lacks its axis is the same for all tokens."""
    names = list(signature(module.forward).parameters)

    def part(name: str, value: Any) -> Any:
        is_split = name in axes and isinstance(value, Tensor) and value.ndim > axes[name]
        return own_part(value, axes[name]) if is_split else value

    def split(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        return tuple(map(part, names, args)), {name: part(name, value) for name, value in kwargs.items()}

    module.register_forward_pre_hook(split, with_kwargs=True)


def split_sequence(model: nn.Module, plan: Mapping[str, Any], attentions: Iterable[nn.Module]) -> None:
    """Follow one of diffusers' plans, which names the inputs and outputs to split and the outputs to gather."""
    for pattern, entry in plan.items():
        for path, module in model.named_modules():
            if path.count(".") != pattern.count(".") or not fnmatch(path, pattern):
                continue
            if not isinstance(entry, Mapping):
                module.register_forward_hook(lambda _, __, output, axis=entry.gather_dim: gathered(output, axis))
            elif axes := [each.split_dim for each in entry.values() if each.split_output]:
                module.register_forward_hook(lambda _, __, outputs, axes=axes: tuple(map(own_part, outputs, axes)))
            else:
                split_inputs(module, {name: each.split_dim for name, each in entry.items()})
    for attention in attentions:
        kind: Any = type(attention)
        attention.__class__ = _across_ranks(kind)


class _Gathering(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.functional.scaled_dot_product_attention:
            axes = {"key": 2, "value": 2} | ({} if kwargs.get("attn_mask") is None else {"attn_mask": 3})
            kwargs = kwargs | {name: gathered(kwargs[name], axis) for name, axis in axes.items()}
        elif function is Tensor.unflatten:  # which torch 2.9 cannot trace from within a mode
            function = torch.unflatten
        return function(*args, **kwargs or {})


@cache
def _across_ranks(kind: Any) -> type:
    """A subclass that runs diffusers' own attention, and hands its kernel the keys and values of all ranks."""
    usual, gathering = kind.forward, _Gathering()

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with gathering:
            return usual(self, *args, **kwargs)

    return type(kind.__name__, (kind,), {"forward": forward})
