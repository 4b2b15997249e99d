"""Routed experts as two grouped matrix products, in place of a loop over the experts."""

from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor, nn
from torch.nn import functional

from recipes.backend.patches.torch import grouped_mm


class GroupedExperts(MegatronModule):
    """This rank's SwiGLU experts. Each of the two weights holds the rows of one expert after another."""

    def __init__(self, count: int, config: TransformerConfig, pg_collection: Any) -> None:
        super().__init__(config)
        assert config.gated_linear_unit and not config.add_bias_linear
        self.count, self.groups = count, pg_collection
        hidden, inner = config.hidden_size, config.moe_ffn_hidden_size
        # Megatron's layers only hold the weights, with the marks by which it splits and reduces them.
        shared = {"config": config, "bias": False, "skip_bias_add": True, "is_expert": True}
        shared |= {"tp_group": pg_collection.expt_tp}
        self.linear_fc1 = ColumnParallelLinear(hidden, count * 2 * inner, init_method=config.init_method, **shared)
        self.linear_fc2 = RowParallelLinear(
            inner, count * hidden, init_method=config.output_layer_init_method, input_is_parallel=True, **shared
        )
        for layer in (self.linear_fc1, self.linear_fc2):
            layer.__class__ = _Grouped

    def forward(self, tokens: Tensor, counts: Tensor, scores: Tensor) -> tuple[Tensor, None]:
        """`tokens` are sorted by expert, and `counts` says how many each expert has."""
        ends = counts.to(tokens.device, non_blocking=True).cumsum(0, dtype=torch.int32)
        weighs_input = self.config.moe_apply_probs_on_input
        both = self.linear_fc1(_weighed(tokens, scores) if weighs_input else tokens, ends)
        if self.config.bias_activation_fusion:
            hidden = bias_swiglu_impl(both, None)
        else:
            gate, value = both.chunk(2, dim=1)
            hidden = functional.silu(gate) * value
        return self.linear_fc2(hidden if weighs_input else _weighed(hidden, scores), ends), None

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: tuple = (), metadata: Any = None) -> dict:
        """The shards that Megatron's own experts would have."""
        return {f"{prefix}{index}": shard for index, shard in enumerate(self._shards(prefix, sharded_offsets))}

    def _shards(self, prefix: str, offsets: tuple) -> Iterator[ShardedTensor]:
        spread, split, axis = self.groups.ep, self.groups.expt_tp, len(offsets)
        # The first layer is split by rows, in the gate and in the other half alike. The second is split by columns.
        for name, halves, split_axis in (("linear_fc1", 2, axis + 1), ("linear_fc2", 1, axis + 2)):
            for index, piece in enumerate(self.get_submodule(name).weight.chunk(self.count * halves)):
                expert, half = divmod(index, halves)
                yield ShardedTensor.from_rank_offsets(
                    f"{prefix}experts.{name}.weight",
                    piece,
                    *offsets,
                    (axis, spread.rank() * self.count + expert, spread.size() * self.count),
                    (split_axis, half * split.size() + split.rank(), halves * split.size()),
                    replica_id=(0, 0, self.groups.expt_dp.rank()),
                    prepend_axis_num=axis + 1,
                )


def _weighed(values: Tensor, scores: Tensor) -> Tensor:
    return (values * scores.unsqueeze(1)).to(values.dtype)


class _Grouped(nn.Module):
    def forward(self, tokens: Tensor, ends: Tensor) -> Tensor:
        if len(ends) == 1:
            return functional.linear(tokens, self.weight)
        return grouped_mm(tokens, self.weight.unflatten(0, (len(ends), -1)).transpose(1, 2), ends)


class LocalMixture(MoELayer):
    """A layer with all its experts on this rank.

    Megatron's dispatcher reads the counts on the host even when there is nothing to send.
    """

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, None]:
        scores, is_chosen = self.router(hidden_states)
        each = self.config.moe_router_topk
        chosen = is_chosen.to(scores.dtype).topk(each).indices
        order = chosen.flatten().argsort(stable=True)
        tokens = hidden_states.flatten(0, 1).index_select(0, order // each)
        outputs, _ = self.experts(
            tokens, is_chosen.sum(dim=0), scores.gather(1, chosen).flatten().index_select(0, order)
        )
        routed = outputs.index_select(0, order.argsort()).unflatten(0, (-1, each))
        routed = (routed.sum(dim=1) if each > 1 else routed).view_as(hidden_states)
        return routed + self.shared_experts(hidden_states) if self.use_shared_expert else routed, None


def route_locally(network: nn.Module) -> None:
    """Make a `LocalMixture` of each layer that can be one."""
    for layer in network.modules():
        if isinstance(layer, MoELayer) and isinstance(layer.experts, GroupedExperts):
            config = layer.config
            if config.expert_model_parallel_size == config.expert_tensor_parallel_size == 1:
                layer.__class__ = LocalMixture
