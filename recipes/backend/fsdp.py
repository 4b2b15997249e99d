"""Megatron-FSDP for any model: it shards the model's own kinds of block, and can double-buffer all of them."""

from contextlib import nullcontext
from operator import call
from typing import Any

from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from recipes.backend.kernels.gradients import key_of
from recipes.backend.patches.megatron_fsdp.experts import mesh_for_experts
from recipes.backend.patches.megatron_fsdp.hooks import (
    Root,
    count_parameters_once,
    end_last_backward,
    reduce_in_order,
    wait_for_a_slot,
    with_input_gradient,
)
from recipes.backend.patches.megatron_fsdp.host import shards_on_host
from recipes.backend.patches.megatron_fsdp.pool import pool_for_all_blocks
from recipes.backend.patches.megatron_fsdp.prefetch import TracedPrefetch
from recipes.backend.patches.megatron_fsdp.views import FollowWeights
from recipes.backend.transforms.swap import ON_HOST
from recipes.backend.weights.sharded_init import first_values


class BlockwiseFSDP(FullyShardedDataParallel):
    """Megatron's FSDP, with the model's own blocks as its units.

    It reads `block_types`, `pool_all_blocks` and `gradient_slots` from the model's config. Without the first two, it
    chooses as Megatron does.
    """

    def __init__(
        self, config: TransformerConfig, ddp_config: DistributedDataParallelConfig, module: nn.Module, **options: Any
    ) -> None:
        root = module if isinstance(module, Float16Module) else Root(module)
        slots = getattr(config, "gradient_slots", 1)
        pool = pool_for_all_blocks(slots) if getattr(config, "pool_all_blocks", False) else nullcontext()
        swapped = {weight for weight in root.parameters() if hasattr(weight, ON_HOST)}
        mesh_for_experts.apply()  # and not for a while: each step makes the gradients' DTensors
        with count_parameters_once, pool, shards_on_host(swapped):
            super().__init__(config, ddp_config, root, getattr(config, "block_types", None), **options)
        self.blocks: list[Any] = [block for block in root.modules() if isinstance(block, tuple(self.fsdp_unit_modules))]
        self.prefetch = TracedPrefetch(self.module) if ddp_config.fsdp_double_buffer else None
        groups = self.param_and_grad_buffer.parameter_groups
        self.loose = [group.params[0] for group in groups if group.fsdp_unit_id is None]  # one of each bucket
        self.views = FollowWeights()
        for block in self.blocks if self.prefetch else ():
            block.register_forward_pre_hook(self.views.enter)  # after FSDP's own, which gathers it
            if any(weight.requires_grad for weight in block.parameters()):
                block.register_forward_pre_hook(with_input_gradient, prepend=True, with_kwargs=True)
        reduce_in_order(self.module)
        trained = (weight for group in groups if group.requires_grad for weight in group.params)
        wait_for_a_slot(self.module, [weight for weight in trained if key_of(weight) is not None])
        self._fill_hollow_weights()

    def _fill_hollow_weights(self) -> None:
        for group in self.param_and_grad_buffer.parameter_groups:
            for item, parameter in enumerate(group.params):
                if (values := first_values(parameter)) is not None:
                    for buffer in filter(None, (group.model_weight_buffer, group.main_weight_buffer)):
                        buffer.set_item(item, values)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        end_last_backward(self.module, self.blocks)
        if self.prefetch is None:
            return super().forward(*args, **kwargs)
        self.prefetch.start_pass()
        self.module.all_gather_and_wait_parameters_ready(self.loose)  # some are read past their layer's hook
        with saved_tensors_hooks(self.views.save, call):
            return super().forward(*args, **kwargs)
