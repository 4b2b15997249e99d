"""--precision fp8 on torch's kernels: marks the linear layers that multiply in FP8."""

from itertools import chain

from recipes.backend.kernels.float8 import MULTIPLE
from recipes.backend.kernels.linear import through_linear
from recipes.backend.towers import Tower
from recipes.backend.transforms.lora import ADAPTERS
from recipes.backend.transforms.quantize import KEPT_EXACT, LINEAR_LAYERS


def use_float8(tower: Tower) -> None:
    """Adapters and routers stay in bf16, and so do layers of widths that the kernel cannot take."""
    for block in tower.blocks:
        small = {*chain(*(each.children() for each in block.modules() if isinstance(each, ADAPTERS)))}
        for name, layer in block.named_modules():
            is_linear = isinstance(layer, LINEAR_LAYERS) and layer not in small and not KEPT_EXACT.search(f"{name}.")
            if is_linear and not any(side % MULTIPLE for side in layer.weight.shape):
                layer.__class__, layer.is_float8 = through_linear(layer.__class__), True
