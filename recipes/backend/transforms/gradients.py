"""Marks the linear layers whose backward pass writes their weight's gradient into Megatron's buffer."""

from recipes.backend.kernels.gradients import give_key
from recipes.backend.kernels.linear import through_linear
from recipes.backend.patches.torch import keeps_gradient_hooks
from recipes.backend.towers import Tower
from recipes.backend.transforms.quantize import LINEAR_LAYERS


def fuse_gradients(tower: Tower) -> None:
    if not keeps_gradient_hooks():
        return
    for block in tower.blocks:
        for layer in block.modules():
            if isinstance(layer, LINEAR_LAYERS) and layer.weight.requires_grad:
                layer.__class__ = through_linear(layer.__class__)
                give_key(layer.weight)
