"""The presets and factories of vision-language models: Qwen2.5-VL in Megatron's layers, and any of transformers."""

from typing import Any, Unpack

from recipes.api.factories import finetuning, pretraining
from recipes.api.keywords import SizedImagesKeywords
from recipes.api.recipe import Recipe
from recipes.models.hf_vision import presets as hf_vision
from recipes.models.qwen25vl import Qwen25VL
from recipes.models.qwen25vl import presets as qwen25vl
from recipes.spec.data import SizedImages
from recipes.spec.family import Family

FAMILY = Family[Any, SizedImages](
    name="vlm",
    summary="Qwen2.5-VL, and any image-text model of transformers",
    data=SizedImages,
    presets=qwen25vl.PRESETS,
    finetune_defaults={"lr": 2e-5, "freeze": ("vision",)},  # Qwen2.5-VL's post-training
    open_presets=hf_vision.PRESETS,
)


def pretrain_recipe(model: str | None = None, **options: Unpack[SizedImagesKeywords]) -> Recipe[Qwen25VL, SizedImages]:
    """A recipe for a preset. The keywords are the command line's flags, with underscores."""
    return pretraining(FAMILY, model, options)


def finetune_recipe(model: str | None = None, **options: Unpack[SizedImagesKeywords]) -> Recipe[Qwen25VL, SizedImages]:
    """As `pretrain_recipe`, for full fine-tuning or, with `finetune="lora"`, for LoRA."""
    return finetuning(FAMILY, model, options)
