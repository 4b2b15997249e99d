"""Persistent buffers that serve every block: two for weights, and two for gradients."""

from collections import defaultdict
from functools import cached_property
from typing import Any

from megatron.core.distributed.fsdp.src.megatron_fsdp import param_and_grad_buffer
from megatron.core.distributed.fsdp.src.megatron_fsdp.param_and_grad_buffer import (
    Bucket,
    FixedPoolAllocator,
)

from recipes.backend.patches import Changes, Patch


class AllBlocksAllocator(FixedPoolAllocator):
    """Megatron admits only the most numerous kind of block to its pool. This admits every kind.

    Each slot has the size of the largest block from the start, so it is allocated and registered once. Megatron's
    pipelines still decide when a slot is free, which is after the collective that uses it has been waited for.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fsdp_double_buffer_units = list(self.fsdp_unit_buckets)
        buckets = max(map(len, self.fsdp_unit_buckets.values()))
        self.idle_buffer = [(slot, bucket) for slot in range(self.size) for bucket in range(buckets)]

    def allocate(self, bucket_id: int, size: int, **options: Any) -> Bucket:
        if bucket_id not in self._largest:
            return super().allocate(bucket_id, size, **options)
        return Bucket(super().allocate(bucket_id, self._largest[bucket_id], **options).data[:size])

    @cached_property
    def _largest(self) -> dict[int, int]:
        """For each block's bucket, the size of the largest that shares its slots."""
        sharing: dict[tuple, dict[int, int]] = defaultdict(dict)
        for buckets in self.fsdp_unit_buckets.values():
            for slot, bucket in enumerate(buckets):
                group = self.fsdp_param_groups[bucket]
                for buffer in (group.model_weight_buffer, group.main_grad_buffer):
                    if buffer and buffer.temporary_bucket_allocator is self:
                        sharing[slot, buffer.dtype][bucket] = buffer.bucket_index.size
        return {bucket: max(sizes.values()) for sizes in sharing.values() for bucket in sizes}


@Patch
def pool_for_all_blocks() -> Changes:
    """FSDP has no setting for the class of its pool."""
    yield param_and_grad_buffer, "FixedPoolAllocator", AllBlocksAllocator
