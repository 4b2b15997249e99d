"""Frozen towers and LoRA. Megatron gives gradients and optimizer state only to what still requires a gradient."""

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import ColumnParallelLinear, copy_to_tensor_model_parallel_region
from megatron.core.transformer import TransformerConfig
from nemo.collections.llm.peft.lora import LinearAdapter, LoRALinear
from nemo.collections.llm.peft.utils import ParallelLinearAdapter
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from recipes.backend.towers import Tower
from recipes.spec.parts import Tuning
from recipes.spec.plan import Plan

# The linear layers of each target, by the end of their names in Megatron and in diffusers.
TARGETS = {
    "attention": ("linear_qkv", "linear_q", "linear_kv", "linear_proj", "to_q", "to_k", "to_v", "to_out.0"),
    "mlp": ("mlp.linear_fc1", "mlp.linear_fc2", "net.0.proj", "net.2"),
    "modulation": ("adaLN_modulation.1",),
}
ROW_LAYERS = ("linear_proj", "linear_fc2")


class ParallelAdapter(ParallelLinearAdapter):
    """Scales the few values between the two matrices. NeMo scales the output, which is one more pass each way."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.disable_sequence_parallel_comm:
            return super().forward(x)
        between, _ = self.linear_in(self.dropout(x) if self.dropout else x)
        return self.linear_out(between * (self.alpha / self.dim))[0]


class SecondMatrices(ColumnParallelLinear):
    """Those of a joined layer's parts, in that layer's order of rows. Each takes its own share of the inputs."""

    def __init__(self, rank: int, outputs: int, heights: list[int], config: TransformerConfig) -> None:
        """The rows come in groups, with `heights` of them for each part."""
        super().__init__(rank, outputs, config=config, init_method=nn.init.zeros_, bias=False)
        self.heights = heights

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        # One product with a matrix that has zeros spares a copy of the outputs, which would have to be interleaved.
        rank, last = self.input_size, len(self.heights) - 1
        parts = self.weight.view(-1, sum(self.heights), rank).split(self.heights, dim=1)
        wide = torch.cat([pad(part, (i * rank, (last - i) * rank)) for i, part in enumerate(parts)], dim=1)
        shared = copy_to_tensor_model_parallel_region(x) if self.config.tensor_model_parallel_size > 1 else x
        return linear(shared, wide.flatten(0, 1)), None


def prepare(tower: Tower, plan: Plan) -> None:
    tuning = plan.tuning
    if tower.name in tuning.freeze:
        tower.root.requires_grad_(False)
    elif tuning.finetune == "lora" and tower.blocks:
        tower.root.requires_grad_(False)
        endings = tuple(ending for target in tuning.lora_targets or TARGETS for ending in TARGETS[target])
        groups = [group for group in plan.architecture.groups if group.tower == tower.name and tuning.lora_separate]
        separate = tuple(
            ending for group in groups for target in group.separate.among(()) for ending in TARGETS[target]
        )
        for block in tower.blocks:
            for name, layer in list(block.named_modules()):
                if name.endswith(endings) and isinstance(layer, nn.Linear):
                    block.set_submodule(name, _with_plain_adapter(layer, tuning))
                elif name.endswith(endings):
                    heights = _heights(name, layer) if name.endswith(separate) else []
                    block.set_submodule(name, _with_parallel_adapter(name, layer, tuning, heights))


def _heights(name: str, layer: nn.Module) -> list[int]:
    """The rows that each part of a joined layer has in a group of this rank's. Empty for any other layer."""
    config = layer.config
    if name.endswith("linear_qkv"):
        return [config.kv_channels * heads for heads in (config.num_attention_heads // config.num_query_groups, 1, 1)]
    return [len(layer.weight) // 2] * 2 if name.endswith("linear_fc1") and config.gated_linear_unit else []


def _with_plain_adapter(layer: nn.Module, tuning: Tuning) -> nn.Module:
    adapted = LinearAdapter(
        layer, tuning.lora_rank, tuning.lora_alpha, tuning.lora_dropout, "pre", lora_A_init_method="kaiming"
    )
    adapted.weight = layer.weight  # in place of its copy
    return adapted


def _with_parallel_adapter(name: str, layer: nn.Module, tuning: Tuning, heights: list[int]) -> nn.Module:
    is_row, ranks = name.endswith(ROW_LAYERS), parallel_state.get_tensor_model_parallel_world_size()
    outputs, inputs = layer.weight.shape
    if hasattr(layer, "layer_norm_weight"):
        layer.return_layernorm_output = True  # the adapter's input is inside the fused layer
    adapter = ParallelAdapter(
        inputs * ranks if is_row else inputs,
        outputs if is_row else outputs * ranks,
        tuning.lora_rank * max(len(heights), 1),
        base_linear_name=name,
        activation="identity",
        input_is_parallel=is_row,
        base_linear_is_parallel=not name.endswith(TARGETS["modulation"]),
        model_parallel_config=layer.config,
        alpha=tuning.lora_alpha,
        dropout=tuning.lora_dropout,
        dropout_position="pre",  # as in peft
        disable_sequence_parallel_comm=not layer.config.sequence_parallel,
    )
    if heights:
        adapter.dim = tuning.lora_rank
        adapter.linear_out = SecondMatrices(tuning.lora_rank, outputs * ranks, heights, layer.config)
    return LoRALinear(layer, adapter)
