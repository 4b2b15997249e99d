"""One process in the place of all ranks."""

from functools import partial
from typing import Any

import torch
from megatron.core.distributed.fsdp.src.megatron_fsdp import param_and_grad_buffer
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch import Tensor, distributed
from torch.testing._internal.distributed.fake_pg import FakeStore

from recipes.backend.patches import Changes, Patch


def fake_ranks(rank: int, count: int) -> Patch:
    """Makes this process one of many ranks, which are all like it. NeMo and Megatron ask for their backends by name."""

    def all_alike(gathered: list[Any], own: Any, group: Any = None) -> None:
        gathered[:] = [own] * len(gathered)

    def changes() -> Changes:
        start = partial(distributed.init_process_group, "fake", rank=rank, world_size=count, store=FakeStore())
        new_group = distributed.new_group
        yield distributed, "init_process_group", lambda *args, **options: start()
        yield distributed, "new_group", lambda ranks=None, *args, **options: new_group(ranks)
        yield distributed, "all_gather_object", all_alike
        yield distributed, "broadcast_object_list", lambda *args, **options: None
        yield param_and_grad_buffer, "validate_uneven_dtensor", lambda tensor: None  # it compares the ranks' shards

    return Patch(changes)


@Patch
def even_experts() -> Changes:
    """Ranks read how many tokens the router gave each expert, which a fake one cannot say. Here they take turns."""
    usual = MoEAlltoAllTokenDispatcher.dispatch_preprocess

    def evenly(self: Any, hidden_states: Tensor, routing_map: Tensor, scores: Tensor) -> Any:
        tokens, experts = routing_map.shape
        turns = (torch.arange(tokens).unsqueeze(1) + torch.arange(experts)) % experts
        return usual(self, hidden_states, turns < self.config.moe_router_topk, scores)

    yield MoEAlltoAllTokenDispatcher, "dispatch_preprocess", evenly
