"""--offload-layers: what a block keeps for the backward pass waits in host memory.

The copies run on a stream of their own: out while the next block runs, and back while the one before it does.
"""

from collections.abc import Callable
from functools import partial
from operator import call
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import saved_tensors_hooks

from recipes.backend.device import own_device
from recipes.backend.patches.megatron_fsdp.views import FollowWeights
from recipes.backend.patches.torch import tensors_in, version_of


class Offloader:
    """Offloads the first `count` of the blocks."""

    def __init__(self, blocks: list[nn.Module], count: int) -> None:
        self.stream, self.device = torch.cuda.Stream(), own_device()
        self.last: Visit | None = None
        for block in blocks[:count]:
            block.forward = partial(self._forward, block, block.forward, block is blocks[0])
        if count < len(blocks):
            blocks[count].register_forward_hook(self._after_next)

    def _after_next(self, block: nn.Module, args: Any, outputs: Any) -> None:
        """The first block that is not offloaded hides the copies of the last that is, in both passes."""
        if visit := self.last:
            visit.release()
            for output in (each for each in tensors_in(outputs) if each.requires_grad):
                output.register_hook(lambda gradient: visit.fetch())

    def _forward(self, block: nn.Module, forward: Callable, is_first: bool, *args: Any, **kwargs: Any) -> Any:
        before = self.last
        self.last = visit = Visit(self.stream, None if is_first else before)
        weights, copies = FollowWeights(), WeakKeyDictionary[UntypedStorage, dict[int, HostCopy]]()
        weights.enter(block)

        def save(tensor: Tensor) -> Callable[[], Tensor]:
            if weights.is_weight(tensor) or tensor.device != self.device:  # such as the seeds of attention
                return weights.save(tensor)
            versions = copies.setdefault(tensor.untyped_storage(), {})
            if version_of(tensor) not in versions:
                versions[version_of(tensor)] = HostCopy(tensor, visit)
            view = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
            return partial(versions[version_of(tensor)].view, *view)

        try:
            with saved_tensors_hooks(save, call):
                return forward(*args, **kwargs)
        finally:
            copies.clear()  # autograd holds on to `save`, and would keep each copy until the block's whole backward
            visit.send()
            if before:
                before.release()


class Visit:
    """The copies of one forward pass through one block. Autograd owns them, so each goes when it has been used."""

    def __init__(self, stream: torch.cuda.Stream, before: "Visit | None") -> None:
        self.stream, self.before, self.copies = stream, before, WeakSet[HostCopy]()
        self.leaving: list[Tensor] = []  # held until they are copied, or their memory would be used again too early
        self.done, self.is_back = torch.cuda.Event(), False

    def send(self) -> None:
        self.leaving = [each.bytes for each in self.copies]
        self._move(lambda source: torch.empty(len(source), dtype=torch.uint8, device="cpu", pin_memory=True))

    def release(self) -> None:
        torch.cuda.current_stream().wait_event(self.done)
        self.leaving = []

    def fetch(self) -> None:
        if not self.is_back:
            self.is_back = True
            self.release()
            self._move(lambda source: torch.empty(len(source), dtype=torch.uint8, device="cuda"))

    def _move(self, allocate: Callable[[Tensor], Tensor]) -> None:
        moves = [(each, allocate(each.bytes)) for each in self.copies]
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            for each, target in moves:
                each.bytes = target.copy_(each.bytes, non_blocking=True)
            self.done.record()

    def arrive(self) -> None:
        """Wait for this block's tensors, and start on those of the block before it."""
        for visit in filter(None, (self, self.before)):
            visit.fetch()
        torch.cuda.current_stream().wait_event(self.done)


class HostCopy:
    """All the memory that a tensor lies in. Kernels expect their views back as they were, such as interleaved QKV."""

    def __init__(self, tensor: Tensor, visit: Visit) -> None:
        self.bytes = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
        self.visit = visit
        visit.copies.add(self)

    def view(self, dtype: torch.dtype, shape: torch.Size, stride: tuple[int, ...], offset: int) -> Tensor:
        self.visit.arrive()
        return self.bytes.new_empty(0, dtype=dtype).set_(self.bytes.untyped_storage(), offset, shape, stride)
