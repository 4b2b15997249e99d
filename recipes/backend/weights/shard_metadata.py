"""Each parameter's global name and its shard's offset, which are the same in every layout.

NeMo's `sharded_state_dict` would do that, but it takes the split modulation layers of FLUX for whole ones, takes every
adapted MLP for a gated one, and fails for the DiT.
"""

import re
from collections.abc import Iterator

from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_layer import BaseMoELayer
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import nn

from recipes.backend.kernels.quantized import PACKED
from recipes.backend.towers import Tower
from recipes.backend.weights.shards import ShardMetadata, StackedMetadata

# Transformer Engine numbers each expert's weight. With no number, one weight holds all of a rank's experts.
EXPERT = re.compile(r"(.*)\.experts\.(linear_fc[12]\.weight)(\d*)")
FIRST_OF_MLP = re.compile(r"(.*?)\.linear_fc1\.(?:to_wrap\.|adapter\.linear_out\.)?(?:weight|bias)\d*")


def metadata_of(tower: Tower) -> Iterator[tuple[nn.Parameter, ShardMetadata | StackedMetadata]]:
    for path, parameter in tower.root.named_parameters():
        path = path.removesuffix(PACKED)
        expert, (height, *others) = EXPERT.fullmatch(path), parameter.shape
        if expert and not expert[3]:
            count = tower.root.get_submodule(expert[1]).num_local_experts
            shape = (height // count, *others)
            yield (
                parameter,
                StackedMetadata(tuple(_place(tower, f"{path}{index}", parameter, shape) for index in range(count))),
            )
        else:
            yield parameter, _place(tower, path, parameter, (height, *others))


def _place(tower: Tower, path: str, parameter: nn.Parameter, local: tuple[int, ...]) -> ShardMetadata:
    first = FIRST_OF_MLP.fullmatch(path)
    if EXPERT.fullmatch(path):  # Transformer Engine does not mark how it splits these
        group, axis = parallel_state.get_expert_tensor_parallel_group(), 0 if first else 1
        replica = parallel_state.get_expert_data_parallel_rank()
    else:
        group = parallel_state.get_tensor_model_parallel_group()
        axis = parameter.partition_dim if getattr(parameter, "tensor_model_parallel", False) else -1
        replica = parallel_state.get_data_parallel_rank(with_context_parallel=True)
    shape = tuple(size * group.size() if index == axis else size for index, size in enumerate(local))
    # A gated MLP's first layer holds this rank's part of the gate, and then its part of the other half.
    config = first and getattr(tower.root.get_submodule(first[1]), "config", None)  # Qwen3-VL has that name too
    halves = 2 if getattr(config, "gated_linear_unit", False) else 1
    row = group.rank() * local[0] if axis == 0 else 0
    column = group.rank() * local[-1] if axis == 1 else 0
    rows = tuple((half * shape[0] + row) // halves for half in range(halves))
    name = f"{tower.name}.{_global_name(tower.root, path)}"
    # Under hybrid sharding, each set of shards but the first repeats it.
    sharing = parallel_state.get_data_parallel_group(with_context_parallel=True, partial_data_parallel=True)
    is_repeated = parallel_state.get_data_parallel_rank(with_context_parallel=True) >= sharing.size()
    return ShardMetadata(name, shape, local, rows, column, axis < 0 < group.rank() or is_repeated, replica > 0)


def _global_name(root: nn.Module, path: str) -> str:
    """A parameter's name, with its layer and its expert numbered across all ranks.

    Pipeline stages count their layers from 0, and expert parallel ranks their experts.
    """
    if expert := EXPERT.fullmatch(path):
        layer: BaseMoELayer = root.get_submodule(expert[1])
        path = f"{expert[1]}.experts.{layer.local_expert_indices[int(expert[3])]}.{expert[2]}"
    if (block := re.fullmatch(r"(.*)\.layers\.(\d+)\.(.*)", path)) and isinstance(
        stack := root.get_submodule(block[1]), TransformerBlock
    ):
        path = f"{block[1]}.layers.{stack.layers[int(block[2])].layer_number - 1}.{block[3]}"
    # Each kind of adapter has its own names.
    path = path.replace(".to_wrap.", ".").replace(".adapter.linear_in.", ".lora_a.")
    return path.replace(".adapter.linear_out.", ".lora_b.")
