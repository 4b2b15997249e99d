"""Recompute and offload, for the blocks of any tower.

Megatron's own settings reach only its `TransformerBlock`, and only through configs that NeMo does not pass on. These
wrap `forward`, inside the hooks that FSDP puts on a block, so the weights are gathered by the time it runs again.
"""

from collections.abc import Callable
from functools import partial
from operator import call
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from recipes.backend.patches.megatron_fsdp.views import follow_weight
from recipes.backend.patches.torch import weight_behind
from recipes.backend.towers import Tower
from recipes.spec.parts import Memory

# The attribute names that Megatron and diffusers give each kind of module.
MODULE_NAMES = {"core_attn": ("core_attention", "attn1", "attn2"), "mlp": ("mlp", "context_mlp", "ff", "ffn")}


def manage(tower: Tower, memory: Memory) -> None:
    names = [name for kind in memory.recompute_modules for name in MODULE_NAMES[kind]]
    for block in tower.blocks[: memory.recompute_layers]:
        if memory.recompute == "full":
            _wrap(block, _recomputed)
        for path, module in block.named_modules():
            if path.rpartition(".")[2] in names:
                _wrap(module, _recomputed)
    for block in tower.blocks[: memory.offload_layers]:
        _wrap(block, _offloaded)


def managed_blocks(tower: Tower) -> dict[str, int]:
    """How many of the tower's blocks really recompute or offload anything."""

    def count(wrapper: Callable) -> int:
        return sum(any(getattr(m.forward, "func", None) is wrapper for m in block.modules()) for block in tower.blocks)

    return {"recomputed_blocks": count(_recomputed), "offloaded_blocks": count(_offloaded)}


def _wrap(module: nn.Module, wrapper: Callable) -> None:
    module.forward = partial(wrapper, module.forward)


def _recomputed(forward: Callable, *args: Any, **kwargs: Any) -> Any:
    # checkpoint saves positional tensors through autograd, and merely holds on to keyword ones.
    positional, names = len(args), list(kwargs)

    def run(*values: Any) -> Any:
        return forward(*values[:positional], **dict(zip(names, values[positional:], strict=True)))

    return checkpoint(run, *args, *kwargs.values(), use_reentrant=False)


def _offloaded(forward: Callable, *args: Any, **kwargs: Any) -> Any:
    with saved_tensors_hooks(_on_host, call):
        return forward(*args, **kwargs)


def _on_host(tensor: Tensor) -> Callable[[], Tensor]:
    if weight_behind(tensor) is not None:
        return follow_weight(tensor)
    device = tensor.device
    # The copy keeps the tensor's memory order, which fused attention kernels expect back.
    copy = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda).copy_(tensor.detach(), non_blocking=True)
    return lambda: copy.to(device, non_blocking=True)
