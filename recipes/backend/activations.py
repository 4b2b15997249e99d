"""Recompute and offload, for the blocks of any tower.

Megatron's own settings reach only its `TransformerBlock`, and only through configs that NeMo does not pass on. These
wrap `forward`, inside the hooks that FSDP puts on a block, so the weights are gathered by the time it runs again.
"""

from collections.abc import Callable
from functools import cache, partial
from operator import call
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from recipes.backend.patches.megatron_fsdp.views import FollowWeights
from recipes.backend.patches.torch import version_of
from recipes.backend.towers import Tower
from recipes.spec.parts import Memory

# The attribute names that Megatron, diffusers and transformers give each kind of module.
MODULE_NAMES = {
    "core_attn": ("core_attention", "attn1", "attn2", "self_attn", "attn", "attention", "linear_attn", "mixer"),
    "mlp": ("mlp", "context_mlp", "ff", "ffn", "feed_forward", "block_sparse_moe"),
}


def recompute(tower: Tower, memory: Memory) -> None:
    names = [name for kind in memory.recompute_modules for name in MODULE_NAMES[kind]]
    for block in tower.blocks[: memory.recompute_layers]:
        chosen = [module for path, module in block.named_modules() if path.rpartition(".")[2] in names]
        for module in [block] if memory.recompute == "full" else chosen:
            kind: Any = type(module)
            module.__class__ = _recomputing(kind)
            tower.recomputed.add(block)


def offload(tower: Tower, memory: Memory) -> None:
    for block in tower.blocks[: memory.offload_layers]:
        block.forward = partial(_offloaded, block, block.forward)
        tower.offloaded.add(block)


@cache
def _recomputing(kind: Any) -> type:
    """A subclass that recomputes. A wrapper on each module would make torch compile each block anew."""
    usual = kind.forward  # torch's compiler cannot look a method up on diffusers' classes

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # checkpoint saves positional tensors through autograd, and merely holds on to keyword ones.
        positional, names = len(args), list(kwargs)

        def run(*values: Any) -> Any:
            return usual(self, *values[:positional], **dict(zip(names, values[positional:], strict=True)))

        return checkpoint(run, *args, *kwargs.values(), use_reentrant=False)

    return type(f"Recomputed{kind.__name__}", (kind,), {"forward": forward})


def _offloaded(block: nn.Module, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    weights, copies = FollowWeights(), WeakKeyDictionary[UntypedStorage, dict[int, HostCopy]]()
    weights.enter(block)

    def save(tensor: Tensor) -> Callable[[], Tensor]:
        if weights.is_weight(tensor):
            return weights.save(tensor)
        versions = copies.setdefault(tensor.untyped_storage(), {})
        if version_of(tensor) not in versions:
            versions[version_of(tensor)] = HostCopy(tensor)
        view = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
        return partial(versions[version_of(tensor)].view, *view)

    try:
        with saved_tensors_hooks(save, call):
            return forward(*args, **kwargs)
    finally:
        copies.clear()  # autograd holds on to `save`, and would keep each copy until the block's whole backward pass


class HostCopy:
    """All the memory that a tensor lies in. Kernels expect their views back as they were, such as interleaved QKV."""

    def __init__(self, tensor: Tensor) -> None:
        whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
        self.device = tensor.device
        self.bytes = torch.empty_like(whole, device="cpu", pin_memory=tensor.is_cuda).copy_(whole, non_blocking=True)

    def view(self, dtype: torch.dtype, shape: torch.Size, stride: tuple[int, ...], offset: int) -> Tensor:
        self.bytes = self.bytes.to(self.device, non_blocking=True)
        return self.bytes.new_empty(0, dtype=dtype).set_(self.bytes.untyped_storage(), offset, shape, stride)
