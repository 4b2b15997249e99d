"""Gives each parameter a name and a place that no layout changes.

NeMo's `sharded_state_dict` would do that, but it takes the split modulation layers of FLUX for whole ones, takes every
adapted MLP for a gated one, and fails for the DiT.
"""

import re
from collections.abc import Iterator

from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_layer import BaseMoELayer
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import nn

from recipes.backend.towers import Tower
from recipes.backend.weights.tiles import Place

# Megatron has a module for each expert, and Transformer Engine a numbered weight.
EXPERT = re.compile(r"(.*)\.experts\.(?:local_experts\.(\d+)\.)?(linear_fc[12]\.weight)(\d*)")
FIRST_OF_MLP = re.compile(
    r"(.*?)(?:\.local_experts\.\d+)?\.linear_fc1\.(?:to_wrap\.|adapter\.linear_out\.)?(?:weight|bias)\d*"
)


def places_of(tower: Tower) -> Iterator[tuple[nn.Parameter, Place]]:
    for path, parameter in tower.root.named_parameters():
        is_expert, first = EXPERT.fullmatch(path) is not None, FIRST_OF_MLP.fullmatch(path)
        if is_expert:  # Transformer Engine does not mark how it splits these
            group, axis = parallel_state.get_expert_tensor_parallel_group(), 0 if first else 1
            replica = parallel_state.get_expert_data_parallel_rank()
        else:
            group = parallel_state.get_tensor_model_parallel_group()
            axis = parameter.partition_dim if getattr(parameter, "tensor_model_parallel", False) else -1
            replica = parallel_state.get_data_parallel_rank(with_context_parallel=True)
        local = tuple(parameter.shape)
        shape = tuple(size * group.size() if index == axis else size for index, size in enumerate(local))
        # A gated MLP's first layer holds this rank's part of the gate, and then its part of the other half.
        halves = 2 if first and tower.root.get_submodule(first[1]).config.gated_linear_unit else 1
        row = group.rank() * local[0] if axis == 0 else 0
        column = group.rank() * local[-1] if axis == 1 else 0
        rows = tuple((half * shape[0] + row) // halves for half in range(halves))
        name = f"{tower.name}.{_global_name(tower.root, path)}"
        yield parameter, Place(name, shape, local, rows, column, axis < 0 < group.rank(), replica > 0)


def _global_name(root: nn.Module, path: str) -> str:
    """A parameter's name, with its layer and its expert numbered across all ranks.

    Pipeline stages count their layers from 0, and expert parallel ranks their experts.
    """
    if expert := EXPERT.fullmatch(path):
        layer: BaseMoELayer = root.get_submodule(expert[1])
        path = f"{expert[1]}.experts.{layer.local_expert_indices[int(expert[2] or expert[4])]}.{expert[3]}"
    if (block := re.fullmatch(r"(.*)\.layers\.(\d+)\.(.*)", path)) and isinstance(
        stack := root.get_submodule(block[1]), TransformerBlock
    ):
        path = f"{block[1]}.layers.{stack.layers[int(block[2])].layer_number - 1}.{block[3]}"
    # Each kind of adapter has its own names.
    path = path.replace(".to_wrap.", ".").replace(".adapter.linear_in.", ".lora_a.")
    return path.replace(".adapter.linear_out.", ".lora_b.")
