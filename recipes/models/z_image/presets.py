"""Z-Image's presets."""

from recipes.models.denoiser import TINY_SIZES
from recipes.models.z_image import ZImage
from recipes.spec.family import Preset, twin_preset

BASE = "Tongyi-MAI/Z-Image"

PRESETS = (
    Preset(
        "z-image",
        "Z-Image 6B",
        ZImage(),
        {"global_batch_size": 64, "text_length": 512, "encoders": BASE},
        "tiny-z-image",
        BASE,
        {"shift": 6.0},
        by_name_only=True,
    ),
    twin_preset("tiny-z-image", "two Z-Image blocks, and two that refine", ZImage(2, 1, 256, 2, 32), **TINY_SIZES),
)
