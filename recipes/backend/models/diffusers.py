"""Puts a model of diffusers or transformers under MegatronStrategy."""

from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor, nn

from recipes.backend.models.base import shared_config
from recipes.spec.plan import Plan


def placeholder_config(plan: Plan) -> TransformerConfig:
    """A config for a model that is not Megatron's. Its schedule and wrappers read only the layout and the precision."""
    return TransformerConfig(num_layers=1, hidden_size=1, num_attention_heads=1, **shared_config(plan))


class DiffusersNetwork(MegatronModule):
    model_type = ModelType.encoder_or_decoder

    def __init__(self, config: TransformerConfig, model: nn.Module) -> None:
        super().__init__(config)
        self.model = model

    def set_input_tensor(self, tensor: Any) -> None:
        """There is no earlier pipeline stage."""

    def forward(self, **inputs: Any) -> Tensor:
        output = self.model(**inputs, return_dict=False)[0]
        return torch.stack(output) if isinstance(output, list) else output
