"""The weights and Adam's moments that this rank holds, under DDP, the distributed optimizer or FSDP."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.utils import to_local_if_dtensor
from torch import Tensor, nn

from recipes.backend.patches.megatron import start_of_share
from recipes.backend.weights.shards import AVERAGE, MOMENTS, WEIGHT, Shard


class Held(NamedTuple):
    kind: str  # WEIGHT, AVERAGE, or one of MOMENTS
    shard: Shard  # a view of the live tensor
    saved: bool  # by this rank; or else another rank has it too, or it is the rounded copy of an fp32 weight
    is_trained: bool


class Share(NamedTuple):
    """A rank's part of a flattened parameter."""

    parameter: nn.Parameter
    start: int
    values: Tensor
    is_unique: bool  # among the data parallel ranks


class Trained(NamedTuple):
    """Flat views of the gradient and the model's weight, for the part that this rank's master weight covers."""

    gradient: Tensor
    weight: Tensor


def held_state(trainer: pl.Trainer) -> Iterator[Held]:
    chunks = list(trainer.strategy.megatron_parallel)
    places = {key: place for chunk in chunks for key, place in chunk.places.items()}

    def held(kind: str, share: Share, is_master: bool = True) -> Iterator[Held]:
        place = places[share.parameter]
        saved = is_master and not place.is_duplicate and (share.is_unique or not place.is_replica)
        return (
            Held(kind, shard, saved, share.parameter.requires_grad)
            for shard in place.shards(flat(share.values), share.start)
        )

    for share in (share for chunk in chunks for share in _model_shares(chunk.module)):
        yield from held(WEIGHT, share, is_master=not share.parameter.requires_grad)
    for optimizer in _optimizers(trainer):
        for share in _master_shares(optimizer, chunks):
            yield from held(WEIGHT, share)
            state = optimizer.optimizer.state.get(share.values, {})
            for kind in filter(state.__contains__, (*MOMENTS, AVERAGE)):
                yield from held(kind, share._replace(values=state[kind]))


def trained_shares(optimizer: Any, chunks: list[Any]) -> dict[Tensor, Trained]:
    """What belongs to each master weight of one of Megatron's optimizers, but for those of which this rank has none."""
    wrapper, found = chunks[0].module, {}
    for parameter, start, master, _ in _master_shares(optimizer, chunks):
        if not (count := len(flat(master))):
            continue
        if isinstance(wrapper, FullyShardedDataParallel):
            buffers = wrapper.param_and_grad_buffer
            group = buffers.parameter_groups[buffers.param_to_param_group[parameter]]
            both = (group.main_grad_buffer, group.model_weight_buffer)
            found[master] = Trained(*(each.get_item(each.param_idx[parameter], only_shard=True) for each in both))
        else:
            found[master] = Trained(*(flat(each)[start : start + count] for each in (parameter.main_grad, parameter)))
    return found


def start_moments(adam: torch.optim.Optimizer, master: Tensor, step: int) -> None:
    """Make a weight's moments, and the count that corrects their bias."""
    values = to_local_if_dtensor(master.detach())
    adam.state[master] = {kind: torch.zeros_like(values) for kind in MOMENTS}
    adam.state[master]["step"] = values.new_full((), step)


def start_adam_at(trainer: pl.Trainer, step: int) -> None:
    for adam in (optimizer.optimizer for optimizer in _optimizers(trainer)):
        for master in (master for group in adam.param_groups for master in group["params"]):
            start_moments(adam, master, step)


def averages(trainer: pl.Trainer) -> list[tuple[Tensor, Tensor]]:
    """Each master weight after its moving average, both flat. An average is made when it is first asked for."""
    pairs = []
    for adam in (optimizer.optimizer for optimizer in _optimizers(trainer)):
        for master, state in adam.state.items():
            if AVERAGE not in state:
                state[AVERAGE] = torch.zeros_like(state[MOMENTS[0]])
            pairs.append((flat(state[AVERAGE]), flat(master)))
    return pairs


def flat(tensor: Tensor) -> Tensor:
    return to_local_if_dtensor(tensor.detach()).view(-1)


def unchained(optimizer: Any) -> list[Any]:
    """Megatron's optimizers: one, and one more for experts that are spread over ranks."""
    return getattr(optimizer, "chained_optimizers", [optimizer])


def _optimizers(trainer: pl.Trainer) -> list[Any]:
    return [each for each in unchained(trainer.optimizers[0].mcore_optimizer) if each.optimizer is not None]


def _model_shares(wrapper: Any) -> Iterator[Share]:
    if not isinstance(wrapper, FullyShardedDataParallel):
        yield from (Share(parameter, 0, parameter, False) for parameter in wrapper.parameters())
        return
    for group in wrapper.param_and_grad_buffer.parameter_groups:
        buffer = group.model_weight_buffer
        for item, parameter in enumerate(group.params):
            yield Share(parameter, buffer.locate_item_in_global_item(item)[0], buffer.get_item(item), True)


def _master_shares(optimizer: Any, chunks: list[Any]) -> Iterator[Share]:
    """The fp32 weights that Adam updates."""
    groups = optimizer.optimizer.param_groups
    if not isinstance(optimizer, DistributedOptimizer):
        behind = {
            getattr(parameter, "main_param", parameter): parameter
            for chunk in chunks
            for parameter in chunk.module.parameters()
        }
        yield from (Share(behind[master], 0, master, False) for group in groups for master in group["params"])
    elif optimizer.ddp_config.use_megatron_fsdp:
        for master in (master for group in groups for master in group["params"]):
            yield Share(master.orig_param, master.megatron_fsdp_slice.start, master, True)
    else:
        pairs = (
            (optimizer.model_fp32_groups, optimizer.shard_fp32_groups),
            (optimizer.model_float16_groups, optimizer.shard_fp32_from_float16_groups),
        )
        for parameters, masters in pairs:
            for parameter, master in zip(chain(*parameters), chain(*masters), strict=True):
                yield Share(parameter, start_of_share(optimizer, parameter), master, True)
