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

from recipes.backend.patches.megatron_fsdp.hooks import Root, end_last_backward
from recipes.backend.patches.megatron_fsdp.pool import pool_for_all_blocks
from recipes.backend.patches.megatron_fsdp.prefetch import TracedPrefetch
from recipes.backend.patches.megatron_fsdp.views import follow_weight


class BlockwiseFSDP(FullyShardedDataParallel):
    """Megatron's FSDP, with the model's own blocks as its units.

    It reads `block_types` and `pool_all_blocks` from the model's config, and without them chooses as Megatron does.
    """

    def __init__(
        self, config: TransformerConfig, ddp_config: DistributedDataParallelConfig, module: nn.Module, **options: Any
    ) -> None:
        root = module if isinstance(module, Float16Module) else Root(module)
        with pool_for_all_blocks if getattr(config, "pool_all_blocks", False) else nullcontext():
            super().__init__(config, ddp_config, root, getattr(config, "block_types", None), **options)
        self.blocks: list[Any] = [block for block in root.modules() if isinstance(block, tuple(self.fsdp_unit_modules))]
        self.prefetch = TracedPrefetch(self.module) if ddp_config.fsdp_double_buffer else None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        end_last_backward(self.module, self.blocks)
        if self.prefetch is None:
            return super().forward(*args, **kwargs)
        self.prefetch.start_pass()
        with saved_tensors_hooks(follow_weight, call):
            return super().forward(*args, **kwargs)
