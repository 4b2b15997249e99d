"""Persistent buffers that serve every block: two for weights, and one or two for gradients."""

from collections import defaultdict
from functools import cached_property, partial
from typing import Any

from megatron.core.distributed.fsdp.src.megatron_fsdp import megatron_fsdp, param_and_grad_buffer
from megatron.core.distributed.fsdp.src.megatron_fsdp.param_and_grad_buffer import (
    Bucket,
    FixedPoolAllocator,
    GradReducePipeline,
)

from recipes.backend.patches import Changes, Patch


class AllBlocksAllocator(FixedPoolAllocator):
    """Megatron admits only the most numerous kind of block to its pool. This admits every kind.

    Each slot has the size of the largest block from the start, so it is allocated and registered once. Megatron's
    pipelines still decide when a slot is free, which is after the collective that uses it has been waited for.
    """

    def __init__(self, *args: Any, gradient_slots: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.name == "fsdp_grads":
            self.size = gradient_slots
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


class OneSlotReduction(GradReducePipeline):
    """Megatron keeps two slots for gradients, but fills one only when a block's backward pass has ended.

    By then the last block's reduction has had that whole pass to finish, so one slot overlaps as much. That
    does not hold where the block's products write into the slot themselves.
    """

    def _enforce_double_buffer_limit(self, add_buckets: list[int]) -> None:
        if not self.buffer.ddp_config.fsdp_double_buffer:
            return
        groups = self.buffer.parameter_groups
        (unit,) = {groups[bucket].fsdp_unit_id for bucket in add_buckets}
        while unit is not None and {groups[each].fsdp_unit_id for *_, each in self.grad_reduce_queue} - {unit, None}:
            self.wait_for_previous_grad_reduce(len(self.grad_reduce_queue) - 1)


def pool_for_all_blocks(gradient_slots: int) -> Patch:
    """FSDP has no setting for the class of its pool."""

    def changes() -> Changes:
        yield param_and_grad_buffer, "FixedPoolAllocator", partial(AllBlocksAllocator, gradient_slots=gradient_slots)
        if gradient_slots == 1:
            yield megatron_fsdp, "GradReducePipeline", OneSlotReduction

    return Patch(changes)
