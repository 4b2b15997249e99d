"""The presets and factories of SDXL, Qwen-Image, Z-Image, Wan for video, and NeMo's DiT."""

from typing import Any, Unpack

from recipes.api.factories import finetuning, pretraining
from recipes.api.keywords import CaptionedClipsKeywords
from recipes.api.recipe import Recipe
from recipes.models.dit import Dit
from recipes.models.dit import presets as dit
from recipes.models.qwen_image import presets as qwen_image
from recipes.models.sdxl import Sdxl
from recipes.models.sdxl import presets as sdxl
from recipes.models.wan import Wan
from recipes.models.wan import presets as wan
from recipes.models.wan22 import presets as wan22
from recipes.models.z_image import presets as z_image
from recipes.spec.data import CaptionedClips
from recipes.spec.family import Family

FAMILY = Family[Any, CaptionedClips](
    name="diffusion",
    summary="SDXL, Qwen-Image, Z-Image, Wan and DiT",
    data=CaptionedClips,
    finetune_defaults={"lr": 1e-5},
    presets=(*sdxl.PRESETS, *wan.PRESETS, *wan22.PRESETS, *dit.PRESETS, *qwen_image.PRESETS, *z_image.PRESETS),
)


def pretrain_recipe(
    model: str | None = None, **options: Unpack[CaptionedClipsKeywords]
) -> Recipe[Sdxl | Wan | Dit, CaptionedClips]:
    """A recipe for a preset. The keywords are the command line's flags, with underscores."""
    return pretraining(FAMILY, model, options)


def finetune_recipe(
    model: str | None = None, **options: Unpack[CaptionedClipsKeywords]
) -> Recipe[Sdxl | Wan | Dit, CaptionedClips]:
    """As `pretrain_recipe`, for full fine-tuning or, with `finetune="lora"`, for LoRA."""
    return finetuning(FAMILY, model, options)
