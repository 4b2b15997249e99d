"""Qwen-Image's presets."""

from recipes.models.denoiser import TINY_SIZES
from recipes.models.qwen_image import QwenImage, QwenImageEdit
from recipes.spec.family import Preset, twin_preset

IMAGE, EDIT = "Qwen/Qwen-Image", "Qwen/Qwen-Image-Edit-2509"
SHARED = {"global_batch_size": 64, "text_length": 512, "recompute": "full"}
SCHEDULER = {"use_dynamic_shifting": True, "max_image_seq_len": 8192, "max_shift": 0.9}

PRESETS = (
    Preset(
        "qwen-image",
        "Qwen-Image",
        QwenImage(),
        SHARED | {"encoders": IMAGE},
        "tiny-qwen-image",
        IMAGE,
        SCHEDULER,
        by_name_only=True,
    ),
    Preset(
        "qwen-image-edit",
        "Qwen-Image-Edit 2509",
        QwenImageEdit(),
        SHARED | {"encoders": EDIT, "references": 1},
        "tiny-qwen-image-edit",
        EDIT,
        SCHEDULER,
        by_name_only=True,
    ),
    twin_preset("tiny-qwen-image", "three Qwen-Image blocks", QwenImage(3, 2, 32), **TINY_SIZES | {"text_length": 128}),
    twin_preset(
        "tiny-qwen-image-edit",
        "the same, for editing",
        QwenImageEdit(3, 2, 32),
        references=1,
        **TINY_SIZES | {"text_length": 128},
    ),
)
