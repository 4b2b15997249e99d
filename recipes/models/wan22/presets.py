"""Wan 2.2's presets."""

from recipes.models.denoiser import TINY_SIZES
from recipes.models.wan.presets import WAN_CLIPS
from recipes.models.wan22 import Wan5B, WanExperts, WanImageExperts
from recipes.spec.family import Preset, twin_preset

FIVE, TEXT, IMAGE = (f"Wan-AI/Wan2.2-{name}-Diffusers" for name in ("TI2V-5B", "T2V-A14B", "I2V-A14B"))
LARGE, TINY = (40, 40, 128, 4096, 13824), (2, 4, 24, 32, 192)
PAIR = WAN_CLIPS | {"num_gpus": 16, "cp": 2, "overlap_param_gather": False}

PRESETS = (
    Preset(
        "wan2.2-5b",
        "Wan 2.2 5B, from text or from an image",
        Wan5B(30, 24, 128, 4096, 14336),
        WAN_CLIPS | {"encoders": FIVE, "height": 704, "width": 1280},
        "tiny-wan2.2-5b",
        FIVE,
        {"flow_shift": 5.0},
        by_name_only=True,
    ),
    Preset(
        "wan2.2-14b",
        "Wan 2.2 text-to-video, two experts of 14B",
        WanExperts(*LARGE),
        PAIR | {"encoders": TEXT},
        "tiny-wan2.2-14b",
        TEXT,
        {"flow_shift": 3.0},
        by_name_only=True,
    ),
    Preset(
        "wan2.2-i2v-14b",
        "Wan 2.2 image-to-video, two experts of 14B",
        WanImageExperts(*LARGE),
        PAIR | {"encoders": IMAGE, "references": 1},
        "tiny-wan2.2-i2v-14b",
        IMAGE,
        {"flow_shift": 3.0},
        by_name_only=True,
    ),
    twin_preset("tiny-wan2.2-5b", "two blocks", Wan5B(*TINY), frames=5, **TINY_SIZES),
    twin_preset("tiny-wan2.2-14b", "two experts of two blocks", WanExperts(*TINY), frames=5, **TINY_SIZES),
    twin_preset(
        "tiny-wan2.2-i2v-14b", "the same, from an image", WanImageExperts(*TINY), frames=5, references=1, **TINY_SIZES
    ),
)
