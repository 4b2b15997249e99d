"""Marks the linear layers whose backward pass writes their weight's gradient into Megatron's buffer."""

from functools import cache
from typing import Any

from recipes.backend.kernels.gradients import give_key
from recipes.backend.patches.torch import keeps_gradient_hooks
from recipes.backend.towers import Tower
from recipes.backend.transforms.quantize import LINEAR_LAYERS, through_linear


def fuse_gradients(tower: Tower) -> None:
    if not keeps_gradient_hooks():
        return
    for block in tower.blocks:
        for layer in block.modules():
            if isinstance(layer, LINEAR_LAYERS) and layer.weight.requires_grad:
                kind: Any = type(layer)
                layer.__class__ = _fused(kind)
                give_key(layer.weight)


@cache
def _fused(kind: Any) -> type:
    return type(kind.__name__, (kind,), members) if (members := through_linear(kind)) else kind
