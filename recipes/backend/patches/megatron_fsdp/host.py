"""Shards of frozen weights that live in host memory."""

from collections.abc import Container
from typing import Any

from megatron.core.distributed.fsdp.src.megatron_fsdp.param_and_grad_buffer import DataParallelBuffer
from torch import Tensor, nn

from recipes.backend.device import own_device, pinned
from recipes.backend.patches import Changes, Patch


class _HostBuffer(DataParallelBuffer):
    def get_shard_from_local_buffer(self) -> Tensor:
        """FSDP asks for it on the stream of its gathers, a block ahead."""
        return super().get_shard_from_local_buffer().cuda(non_blocking=True)

    def get_item(self, item_id: int, only_shard: bool = False) -> Tensor:
        """FSDP would copy `only_shard` to the GPU, for a DTensor that nothing reads."""
        item = super().get_item(item_id, only_shard)
        return item.new_zeros(1, device=own_device()).expand(len(item)) if only_shard else item


def shards_on_host(weights: Container[nn.Parameter]) -> Patch:
    """FSDP keeps every shard on the GPU. With this, the buckets that hold these weights keep theirs on the host."""
    usual = DataParallelBuffer.init_data

    def init_data(self: Any, data: Tensor) -> None:
        if any(weight in weights for weight in self.params):
            self.__class__, data = _HostBuffer, pinned(len(data), data.dtype)
        usual(self, data)

    def changes() -> Changes:
        yield DataParallelBuffer, "init_data", init_data

    return Patch(changes)
