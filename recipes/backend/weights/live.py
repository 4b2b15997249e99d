"""The weights that this rank holds, under DDP or FSDP, as shards of the whole tensors."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import lightning.pytorch as pl
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from torch import Tensor, nn

from recipes.backend.transforms.swap import ON_HOST
from recipes.backend.weights.shards import Shard


class Held(NamedTuple):
    shard: Shard  # a view of the live tensor
    is_trained: bool
    is_unique: bool  # or else another rank has it too, and saves it


def optimizer_of(trainer: pl.Trainer) -> Any:
    return trainer.optimizers[0].mcore_optimizer.owner


def held_weights(trainer: pl.Trainer) -> Iterator[Held]:
    """The model's weights, and then the master weights of those that are trained."""
    for chunk in trainer.strategy.megatron_parallel:
        is_sharded = isinstance(chunk.module, FullyShardedDataParallel)
        for parameter, start, values in (_sharded if is_sharded else _whole)(chunk.module):
            own = chunk.metadata[parameter]
            is_unique = not own.is_duplicate and (is_sharded or not own.is_replica)
            yield from (
                Held(shard, parameter.requires_grad, is_unique) for shard in own.shards(values.detach().view(-1), start)
            )
    for share in chain(*optimizer_of(trainer).shares):
        yield from (Held(shard, True, share.is_unique) for shard in share.shards(share.master))


def _whole(wrapper: Any) -> Iterator[tuple[nn.Parameter, int, Tensor]]:
    return ((parameter, 0, getattr(parameter, ON_HOST, parameter)) for parameter in wrapper.parameters())


def _sharded(wrapper: Any) -> Iterator[tuple[nn.Parameter, int, Tensor]]:
    for group in wrapper.param_and_grad_buffer.parameter_groups:
        buffer = group.model_weight_buffer
        for item, parameter in enumerate(group.params):
            yield parameter, buffer.locate_item_in_global_item(item)[0], buffer.get_item(item)
