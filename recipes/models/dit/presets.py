"""The DiT's presets."""

from recipes.models.denoiser import TINY_SIZES
from recipes.models.dit import Dit
from recipes.models.video import ON_WAN_LATENTS
from recipes.spec.family import Preset, twin_preset

PRESETS = (
    Preset(
        "dit-xl",
        "NeMo's DiT-XL with cross-attention, for images or clips",
        Dit(28, 16, 72, 4096),
        ON_WAN_LATENTS | {"height": 256, "width": 256, "micro_batch_size": 8, "global_batch_size": 256},
        twin="tiny-dit",
    ),
    twin_preset("tiny-dit", "three DiT blocks", Dit(3, 4, 72, 32), **TINY_SIZES),
)
