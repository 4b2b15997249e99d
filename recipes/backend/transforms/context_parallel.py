"""Context parallelism for diffusion transformers.

Each rank runs the blocks on its part of the tokens, and attends to the keys of all ranks. All ranks get the whole
prediction, and the same loss.
"""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatch
from inspect import signature
from typing import Any

from megatron.core import parallel_state
from torch import Tensor, nn

from recipes.backend.kernels.attention import gathered
from recipes.backend.patches.diffusers import change_attention_inputs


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
        change_attention_inputs(attention, _of_all_ranks)


def _of_all_ranks(key: Tensor, value: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    return gathered(key, 1), gathered(value, 1), None if mask is None else gathered(mask, -1)
