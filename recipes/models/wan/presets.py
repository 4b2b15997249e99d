"""Wan's presets."""

from recipes.models.denoiser import TINY_SIZES
from recipes.models.video import ON_WAN_LATENTS
from recipes.models.wan import Wan
from recipes.spec.family import Preset, twin_preset

# 21 x 30 x 52 = 32,760 tokens, whose activations fit only with recompute.
WAN_CLIPS = ON_WAN_LATENTS | {"frames": 81, "height": 480, "width": 832, "recompute": "full", "global_batch_size": 8}
PRESETS = (
    Preset(
        "wan-1.3b",
        "Wan 2.1 text-to-video 1.3B",
        Wan(30, 12, 128, 4096, 8960),
        WAN_CLIPS,
        twin="tiny-wan",
        published="Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
        scheduler={"flow_shift": 3.0},
    ),
    Preset(
        "wan-14b",
        "Wan 2.1 text-to-video 14B",
        Wan(40, 40, 128, 4096, 13824),
        WAN_CLIPS,
        twin="tiny-wan",
        published="Wan-AI/Wan2.1-T2V-14B-Diffusers",
        scheduler={"flow_shift": 3.0},
    ),
    twin_preset(
        "tiny-wan", "three Wan blocks, on clips of five frames", Wan(3, 4, 24, 32, 192), frames=5, **TINY_SIZES
    ),
)
