"""Megatron's local layers under Transformer Engine's names.

NeMo's layer specs name Transformer Engine's classes. These take the same arguments and hold parameters of the same
names, so one set of specs builds the same model with or without it.
"""

from typing import Any

import torch
from megatron.core.extensions import transformer_engine
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from torch.nn import functional

from recipes.backend.kernels.attention import Attention
from recipes.backend.kernels.experts import GroupedExperts
from recipes.backend.patches.megatron import in_place_of_transformer_engine


def has_transformer_engine() -> bool:
    """Whether Transformer Engine's own layers are the ones that get built."""
    return transformer_engine.HAVE_TE and transformer_engine.TENorm is not Norm


def _norm_parameters(config: TransformerConfig, size: int) -> tuple[nn.Parameter, nn.Parameter | None]:
    def parameter(value: float) -> nn.Parameter:
        made = nn.Parameter(torch.full((size,), value, dtype=config.params_dtype))
        made.sequence_parallel = config.sequence_parallel  # Megatron then sums its gradient over the sequence's ranks
        return made

    return parameter(1.0), parameter(0.0) if config.normalization == "LayerNorm" else None


def _normalize(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    if bias is None:
        return functional.rms_norm(x, weight.shape, weight, eps).to(x.dtype)
    return functional.layer_norm(x, weight.shape, weight, bias, eps).to(x.dtype)


class Norm(nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.weight, self.bias = _norm_parameters(config, hidden_size)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return _normalize(x, self.weight, self.bias, self.eps)


class ColumnLinear(ColumnParallelLinear):
    """A class of its own, since Megatron treats instances of Transformer Engine's classes specially."""


class RowLinear(RowParallelLinear):
    """As `ColumnLinear`."""


class NormColumnLinear(ColumnParallelLinear):
    return_layernorm_output = False  # LoRA sets it, to feed its adapter

    def __init__(self, input_size: int, output_size: int, *, config: TransformerConfig, **options: Any) -> None:
        super().__init__(input_size, output_size, config=config, **options)
        self.layer_norm_weight, self.layer_norm_bias = _norm_parameters(config, input_size)

    def forward(self, x: Tensor, **options: Any) -> tuple[Any, Tensor | None]:
        normalized = _normalize(x, self.layer_norm_weight, self.layer_norm_bias, self.config.layernorm_epsilon)
        output, bias = super().forward(normalized, **options)
        return (output, normalized) if self.return_layernorm_output else output, bias


class SpecProvider(LocalSpecProvider):
    def fuse_layernorm_and_linear(self) -> bool:
        return True

    def column_parallel_layer_norm_linear(self) -> type:
        return NormColumnLinear

    def layer_norm(self, rms_norm: bool = False, for_qk: bool = False) -> type:
        return Norm

    def core_attention(self) -> type:
        return Attention

    def grouped_mlp_modules(self, *choices: bool) -> tuple[type, None]:
        return GroupedExperts, None


STAND_INS = {
    "TENorm": Norm,
    "LayerNormImpl": Norm,
    "TEColumnParallelLinear": ColumnLinear,
    "TERowParallelLinear": RowLinear,
    "TELayerNormColumnParallelLinear": NormColumnLinear,
    "TEDotProductAttention": Attention,
    "TESpecProvider": SpecProvider,
    "SplitAlongDim": None,  # Megatron then splits with torch
}
local_layers = in_place_of_transformer_engine(STAND_INS)
