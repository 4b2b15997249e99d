"""This rank's share of each trained parameter, under DDP, the distributed optimizer or FSDP."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.tensor_parallel import param_is_not_tensor_parallel_duplicate
from megatron.core.transformer.module import param_is_not_shared
from megatron.core.utils import to_local_if_dtensor
from torch import Tensor, nn

from recipes.backend.patches.megatron import start_of_share
from recipes.backend.weights.shards import Shard, ShardMetadata, StackedMetadata
from recipes.estimate.state import UPDATE_BATCH


@dataclass(eq=False)
class Share:
    """A run of a flattened parameter's values. All its tensors are flat."""

    metadata: ShardMetadata | StackedMetadata
    start: int
    is_in_block: bool
    is_unique: bool  # or else another rank has the same values, and saves them
    counts_in_norm: bool
    settings: dict[str, Any]  # its group in Megatron's optimizer, which has the current rate and the weight decay
    master: Tensor  # in fp32
    read_gradient: Callable[[], Tensor]  # without a buffer, each step's is in other memory
    weight: Tensor  # the model's own
    state: dict[str, Tensor] = field(default_factory=dict)

    @property
    def gradient(self) -> Tensor:
        return self.read_gradient()

    def shards(self, values: Tensor) -> Iterator[Shard]:
        """One of its tensors, as views that know their place in the whole parameter."""
        return self.metadata.shards(values, self.start)


def flat(tensor: Tensor) -> Tensor:
    return to_local_if_dtensor(tensor.detach()).view(-1)


def unchained(optimizer: Any) -> list[Any]:
    """Megatron's optimizers: one, and one more for experts that are spread over ranks."""
    return getattr(optimizer, "chained_optimizers", [optimizer])


def shares_of(optimizer: Any, chunks: list[Any]) -> Iterator[Share]:
    """The shares of one of Megatron's optimizers. A longer one than a batch is cut up."""
    if not optimizer.optimizer:
        return
    metadata = {parameter: each for chunk in chunks for parameter, each in chunk.metadata.items()}
    in_blocks = {parameter for chunk in chunks for parameter in chunk.in_blocks}
    groups = {master: group for group in optimizer.optimizer.param_groups for master in group["params"]}
    for parameter, start, master in _masters(optimizer, chunks):
        own, count = metadata[parameter], len(flat(master))
        is_unique = not own.is_duplicate and (isinstance(optimizer, DistributedOptimizer) or not own.is_replica)
        counts = param_is_not_shared(master) and param_is_not_tensor_parallel_duplicate(master)
        for first in range(0, count, UPDATE_BATCH):
            part = slice(first, min(first + UPDATE_BATCH, count))
            tensors = flat(master)[part], *_gradient_and_weight(chunks[0].module, parameter, start, part)
            yield Share(own, start + first, parameter in in_blocks, is_unique, counts, groups[master], *tensors)


def _gradient_and_weight(
    wrapper: Any, parameter: nn.Parameter, start: int, part: slice
) -> tuple[Callable[[], Tensor], Tensor]:
    """A part of the values that this rank updates, which begin at `start` in the parameter."""
    if not isinstance(wrapper, FullyShardedDataParallel):
        part = slice(start + part.start, start + part.stop)
        return lambda: parameter.main_grad.view(-1)[part], flat(parameter)[part]
    buffers = wrapper.param_and_grad_buffer
    group = buffers.parameter_groups[buffers.param_to_param_group[parameter]]
    both = (group.main_grad_buffer, group.model_weight_buffer)
    gradient, weight = (each.get_item(each.param_idx[parameter], only_shard=True)[part] for each in both)
    return lambda: gradient, weight


def _masters(optimizer: Any, chunks: list[Any]) -> Iterator[tuple[nn.Parameter, int, Tensor]]:
    """Each parameter, where this rank's master weight starts in it, and that master weight."""
    masters = [master for group in optimizer.optimizer.param_groups for master in group["params"]]
    if not isinstance(optimizer, DistributedOptimizer):
        behind = {getattr(each, "main_param", each): each for chunk in chunks for each in chunk.module.parameters()}
        yield from ((behind[master], 0, master) for master in masters)
    elif optimizer.ddp_config.use_megatron_fsdp:
        yield from ((master.orig_param, master.megatron_fsdp_slice.start, master) for master in masters)
    else:
        parameters = chain(*optimizer.model_fp32_groups, *optimizer.model_float16_groups)
        shards = chain(*optimizer.shard_fp32_groups, *optimizer.shard_fp32_from_float16_groups)
        for parameter, master in zip(parameters, shards, strict=True):
            yield parameter, start_of_share(optimizer, parameter), master
