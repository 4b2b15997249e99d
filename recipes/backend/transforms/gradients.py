"""Marks the linear layers whose backward pass writes their weight's gradient into Megatron's buffer."""

from functools import cache
from typing import Any

from torch import nn

from recipes.backend.kernels.gradients import key_of
from recipes.backend.towers import Tower
from recipes.backend.transforms.quantize import LINEAR_LAYERS, through_linear
from recipes.estimate.state import fuses_gradient
from recipes.spec.plan import Plan


def fuse_gradients(tower: Tower, plan: Plan) -> None:
    for block in tower.blocks:
        for layer in block.modules():
            if isinstance(layer, LINEAR_LAYERS) and _takes_it(layer, plan):
                kind: Any = type(layer)
                layer.__class__, layer.gradient_key = _fused(kind), key_of(layer.weight)


def _takes_it(layer: nn.Module, plan: Plan) -> bool:
    weight = dict(layer.named_parameters(recurse=False)).get("weight")  # which a quantized layer lacks
    return weight is not None and weight.requires_grad and fuses_gradient(plan, weight.numel())


@cache
def _fused(kind: Any) -> type:
    return type(kind.__name__, (kind,), members) if (members := through_linear(kind)) else kind
