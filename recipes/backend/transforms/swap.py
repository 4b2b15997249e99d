"""--swap-blocks: the frozen matrices of some blocks live in host memory, and take turns in two slots on the device.

A block's matrices always lie at the same place in its slot. So what autograd has saved of them is valid again as soon
as the block has been copied back. Under FSDP the shards live on the host instead: see `patches/megatron_fsdp/host.py`.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from recipes.backend.device import own_device, pinned
from recipes.backend.patches.torch import tensors_in
from recipes.spec.rules import round_up

ALIGNMENT = 128  # values; kernels are fastest on matrices that start at a multiple
ON_HOST = "values_on_host"  # the attribute of a swapped parameter that holds them


def spread(blocks: Sequence[nn.Module], count: int) -> list[nn.Module]:
    """So many blocks, evenly spaced. The blocks between them give each copy more time."""
    count = min(count, len(blocks))
    return [blocks[index * len(blocks) // count] for index in range(count)]


def frozen_matrices(block: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in block.parameters() if weight.ndim > 1 and not weight.requires_grad]


class Swapper:
    """Copies each block in on a stream of its own, while the swapped block before it runs."""

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        matrices = [frozen_matrices(block) for block in blocks]
        starts = [list(accumulate((round_up(each.numel(), ALIGNMENT) for each in own), initial=0)) for own in matrices]
        dtype, size = matrices[0][0].dtype, max(own[-1] for own in starts)
        self.slots = [torch.empty(size, dtype=dtype, device=own_device()) for _ in blocks[:2]]
        self.stored = [pinned(own[-1], dtype) for own in starts]
        self.stream, self.held, self.copied = torch.cuda.Stream(), [-1, -1], [torch.cuda.Event(), torch.cuda.Event()]
        for slot in self.slots:
            slot.record_stream(self.stream)  # it may be freed while a copy is under way
        self.last = -1, False  # the block that ran last, and whether it ran backward
        self.next: dict[tuple[int, bool], int] = {}  # and the one that followed it the last time
        for index, block in enumerate(blocks):
            for weight, start in zip(matrices[index], starts[index], strict=False):
                part = slice(start, start + weight.numel())
                setattr(weight, ON_HOST, self.stored[index][part].view(weight.shape).copy_(weight.data.cuda()))
                weight.data = self.slots[index % 2][part].view(weight.shape)
            block.register_forward_pre_hook(partial(self._enter, index, False))
            block.register_forward_hook(partial(self._watch_backward, index), with_kwargs=True)

    def _watch_backward(self, index: int, block: nn.Module, args: Any, kwargs: Any, outputs: Any) -> None:
        given = tensors_in((args, kwargs))  # one that is handed on gets its gradient later, in another block's turn
        for output in tensors_in(outputs):
            if output.requires_grad and not any(output is each for each in given):
                output.register_hook(partial(self._enter, index, True))

    def _enter(self, index: int, is_backward: bool, *unused: Any) -> None:
        if self.last != (index, is_backward):
            self.next[self.last], self.last = index, (index, is_backward)
        self._copy(index)
        torch.cuda.current_stream().wait_event(self.copied[index % 2])
        ahead = self.next.get(self.last, index - 1 if is_backward else index + 1) % len(self.stored)
        if ahead % 2 != index % 2:
            self._copy(ahead)

    def _copy(self, index: int) -> None:
        if self.held[slot := index % 2] != index:
            self.held[slot] = index
            self.stream.wait_stream(torch.cuda.current_stream())  # for the block that had the slot
            with torch.cuda.stream(self.stream):
                self.slots[slot][: len(self.stored[index])].copy_(self.stored[index], non_blocking=True)
                self.copied[slot].record()
