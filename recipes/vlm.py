"""The presets and factories of vision-language models: Qwen2.5-VL in Megatron's layers, and any of transformers."""

from typing import Any, Unpack

from recipes.api.factories import finetuning, pretraining
from recipes.api.keywords import SizedImagesKeywords
from recipes.api.recipe import Recipe
from recipes.models.hf_vision import HuggingFaceVision
from recipes.models.qwen25vl import Qwen25VL
from recipes.models.transformer import Stack
from recipes.spec.data import SizedImages
from recipes.spec.family import Family, Preset, twin_preset


def decoder(layers: int, hidden: int, ffn: int, heads: int, kv_groups: int) -> Stack:
    return Stack(layers, hidden, ffn, heads, kv_groups, qkv_bias=True)


def vit(layers: int, hidden: int, ffn: int, heads: int) -> Stack:
    return Stack(layers, hidden, ffn, heads, heads, bias=True)


# With 8,192 tokens in every sample, the first stage's activations fit an H100 only with recompute.
SHARED = {
    "tokenizer": "Qwen/Qwen2.5-VL-7B-Instruct",
    "global_batch_size": 64,
    "pp": 2,
    "recompute": "full",
    "overlap_param_gather": True,
}

FAMILY = Family[Any, SizedImages](
    name="vlm",
    summary="Qwen2.5-VL, and any image-text model of transformers",
    data=SizedImages,
    presets=(
        Preset(
            "qwen25vl-7b",
            "Qwen2.5-VL 7B",
            Qwen25VL(decoder(28, 3584, 18944, 28, 4), 152_064, vit(32, 1280, 3420, 16)),
            SHARED,
            twin="tiny",
            published="Qwen/Qwen2.5-VL-7B-Instruct",
        ),
        Preset(
            "qwen25vl-32b",
            "Qwen2.5-VL 32B",
            Qwen25VL(decoder(64, 5120, 27648, 40, 8), 152_064, vit(32, 1280, 3456, 16)),
            SHARED | {"num_gpus": 32, "tp": 4},
            twin="tiny",
            published="Qwen/Qwen2.5-VL-32B-Instruct",
        ),
        twin_preset(
            "tiny",
            "six vision blocks, some of them windowed, and four language blocks",
            Qwen25VL(decoder(4, 64, 192, 4, 2), 320, vit(6, 32, 64, 2), full_attention_every=3),
            seq_length=128,
            max_image_tokens=36,
        ),
    ),
    finetune_defaults={"lr": 2e-5, "freeze": ("vision",)},  # Qwen2.5-VL's post-training
    open_presets=(
        Preset("hf", "any other, from --init-from", HuggingFaceVision(), {"global_batch_size": 64}, twin="tiny"),
    ),
)


def pretrain_recipe(model: str | None = None, **options: Unpack[SizedImagesKeywords]) -> Recipe[Qwen25VL, SizedImages]:
    """A recipe for a preset. The keywords are the command line's flags, with underscores."""
    return pretraining(FAMILY, model, options)


def finetune_recipe(model: str | None = None, **options: Unpack[SizedImagesKeywords]) -> Recipe[Qwen25VL, SizedImages]:
    """As `pretrain_recipe`, for full fine-tuning or, with `finetune="lora"`, for LoRA."""
    return finetuning(FAMILY, model, options)
