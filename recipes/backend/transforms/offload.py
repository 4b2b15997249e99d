"""Activation offload."""

from collections.abc import Callable
from functools import partial
from operator import call
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import saved_tensors_hooks

from recipes.backend.patches.megatron_fsdp.views import FollowWeights
from recipes.backend.patches.torch import version_of
from recipes.backend.towers import Tower
from recipes.spec.features.memory import Memory


def offload(tower: Tower, memory: Memory) -> None:
    for block in tower.blocks[: memory.offload_layers]:
        block.forward = partial(_offloaded, block, block.forward)
        tower.offloaded.add(block)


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
