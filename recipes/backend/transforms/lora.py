"""Frozen towers and LoRA. Megatron gives gradients and optimizer state only to what still requires a gradient."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import ColumnParallelLinear, copy_to_tensor_model_parallel_region
from megatron.core.transformer import TransformerConfig
from nemo.collections.llm.peft.lora import LinearAdapter, LoRALinear
from nemo.collections.llm.peft.utils import ParallelLinearAdapter
from torch import Tensor, nn
from torch.nn import functional

from recipes.backend.kernels.linear import LowRank, linear
from recipes.backend.towers import Tower
from recipes.backend.transforms.tokens import TokenRows
from recipes.spec.features.tuning import Tuning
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

    strength = 1  # 0 turns it off

    def forward(self, x: Tensor) -> Tensor:
        if self.disable_sequence_parallel_comm:
            return self.linear_out(self.between(x))[0]
        return super().forward(x) if self.strength else super().forward(x) * 0

    def between(self, x: Tensor) -> Tensor:
        return self.linear_in(self.dropout(x) if self.dropout else x)[0] * (self.strength * self.alpha / self.dim)


class SecondMatrices(ColumnParallelLinear):
    """Those of a layer's parts, in that layer's order of rows. Each takes its own share of the inputs."""

    def __init__(self, rank: int, outputs: int, heights: list[int], config: TransformerConfig) -> None:
        """The rows come in groups, with `heights` of them for each part. A layer of one part has none."""
        super().__init__(rank, outputs, config=config, init_method=nn.init.zeros_, bias=False)
        parts = torch.tensor([part for part, height in enumerate(heights) for _ in range(height)])
        owners = parts[:, None, None] == torch.arange(len(heights))[:, None]  # [row, part, 1]
        self.register_buffer("owners", owners if heights else None, persistent=False)

    def forward(self, x: Tensor, multiply: bool = True) -> LowRank | tuple[Tensor, None]:
        # One product with a matrix that has zeros spares a copy of the outputs, which would have to be interleaved.
        weight = self.weight
        if self.owners is not None:
            weight = (weight.view(-1, len(self.owners), 1, self.input_size) * self.owners).view(len(weight), -1)
        if not multiply:
            return LowRank(x, weight)
        return functional.linear(copy_to_tensor_model_parallel_region(x), weight), None


class WholeLoRALinear(LoRALinear):
    """For a layer that TP does not split. The adapter's product is added to the output as it is made."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        if torch.compiler.is_compiling():  # so the layer is torch's, which can add it within its own product
            return self.base_linear_forward(x, *args, adapter=self._low_rank, **kwargs)[:2]
        output, bias, normalized = self.base_linear_forward(x, *args, **kwargs)
        return self._low_rank(normalized).added_to(output), bias

    def _low_rank(self, x: Tensor) -> LowRank:
        return self.adapter.linear_out(self.adapter.between(x.contiguous()), multiply=False)


class PlainAdapter(LinearAdapter):
    """The same for torch's own linear layer. NeMo's makes two more tensors of the output's size."""

    strength = 1

    def forward(self, x: Tensor) -> Tensor:
        adapter = self.lora_b(self.lora_a(self.dropout(x)) * self.scale) if self.strength else None
        return linear(self, x, self.bias, adapter)


class _SecondMatrix(nn.Linear):
    """It leaves the product to the layer. It is still called, since Megatron waits for its weight in a hook."""

    def forward(self, x: Tensor) -> LowRank:
        return LowRank(x, self.weight)


ADAPTERS = (ParallelAdapter, PlainAdapter, TokenRows)


def is_target(tuning: Tuning, layer: str) -> bool:
    return layer.endswith(tuple(ending for target in tuning.lora_targets or TARGETS for ending in TARGETS[target]))


def prepare(tower: Tower, plan: Plan, takes_adapter: Callable[[str], bool]) -> None:
    tuning = plan.tuning
    if tower.name in tuning.freeze:
        tower.root.requires_grad_(False)
    elif tuning.finetune == "lora" and tower.blocks:
        tower.root.requires_grad_(False)
        groups = [group for group in plan.architecture.groups if group.tower == tower.name and tuning.lora_separate]
        separate = tuple(
            ending for group in groups for target in group.separate.among(()) for ending in TARGETS[target]
        )
        for block in tower.blocks:
            for name, layer in list(block.named_modules()):
                if takes_adapter(name) and isinstance(layer, nn.Linear):
                    block.set_submodule(name, _with_plain_adapter(layer, tuning))
                elif takes_adapter(name) and hasattr(layer, "weight"):
                    heights = _heights(name, layer) if name.endswith(separate) else []
                    block.set_submodule(name, _with_parallel_adapter(name, layer, tuning, heights))


def _heights(name: str, layer: nn.Module) -> list[int]:
    """The rows that each part of a joined layer has in a group of this rank's. Empty for any other layer."""
    config = layer.config
    if name.endswith("linear_qkv"):
        return [config.kv_channels * heads for heads in (config.num_attention_heads // config.num_query_groups, 1, 1)]
    return [len(layer.weight) // 2] * 2 if name.endswith("linear_fc1") and config.gated_linear_unit else []


def _with_plain_adapter(layer: nn.Module, tuning: Tuning) -> nn.Module:
    adapted = PlainAdapter(
        layer, tuning.lora_rank, tuning.lora_alpha, tuning.lora_dropout, "pre", lora_A_init_method="kaiming"
    )
    adapted.weight = layer.weight  # in place of its copy
    adapted.lora_b.__class__ = _SecondMatrix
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
    if heights or ranks == 1:
        adapter.dim = tuning.lora_rank
        adapter.linear_out = SecondMatrices(tuning.lora_rank, outputs * ranks, heights, layer.config)
    return (WholeLoRALinear if ranks == 1 else LoRALinear)(layer, adapter)
