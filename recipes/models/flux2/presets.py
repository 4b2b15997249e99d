"""FLUX.2's presets."""

from recipes.models.denoiser import TINY_SIZES
from recipes.models.flux2 import Flux2, Flux2Klein
from recipes.spec.family import Preset, twin_preset

DEV, KLEIN = "black-forest-labs/FLUX.2-dev", "black-forest-labs/FLUX.2-klein-base-4B"
SHARED = {"global_batch_size": 64, "text_length": 512}
SCHEDULER = {"use_dynamic_shifting": True}

PRESETS = (
    Preset(
        "flux2-dev",
        "FLUX.2 dev",
        Flux2(),
        SHARED | {"encoders": DEV, "num_gpus": 16, "recompute": "full"},
        "tiny-flux2-dev",
        DEV,
        SCHEDULER,
        by_name_only=True,
    ),
    Preset(
        "flux2-klein",
        "FLUX.2 klein base 4B",
        Flux2Klein(5, 20, 24, 7680, guidance=False),
        SHARED | {"encoders": KLEIN},
        "tiny-flux2-klein",
        KLEIN,
        SCHEDULER,
        by_name_only=True,
    ),
    twin_preset("tiny-flux2-dev", "two joint and two single blocks", Flux2(2, 2, 2, 48), **TINY_SIZES),
    twin_preset(
        "tiny-flux2-klein", "the same, without guidance", Flux2Klein(2, 2, 2, 48, guidance=False), **TINY_SIZES
    ),
)
